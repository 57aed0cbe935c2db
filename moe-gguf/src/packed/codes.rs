//! Codes that lie whole in a step. A line has four bytes of each row, one for each weight of a quad.

use super::{Codes, CodesInPlace};
use crate::fields::{EACH_BYTE, Fields, Link, QUADS};
use crate::levels::{self, Levels};
use moe_core::backend::{LINE, Simd, Step, nibbles};
use std::marker::PhantomData;

/// Some bits of a quad's codes: those from `shift` on in each byte of a line, and from `at` on in each
/// code.
#[derive(Clone, Copy)]
struct Piece {
    line: usize,
    shift: u32,
    at: u32,
    /// Zero if there is no such piece.
    mask: u32,
}

const MOST_PIECES: usize = 3;

/// Codes of `BITS` bits in as many lines. A line holds all the whole quads that fit it, which take just
/// a shift and a mask. The last quads are made of the bits that are left over.
pub struct Bits<const BITS: usize>;

impl<const BITS: usize> Bits<BITS> {
    const PER_LINE: usize = 8 / BITS;
    const WHOLE_QUADS: usize = BITS * Self::PER_LINE;
    const PIECES: [[Piece; MOST_PIECES]; QUADS] = {
        let none = Self::piece(0, 0, 0, 0);
        let mut pieces = [[none; MOST_PIECES]; QUADS];
        let spare = 8 % BITS;
        // Each of the last quads starts with all that one line has to spare. So they share their masks,
        // which saves registers.
        let mut spares_taken = (QUADS - Self::WHOLE_QUADS) * spare;
        let mut quad = 0;
        while quad < Self::WHOLE_QUADS {
            pieces[quad][0] = Self::whole(quad);
            quad += 1;
        }
        while quad < QUADS {
            pieces[quad][0] = Self::piece(quad - Self::WHOLE_QUADS, 8 - spare, 0, spare);
            let (mut index, mut at) = (1, spare);
            while at < BITS {
                let left = spare - spares_taken % spare;
                let count = if left < BITS - at { left } else { BITS - at };
                pieces[quad][index] = Self::piece(spares_taken / spare, 8 - left, at, count);
                spares_taken += count;
                at += count;
                index += 1;
            }
            quad += 1;
        }
        pieces
    };

    const fn piece(line: usize, shift: usize, at: usize, bits: usize) -> Piece {
        Piece {
            line,
            shift: shift as u32,
            at: at as u32,
            mask: ((1 << bits) - 1) * EACH_BYTE,
        }
    }

    #[inline(always)]
    const fn whole(quad: usize) -> Piece {
        Self::piece(quad / Self::PER_LINE, quad % Self::PER_LINE * BITS, 0, BITS)
    }

    #[inline(always)]
    fn read<S: Simd>(s: S, step: Step, piece: Piece) -> S::V {
        let moved = s.shr(step.line(s, piece.line), piece.shift - piece.at);
        s.and(moved, s.splat_bits(piece.mask << piece.at))
    }
}

impl<const BITS: usize> Codes for Bits<BITS> {
    const STEP_BYTES: usize = BITS * LINE;
    const OFFSET: usize = 1 << (BITS - 1);
    const LARGEST_UNSIGNED: usize = (1 << BITS) - 1;
    const SIGNED_SHIFT: i32 = 8 - BITS as i32;

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, step: Step, quad: usize) -> S::V {
        if const { Self::WHOLE_QUADS == QUADS } {
            return Self::read(s, step, Self::whole(quad));
        }
        // Empty pieces vanish where the quad is constant. Elsewhere they save a branch, past which the
        // compiler would put a kernel's products off, and spill.
        let [first, second, third] = Self::PIECES[quad];
        let first_two = s.or(Self::read(s, step, first), Self::read(s, step, second));
        s.or(first_two, Self::read(s, step, third))
    }

    #[inline(always)]
    fn signed<S: Simd>(s: S, step: Step, quad: usize) -> S::V {
        // At the top of a byte, flipping a code's highest bit takes the offset off.
        let at_top = s.shl(Self::unsigned(s, step, quad), Self::SIGNED_SHIFT as u32);
        s.xor(at_top, s.splat_bits(0x80 * EACH_BYTE))
    }

    #[inline(always)]
    fn link(link: &mut impl Link, lane: usize, fields: &mut Fields) {
        for quad in 0..QUADS {
            for index in 0..MOST_PIECES {
                let Piece {
                    line,
                    shift,
                    at,
                    mask,
                } = Self::PIECES[quad][index];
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

/// That of IQ4_NL and IQ4_XS.
pub struct NonLinear;

impl HasLevels for NonLinear {
    const LEVELS: Levels = levels::NON_LINEAR;
}

/// That of MXFP4.
pub struct TwiceE2m1;

impl HasLevels for TwiceE2m1 {
    const LEVELS: Levels = levels::TWICE_E2M1;
    const IS_FLOAT: bool = true;
}

/// Nibbles that are looked up among 16 levels. They lie as [`Bits`] do.
pub struct Nibbles<L>(PhantomData<L>);

/// Looks a quad of nibbles up in `table`.
#[inline(always)]
pub fn look_up<S: Simd>(s: S, step: Step, quad: usize, table: [i8; 16]) -> S::V {
    s.lookup_nibbles(table, nibbles(s, step.line(s, quad / 2), quad % 2))
}

/// The same for bytes that are bare nibbles, and so need no mask.
#[inline(always)]
pub fn look_up_bare<S: Simd>(s: S, nibbles: S::V, table: [i8; 16]) -> S::V {
    s.shuffle(s.load_bytes(&bytemuck::cast([table; 4])), nibbles)
}

impl<L: HasLevels> Codes for Nibbles<L> {
    const STEP_BYTES: usize = Bits::<4>::STEP_BYTES;
    const OFFSET: usize = L::LEVELS.peak();
    const LARGEST_UNSIGNED: usize = 2 * Self::OFFSET;
    const USES_LOOKUPS: bool = true;
    const SIGNED_SHIFT: i32 = L::LEVELS.shift_within(i8::MAX as usize);
    const IS_FLOAT: bool = L::IS_FLOAT;

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, step: Step, quad: usize) -> S::V {
        look_up(s, step, quad, const { L::LEVELS.table(0, Self::OFFSET) })
    }

    #[inline(always)]
    fn signed<S: Simd>(s: S, step: Step, quad: usize) -> S::V {
        look_up(
            s,
            step,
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
