//! The kernels: products of a few N tiles of packed weights with a few encoded tokens.
//!
//! Each arithmetic is written once, generic over the format and the target. A kernel's `run` has two conditions: the
//! CPU must have its target, and the call must be checked for its format and encoding.

#![allow(unsafe_code)]

pub(super) mod along_columns;
pub(super) mod along_rows;
#[cfg(x86_kernels)]
pub(super) mod amx;
pub(super) mod bf16_stream;
mod codebook;
pub(super) mod direct;
pub(super) mod exact;
pub(super) mod f32_stream;
pub(super) mod i16_slab;
pub(super) mod i8_slab;
pub(super) mod i8_stream;
pub(super) mod prefetch;
mod slabs;
pub(super) mod span;
pub(super) mod stage;
pub(super) mod stream;

use crate::simd::unroll_16;

/// Code that is compiled once for each count of tokens in a tile, so that its sums stay in
/// registers.
trait PerTokenCount {
    const LEAST_TOKENS: usize = 1;
    /// The most tokens in a register tile, up to 16.
    const MOST_TOKENS: usize;

    /// # Safety
    /// The value must meet the conditions in its type's comment, with `TOKENS` tokens.
    unsafe fn run<const TOKENS: usize>(self);
}

/// Calls `tile.run::<N>()` for the constant `N` that equals `tokens`.
///
/// # Safety
/// `tile` must meet the conditions in its type's comment, with this many `tokens`.
#[inline(always)]
unsafe fn with_token_count<T: PerTokenCount>(tokens: usize, tile: T) {
    // A constant condition keeps the counts outside the limits from being compiled at all.
    unroll_16!(INDEX => {
        if const { T::LEAST_TOKENS <= INDEX + 1 && INDEX < T::MOST_TOKENS } && tokens == INDEX + 1 {
            // SAFETY: the constant equals `tokens`, the count that the tile was made for.
            return unsafe { tile.run::<{ INDEX + 1 }>() };
        }
    });
    unreachable!("no tile has {tokens} tokens")
}
