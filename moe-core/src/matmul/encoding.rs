//! Activations in the forms that kernels read. An *encoded token* is one token in such a form:
//!
//! ```text
//! encoded token = head (64 bytes), values, the scale of each K tile if in bytes, list of outliers
//! ```
//!
//! Integers cannot carry a channel that is hundreds of times its neighbours. Such outliers are
//! zeroed in the values and listed apart, to be multiplied in f32.

use crate::format::K_TILE;
use crate::simd::math::power_of_two;
use crate::simd::{LANES, LINE};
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
/// The greatest sum of two bytes in an encoding that limits pairs. Their products with any two unsigned
/// bytes then fit an i16.
pub(super) const LARGEST_PAIR: usize = 128;
/// The upper of two bytes counts `2^UPPER_BYTE_SHIFT` times.
pub(super) const UPPER_BYTE_SHIFT: u32 = 7;
/// [`Encoding::Prescaled`] puts a token's largest value near 2 to this power.
pub(super) const PRESCALE_EXPONENT: i32 = 48;
/// After a group's bytes come its scale and its scaled sum, as f32.
pub(super) const GROUP_TAIL_BYTES: usize = 8;

/// The form of an encoded token's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// f32, as given unless it is huge.
    F32,
    /// f32, scaled to suit a decoder whose results are shifted.
    Prescaled,
    /// i16 with one scale.
    I16,
    /// For each 32 columns: a byte for each, then their scale and their scaled sum.
    I8,
    /// Like [`Self::I8`], but with two bytes for each column: the upper bytes of all 32, and then the lower ones.
    I8x2,
    /// [`Self::I8`] for each 16 columns.
    I8By16,
    /// [`Self::I8x2`] for each 16 columns.
    I8x2By16,
    /// [`Self::I8`] with a scale that also keeps the sum of each even byte and the next within
    /// [`LARGEST_PAIR`].
    I8InPairs,
    /// [`Self::I8x2`] with such a scale.
    I8x2InPairs,
    /// [`Self::I8By16`] with such a scale.
    I8By16InPairs,
    /// A byte for each column, as rows of tiles. Each two K tiles share a scale.
    I8By64,
    /// bf16 for all columns, then the residuals of that rounding, also as bf16.
    Bf16,
}

/// Whether a second product adds what rounding to bf16 has taken off a token's values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Residuals {
    #[default]
    Dropped,
    /// Weights that fit a bf16 are exact, so with those `fast` can afford to drop the residuals.
    RestoredIfWeightsAreRounded,
    Restored,
}

/// The start of an encoded token.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Head {
    /// Multiplies every value. It is NaN if the token cannot be encoded.
    pub scale: f32,
    /// Entries in the list of outliers.
    pub outliers: u32,
    /// The [`Residuals`] of [`Encoding::Bf16`], as a number. It is zero if no value has one.
    pub residuals: u32,
    /// Not zero if any value of [`Encoding::Bf16`] has a residual, used or not.
    pub is_rounded: u32,
    /// `P`: the largest magnitude, outliers apart.
    pub peak: f32,
    /// The L2 norm of the values of [`Encoding::I16`], and the size of their sum.
    pub i16_norm: f32,
    pub i16_sum: f32,
    /// `E`: the size of the sum of the values' rounding errors. It is large if most have one sign.
    pub error_sum: f32,
    /// `μ`: the share by which rounding to single bytes has changed the sum of the magnitudes. Unlike
    /// the rest of the error, it does not average out over weights of matching signs.
    pub magnitude_error: f32,
}

impl Head {
    /// Whether a kernel on tiles multiplies by the residuals. The one on vectors never does.
    #[inline(always)]
    pub fn restores_residuals(&self, fits_bf16: bool) -> bool {
        self.residuals == Residuals::Restored as u32 || self.residuals != 0 && !fits_bf16
    }

    #[inline(always)]
    pub fn of(encoded: &[u8]) -> Self {
        bytemuck::pod_read_unaligned(&encoded[..size_of::<Self>()])
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Outlier {
    pub column: u32,
    pub value: f32,
}

impl Encoding {
    pub const ALL: [Self; 12] = [
        Self::F32,
        Self::Prescaled,
        Self::I16,
        Self::I8,
        Self::I8x2,
        Self::I8By16,
        Self::I8x2By16,
        Self::I8InPairs,
        Self::I8x2InPairs,
        Self::I8By16InPairs,
        Self::I8By64,
        Self::Bf16,
    ];

    /// The encoding with one or two bytes for each value, in groups of 16 or 32 columns.
    pub(super) const fn bytes(per_value: usize, group: usize, in_pairs: bool) -> Self {
        match (per_value, group, in_pairs) {
            (1, 32, false) => Self::I8,
            (2, 32, false) => Self::I8x2,
            (1, 16, false) => Self::I8By16,
            (2, 16, false) => Self::I8x2By16,
            (1, 32, true) => Self::I8InPairs,
            (2, 32, true) => Self::I8x2InPairs,
            (1, 16, true) => Self::I8By16InPairs,
            _ => panic!("there is no such encoding"),
        }
    }

    /// Whether the encoding's scales also limit the sums of pairs.
    #[cfg(any(test, feature = "selftest"))]
    pub(crate) const fn is_in_pairs(self) -> bool {
        matches!(
            self,
            Self::I8InPairs | Self::I8x2InPairs | Self::I8By16InPairs
        )
    }

    /// The encoding's flag in a set of encodings.
    pub fn bit(self) -> u16 {
        1 << self as u16
    }

    /// Bytes of values for each K tile.
    pub(super) const fn k_tile_bytes(self) -> usize {
        match self {
            Self::F32 | Self::Prescaled | Self::Bf16 => 4 * K_TILE,
            Self::I16 => 2 * K_TILE,
            Self::I8By64 => K_TILE,
            Self::I8 | Self::I8InPairs => K_TILE + GROUP_TAIL_BYTES,
            Self::I8x2 | Self::I8x2InPairs => 2 * K_TILE + GROUP_TAIL_BYTES,
            Self::I8By16 | Self::I8By16InPairs => K_TILE + 2 * GROUP_TAIL_BYTES,
            Self::I8x2By16 => 2 * K_TILE + 2 * GROUP_TAIL_BYTES,
        }
    }

    /// Where in an encoded token the values of a K tile start.
    #[inline]
    pub(super) fn values_at(self, k_tile: usize) -> usize {
        match self {
            // All residuals come after all values.
            Self::Bf16 => LINE + k_tile * 2 * K_TILE,
            _ => LINE + k_tile * self.k_tile_bytes(),
        }
    }

    pub(super) fn lists_outliers(self) -> bool {
        !matches!(self, Self::F32 | Self::Prescaled | Self::Bf16)
    }

    /// Bytes of the list with each K tile's largest scale, which is padded to whole vectors.
    #[inline(always)]
    pub(super) fn k_tile_scale_bytes(self, k_tiles: usize) -> usize {
        match self.lists_outliers() && self != Self::I16 {
            true => k_tiles.div_ceil(LANES) * LINE,
            false => 0,
        }
    }

    /// Bytes of an encoded token.
    pub fn encoded_bytes(self, k_tiles: usize) -> usize {
        // At most one channel in eight is an outlier, which takes eight bytes.
        let list_bytes = if self.lists_outliers() {
            k_tiles * K_TILE
        } else {
            0
        };
        let body_bytes = k_tiles * self.k_tile_bytes() + self.k_tile_scale_bytes(k_tiles);
        Self::pitch(LINE + body_bytes + list_bytes)
    }

    /// Bytes that hold an encoded token in any encoding.
    pub fn most_encoded_bytes(k_tiles: usize) -> usize {
        let all = Self::ALL.map(|encoding| encoding.encoded_bytes(k_tiles));
        all.into_iter().fold(0, usize::max)
    }

    /// The distance between encoded tokens of `bytes`. An odd count of lines spreads the tokens of a tile
    /// over the sets of the cache.
    pub fn pitch(bytes: usize) -> usize {
        (bytes.div_ceil(LINE) | 1) * LINE
    }

    #[inline(always)]
    pub(super) fn k_tile_scales(self, encoded: &[u8], k_tiles: usize) -> &[[f32; LANES]] {
        let start = LINE + k_tiles * self.k_tile_bytes();
        bytemuck::cast_slice(&encoded[start..][..self.k_tile_scale_bytes(k_tiles)])
    }

    #[inline(always)]
    pub(super) fn outliers(self, encoded: &[u8], k_tiles: usize) -> &[Outlier] {
        let list =
            &encoded[LINE + k_tiles * self.k_tile_bytes() + self.k_tile_scale_bytes(k_tiles)..];
        let count = Head::of(encoded).outliers as usize;
        bytemuck::cast_slice(&list[..count * size_of::<Outlier>()])
    }

    /// Writes what one `k_tile` of an encoded token of `k_tiles` stands for, outliers apart.
    #[inline(always)]
    pub(super) fn decode(
        self,
        encoded: &[u8],
        k_tiles: usize,
        k_tile: usize,
        to: &mut [f32; K_TILE],
    ) {
        let head = Head::of(encoded);
        let body = &encoded[LINE..];
        let bytes = &body[k_tile * self.k_tile_bytes()..][..self.k_tile_bytes()];
        match self {
            Self::F32 => *to = bytemuck::pod_read_unaligned(bytes),
            Self::Prescaled => {
                let values: [f32; K_TILE] = bytemuck::pod_read_unaligned(bytes);
                for column in 0..K_TILE {
                    to[column] = values[column] * power_of_two(-PRESCALE_EXPONENT);
                }
            }
            Self::I16 => {
                let values: [i16; K_TILE] = bytemuck::pod_read_unaligned(bytes);
                for column in 0..K_TILE {
                    to[column] = values[column].into();
                }
            }
            Self::I8 | Self::I8InPairs => from_bytes::<1, 32>(bytes, to),
            Self::I8x2 | Self::I8x2InPairs => from_bytes::<2, 32>(bytes, to),
            Self::I8By16 | Self::I8By16InPairs => from_bytes::<1, 16>(bytes, to),
            Self::I8x2By16 => from_bytes::<2, 16>(bytes, to),
            Self::I8By64 => {
                let scale = self.k_tile_scales(encoded, k_tiles).as_flattened()[k_tile];
                for column in 0..K_TILE {
                    to[column] = f32::from(bytes[column] as i8) * scale;
                }
            }
            Self::Bf16 => {
                to.fill(0.0);
                for plane in 0..1 + usize::from(head.residuals != 0) {
                    let line = &body[(plane * k_tiles + k_tile) * LINE..][..LINE];
                    let values: [u16; K_TILE] = bytemuck::pod_read_unaligned(line);
                    for column in 0..K_TILE {
                        to[column] += f32::from_bits(u32::from(values[column]) << 16);
                    }
                }
            }
        }
        for value in to {
            *value *= head.scale;
        }
    }
}

/// The values of a K tile with `BYTES` bytes for each, in groups of `COLUMNS`.
#[inline(always)]
fn from_bytes<const BYTES: usize, const COLUMNS: usize>(k_tile: &[u8], to: &mut [f32; K_TILE]) {
    let groups = k_tile.chunks_exact(BYTES * COLUMNS + GROUP_TAIL_BYTES);
    for (group, to) in groups.zip(to.as_chunks_mut::<COLUMNS>().0) {
        let scale: f32 = bytemuck::pod_read_unaligned(&group[BYTES * COLUMNS..][..4]);
        for column in 0..COLUMNS {
            let mut whole = i32::from(group[column] as i8);
            if BYTES == 2 {
                whole = (whole << UPPER_BYTE_SHIFT) + i32::from(group[COLUMNS + column] as i8);
            }
            to[column] = whole as f32 * scale;
        }
    }
}
