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

/// Runs `$body` with the features of `$s`, and with `$constant` equal to `$tokens`. That must lie from `$least` to
/// `$most`, which is at most 16. A micro-kernel is so compiled once for each count of tokens, which keeps its sums in
/// registers.
macro_rules! with_token_count {
    ($s:ident, $constant:ident = $tokens:expr, $least:expr, $most:expr => $body:expr) => {'done: {
        let tokens: usize = $tokens;
        $crate::simd::unroll_16!(INDEX => {
            const $constant: usize = INDEX + 1;
            // A constant condition keeps the counts outside the limits from being compiled at all.
            if const { $least <= $constant && $constant <= $most } && tokens == $constant {
                break 'done $s.enter(#[inline(always)] move || $body);
            }
        });
        unreachable!("no register tile has {tokens} tokens")
    }};
}
use with_token_count;
