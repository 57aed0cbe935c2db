//! Codes that lie whole in a K tile. A line has four bytes of each row, one for each weight of a quad.

use super::{Codes, CodesInPlace};
use crate::fields::{EACH_BYTE, Fields, Link, QUADS};
use crate::levels::{self, Levels};
use moe_core::backend::{KTile, LINE, Simd, nibbles};
use std::marker::PhantomData;

/// Some bits of a quad's codes: those from `shift` on in each byte of a line, and from `at` on in each
/// code.
#[derive(Clone, Copy)]
struct BitField {
    line: usize,
    shift: u32,
    at: u32,
    /// Zero if there is no such bit field.
    mask: u32,
}

const MOST_BIT_FIELDS: usize = 3;

/// Codes of `BITS` bits in as many lines. A line holds all the whole quads that fit it, which take just
/// a shift and a mask. The last quads are made of the bits that are left over.
pub struct Bits<const BITS: usize>;

impl<const BITS: usize> Bits<BITS> {
    const PER_LINE: usize = 8 / BITS;
    const WHOLE_QUADS: usize = BITS * Self::PER_LINE;
    const BIT_FIELDS: [[BitField; MOST_BIT_FIELDS]; QUADS] = {
        let none = Self::field(0, 0, 0, 0);
        let mut fields = [[none; MOST_BIT_FIELDS]; QUADS];
        let spare = 8 % BITS;
        // Each of the last quads starts with all that one line has to spare. So they share their masks,
        // which saves registers.
        let mut spares_taken = (QUADS - Self::WHOLE_QUADS) * spare;
        let mut quad = 0;
        while quad < Self::WHOLE_QUADS {
            fields[quad][0] = Self::whole(quad);
            quad += 1;
        }
        while quad < QUADS {
            fields[quad][0] = Self::field(quad - Self::WHOLE_QUADS, 8 - spare, 0, spare);
            let (mut index, mut at) = (1, spare);
            while at < BITS {
                let left = spare - spares_taken % spare;
                let count = if left < BITS - at { left } else { BITS - at };
                fields[quad][index] = Self::field(spares_taken / spare, 8 - left, at, count);
                spares_taken += count;
                at += count;
                index += 1;
            }
            quad += 1;
        }
        fields
    };

    const fn field(line: usize, shift: usize, at: usize, bits: usize) -> BitField {
        BitField {
            line,
            shift: shift as u32,
            at: at as u32,
            mask: ((1 << bits) - 1) * EACH_BYTE,
        }
    }

    #[inline(always)]
    const fn whole(quad: usize) -> BitField {
        Self::field(quad / Self::PER_LINE, quad % Self::PER_LINE * BITS, 0, BITS)
    }

    #[inline(always)]
    fn read<S: Simd>(s: S, k_tile: KTile, field: BitField) -> S::V {
        let moved = s.shr(k_tile.line(s, field.line), field.shift - field.at);
        s.and(moved, s.splat_bits(field.mask << field.at))
    }
}

impl<const BITS: usize> Codes for Bits<BITS> {
    const K_TILE_BYTES: usize = BITS * LINE;
    const OFFSET: usize = 1 << (BITS - 1);
    const LARGEST_UNSIGNED: usize = (1 << BITS) - 1;
    const SIGNED_SHIFT: i32 = 8 - BITS as i32;

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, k_tile: KTile, quad: usize) -> S::V {
        if const { Self::WHOLE_QUADS == QUADS } {
            return Self::read(s, k_tile, Self::whole(quad));
        }
        // Empty bit fields vanish where the quad is constant. Elsewhere they save a branch, past which the
        // compiler would put a kernel's products off, and spill.
        let [first, second, third] = Self::BIT_FIELDS[quad];
        let first_two = s.or(Self::read(s, k_tile, first), Self::read(s, k_tile, second));
        s.or(first_two, Self::read(s, k_tile, third))
    }

    #[inline(always)]
    fn signed<S: Simd>(s: S, k_tile: KTile, quad: usize) -> S::V {
        // At the top of a byte, flipping a code's highest bit takes the offset off.
        let at_top = s.shl(Self::unsigned(s, k_tile, quad), Self::SIGNED_SHIFT as u32);
        s.xor(at_top, s.splat_bits(0x80 * EACH_BYTE))
    }

    #[inline(always)]
    fn link(link: &mut impl Link, lane: usize, fields: &mut Fields) {
        for quad in 0..QUADS {
            for index in 0..MOST_BIT_FIELDS {
                let BitField {
                    line,
                    shift,
                    at,
                    mask,
                } = Self::BIT_FIELDS[quad][index];
                if mask != 0 {
                    link.masked(
                        line * LINE + 4 * lane,
                        shift,
                        mask,
                        &mut fields.quads[quad],
                        at,
                    );
                }
            }
        }
    }
}

impl<const BITS: usize> CodesInPlace for Bits<BITS> {
    #[inline(always)]
    fn unsigned_of<S: Simd>(_: S, codes: S::V, _: S::V, _: usize) -> S::V {
        codes
    }
}

/// The meaning of a format's nibbles.
pub trait HasLevels: 'static {
    const LEVELS: Levels;
    const IS_FLOAT: bool = false;
}

/// The table of IQ4_NL and IQ4_XS.
pub struct NonLinear;

impl HasLevels for NonLinear {
    const LEVELS: Levels = levels::NON_LINEAR;
}

/// The table of MXFP4.
pub struct TwiceE2m1;

impl HasLevels for TwiceE2m1 {
    const LEVELS: Levels = levels::TWICE_E2M1;
    const IS_FLOAT: bool = true;
}

/// Nibbles that are looked up among 16 levels. They lie as [`Bits`] do.
pub struct Nibbles<L>(PhantomData<L>);

/// Looks a quad of nibbles up in `table`.
#[inline(always)]
pub fn look_up<S: Simd>(s: S, k_tile: KTile, quad: usize, table: [i8; 16]) -> S::V {
    s.lookup_nibbles(table, nibbles(s, k_tile.line(s, quad / 2), quad % 2))
}

/// Like [`look_up`], for bytes that are bare nibbles, and so need no mask.
#[inline(always)]
pub fn look_up_bare<S: Simd>(s: S, nibbles: S::V, table: [i8; 16]) -> S::V {
    s.shuffle(s.load_bytes(&bytemuck::cast([table; 4])), nibbles)
}

impl<L: HasLevels> Codes for Nibbles<L> {
    const K_TILE_BYTES: usize = Bits::<4>::K_TILE_BYTES;
    const OFFSET: usize = L::LEVELS.peak();
    const LARGEST_UNSIGNED: usize = 2 * Self::OFFSET;
    const USES_LOOKUPS: bool = true;
    const SIGNED_SHIFT: i32 = L::LEVELS.shift_within(i8::MAX as usize);
    const IS_FLOAT: bool = L::IS_FLOAT;

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, k_tile: KTile, quad: usize) -> S::V {
        look_up(s, k_tile, quad, const { L::LEVELS.table(0, Self::OFFSET) })
    }

    #[inline(always)]
    fn signed<S: Simd>(s: S, k_tile: KTile, quad: usize) -> S::V {
        look_up(
            s,
            k_tile,
            quad,
            const { L::LEVELS.table(Self::SIGNED_SHIFT, 0) },
        )
    }

    #[inline(always)]
    fn link(link: &mut impl Link, lane: usize, fields: &mut Fields) {
        Bits::<4>::link(link, lane, fields);
    }
}

impl<L: HasLevels> CodesInPlace for Nibbles<L> {
    #[inline(always)]
    fn unsigned_of<S: Simd>(s: S, codes: S::V, _: S::V, _: usize) -> S::V {
        look_up_bare(s, codes, const { L::LEVELS.table(0, Self::OFFSET) })
    }
}
