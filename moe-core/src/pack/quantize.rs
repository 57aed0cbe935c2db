//! Quantizing at load: symmetric integers with a bf16 scale for each group.
//!
//! Each group tries several scales and keeps the one with the least squared error. A scale may be negative, which puts
//! the group's largest weight on the side that has one code more. Nothing is fused, as in `survey`.

use super::layout::{Layout, STEP, Scale, bit_of};
use crate::Isa;
use crate::kernel::encode::WORD_RUN;
use crate::kernel::{format::power_of_two, table::Codec};
use crate::simd::{LANES, LINE, Routine, Simd, dispatch, math::ROUNDER};

/// A group with no weight above this becomes zeros.
const NEGLIGIBLE: f32 = power_of_two(-100);

/// An integer format that float weights can be turned into.
#[derive(Clone, Copy)]
pub struct Quantizer {
    pub(crate) codec: &'static Codec,
    pub(crate) group: usize,
    offset: u32,
}

/// Sums of squares of the error that quantizing caused, and of the weights.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Loss {
    pub error: f64,
    pub weights: f64,
}

impl std::ops::AddAssign for Loss {
    fn add_assign(&mut self, other: Self) {
        self.error += other.error;
        self.weights += other.weights;
    }
}

impl Quantizer {
    /// The code of an integer `q` is the low bits of `q + offset`.
    pub fn new(codec: &'static Codec, group: usize, offset: u32) -> Self {
        assert!(
            codec.bits <= 8
                && !codec.zeros
                && group.is_multiple_of(STEP)
                && WORD_RUN.is_multiple_of(group)
        );
        Self {
            codec,
            group,
            offset,
        }
    }

    pub(super) fn layout(self, columns: usize) -> Layout {
        Layout::new(self.codec.bits, Scale::Bf16, false, columns, self.group)
    }

    /// Quantizes whole groups of columns into `panel`, from `step` on.
    pub(super) fn write(
        self,
        isa: Isa,
        columns: &[[f32; LANES]],
        layout: &Layout,
        step: usize,
        panel: &mut [u8],
    ) -> Loss {
        let mut loss = Loss::default();
        for (index, columns) in columns.chunks(self.group).enumerate() {
            let to = &mut panel[layout.header_at(step / layout.group_steps + index)..];
            loss += dispatch(
                isa,
                Group {
                    quantizer: self,
                    columns,
                    to,
                },
            );
        }
        loss
    }
}

struct Group<'a> {
    quantizer: Quantizer,
    columns: &'a [[f32; LANES]],
    to: &'a mut [u8],
}

/// The nearest integer in `-half..half`, plus [`ROUNDER`].
#[inline(always)]
fn nearest<S: Simd>(s: S, value: S::V, half: f32) -> S::V {
    s.add(
        s.min(s.max(value, s.splat(-half)), s.splat(half - 1.0)),
        s.splat(ROUNDER),
    )
}

impl Routine for Group<'_> {
    type Output = Loss;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> Loss {
        let bits = self.quantizer.codec.bits;
        let half = (1 << (bits - 1)) as f32;
        let spacing = if bits == 4 { 0.16 } else { 0.5 };
        let mut largest = s.splat(NEGLIGIBLE);
        for column in self.columns {
            largest = s.select_greater_i32(
                s.abs(s.load(column)),
                s.abs(largest),
                s.load(column),
                largest,
            );
        }
        // Errors are relative to the largest weight, so that their squares stay in range.
        let (mut best, mut least) = (s.zero(), s.splat(f32::MAX));
        for candidate in -9..=6 {
            let scale = s.div(largest, s.splat(-half - spacing * candidate as f32));
            let scale = s.and(s.round_bf16(scale), s.splat_bits(0xffff_0000));
            let (inverse, mut errors) = (s.div(s.splat(1.0), scale), [s.zero(); 2]);
            for pair in self.columns.as_chunks::<2>().0 {
                for i in 0..2 {
                    let value = s.mul(s.load(&pair[i]), inverse);
                    let gap = s.sub(value, s.sub(nearest(s, value, half), s.splat(ROUNDER)));
                    errors[i] = s.add(errors[i], s.mul(gap, gap));
                }
            }
            let ratio = s.div(scale, largest);
            let error = s.abs(s.mul(s.add(errors[0], errors[1]), s.mul(ratio, ratio)));
            best = s.select_greater_i32(least, error, scale, best);
            least = s.min_i32(least, error);
        }
        let (scales, lines) = self.to.split_at_mut(2 * LANES);
        let stored = s.select_greater_i32(s.abs(largest), s.splat(NEGLIGIBLE), best, s.zero());
        scales.copy_from_slice(&s.narrow_u16(s.shr(stored, 16)));
        let inverse = s.div(s.splat(1.0), best);
        let unit = s.div(s.splat(1.0), largest);
        let mut squares = s.zero();
        for (columns, line) in self
            .columns
            .chunks(32 / bits)
            .zip(lines.as_chunks_mut::<LINE>().0)
        {
            let mut words = s.zero();
            for (k, column) in columns.iter().enumerate() {
                let code = s.add_i32(
                    nearest(s, s.mul(s.load(column), inverse), half),
                    s.splat_bits(self.quantizer.offset),
                );
                words = s.or(
                    words,
                    s.shl(s.and(code, s.splat_bits((1 << bits) - 1)), bit_of(bits, k)),
                );
                let relative = s.mul(s.load(column), unit);
                squares = s.add(squares, s.mul(relative, relative));
            }
            *line = s.to_bytes(words);
        }
        let mut loss = Loss::default();
        let sums = [
            s.to_floats(largest),
            s.to_floats(least),
            s.to_floats(squares),
        ];
        for lane in 0..LANES {
            let square = f64::from(sums[0][lane]).powi(2);
            loss += Loss {
                error: square * f64::from(sums[1][lane]),
                weights: square * f64::from(sums[2][lane]),
            };
        }
        loss
    }
}
