//! Quantizing at load: symmetric integers with a bf16 scale for each group.
//!
//! Each group tries several scales and keeps the one with the least squared error. A scale may be
//! negative, which puts the group's largest weight on the side that has one code more. Nothing is
//! fused, so the result is the same on every instruction set.

use super::{ScaleKind, bit_of};
use crate::format::{K_TILE, Layout};
use crate::simd::math::{ROUNDER, power_of_two};
use crate::simd::{Isa, LANES, LINE, Simd, dispatch};
use std::ops::RangeInclusive;

/// A group with no weight above this becomes zeros.
const NEGLIGIBLE: f32 = power_of_two(-100);
/// The scales that are tried put the largest weight this many spacings beyond the lowest code.
const CANDIDATES: RangeInclusive<i32> = -9..=6;

/// The integers that float weights can be turned into.
#[derive(Clone, Copy, Debug)]
pub struct Quantizer {
    /// The bits in a code: 4 or 8.
    pub bits: usize,
    /// Columns that share a scale: 32, 64, 128 or 256.
    pub group: usize,
    /// The code of an integer `q` is the low bits of `q + offset`.
    pub offset: u32,
}

/// Sums of squares of the error that quantizing caused, and of the weights.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Loss {
    pub error: f64,
    pub weights: f64,
}

impl Loss {
    /// The loss in weights that are `factor` times as large.
    pub fn times(self, factor: f32) -> Self {
        let square = f64::from(factor).powi(2);
        Self {
            error: self.error * square,
            weights: self.weights * square,
        }
    }

    /// The relative L2 error.
    pub fn relative(self) -> f64 {
        (self.error / self.weights.max(f64::MIN_POSITIVE)).sqrt()
    }
}

impl std::ops::AddAssign for Loss {
    fn add_assign(&mut self, other: Self) {
        self.error += other.error;
        self.weights += other.weights;
    }
}

impl Quantizer {
    pub(crate) fn layout(self, columns: usize) -> Layout {
        let scales = ScaleKind::Bf16;
        Layout::new(columns, self.group, scales.bytes(), self.bits * LINE)
            .with_variant(scales as u8)
    }

    /// The scale of each group in one lane of a panel that it has written.
    pub(crate) fn scales(
        self,
        layout: &Layout,
        panel: &[u8],
        lane: usize,
    ) -> impl Iterator<Item = f32> {
        (0..layout.blocks()).map(move |block| {
            let header = panel[layout.block_at(block)].as_chunks().0;
            half::bf16::from_le_bytes(header[lane]).to_f32()
        })
    }

    /// The distance from one candidate to the next, in codes.
    fn spacing(self) -> f32 {
        if self.bits == 4 { 0.16 } else { 0.5 }
    }

    /// The constants that decide the result, for the cache's key.
    pub(crate) fn recipe(self) -> String {
        let Self {
            bits,
            group,
            offset,
        } = self;
        let spacing = self.spacing();
        format!(
            "int{bits}/{group} + {offset}: {CANDIDATES:?} by {spacing}, zero below {NEGLIGIBLE:e}"
        )
    }

    /// Quantizes whole groups of columns into `panel`, from `k_tile` on.
    pub(crate) fn write(
        self,
        isa: Isa,
        columns: &[[f32; LANES]],
        layout: &Layout,
        k_tile: usize,
        panel: &mut [u8],
    ) -> Loss {
        assert!((k_tile * K_TILE).is_multiple_of(self.group));
        let first_block = k_tile * K_TILE / self.group;
        let mut loss = Loss::default();
        for (index, columns) in columns.chunks(self.group).enumerate() {
            let block = &mut panel[layout.block_at(first_block + index)];
            let group = QuantizeGroup {
                quantizer: self,
                columns,
                block,
            };
            loss += group.run(isa);
        }
        loss
    }
}

struct QuantizeGroup<'a> {
    quantizer: Quantizer,
    columns: &'a [[f32; LANES]],
    block: &'a mut [u8],
}

impl QuantizeGroup<'_> {
    fn run(self, isa: Isa) -> Loss {
        dispatch!(isa, |s| {
            let Quantizer { bits, offset, .. } = self.quantizer;
            let largest = self.largest(s);
            let (scale, error) = self.search(s, largest);
            let header_bytes = ScaleKind::Bf16.bytes();
            let stored = s.select_greater_i32(s.abs(largest), s.splat(NEGLIGIBLE), scale, s.zero());
            self.block[..header_bytes].copy_from_slice(&s.narrow_u16(s.shr(stored, 16)));

            let inverse = s.div(s.splat(1.0), scale);
            let unit = s.div(s.splat(1.0), largest);
            let mask = s.splat_bits((1 << bits) - 1);
            let mut squares = s.zero();
            for (line, columns) in self.columns.chunks(32 / bits).enumerate() {
                let mut words = s.zero();
                for (k, column) in columns.iter().enumerate() {
                    let weight = s.load(column);
                    let integer = self.nearest(s, s.mul(weight, inverse));
                    let code = s.and(s.add_i32(integer, s.splat_bits(offset)), mask);
                    words = s.or(words, s.shl(code, bit_of(bits, k)));
                    let relative = s.mul(weight, unit);
                    squares = s.add(squares, s.mul(relative, relative));
                }
                self.block[header_bytes + line * LINE..][..LINE]
                    .copy_from_slice(&s.to_bytes(words));
            }

            let largest = s.to_floats(largest);
            let error = s.to_floats(error);
            let squares = s.to_floats(squares);
            let mut loss = Loss::default();
            for lane in 0..LANES {
                let unit = f64::from(largest[lane]).powi(2);
                loss += Loss {
                    error: unit * f64::from(error[lane]),
                    weights: unit * f64::from(squares[lane]),
                };
            }
            loss
        })
    }

    /// The magnitude of the lowest integer.
    #[inline(always)]
    fn lowest(&self) -> f32 {
        (1 << (self.quantizer.bits - 1)) as f32
    }

    /// The nearest integer that has a code, plus [`ROUNDER`].
    #[inline(always)]
    fn nearest<S: Simd>(&self, s: S, value: S::V) -> S::V {
        let above_lowest = s.max(value, s.splat(-self.lowest()));
        let clamped = s.min(above_lowest, s.splat(self.lowest() - 1.0));
        s.add(clamped, s.splat(ROUNDER))
    }

    /// The weight of the greatest magnitude, with its sign.
    #[inline(always)]
    fn largest<S: Simd>(&self, s: S) -> S::V {
        let mut largest = s.splat(NEGLIGIBLE);
        for column in self.columns {
            let weight = s.load(column);
            largest = s.select_greater_i32(s.abs(weight), s.abs(largest), weight, largest);
        }
        largest
    }

    /// The squared error with this scale, in units of it.
    #[inline(always)]
    fn squared_error<S: Simd>(&self, s: S, scale: S::V) -> S::V {
        let inverse = s.div(s.splat(1.0), scale);
        // Two sums hide the latency of adding.
        let mut errors = [s.zero(); 2];
        for pair in self.columns.as_chunks::<2>().0 {
            for index in 0..2 {
                let value = s.mul(s.load(&pair[index]), inverse);
                let integer = s.sub(self.nearest(s, value), s.splat(ROUNDER));
                let gap = s.sub(value, integer);
                errors[index] = s.add(errors[index], s.mul(gap, gap));
            }
        }
        s.add(errors[0], errors[1])
    }

    /// The best scale and its squared error. That is in units of `largest`, so that it stays in
    /// range.
    #[inline(always)]
    fn search<S: Simd>(&self, s: S, largest: S::V) -> (S::V, S::V) {
        let mut best = s.zero();
        let mut least_error = s.splat(f32::MAX);
        for candidate in CANDIDATES {
            let place = -self.lowest() - self.quantizer.spacing() * candidate as f32;
            let exact = s.div(largest, s.splat(place));
            let scale = s.and(s.round_bf16(exact), s.splat_bits(0xffff_0000));
            let ratio = s.div(scale, largest);
            // Without a sign, even a NaN compares as a large integer.
            let error = s.abs(s.mul(self.squared_error(s, scale), s.mul(ratio, ratio)));
            best = s.select_greater_i32(least_error, error, scale, best);
            least_error = s.min_i32(least_error, error);
        }
        (best, least_error)
    }
}
