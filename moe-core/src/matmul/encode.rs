//! Encodes a token in the form that a kernel reads.

use super::encoding::{
    Encoding, GROUP_TAIL_BYTES, Head, I16_NORM, I16_PEAK, I16_RUN, Outlier, PRESCALE_EXPONENT,
    Residuals, UPPER_BYTE_PEAK, UPPER_BYTE_SHIFT,
};
use crate::base::FloatSlice;
use crate::format::{ColumnOrder, K_TILE};
use crate::simd::math::power_of_two;
use crate::simd::{Isa, LANES, LINE, Simd, dispatch, to_f32};
use bytemuck::Zeroable;

/// [`Encoding::F32`] scales a token down if its peak is above this, since kernels sum its products
/// with whole codes before they apply the weights' scales.
const LARGEST_F32: f32 = power_of_two(96);
/// Keeps the scale of a run of zeros from being zero.
const LEAST_SCALE: f32 = power_of_two(-60);

/// The caller encodes up to so many tokens alone, which is faster than a barrier.
pub const TOKENS_PER_ENCODING_TASK: usize = 4;

/// Room for one token as f32, before and after its columns are put in a matrix's order.
pub struct Staging<'a> {
    stored: &'a mut [f32],
    packed: &'a mut [f32],
}

impl<'a> Staging<'a> {
    /// Bytes for tokens of up to `k_tiles`.
    pub fn bytes(k_tiles: usize) -> usize {
        2 * k_tiles * K_TILE * size_of::<f32>()
    }

    pub fn new(buffer: &'a mut [f32]) -> Self {
        let (stored, packed) = buffer.split_at_mut(buffer.len() / 2);
        Self { stored, packed }
    }

    /// A copy of `token` as f32, in `order`, and padded with zeros to `k_tiles`.
    pub fn load(
        &mut self,
        isa: Isa,
        token: FloatSlice,
        order: Option<&ColumnOrder>,
        k_tiles: usize,
    ) -> &mut [f32] {
        let packed = &mut self.packed[..k_tiles * K_TILE];
        match order {
            None => to_f32(isa, token, packed),
            Some(order) => {
                let to = &mut self.stored[..token.count().next_multiple_of(LANES)];
                to_f32(isa, token, to);
                order.gather(to, packed);
            }
        }
        packed
    }
}

/// Fills `encoded` from `values`, which is a whole number of K tiles and may be changed.
pub fn encode(
    isa: Isa,
    encoding: Encoding,
    residuals: Residuals,
    values: &mut [f32],
    encoded: &mut [u8],
) {
    dispatch!(isa, |s| {
        let (front, rest) = encoded.split_at_mut(LINE);
        let k_tiles = values.len() / K_TILE;
        let (body, rest) = rest.split_at_mut(k_tiles * encoding.k_tile_bytes());
        let (k_tile_scales, list) = rest.split_at_mut(encoding.k_tile_scale_bytes(k_tiles));
        let mut head = Head {
            scale: 1.0,
            peak: peak(s, values),
            ..Head::zeroed()
        };
        // In f32, NaN and infinity make their own way to the output.
        if !head.peak.is_finite() && encoding != Encoding::F32 {
            values.fill(0.0);
            head.scale = f32::NAN;
            head.peak = 0.0;
        }
        if encoding.lists_outliers() {
            let list = bytemuck::cast_slice_mut(&mut list[..values.len()]);
            head.outliers = take_outliers(s, values, head.peak, list);
            if head.outliers > 0 {
                head.peak = peak(s, values);
            }
        }
        // Values are divided by a power of two, which is exact.
        let exponent = match encoding {
            Encoding::F32 if head.peak > LARGEST_F32 => 32,
            Encoding::F32 | Encoding::Bf16 => 0,
            // With the peak near 1, nothing below can overflow.
            _ => ((head.peak.to_bits() >> 23) as i32 - 127).clamp(-126, 126),
        };
        head.scale *= power_of_two(exponent);
        let mut to = Writer {
            values: values.as_chunks().0,
            unit: power_of_two(-exponent),
            head: &mut head,
            body,
            k_tile_scales: bytemuck::cast_slice_mut(k_tile_scales),
        };
        match encoding {
            Encoding::F32 => to.f32(s, 1.0),
            Encoding::Prescaled => to.f32(s, power_of_two(PRESCALE_EXPONENT)),
            Encoding::Bf16 => to.bf16(s, residuals),
            Encoding::I16 => to.i16(s),
            Encoding::I8 => to.bytes::<_, 1, 2, false>(s),
            Encoding::I8x2 => to.bytes::<_, 2, 2, false>(s),
            Encoding::I8By16 => to.bytes::<_, 1, 1, false>(s),
            Encoding::I8x2By16 => to.bytes::<_, 2, 1, false>(s),
            Encoding::I8InPairs => to.bytes::<_, 1, 2, true>(s),
            Encoding::I8x2InPairs => to.bytes::<_, 2, 2, true>(s),
            Encoding::I8By16InPairs => to.bytes::<_, 1, 1, true>(s),
            Encoding::I8By64 => to.bytes::<_, 1, 4, false>(s),
        }
        front[..size_of::<Head>()].copy_from_slice(bytemuck::bytes_of(&head));
    })
}

type Vectors = [[f32; LANES]];

/// The largest magnitude. Comparing bits makes NaN the largest of all.
#[inline(always)]
fn peak<S: Simd>(s: S, values: &[f32]) -> f32 {
    let mut peak = s.zero();
    for vector in values.as_chunks().0 {
        peak = s.max_i32(peak, s.abs(s.load(vector)));
    }
    s.to_floats(s.peak_i32(peak))[0]
}

/// Moves to `list` the channels that are at least 32 times the level below which seven eighths of
/// them lie, and returns their count.
#[inline(always)]
fn take_outliers<S: Simd>(s: S, values: &mut [f32], peak: f32, list: &mut [Outlier]) -> u32 {
    const RATIO: f32 = 32.0;
    let vectors: &mut Vectors = values.as_chunks_mut().0;
    // The threshold is halved for as long as the rule would hold after that. A channel 2^24 times
    // smaller than the peak no longer counts in an f32 sum.
    let mut threshold = peak;
    for _ in 0..24 {
        let level = s.splat(threshold * (0.5 / RATIO));
        let mut above = 0;
        for vector in &*vectors {
            above += s.greater_i32(s.abs(s.load(vector)), level).count_ones() as usize;
        }
        // The list has space for one channel in eight.
        if above > list.len() || above == 0 {
            break;
        }
        threshold *= 0.5;
    }
    if threshold == peak {
        return 0;
    }
    let mut count = 0;
    for (index, vector) in vectors.iter_mut().enumerate() {
        let mut lanes = s.greater_i32(s.abs(s.load(vector)), s.splat(threshold));
        while lanes != 0 {
            let lane = lanes.trailing_zeros() as usize;
            list[count] = Outlier {
                column: (index * LANES + lane) as u32,
                value: std::mem::take(&mut vector[lane]),
            };
            count += 1;
            lanes &= !(1 << lane);
        }
    }
    count as u32
}

/// Sums of rounding errors. Those of small values weigh most, for their size, and are kept apart so
/// that the others cannot hide them.
struct ErrorSums<S: Simd> {
    of_all: S::V,
    of_small: S::V,
}

impl<S: Simd> ErrorSums<S> {
    #[inline(always)]
    fn new(s: S) -> Self {
        Self {
            of_all: s.zero(),
            of_small: s.zero(),
        }
    }

    /// Adds the `errors` of rounding to some `whole` numbers, as floats.
    #[inline(always)]
    fn add(&mut self, s: S, errors: S::V, whole: S::V) {
        const SMALL: f32 = 8.0;
        let of_small = s.select_greater_i32(s.abs(whole), s.splat(SMALL), s.zero(), errors);
        self.of_all = s.add(self.of_all, errors);
        self.of_small = s.add(self.of_small, of_small);
    }

    #[inline(always)]
    fn size(&self, s: S) -> f32 {
        let of_small = s.total(self.of_small);
        of_small.abs() + (s.total(self.of_all) - of_small).abs()
    }
}

/// Writes `values · unit` to the body of an encoded token, and completes its head.
struct Writer<'a> {
    values: &'a Vectors,
    unit: f32,
    head: &'a mut Head,
    body: &'a mut [u8],
    k_tile_scales: &'a mut [f32],
}

impl Writer<'_> {
    /// `factor` comes after the unit. The two together could overflow.
    #[inline(always)]
    fn f32<S: Simd>(&mut self, s: S, factor: f32) {
        for (vector, to) in self.values.iter().zip(self.body.as_chunks_mut().0) {
            let scaled = s.mul(s.load(vector), s.splat(self.unit));
            *to = s.to_bytes(s.mul(scaled, s.splat(factor)));
        }
    }

    #[inline(always)]
    fn i16<S: Simd>(&mut self, s: S) {
        let unit = s.splat(self.unit);
        let mut most_squares = 0.0f32;
        let mut all_squares = 0.0;
        let mut sum = s.zero();
        for run in self.values.chunks(I16_RUN / LANES) {
            let mut squares = s.zero();
            for vector in run {
                let value = s.mul(s.load(vector), unit);
                squares = s.mul_add(value, value, squares);
                sum = s.add(sum, value);
            }
            let squares = s.total(squares);
            most_squares = most_squares.max(squares);
            all_squares += squares;
        }
        let by_norm = most_squares.sqrt() / I16_NORM;
        let by_peak = self.head.peak * self.unit / I16_PEAK;
        let scale = by_norm.max(by_peak).max(LEAST_SCALE);
        let mut error_sum = ErrorSums::new(s);
        for (vector, to) in self.values.iter().zip(self.body.as_chunks_mut().0) {
            let value = s.mul(s.mul(s.load(vector), unit), s.splat(1.0 / scale));
            let whole = s.i32_from_float(value);
            *to = s.narrow_u16(whole);
            let rounded = s.float_from_i32(whole);
            error_sum.add(s, s.sub(value, rounded), rounded);
        }
        self.head.i16_norm = self.head.scale * all_squares.sqrt();
        self.head.i16_sum = self.head.scale * s.total(sum).abs();
        self.head.scale *= scale;
        self.head.error_sum = self.head.scale * error_sum.size(s);
    }

    /// `BYTES` bytes for each value, in groups of `VECTORS` vectors. See [`Encoding::I8InPairs`].
    #[inline(always)]
    fn bytes<S: Simd, const BYTES: usize, const VECTORS: usize, const IN_PAIRS: bool>(
        &mut self,
        s: S,
    ) {
        let limit = match BYTES {
            1 => 127.0,
            _ => (UPPER_BYTE_PEAK << UPPER_BYTE_SHIFT) as f32,
        };
        let columns = VECTORS * LANES;
        // Tiles take the scale from the list of K tiles, and need no sum. Their last group may be short.
        let is_for_tiles = columns > K_TILE;
        let tail_bytes = if is_for_tiles { 0 } else { GROUP_TAIL_BYTES };
        let groups = self.values.chunks(VECTORS);
        let places = self.body.chunks_mut(BYTES * columns + tail_bytes);
        let mut error_sum = ErrorSums::new(s);
        // The sum of the magnitudes, and what rounding has taken off them.
        let mut sizes = s.zero();
        let mut lost = s.zero();
        self.k_tile_scales.fill(0.0);
        for (group_index, (group, to)) in groups.zip(places).enumerate() {
            let is_past_end = |index: usize| is_for_tiles && index >= group.len();
            let mut scaled = [s.zero(); VECTORS];
            let mut peak = s.zero();
            for index in 0..VECTORS {
                if is_past_end(index) {
                    break;
                }
                scaled[index] = s.mul(s.load(&group[index]), s.splat(self.unit));
                let mut size = s.abs(scaled[index]);
                if IN_PAIRS {
                    let of_pair = s.add(scaled[index], s.swap(scaled[index], 1));
                    size = s.max_i32(size, s.abs(of_pair));
                }
                peak = if index == 0 {
                    size
                } else {
                    s.max_i32(peak, size)
                };
            }
            let peak = s.to_floats(s.peak_i32(peak))[0].max(LEAST_SCALE);
            let scale = peak * (1.0 / limit);
            let mut sum = s.zero();
            for index in 0..VECTORS {
                if is_past_end(index) {
                    break;
                }
                let mut whole = s.i32_from_float(s.mul(scaled[index], s.splat(limit / peak)));
                sum = s.add_i32(sum, whole);
                let rounded = s.float_from_i32(whole);
                let error = s.mul_add(rounded, s.splat(-scale), scaled[index]);
                error_sum.add(s, error, rounded);
                if BYTES == 1 {
                    let sign = s.and(scaled[index], s.splat(-0.0));
                    sizes = s.add(sizes, s.xor(scaled[index], sign));
                    lost = s.add(lost, s.xor(error, sign));
                } else {
                    // Rounding the upper byte to nearest leaves the lower one within ±64.
                    let half = s.splat_bits(1 << (UPPER_BYTE_SHIFT - 1));
                    let upper = s.shr_i32(s.add_i32(whole, half), UPPER_BYTE_SHIFT);
                    let lower = s.sub_i32(whole, s.shl(upper, UPPER_BYTE_SHIFT));
                    to[columns + index * LANES..][..LANES].copy_from_slice(&s.narrow_u8(lower));
                    whole = upper;
                }
                to[index * LANES..][..LANES].copy_from_slice(&s.narrow_u8(whole));
            }
            let first_k_tile = group_index * columns / K_TILE;
            if is_for_tiles {
                self.k_tile_scales[first_k_tile..][..group.len() * LANES / K_TILE].fill(scale);
                continue;
            }
            let tail = [scale, scale * s.total(s.float_from_i32(sum))];
            to[BYTES * columns..].copy_from_slice(bytemuck::bytes_of(&tail));
            let of_k_tile = &mut self.k_tile_scales[first_k_tile];
            *of_k_tile = if columns == K_TILE {
                scale
            } else {
                scale.max(*of_k_tile)
            };
        }
        self.head.error_sum = self.head.scale * error_sum.size(s);
        if BYTES == 1 {
            self.head.magnitude_error = s.total(lost).abs() / s.total(sizes).max(LEAST_SCALE);
        }
    }

    #[inline(always)]
    fn bf16<S: Simd>(&mut self, s: S, use_of_residuals: Residuals) {
        let (nearest, residuals) = self.body.as_chunks_mut().0.split_at_mut(self.values.len());
        let mut any_residual = s.zero();
        let mut error_sum = s.zero();
        for (index, vector) in self.values.iter().enumerate() {
            let value = s.load(vector);
            let rounded = s.shr(s.round_bf16(value), 16);
            nearest[index] = s.narrow_u16(rounded);
            let residual = s.sub(value, s.shl(rounded, 16));
            residuals[index] = s.narrow_u16(s.shr(s.round_bf16(residual), 16));
            any_residual = s.or(any_residual, s.abs(residual));
            error_sum = s.add(error_sum, residual);
        }
        self.head.error_sum = s.total(error_sum).abs();
        let is_rounded = s.greater_i32(any_residual, s.zero()) != 0;
        self.head.is_rounded = is_rounded.into();
        self.head.residuals = u32::from(is_rounded) * use_of_residuals as u32;
    }
}
