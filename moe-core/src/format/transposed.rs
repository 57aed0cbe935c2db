//! How a format's stored blocks are read where they lie, 16 rows at a time.

use super::{BlockFormat, ByteFormat, Group};
use crate::simd::Simd;

/// Stored blocks that kernels can multiply in place. They transpose some bytes of a panel's rows, and
/// decode those as they would a packed panel.
///
/// Look-ups, groups and quads are counted from the start of a block. Every method must be `#[inline(always)]`.
pub trait InPlaceFormat: BlockFormat<Packed: ByteFormat> {
    /// The middle one of the codes that [`Self::unsigned`] gives: from 2 to 128, and at least half of the
    /// largest. In a format without minimums it is the code of zero.
    const MIDDLE_CODE: u8;

    /// The codebook's entries. Their number is a power of two, unless there are no look-ups.
    const CODEBOOK: &[u32];
    /// The entries of the codebook that a K tile has: 0, 4 or 8.
    const LOOKUPS: usize;

    /// The index of one of those entries.
    fn index<S: Simd>(s: S, block: Transposed<S>, lookup: usize) -> S::V;

    /// What all groups of a block share.
    fn block_scales<S: Simd>(s: S, block: Transposed<S>) -> Group<S>;

    /// What [`Format::group`](super::Format::group) gives, given those shared scales.
    fn group<S: Simd>(s: S, block: Transposed<S>, of_block: &Group<S>, group: usize) -> Group<S>;

    /// What [`ByteFormat::unsigned`] gives. `entry` is the quad's in the codebook, or else zero.
    fn unsigned<S: Simd>(s: S, block: Transposed<S>, quad: usize, entry: S::V) -> S::V;
}

/// A stored block of each of a panel's 16 rows.
#[derive(Clone, Copy)]
pub struct Transposed<'a, S: Simd> {
    /// Vector `i` has word `i` of each row.
    pub(crate) words: &'a [S::V],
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

    /// Sets the bit `to` in each byte of `quad` whose bit in the nibble at `from` is set. It must have been clear.
    #[inline(always)]
    pub fn spread(self, s: S, from: usize, quad: S::V, to: u32) -> S::V {
        debug_assert!(from.is_multiple_of(4));
        let (word, low) = self.word_with(s, from, 4);
        // Each byte gets a copy of the byte that has the nibble, and then tests its own bit.
        let copies = s.pick_bytes(word, (low / 8 * 0x0101_0101).to_le_bytes());
        s.add_where_set(quad, copies, 0x0804_0201 << (low % 8), 1 << to)
    }

    /// 32 bits of each row that include the `count` from `from` on, and the place of the first of those.
    #[inline(always)]
    fn word_with(self, s: S, from: usize, count: u32) -> (S::V, u32) {
        let from = 8 * self.start + from;
        let (index, low) = (from / 32, (from % 32) as u32);
        let words = self.words;
        if low + count <= 32 {
            return (words[index], low);
        }
        // Starting at a byte, the fields that share these bytes share the work of joining them too.
        let (first, second) = (words[index], words[index + 1]);
        let joined = match low / 8 * 8 {
            16 => s.join_u16(first, second),
            bits => s.leaf(
                #[inline(always)]
                move || s.or(s.shr(first, bits), s.shl(second, 32 - bits)),
            ),
        };
        (joined, low % 8)
    }
}
