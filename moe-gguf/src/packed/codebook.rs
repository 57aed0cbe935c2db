//! The codebook types at their own width. Entries are looked up in every call.
//!
//! ```text
//! header = scale (f16), lines of nibbles    a row's word in such a line has a nibble for each K tile
//! K tile   = indices, a line of signs         IQ1 has its few signs in the header
//! ```
//!
//! The indices of one look-up are a string of bits for all 16 rows. In a row's word of signs, each
//! nibble is in the place that its weight has in an entry, and has a bit for each eight of the K tile.
//! Where the last sign of eight follows from the others, its nibble holds the K tile's first sub-scale.

use super::codes::look_up_bare;
use super::scales::{F16_BYTES, LONG_BLOCK, f16s, index_of, link_f16};
use super::{Codes, CodesInPlace, Scales, ScalesInPlace};
use crate::books::{HasBook, Signs};
use crate::fields::{EACH_BYTE, Fields, Link, SIGN_BIT, SIGN_BITS};
use moe_core::backend::{Group, K_TILE, KTile, LANES, LINE, Simd, nibbles};
use std::marker::PhantomData;

/// The first bit of a word's last nibble.
const LAST_NIBBLE: u32 = 28;

pub struct Codebook<T>(PhantomData<T>);

impl<T: HasBook> Codebook<T> {
    const INDEX_BITS: usize = T::BOOK.index_bits();
    const LOOKUP_BYTES: usize = LANES * Self::INDEX_BITS / 8;
    const SIGNS_AT: usize = T::LOOKUPS * Self::LOOKUP_BYTES;
    const HAS_SIGN_LINE: bool = matches!(T::BOOK.signs, Signs::PerWeight | Signs::SevenInEight);
    const GROUPS: usize = K_TILE / T::BOOK.group;
    const SUB_SCALES_IN_K_TILE: usize = matches!(T::BOOK.signs, Signs::SevenInEight) as usize;
    const SUB_SCALE_LINES: usize = Self::GROUPS - Self::SUB_SCALES_IN_K_TILE;
    /// A K tile's only sign is the top bit of the sub-scale's nibble.
    const SUB_SCALE_MASK: u32 = match T::BOOK.signs {
        Signs::PerKTile => 7,
        _ => 15,
    };

    /// The entries of the four rows from `FIRST` on. Single loads beat the gather instructions of most CPUs.
    ///
    /// It is small enough to be inlined unasked. Forced, it would be optimised anew for every column of
    /// every kernel, which takes minutes.
    #[inline]
    fn four_entries<const FIRST: usize>(codes: &[u8], lookup: usize) -> [u32; 4] {
        let indices = &codes[lookup * Self::LOOKUP_BYTES..][..Self::LOOKUP_BYTES];
        let grid = const { T::BOOK.grid };
        let mut entries = [0; 4];
        for lane in FIRST..FIRST + 4 {
            let bit = lane * Self::INDEX_BITS;
            // The last words start early, so as to end within the string.
            let start = (bit / 8).min(Self::LOOKUP_BYTES - 4);
            let index = match Self::INDEX_BITS {
                8 => indices[lane].into(),
                _ => {
                    bytemuck::pod_read_unaligned::<u32>(&indices[start..][..4]) >> (bit - 8 * start)
                }
            };
            entries[lane - FIRST] = grid[index as usize % grid.len()];
        }
        entries
    }

    /// Each row's entry of the codebook.
    #[inline(always)]
    fn entries<S: Simd>(s: S, k_tile: KTile, lookup: usize) -> S::V {
        s.load_bytes(&bytemuck::cast([
            Self::four_entries::<0>(k_tile.codes, lookup),
            Self::four_entries::<4>(k_tile.codes, lookup),
            Self::four_entries::<8>(k_tile.codes, lookup),
            Self::four_entries::<12>(k_tile.codes, lookup),
        ]))
    }

    #[inline(always)]
    fn sign_line<S: Simd>(s: S, k_tile: KTile) -> S::V {
        s.load_bytes(
            k_tile
                .codes
                .last_chunk()
                .expect("the K tile has such a line"),
        )
    }

    /// A line of the header, with the K tile's nibble at the low end of each word.
    #[inline(always)]
    fn header_nibbles<S: Simd>(s: S, k_tile: KTile, line: usize) -> S::V {
        let words = s.load_bytes(k_tile.header_bytes(F16_BYTES + line * LINE));
        s.shr(words, 4 * index_of(k_tile) as u32)
    }

    /// The signs of an `eight`, each as the top bit of its nibble. The other bits are arbitrary.
    #[inline(always)]
    fn signs<S: Simd>(s: S, k_tile: KTile, eight: usize) -> S::V {
        if const { Self::HAS_SIGN_LINE } {
            let mut signs = Self::sign_line(s, k_tile);
            if const { Self::SUB_SCALES_IN_K_TILE == 1 } {
                // The last nibble becomes the parity of all eight. Against itself, that leaves the parity
                // of the other seven.
                let of_twos = s.xor(signs, s.shl(signs, 16));
                let of_fours = s.xor(of_twos, s.shl(of_twos, 8));
                let of_all = s.xor(of_fours, s.shl(of_fours, 4));
                signs = s.xor(signs, s.and(of_all, s.splat_bits(15 << LAST_NIBBLE)));
            }
            return s.shl(signs, SIGN_BIT - eight as u32);
        }
        let (line, bit) = match const { T::BOOK.signs } {
            Signs::PerKTile => (0, SIGN_BIT),
            _ => (Self::SUB_SCALE_LINES, eight as u32),
        };
        // From the top of a word, an arithmetic shift copies the bit into all others.
        s.shr_i32(s.shl(Self::header_nibbles(s, k_tile, line), 31 - bit), 31)
    }

    /// The group with a block's `scale` and its own `sub_scales`.
    #[inline(always)]
    fn scaled<S: Simd>(s: S, scale: S::V, sub_scales: S::V) -> Group<S> {
        let unit = const { T::BOOK.unit };
        let sub_scales = s.float_from_i32(sub_scales);
        let factors = s.mul_add(sub_scales, s.splat(2.0 * unit), s.splat(unit));
        Group::scaled(s, s.mul(scale, factors))
    }

    /// A quad's weights, as `table` has their levels.
    #[inline(always)]
    fn quad<S: Simd>(s: S, k_tile: KTile, quad: usize, table: [i8; 16]) -> S::V {
        let signs = Self::signs(s, k_tile, quad / 2);
        let entries = Self::entries(s, k_tile, 4 * quad / const { T::BOOK.width });
        Self::levels(s, entries, signs, quad, table)
    }

    /// A quad's levels, from the `entries` and `signs` that include its own.
    #[inline(always)]
    fn levels<S: Simd>(s: S, entries: S::V, signs: S::V, quad: usize, table: [i8; 16]) -> S::V {
        if const { T::BOOK.width == 8 } {
            let both = s.or(entries, s.and(signs, s.splat_bits(SIGN_BITS)));
            return s.lookup_nibbles(table, nibbles(s, both, quad % 2));
        }
        let signs = s.and(
            nibbles(s, signs, quad % 2),
            s.splat_bits(EACH_BYTE << SIGN_BIT),
        );
        look_up_bare(s, s.or(entries, signs), table)
    }
}

impl<T: HasBook> Codes for Codebook<T> {
    const K_TILE_BYTES: usize = Self::SIGNS_AT + Self::HAS_SIGN_LINE as usize * LINE;
    const OFFSET: usize = T::BOOK.levels.peak();
    const LARGEST_UNSIGNED: usize = 2 * Self::OFFSET;
    const SIGNED_SHIFT: i32 = T::BOOK.levels.shift_within(i8::MAX as usize);
    const IS_SLOW_TO_DECODE: bool = true;

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, k_tile: KTile, quad: usize) -> S::V {
        Self::quad(
            s,
            k_tile,
            quad,
            const { T::BOOK.levels.table(0, Self::OFFSET) },
        )
    }

    #[inline(always)]
    fn signed<S: Simd>(s: S, k_tile: KTile, quad: usize) -> S::V {
        Self::quad(
            s,
            k_tile,
            quad,
            const { T::BOOK.levels.table(Self::SIGNED_SHIFT, 0) },
        )
    }

    #[inline(always)]
    fn link(link: &mut impl Link, lane: usize, fields: &mut Fields) {
        for lookup in 0..T::LOOKUPS {
            let bit = (lookup * LANES + lane) * Self::INDEX_BITS;
            link.bits(bit, Self::INDEX_BITS as u32, &mut fields.indices[lookup], 0);
        }
        if !Self::HAS_SIGN_LINE {
            return;
        }
        let word = Self::SIGNS_AT + 4 * lane;
        let mask = SIGN_BITS >> SIGN_BIT >> (4 * Self::SUB_SCALES_IN_K_TILE);
        for (eight, signs) in (0..).zip(&mut fields.signs) {
            link.masked(word, eight, mask, signs, SIGN_BIT);
        }
        if Self::SUB_SCALES_IN_K_TILE == 1 {
            link.masked(word, LAST_NIBBLE, 15, &mut fields.sub_scales[0], 0);
        }
    }
}

impl<T: HasBook> Scales for Codebook<T> {
    const COLUMNS: usize = LONG_BLOCK;
    const HEADER_BYTES: usize = {
        let sign_lines = matches!(T::BOOK.signs, Signs::PerEight) as usize;
        F16_BYTES + (Self::SUB_SCALE_LINES + sign_lines) * LINE
    };
    const GROUP: usize = T::BOOK.group;

    #[inline(always)]
    fn group<S: Simd>(s: S, k_tile: KTile, column: usize) -> Group<S> {
        let group = column / Self::GROUP % Self::GROUPS;
        let sub_scales = match group.checked_sub(Self::SUB_SCALES_IN_K_TILE) {
            None => s.shr(Self::sign_line(s, k_tile), LAST_NIBBLE),
            Some(line) => s.and(
                Self::header_nibbles(s, k_tile, line),
                s.splat_bits(Self::SUB_SCALE_MASK),
            ),
        };
        Self::scaled(s, f16s(s, k_tile, 0), sub_scales)
    }

    #[inline(always)]
    fn link(link: &mut impl Link, lane: usize, k_tile: usize, fields: &mut Fields) {
        link_f16(link, lane, 0, &mut fields.scale);
        let word = |line: usize| F16_BYTES + line * LINE + 4 * lane;
        let nibble = 4 * k_tile as u32;
        for line in 0..Self::SUB_SCALE_LINES {
            let sub_scale = &mut fields.sub_scales[Self::SUB_SCALES_IN_K_TILE + line];
            link.masked(word(line), nibble, Self::SUB_SCALE_MASK, sub_scale, 0);
        }
        match T::BOOK.signs {
            Signs::PerKTile => link.masked(
                word(0),
                nibble + SIGN_BIT,
                1,
                &mut fields.signs[0],
                SIGN_BIT,
            ),
            Signs::PerEight => {
                for eight in 0..4 {
                    let signs = &mut fields.signs[eight];
                    link.masked(
                        word(Self::SUB_SCALE_LINES),
                        nibble + eight as u32,
                        1,
                        signs,
                        SIGN_BIT,
                    );
                }
            }
            Signs::PerWeight | Signs::SevenInEight => {}
        }
    }
}

impl<T: HasBook> CodesInPlace for Codebook<T> {
    const CODEBOOK: &[u32] = T::BOOK.grid;

    #[inline(always)]
    fn unsigned_of<S: Simd>(s: S, entries: S::V, signs: S::V, quad: usize) -> S::V {
        Self::levels(
            s,
            entries,
            signs,
            quad,
            const { T::BOOK.levels.table(0, Self::OFFSET) },
        )
    }
}

impl<T: HasBook> ScalesInPlace for Codebook<T> {
    #[inline(always)]
    fn of_group<S: Simd>(s: S, block: &Group<S>, sub_scale: S::V, _: S::V) -> Group<S> {
        Self::scaled(s, block.scale, sub_scale)
    }
}
