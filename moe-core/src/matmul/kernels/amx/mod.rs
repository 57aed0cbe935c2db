//! The kernels on AMX tiles. `docs/amx.md` has their cycle model.
//!
//! All use a 2 × 2 register tile: an *M pair*, which is two M tiles of up to 16 tokens, by the two panels of an N
//! tile. Four AMX tiles hold its sums, two the tokens and two the weights, so that each load serves two products.
//!
//! ```text
//! for each slab:                                    some K tiles of one N tile
//!     for each M pair:
//!         for each K tile of the slab:
//!             sums += tokens · weights              on the tile unit
//!             decode a part of the next slab        on the vector units meanwhile, into a ring
//! ```

pub(in crate::matmul) mod bf16;
mod feed;
pub(in crate::matmul) mod i8;
mod order;
pub(in crate::matmul) mod rounded;
mod totals;

use crate::format::K_TILE;
use crate::matmul::encoding::Encoding;
use crate::matmul::tile_order::TileOrder;
use crate::simd::x86::{Amx, amx::AmxGuard};
use crate::simd::{LINE, Method, Simd};

/// The tiles as a call with this many tokens has them.
#[inline(always)]
fn configure(s: Amx, method: Method, has_long_groups: bool, tokens: usize) -> AmxGuard {
    let is_half_depth = method == Method::AmxI8 && !has_long_groups;
    let depth = if is_half_depth { K_TILE } else { LINE };
    // An M tile has the same number of tokens, whatever the encoding and K.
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
