//! Activations in the forms that kernels read. A token is encoded once, into a record:
//!
//! ```text
//! record = head (64 bytes), values, list of outliers
//! ```
//!
//! Integers cannot carry a channel that is hundreds of times its neighbours. Such outliers are
//! zeroed in the values and listed apart, to be multiplied in f32.

use crate::base::FloatSlice;
use crate::format::{ColumnOrder, STEP};
use crate::simd::math::power_of_two;
use crate::simd::{Isa, LANES, LINE, Routine, Simd, Widen, dispatch};
use bytemuck::{Pod, Zeroable};

/// Columns that the i16 kernel sums in 32 bits.
pub(super) const I16_RUN: usize = 512;
/// The greatest L2 norm of such a run, in weights and in activations. By Cauchy-Schwarz their
/// product fits an i32.
pub(super) const I16_NORM: f32 = 46_000.0;
/// The greatest single i16.
pub(super) const I16_PEAK: f32 = 32_000.0;
/// The greatest of the upper of two bytes. Its products with 16 codes of up to 24 fit an i16.
pub(super) const UPPER_BYTE_PEAK: usize = 84;
/// The upper of two bytes counts `2^UPPER_BYTE_SHIFT` times.
pub(super) const UPPER_BYTE_SHIFT: u32 = 7;
/// [`Encoding::Prescaled`] puts a token's largest value near 2 to this power.
pub(super) const PRESCALE_EXPONENT: i32 = 48;
/// After a group's bytes come its scale and its scaled sum, as f32.
pub(super) const GROUP_TAIL_BYTES: usize = 8;
/// Keeps the scale of a run of zeros from being zero.
const LEAST_SCALE: f32 = power_of_two(-60);

/// So few tokens are encoded sooner by the caller alone than across a barrier.
pub const TOKENS_PER_ENCODING_TASK: usize = 4;

/// The form of a record's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// f32, as given.
    F32,
    /// f32, scaled to suit a decoder whose results are shifted.
    Prescaled,
    /// i16 with one scale.
    I16,
    /// For each 32 columns: a byte for each, then their scale and their scaled sum.
    I8,
    /// The same with the upper bytes of all 32 and then the lower ones.
    I8x2,
    /// [`Self::I8`] for each 16 columns.
    I8By16,
    /// [`Self::I8x2`] for each 16 columns.
    I8x2By16,
    /// bf16 for all columns, then the residuals of that rounding, also as bf16.
    Bf16,
}

/// The start of a record.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Head {
    /// Multiplies every value. It is NaN if the token cannot be encoded.
    pub scale: f32,
    /// Entries in the list of outliers.
    pub outliers: u32,
    /// Not zero if the residuals of [`Encoding::Bf16`] are to be used.
    pub has_residuals: u32,
}

impl Head {
    #[inline(always)]
    pub fn of(record: &[u8]) -> Self {
        bytemuck::pod_read_unaligned(&record[..size_of::<Self>()])
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Outlier {
    pub column: u32,
    pub value: f32,
}

impl Encoding {
    pub const ALL: [Self; 8] = [
        Self::F32,
        Self::Prescaled,
        Self::I16,
        Self::I8,
        Self::I8x2,
        Self::I8By16,
        Self::I8x2By16,
        Self::Bf16,
    ];

    /// The encoding with one or two bytes for each value, in groups of 16 or 32 columns.
    pub(super) const fn bytes(per_value: usize, group: usize) -> Self {
        match (per_value, group) {
            (1, 16) => Self::I8By16,
            (_, 16) => Self::I8x2By16,
            (1, _) => Self::I8,
            _ => Self::I8x2,
        }
    }

    /// Its flag in a set of encodings.
    pub fn bit(self) -> u8 {
        1 << self as u8
    }

    /// Bytes of values for each step.
    pub(super) const fn step_bytes(self) -> usize {
        match self {
            Self::F32 | Self::Prescaled | Self::Bf16 => 4 * STEP,
            Self::I16 => 2 * STEP,
            Self::I8 => STEP + GROUP_TAIL_BYTES,
            Self::I8x2 => 2 * STEP + GROUP_TAIL_BYTES,
            Self::I8By16 => STEP + 2 * GROUP_TAIL_BYTES,
            Self::I8x2By16 => 2 * STEP + 2 * GROUP_TAIL_BYTES,
        }
    }

    fn lists_outliers(self) -> bool {
        !matches!(self, Self::F32 | Self::Prescaled | Self::Bf16)
    }

    /// Bytes of a record. [`Self::F32`] has the most.
    pub fn record_bytes(self, steps: usize) -> usize {
        // At most one channel in eight is an outlier, which takes eight bytes.
        let list_bytes = if self.lists_outliers() {
            steps * STEP
        } else {
            0
        };
        let lines = 1 + (steps * self.step_bytes() + list_bytes).div_ceil(LINE);
        // An odd count spreads the tokens of a tile over the sets of the cache.
        (lines | 1) * LINE
    }

    #[inline(always)]
    pub(super) fn outliers(self, record: &[u8], steps: usize) -> &[Outlier] {
        let list = &record[LINE + steps * self.step_bytes()..];
        let count = Head::of(record).outliers as usize;
        bytemuck::cast_slice(&list[..count * size_of::<Outlier>()])
    }
}

/// Room for one token as f32, before and after its columns are put in a matrix's order.
pub struct Staging<'a> {
    stored: &'a mut [f32],
    packed: &'a mut [f32],
}

impl<'a> Staging<'a> {
    /// Bytes for tokens of up to `steps`.
    pub fn bytes(steps: usize) -> usize {
        2 * steps * STEP * size_of::<f32>()
    }

    pub fn new(room: &'a mut [f32]) -> Self {
        let (stored, packed) = room.split_at_mut(room.len() / 2);
        Self { stored, packed }
    }

    /// A copy of `token` as f32, in `order`, and padded with zeros to `steps`.
    pub fn load(
        &mut self,
        isa: Isa,
        token: FloatSlice,
        order: Option<&ColumnOrder>,
        steps: usize,
    ) -> &mut [f32] {
        let packed = &mut self.packed[..steps * STEP];
        match order {
            None => dispatch(
                isa,
                Widen {
                    from: token,
                    to: packed,
                },
            ),
            Some(order) => {
                let to = &mut self.stored[..token.count().next_multiple_of(LANES)];
                dispatch(isa, Widen { from: token, to });
                order.gather(to, packed);
            }
        }
        packed
    }
}

/// Fills `record` from `values`, which is a whole number of steps and may be changed.
pub struct Encode<'a> {
    pub encoding: Encoding,
    pub values: &'a mut [f32],
    /// Asks [`Encoding::Bf16`] to keep what rounding loses.
    pub keep_residuals: bool,
    pub record: &'a mut [u8],
}

impl Routine for Encode<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self {
            encoding,
            values,
            keep_residuals,
            record,
        } = self;
        let (front, rest) = record.split_at_mut(LINE);
        let (body, list) = rest.split_at_mut(values.len() / STEP * encoding.step_bytes());
        let mut head = Head {
            scale: 1.0,
            outliers: 0,
            has_residuals: 0,
        };
        let mut largest = if encoding == Encoding::F32 {
            0.0
        } else {
            peak(s, values)
        };
        if !largest.is_finite() {
            values.fill(0.0);
            head.scale = f32::NAN;
            largest = 0.0;
        }
        if encoding.lists_outliers() {
            let list = bytemuck::cast_slice_mut(&mut list[..values.len()]);
            head.outliers = take_outliers(s, values, largest, list);
            if head.outliers > 0 {
                largest = peak(s, values);
            }
        }
        // Dividing by a power of two brings the peak near 1, exactly, so nothing below can
        // overflow.
        let exponent = ((largest.to_bits() >> 23) as i32 - 127).clamp(-126, 126);
        let unit = power_of_two(-exponent);
        let scale = power_of_two(exponent);
        let vectors = values.as_chunks().0;
        match encoding {
            Encoding::F32 => body.copy_from_slice(bytemuck::cast_slice(values)),
            Encoding::Bf16 => head.has_residuals = to_bf16(s, vectors, keep_residuals, body).into(),
            Encoding::Prescaled => prescale(s, vectors, unit, body),
            Encoding::I16 => head.scale *= to_i16(s, vectors, unit, largest * unit, body),
            Encoding::I8 => to_bytes::<S, 1, 2>(s, vectors, unit, body),
            Encoding::I8x2 => to_bytes::<S, 2, 2>(s, vectors, unit, body),
            Encoding::I8By16 => to_bytes::<S, 1, 1>(s, vectors, unit, body),
            Encoding::I8x2By16 => to_bytes::<S, 2, 1>(s, vectors, unit, body),
        }
        if !matches!(encoding, Encoding::F32 | Encoding::Bf16) {
            head.scale *= scale;
        }
        front[..size_of::<Head>()].copy_from_slice(bytemuck::bytes_of(&head));
    }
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
        // The list has room for one channel in eight.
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

/// Writes `values · unit · 2^PRESCALE_EXPONENT`. The two factors together could overflow.
#[inline(always)]
fn prescale<S: Simd>(s: S, values: &Vectors, unit: f32, body: &mut [u8]) {
    for (vector, to) in values.iter().zip(body.as_chunks_mut().0) {
        let near_one = s.mul(s.load(vector), s.splat(unit));
        *to = s.to_bytes(s.mul(near_one, s.splat(power_of_two(PRESCALE_EXPONENT))));
    }
}

/// Writes `values · unit`, whose largest is `peak`, as multiples of the scale that it returns.
#[inline(always)]
fn to_i16<S: Simd>(s: S, values: &Vectors, unit: f32, peak: f32, body: &mut [u8]) -> f32 {
    let mut most_squares = 0.0f32;
    for run in values.chunks(I16_RUN / LANES) {
        let mut squares = s.zero();
        for vector in run {
            let value = s.mul(s.load(vector), s.splat(unit));
            squares = s.mul_add(value, value, squares);
        }
        most_squares = most_squares.max(s.total(squares));
    }
    let by_norm = most_squares.sqrt() / I16_NORM;
    let scale = by_norm.max(peak / I16_PEAK).max(LEAST_SCALE);
    for (vector, to) in values.iter().zip(body.as_chunks_mut().0) {
        let value = s.mul(s.load(vector), s.splat(unit));
        *to = s.narrow_u16(s.i32_from_float(s.mul(value, s.splat(1.0 / scale))));
    }
    scale
}

/// Writes `values · unit` with `BYTES` bytes for each, in groups of `VECTORS` vectors.
#[inline(always)]
fn to_bytes<S: Simd, const BYTES: usize, const VECTORS: usize>(
    s: S,
    values: &Vectors,
    unit: f32,
    body: &mut [u8],
) {
    let limit = match BYTES {
        1 => 127.0,
        _ => (UPPER_BYTE_PEAK << UPPER_BYTE_SHIFT) as f32,
    };
    let columns = VECTORS * LANES;
    let groups = values.as_chunks::<VECTORS>().0;
    for (group, to) in groups
        .iter()
        .zip(body.chunks_exact_mut(BYTES * columns + GROUP_TAIL_BYTES))
    {
        let mut scaled = [s.zero(); VECTORS];
        let mut peak = s.zero();
        for index in 0..VECTORS {
            scaled[index] = s.mul(s.load(&group[index]), s.splat(unit));
            let size = s.abs(scaled[index]);
            peak = if index == 0 {
                size
            } else {
                s.max_i32(peak, size)
            };
        }
        let peak = s.to_floats(s.peak_i32(peak))[0].max(LEAST_SCALE);
        let mut sum = s.zero();
        for index in 0..VECTORS {
            let mut whole = s.i32_from_float(s.mul(scaled[index], s.splat(limit / peak)));
            sum = s.add_i32(sum, whole);
            if BYTES == 2 {
                // Rounding the upper byte to nearest leaves the lower one within ±64.
                let half = s.splat_bits(1 << (UPPER_BYTE_SHIFT - 1));
                let upper = s.shr_i32(s.add_i32(whole, half), UPPER_BYTE_SHIFT);
                let lower = s.sub_i32(whole, s.shl(upper, UPPER_BYTE_SHIFT));
                to[columns + index * LANES..][..LANES].copy_from_slice(&s.narrow_u8(lower));
                whole = upper;
            }
            to[index * LANES..][..LANES].copy_from_slice(&s.narrow_u8(whole));
        }
        let scale = peak * (1.0 / limit);
        let tail = [scale, scale * s.total(s.float_from_i32(sum))];
        to[BYTES * columns..].copy_from_slice(bytemuck::bytes_of(&tail));
    }
}

/// Says whether residuals were wanted, and any is not zero.
#[inline(always)]
fn to_bf16<S: Simd>(s: S, values: &Vectors, keep_residuals: bool, body: &mut [u8]) -> bool {
    let (nearest, residuals) = body.as_chunks_mut().0.split_at_mut(values.len());
    let mut any_residual = s.zero();
    for index in 0..values.len() {
        let value = s.load(&values[index]);
        let rounded = s.shr(s.round_bf16(value), 16);
        nearest[index] = s.narrow_u16(rounded);
        if keep_residuals {
            let residual = s.sub(value, s.shl(rounded, 16));
            residuals[index] = s.narrow_u16(s.shr(residual, 16));
            any_residual = s.or(any_residual, s.abs(residual));
        }
    }
    s.greater_i32(any_residual, s.zero()) != 0
}
