//! Activations in the forms that kernels read. A token is encoded once, into a record:
//!
//! ```text
//! record = head (64 bytes), values, loud list
//! ```
//!
//! Integer forms cannot carry a channel that is hundreds of times its neighbours. Such loud channels are zeroed in the
//! values and listed apart, as (column, f32), to be multiplied exactly.

use super::format::power_of_two;
use crate::pack::layout::STEP;
use crate::simd::{LANES, LINE, Simd};
use bytemuck::{Pod, Zeroable};

/// Columns that the word kernel sums in 32 bits.
pub(crate) const WORD_RUN: usize = 512;
/// The greatest length of such a run, in weights and in activations. By Cauchy-Schwarz their product fits an i32.
pub(crate) const WORD_NORM: f32 = 46_000.0;
/// The greatest single word.
pub(crate) const WORD_PEAK: f32 = 32_000.0;
/// The greatest byte of the upper of two planes. Sixteen products with it fit an i16.
pub(super) const UPPER_PLANE_PEAK: usize = 84;
/// [`Encoding::Lifted`] puts a token's largest value near 2 to this power.
pub(super) const LIFT: i32 = 48;

/// The form of a record's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    /// f32, as given.
    Floats,
    /// f32, scaled to suit a decoder whose results are shifted.
    Lifted,
    /// i16 with one scale.
    Words,
    /// For each step: 32 i8, then their scale and their scaled sum as f32.
    OnePlane,
    /// The same with two planes: a value is `128·upper + lower`.
    TwoPlanes,
    /// bf16, then what that rounding lost, also as bf16.
    Halves,
}

/// The start of a record.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Head {
    /// Multiplies every value. It is NaN if the token cannot be encoded.
    pub scale: f32,
    /// Entries in the loud list.
    pub loud: u32,
    /// Whether the second plane of [`Encoding::Halves`] is to be used.
    pub split: u32,
}

impl Head {
    #[inline(always)]
    pub fn of(record: &[u8]) -> Self {
        bytemuck::pod_read_unaligned(&record[..size_of::<Self>()])
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Loud {
    pub column: u32,
    pub value: f32,
}

impl Encoding {
    pub const ALL: [Self; 6] = [
        Self::Floats,
        Self::Lifted,
        Self::Words,
        Self::OnePlane,
        Self::TwoPlanes,
        Self::Halves,
    ];

    /// Bytes of values for each step.
    pub const fn step_bytes(self) -> usize {
        match self {
            Self::Floats | Self::Lifted | Self::Halves => 4 * STEP,
            Self::Words => 2 * STEP,
            Self::OnePlane => STEP + 8,
            Self::TwoPlanes => 2 * STEP + 8,
        }
    }

    fn lists_loud(self) -> bool {
        matches!(self, Self::Words | Self::OnePlane | Self::TwoPlanes)
    }

    /// Bytes of a record; [`Self::Floats`] has the most. The count of lines is odd, to spread tokens over cache sets.
    pub fn record_bytes(self, steps: usize) -> usize {
        let bytes = LINE + steps * (self.step_bytes() + if self.lists_loud() { STEP } else { 0 });
        (bytes.div_ceil(LINE) | 1) * LINE
    }

    #[inline(always)]
    pub(super) fn loud_list(self, record: &[u8], steps: usize) -> &[Loud] {
        let count = Head::of(record).loud as usize;
        bytemuck::cast_slice(
            &record[LINE + steps * self.step_bytes()..][..count * size_of::<Loud>()],
        )
    }

    /// Fills `record` from `values`, which is a whole number of steps and may be changed.
    ///
    /// `split` asks [`Self::Halves`] to keep what rounding loses.
    #[inline(always)]
    pub fn encode<S: Simd>(self, s: S, values: &mut [f32], split: bool, record: &mut [u8]) {
        let (front, rest) = record.split_at_mut(LINE);
        let (body, list) = rest.split_at_mut(values.len() / STEP * self.step_bytes());
        let mut head = Head {
            scale: 1.0,
            loud: 0,
            split: 0,
        };
        if self == Self::Floats {
            body.copy_from_slice(bytemuck::cast_slice(values));
        } else {
            let mut largest = peak(s, values);
            if !largest.is_finite() {
                values.fill(0.0);
                (head.scale, largest) = (f32::NAN, 0.0);
            }
            if self.lists_loud() {
                head.loud = take_loud(
                    s,
                    values,
                    largest,
                    bytemuck::cast_slice_mut(&mut list[..values.len()]),
                );
                largest = if head.loud > 0 {
                    peak(s, values)
                } else {
                    largest
                };
            }
            // Dividing by a power of two brings the peak near 1, exactly, so that nothing below can overflow.
            let exponent = ((largest.to_bits() >> 23) as i32 - 127).clamp(-126, 126);
            let (unit, scale) = (power_of_two(-exponent), power_of_two(exponent));
            let values = values.as_chunks().0;
            match self {
                Self::Floats => {}
                Self::Halves => head.split = halves(s, values, split, body).into(),
                Self::Lifted => head.scale *= lifted(s, values, unit, body) * scale,
                Self::Words => head.scale *= words(s, values, unit, largest * unit, body) * scale,
                Self::OnePlane => head.scale *= planes::<S, 1>(s, values, unit, body) * scale,
                Self::TwoPlanes => head.scale *= planes::<S, 2>(s, values, unit, body) * scale,
            }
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

/// Moves to `list` the channels that are at least 32 times the level below which seven eighths of them lie.
#[inline(always)]
fn take_loud<S: Simd>(s: S, values: &mut [f32], peak: f32, list: &mut [Loud]) -> u32 {
    const RATIO: f32 = 32.0;
    let vectors: &mut Vectors = values.as_chunks_mut().0;
    let mut threshold = peak;
    for _ in 0..24 {
        let (level, mut above) = (s.splat(threshold * (0.5 / RATIO)), 0);
        for vector in &*vectors {
            above += s.greater_i32(s.abs(s.load(vector)), level).count_ones() as usize;
        }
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
        let mut loud = s.greater_i32(s.abs(s.load(vector)), s.splat(threshold));
        while loud != 0 {
            let lane = loud.trailing_zeros() as usize;
            list[count] = Loud {
                column: (index * LANES + lane) as u32,
                value: std::mem::take(&mut vector[lane]),
            };
            (count, loud) = (count + 1, loud & (loud - 1));
        }
    }
    count as u32
}

// Each of the next three returns the factor that turns what it wrote back into `values · unit`, short of any constant
// that its kernel applies.

#[inline(always)]
fn lifted<S: Simd>(s: S, values: &Vectors, unit: f32, body: &mut [u8]) -> f32 {
    for (vector, to) in values.iter().zip(body.as_chunks_mut().0) {
        *to = s.to_bytes(s.mul(
            s.mul(s.load(vector), s.splat(unit)),
            s.splat(power_of_two(LIFT)),
        ));
    }
    1.0
}

#[inline(always)]
fn words<S: Simd>(s: S, values: &Vectors, unit: f32, peak: f32, body: &mut [u8]) -> f32 {
    let mut longest = 0.0f32;
    for run in values.chunks(WORD_RUN / LANES) {
        let mut squares = s.zero();
        for vector in run {
            let v = s.mul(s.load(vector), s.splat(unit));
            squares = s.mul_add(v, v, squares);
        }
        longest = longest.max(s.total(squares));
    }
    let scale = (longest.sqrt() / WORD_NORM)
        .max(peak / WORD_PEAK)
        .max(power_of_two(-60));
    for (vector, to) in values.iter().zip(body.as_chunks_mut().0) {
        *to = s.narrow_u16(
            s.i32_from_float(s.mul(s.mul(s.load(vector), s.splat(unit)), s.splat(1.0 / scale))),
        );
    }
    scale
}

#[inline(always)]
fn planes<S: Simd, const PLANES: usize>(s: S, values: &Vectors, unit: f32, body: &mut [u8]) -> f32 {
    let limit = if PLANES == 1 {
        127.0
    } else {
        128.0 * UPPER_PLANE_PEAK as f32
    };
    for (step, to) in values
        .as_chunks::<2>()
        .0
        .iter()
        .zip(body.chunks_exact_mut(PLANES * STEP + 8))
    {
        let pair = [
            s.mul(s.load(&step[0]), s.splat(unit)),
            s.mul(s.load(&step[1]), s.splat(unit)),
        ];
        let peak = s.to_floats(s.peak_i32(s.max_i32(s.abs(pair[0]), s.abs(pair[1]))))[0]
            .max(power_of_two(-60));
        let mut sum = s.zero();
        for half in 0..2 {
            let mut whole = s.i32_from_float(s.mul(pair[half], s.splat(limit / peak)));
            sum = s.add_i32(sum, whole);
            if PLANES == 2 {
                let upper = s.shr_i32(s.add_i32(whole, s.splat_bits(64)), 7);
                to[STEP + half * LANES..][..LANES]
                    .copy_from_slice(&s.narrow_u8(s.sub_i32(whole, s.shl(upper, 7))));
                whole = upper;
            }
            to[half * LANES..][..LANES].copy_from_slice(&s.narrow_u8(whole));
        }
        let scale = peak * (1.0 / limit);
        to[PLANES * STEP..].copy_from_slice(bytemuck::bytes_of(&[
            scale,
            scale * s.total(s.float_from_i32(sum)),
        ]));
    }
    1.0
}

/// Says whether the second plane is wanted and holds anything.
#[inline(always)]
fn halves<S: Simd>(s: S, values: &Vectors, split: bool, body: &mut [u8]) -> bool {
    let (upper, lower) = body.as_chunks_mut().0.split_at_mut(values.len());
    let mut lost = s.zero();
    for index in 0..values.len() {
        let value = s.load(&values[index]);
        let rounded = s.shr(s.round_bf16(value), 16);
        upper[index] = s.narrow_u16(rounded);
        if split {
            let rest = s.sub(value, s.shl(rounded, 16));
            lower[index] = s.narrow_u16(s.shr(rest, 16));
            lost = s.or(lost, s.abs(rest));
        }
    }
    s.greater_i32(lost, s.zero()) != 0
}
