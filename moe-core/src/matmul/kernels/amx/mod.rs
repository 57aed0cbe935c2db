//! The kernels on AMX tiles. `docs/amx.md` has their cycle model.
//!
//! Both multiply a *block* of two bands of tokens by the two panels of a strip. They work a *slab*
//! at a time: some steps of one strip, by all blocks. Meanwhile vectors decode the steps that come
//! next into a ring, and prefetch those beyond.

pub(in crate::matmul) mod bf16;
mod feed;
pub(in crate::matmul) mod i8;
mod order;
mod totals;

use crate::format::STEP;
use crate::matmul::encoding::Encoding;
use crate::matmul::tile_order::TileOrder;
use crate::simd::x86::{Amx, amx::AmxGuard};
use crate::simd::{LINE, Method, Simd};

/// The tiles as a call with this many tokens has them.
#[inline(always)]
fn configure(s: Amx, method: Method, has_long_groups: bool, tokens: usize) -> AmxGuard {
    let is_half_depth = method == Method::AmxI8 && !has_long_groups;
    let depth = if is_half_depth { STEP } else { LINE };
    // Bands have as many tokens in every encoding and depth.
    let rows = TileOrder::of(Encoding::Bf16, 1, tokens, false).rows;
    AmxGuard::configure(s, rows, depth)
}

/// [`configure`], if the method uses tiles.
pub(in crate::matmul) fn hold_tiles(
    method: Method,
    has_long_groups: bool,
    tokens: usize,
) -> Option<AmxGuard> {
    let s = method.uses_tiles().then(Amx::detect)??;
    Some(configure(s, method, has_long_groups, tokens))
}
