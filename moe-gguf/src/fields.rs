//! The form between a stored block and a packed one, and the way to describe either.
//!
//! A layout is a list of *links*, each between some bits of a block and some bits of the fields. Packing
//! reads the stored layout's list and writes the packed one's. The stored list also reads the blocks of 16 rows
//! at once, with a vector for a field, which is how kernels run in place.

use moe_core::backend::{Simd, Transposed};

/// Quads in a K tile. A *quad* is four weights in a row, a byte each.
pub const QUADS: usize = 8;
/// A mask times this is in every byte of a quad.
pub const EACH_BYTE: u32 = 0x0101_0101;
/// The place of a codebook weight's sign in its nibble.
pub const SIGN_BIT: u32 = 3;
/// The sign bit of all eight nibbles of a word.
pub const SIGN_BITS: u32 = 0x1111_1111 << SIGN_BIT;
/// A factor that makes four copies, seven places apart. Those have bit `j` at the start of byte `j`.
pub const SEVEN_APART: u32 = 0x0020_4081;

/// The first bit of each byte, side by side.
#[inline(always)]
pub fn first_bits(quad: u32) -> u32 {
    // Copies that are seven places apart have those bits in the top byte.
    (quad & EACH_BYTE).wrapping_mul(SEVEN_APART << 3) >> 24
}

/// All that a block says of one K tile: 32 weights of a row. A type leaves at zero what it lacks.
#[derive(Default)]
pub struct Fields {
    /// The bits of the whole block's scale and minimum.
    pub scale: u32,
    pub minimum: u32,
    /// What multiplies those in each group of the K tile.
    pub sub_scales: [u32; 2],
    pub sub_minimums: [u32; 2],
    /// The codes.
    pub quads: [u32; QUADS],
    /// The entries of a codebook, each for four or eight weights.
    pub indices: [u32; QUADS],
    /// The signs that go with those, for each eight weights.
    pub signs: [u32; QUADS / 2],
}

/// One direction of copying. The side that is written must start as zeros. `W` is a field of one row, or a
/// vector with that of each of 16.
pub trait Link<W = u32> {
    /// Links the bits `mask << shift` of the little-endian word at `byte` with the bits `mask << at` of
    /// `field`.
    fn masked(&mut self, byte: usize, shift: u32, mask: u32, field: &mut W, at: u32);

    /// Links `count` bits from `bit` on with as many of `field`, from `at` on.
    #[inline(always)]
    fn bits(&mut self, bit: usize, count: u32, field: &mut W, at: u32) {
        self.masked(bit / 8, (bit % 8) as u32, (1 << count) - 1, field, at);
    }

    /// Links the nibble at `bit` with the bit `at` of each byte of a quad.
    fn spread(&mut self, bit: usize, quad: &mut W, at: u32);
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
    fn spread(&mut self, bit: usize, quad: &mut S::V, at: u32) {
        let Self(s, block) = *self;
        *quad = block.spread(s, bit, *quad, at);
    }
}

/// Copies from a block to the fields.
pub struct FromBlock<'a>(pub &'a [u8]);

/// Copies from the fields to a block.
pub struct ToBlock<'a>(pub &'a mut [u8]);

impl Link for FromBlock<'_> {
    #[inline(always)]
    fn masked(&mut self, byte: usize, shift: u32, mask: u32, field: &mut u32, at: u32) {
        // A word that would pass the end of the block starts earlier.
        let start = byte.min(self.0.len() - 4);
        let word: u32 = bytemuck::pod_read_unaligned(&self.0[start..][..4]);
        *field |= (word >> (8 * (byte - start) as u32 + shift) & mask) << at;
    }

    #[inline(always)]
    fn spread(&mut self, bit: usize, quad: &mut u32, at: u32) {
        let mut bits = 0;
        self.bits(bit, 4, &mut bits, 0);
        *quad |= ((bits * SEVEN_APART) & EACH_BYTE) << at;
    }
}

impl Link for ToBlock<'_> {
    #[inline(always)]
    fn masked(&mut self, byte: usize, shift: u32, mask: u32, field: &mut u32, at: u32) {
        let start = byte.min(self.0.len() - 4);
        let place = &mut self.0[start..][..4];
        let bits = (*field >> at & mask) << (8 * (byte - start) as u32 + shift);
        let word = bits | bytemuck::pod_read_unaligned::<u32>(place);
        place.copy_from_slice(&word.to_le_bytes());
    }

    #[inline(always)]
    fn spread(&mut self, bit: usize, quad: &mut u32, at: u32) {
        self.bits(bit, 4, &mut first_bits(*quad >> at), 0);
    }
}
