//! The form between a stored block and a packed one, and the way to describe either.
//!
//! A layout is a list of *links*, each between some bits of a block and some bits of the fields. The
//! same list reads a block and writes one, so packing and unpacking cannot drift apart. It also reads the
//! blocks of 16 rows at once, with a vector for each field, which is how kernels run in place.

use moe_core::backend::{Simd, Transposed};

/// Quads in a step. A *quad* is four weights in a row, a byte each.
pub const QUADS: usize = 8;
/// A mask times this is in every byte of a quad.
pub const EACH_BYTE: u32 = 0x0101_0101;
/// The place of a codebook weight's sign in its byte.
pub const SIGN_BIT: u32 = 3;

/// All that a block says of one step: 32 weights of a row. A type leaves at zero what it lacks.
/// `W` is a word of one row, or a vector with that of each of 16.
#[derive(Clone, Copy)]
pub struct Fields<W = u32> {
    /// The bits of the whole block's scale and minimum.
    pub scale: W,
    pub minimum: W,
    /// What multiplies those in each group of the step.
    pub sub_scales: [W; 2],
    pub sub_minimums: [W; 2],
    /// The codes. In a codebook type, just the signs.
    pub quads: [W; QUADS],
    /// The entries of a codebook, each for four or eight weights.
    pub indices: [W; QUADS],
}

impl<W: Copy> Fields<W> {
    #[inline(always)]
    pub fn new(zero: W) -> Self {
        Self {
            scale: zero,
            minimum: zero,
            sub_scales: [zero; 2],
            sub_minimums: [zero; 2],
            quads: [zero; QUADS],
            indices: [zero; QUADS],
        }
    }
}

/// Repeats a block with `$index` at each number below `$count`, which is at most 8. The links of vectors
/// are fast only with constant offsets, and are too long for the compiler to unroll a loop over them.
macro_rules! each {
    ($index:ident in $count:expr => $body:expr) => {
        each!($index, $count, $body, 0 1 2 3 4 5 6 7)
    };
    ($index:ident, $count:expr, $body:expr, $($value:literal)*) => {{$(
        // The lint does not see that the repeats from `$count` on never run.
        #[allow(unconditional_panic)]
        if const { $value < $count } {
            let $index: usize = $value;
            $body;
        }
    )*}};
}
pub(crate) use each;

/// One direction of copying. The side that is written must start as zeros.
pub trait Link<W = u32> {
    /// Links the bits `mask << shift` of the little-endian word at `byte` with the bits `mask << at` of
    /// `field`.
    fn masked(&mut self, byte: usize, shift: u32, mask: u32, field: &mut W, at: u32);

    /// Links `count` bits from `bit` on with as many of `field`, from `at` on.
    #[inline(always)]
    fn bits(&mut self, bit: usize, count: u32, field: &mut W, at: u32) {
        self.masked(bit / 8, (bit % 8) as u32, (1 << count) - 1, field, at);
    }

    /// Links up to four bits from `bit` on with the bit `at` of as many bytes of a quad.
    fn spread(&mut self, bit: usize, count: u32, quad: &mut W, at: u32);
}

/// Copies from the stored blocks of 16 rows to the fields.
pub struct PanelReader<'a, S: Simd>(pub S, pub Transposed<'a, S>);

impl<S: Simd> Link<S::V> for PanelReader<'_, S> {
    #[inline(always)]
    fn masked(&mut self, byte: usize, shift: u32, mask: u32, field: &mut S::V, at: u32) {
        let Self(s, block) = *self;
        *field = s.or(*field, block.bits(s, 8 * byte + shift as usize, mask, at));
    }

    #[inline(always)]
    fn spread(&mut self, bit: usize, count: u32, quad: &mut S::V, at: u32) {
        let Self(s, block) = *self;
        *quad = s.or(*quad, block.spread(s, bit, count, at));
    }
}

/// Copies from a block to the fields.
pub struct Reader<'a>(pub &'a [u8]);

/// Copies from the fields to a block.
pub struct Writer<'a>(pub &'a mut [u8]);

impl Link for Reader<'_> {
    #[inline(always)]
    fn masked(&mut self, byte: usize, shift: u32, mask: u32, field: &mut u32, at: u32) {
        // A word that would pass the end of the block starts earlier.
        let start = byte.min(self.0.len() - 4);
        let word: u32 = bytemuck::pod_read_unaligned(&self.0[start..][..4]);
        *field |= (word >> (8 * (byte - start) as u32 + shift) & mask) << at;
    }

    #[inline(always)]
    fn spread(&mut self, bit: usize, count: u32, quad: &mut u32, at: u32) {
        let mut bits = 0;
        self.bits(bit, count, &mut bits, 0);
        // Copies that are seven places apart have bit `j` at the start of byte `j`.
        *quad |= ((bits * 0x0020_4081) & EACH_BYTE) << at;
    }
}

impl Link for Writer<'_> {
    #[inline(always)]
    fn masked(&mut self, byte: usize, shift: u32, mask: u32, field: &mut u32, at: u32) {
        let start = byte.min(self.0.len() - 4);
        let place = &mut self.0[start..][..4];
        let bits = (*field >> at & mask) << (8 * (byte - start) as u32 + shift);
        let word = bits | bytemuck::pod_read_unaligned::<u32>(place);
        place.copy_from_slice(&word.to_le_bytes());
    }

    #[inline(always)]
    fn spread(&mut self, bit: usize, count: u32, quad: &mut u32, at: u32) {
        // Such copies of the four bytes have their first bits side by side in the top one.
        let mut bits = (*quad >> at & EACH_BYTE).wrapping_mul(0x0102_0408) >> 24;
        self.bits(bit, count, &mut bits, 0);
    }
}
