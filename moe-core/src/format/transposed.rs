//! How a format's stored blocks are read where they lie, 16 rows at a time.

use super::{BlockFormat, ByteFormat, Group};
use crate::simd::{Simd, ZERO_BYTE};

/// Stored blocks that kernels can multiply in place. They transpose some bytes of a panel's rows, and
/// decode those as they would a packed panel.
pub trait InPlaceFormat: BlockFormat<Packed: ByteFormat> {
    /// The middle one of the codes that [`Self::decode`] gives: from 2 to 128, and at least half of the
    /// largest. In a format without minimums it is the code of zero.
    const MIDDLE_CODE: u8;

    /// Its length is a power of two, unless there are no look-ups.
    const CODEBOOK: &[u32];
    /// The entries of the codebook that a step has, up to eight.
    const LOOKUPS: usize;

    /// The indices of those entries in one `step` of a block. It must be `#[inline(always)]`.
    fn indices<S: Simd>(s: S, block: Transposed<S>, step: usize) -> [S::V; 8];

    /// That step, given its `entries`. It must be `#[inline(always)]`.
    fn decode<S: Simd>(s: S, block: Transposed<S>, step: usize, entries: &[S::V])
    -> DecodedStep<S>;
}

/// What [`Format::group`](super::Format::group) and [`ByteFormat::unsigned`] give for a step.
pub struct DecodedStep<S: Simd> {
    /// The second is read only if groups have 16 columns.
    pub groups: [Group<S>; 2],
    /// The codes.
    pub quads: [S::V; 8],
}

/// A stored block of each of a panel's 16 rows.
#[derive(Clone, Copy)]
pub struct Transposed<'a, S: Simd> {
    /// Vector `i` has word `i` of each row.
    pub(crate) words: &'a [S::V],
    /// The same, at an address that the compiler does not know to be the same in each step. A word is
    /// better loaded anew than kept in a register for a later step, which spills.
    pub(crate) fresh_words: &'a [S::V],
    /// The byte of those words at which the block starts.
    pub(crate) start: usize,
}

impl<S: Simd> Transposed<'_, S> {
    /// The bits `mask << from` of each row's block, moved to `mask << to` of the row's lane.
    ///
    /// Kernels make all arguments constant, which leaves a shift and a mask for most fields.
    #[inline(always)]
    pub fn bits(self, s: S, from: usize, mask: u32, to: u32) -> S::V {
        let (word, low) = self.word_with(s, from, u32::BITS - mask.leading_zeros());
        let (right, left) = (low.saturating_sub(to), to.saturating_sub(low));
        let mask = mask << to;
        s.leaf(
            #[inline(always)]
            move || s.and(s.shl(s.shr(word, right), left), s.splat_bits(mask)),
        )
    }

    /// Each of the `count` bits from `from` on, which are at most four, as bit `to` of a byte of its own.
    #[inline(always)]
    pub fn spread(self, s: S, from: usize, count: u32, to: u32) -> S::V {
        let (word, low) = self.word_with(s, from, count);
        // Each byte gets a copy of the byte that has its bit, and then tests that bit. These are the numbers of
        // the four bits, a byte for each.
        let places = low * 0x0101_0101 + 0x0302_0100;
        let unused = (u64::MAX << (8 * count)) as u32;
        let sources =
            (places >> 3 & 0x0303_0303 | unused & u32::from_le_bytes([ZERO_BYTE; 4])).to_le_bytes();
        let bits = u32::from_le_bytes([
            1 << (low % 8),
            1 << ((low + 1) % 8),
            1 << ((low + 2) % 8),
            1 << ((low + 3) % 8),
        ]);
        s.leaf(
            #[inline(always)]
            move || s.flag_bytes(s.pick_bytes(word, sources), bits, 1 << to),
        )
    }

    /// 32 bits of each row that include the `count` from `from` on, and the place of the first of those.
    #[inline(always)]
    fn word_with(self, s: S, from: usize, count: u32) -> (S::V, u32) {
        let from = 8 * self.start + from;
        let (index, low) = (from / 32, (from % 32) as u32);
        // A block's f16 scales are worth keeping, since they take long to convert.
        let words = if count == 16 {
            self.words
        } else {
            self.fresh_words
        };
        if low + count <= 32 {
            return (words[index], low);
        }
        // Starting at a byte, the fields that share these bytes share the work of joining them too.
        let (first, second) = (words[index], words[index + 1]);
        let joined = match low / 8 * 8 {
            16 => s.leaf(
                #[inline(always)]
                move || s.pick_bytes(s.merge_u16(second, first), [2, 3, 0, 1]),
            ),
            bits => s.leaf(
                #[inline(always)]
                move || s.or(s.shr(first, bits), s.shl(second, 32 - bits)),
            ),
        };
        (joined, low % 8)
    }
}
