//! The byte kernel for many tokens: decode a slab of weights to plain bytes once, then multiply it by
//! all of them.
//!
//! A decoded slab is a [`Decoded`] panel, so the products are those of [`I8Tile`], and are compiled once
//! for all formats. Weights in place are staged as such panels, and share these products at any count of
//! tokens.

use super::i8_stream::I8Tile;
use super::prefetch::Prefetcher;
use super::slabs::{Slab, Slabs};
use super::stream::SweepState;
use super::with_token_count;
use crate::base::even_runs;
use crate::format::{
    ByteFormat, Cursor, DECODED_K_TILES, Decoded, K_TILE, Layout, ROW_SCALE_BYTES, decoded_layout,
    group_columns, scale_and_minimum,
};
use crate::matmul::call::{Call, SCRATCH_BYTES};
use crate::matmul::encoding::Head;
use crate::simd::{LINE, Method, Simd, unroll_8};

/// Fetches for each K tile, in decoding a panel and in each sweep.
pub(in crate::matmul) const FETCHES: usize = 2;
const _: () = assert!(2 * (ROW_SCALE_BYTES + DECODED_K_TILES * 12 * LINE) <= SCRATCH_BYTES);

/// The type of [`multiply`].
type Multiply<S> = unsafe fn(S, &Slab, &[&[u8]], Prefetcher);

/// # Safety
/// The CPU must have `S`, and the call must be checked for `F` and for the encoding of its [`I8Tile`].
pub(in crate::matmul) unsafe fn run<S: Simd, F: ByteFormat>(call: &mut Call) {
    // SAFETY: an entry runs only on a CPU that has `S`.
    let s = unsafe { S::assume() };
    let multiply = products_for::<S, F, 1>();
    let encoded_tokens = call.encoded_tokens;
    let panels = S::TUNING.panels;
    let slabs = Slabs {
        panels,
        slab_k_tiles: DECODED_K_TILES / panels,
        fetches_per_k_tile: FETCHES * (panels + encoded_tokens.len().div_ceil(tile_tokens::<S>(1))),
    };
    slabs.each(call, &|slab, prefetcher| {
        let prefetcher = s.enter(
            #[inline(always)]
            // SAFETY: the slab is of the checked call, and no deeper than the scratch allows.
            || unsafe { decode::<S, F>(s, slab, prefetcher) },
        );
        // SAFETY: the valid slab has just been decoded, and these are its call's tokens.
        unsafe { multiply(s, slab, encoded_tokens, prefetcher) };
    });
}

/// The kernel for an N tile of `F` that has been staged, with `BYTES` bytes for each activation.
///
/// # Safety
/// The CPU must have `S`. The call must be checked for [`Decoded`] panels in the groups of `F`, and for the
/// encoding of its [`I8Tile`].
pub(in crate::matmul) unsafe fn run_staged<S: Simd, F: ByteFormat, const BYTES: usize>(
    call: &mut Call,
) {
    let panel_bytes = slab_layout::<F>().panel_bytes;
    // SAFETY: the CPU has `S`, the call is checked for decoded panels, and these products are for `F`.
    unsafe { multiply_staged(call, panel_bytes, BYTES, products_for::<S, F, BYTES>()) }
}

/// # Safety
/// The CPU must have `S`, the call must be checked for [`Decoded`] panels, and `multiply` must be for their format and
/// for `bytes`.
unsafe fn multiply_staged<S: Simd>(
    call: &mut Call,
    panel_bytes: usize,
    bytes: usize,
    multiply: Multiply<S>,
) {
    // The products know where the second panel lies, and start each at its first K tile.
    assert!(call.layout.panel_bytes == panel_bytes && call.weights.len() == 2 * panel_bytes);
    assert!(call.k_splits.count == 1 && call.layout.k_tiles <= DECODED_K_TILES);
    // SAFETY: an entry runs only on a CPU that has `S`.
    let s = unsafe { S::assume() };
    let encoded_tokens = call.encoded_tokens;
    let slabs = Slabs {
        panels: S::TUNING.panels,
        slab_k_tiles: DECODED_K_TILES,
        fetches_per_k_tile: FETCHES * encoded_tokens.len().div_ceil(tile_tokens::<S>(bytes)),
    };
    slabs.each(call, &|slab, prefetcher| {
        // SAFETY: the slab is of the checked call, whose own panels are decoded ones.
        unsafe { multiply(s, &slab.decoded_already(), encoded_tokens, prefetcher) };
    });
}

#[inline(always)]
fn slab_layout<F: ByteFormat>() -> Layout {
    decoded_layout(group_columns::<F>(), DECODED_K_TILES * K_TILE)
}

/// The most tokens in a tile, with so many `bytes` for each activation.
const fn tile_tokens<S: Simd>(bytes: usize) -> usize {
    S::TUNING.tile_tokens(match bytes {
        1 => Method::I8Slab,
        _ => Method::I8x2,
    })
}

/// The products for a decoded slab of `F`.
#[inline(always)]
fn products_for<S: Simd, F: ByteFormat, const BYTES: usize>() -> Multiply<S> {
    if const { group_columns::<F>() == K_TILE } {
        products_in_groups::<S, F, K_TILE, BYTES>()
    } else {
        products_in_groups::<S, F, 16, BYTES>()
    }
}

/// Formats whose sums must be widened equally often share their products. Constant conditions keep the other
/// copies unbuilt.
#[inline(always)]
fn products_in_groups<S: Simd, F: ByteFormat, const GROUP: usize, const BYTES: usize>()
-> Multiply<S> {
    if const { widens_in_time::<S, F, GROUP, 15, BYTES>() } {
        multiply::<S, GROUP, 15, BYTES>
    } else if const { widens_in_time::<S, F, GROUP, 31, BYTES>() } {
        multiply::<S, GROUP, 31, BYTES>
    } else if const { widens_in_time::<S, F, GROUP, 63, BYTES>() } {
        multiply::<S, GROUP, 63, BYTES>
    } else if const { widens_in_time::<S, F, GROUP, 127, BYTES>() } {
        multiply::<S, GROUP, 127, BYTES>
    } else {
        multiply::<S, GROUP, 255, BYTES>
    }
}

/// Whether the products for codes of up to `LARGEST` widen their sums as often as `F` needs.
const fn widens_in_time<
    S: Simd,
    F: ByteFormat,
    const GROUP: usize,
    const LARGEST: usize,
    const BYTES: usize,
>() -> bool {
    let of_decoded = I8Tile::<Decoded<GROUP, LARGEST>, BYTES>::quads_per_widening::<S>();
    of_decoded <= I8Tile::<F, BYTES>::quads_per_widening::<S>()
}

/// # Safety
/// The slab must be valid for `F`, with the target's panels and at most [`DECODED_K_TILES`].
#[inline(always)]
unsafe fn decode<S: Simd, F: ByteFormat>(
    s: S,
    slab: &Slab,
    mut prefetcher: Prefetcher,
) -> Prefetcher {
    let layout = &slab.layout.known_to::<F>();
    let decoded = slab_layout::<F>();
    let group = group_columns::<F>();
    for panel in 0..S::TUNING.panels {
        let mut cursor = Cursor::new(
            layout,
            slab.panel.wrapping_add(panel * slab.gap),
            slab.first_k_tile,
        );
        let mut header = slab
            .decoded
            .wrapping_add(panel * decoded.panel_bytes + ROW_SCALE_BYTES);
        for _ in 0..slab.k_tiles {
            // SAFETY: the cursor stays within the slab's K tiles.
            let k_tile = unsafe { cursor.k_tile(layout, 0) };
            // All loads come before the stores, which the compiler must assume to overlap them.
            let mut groups = [[s.zero(); 2]; 2];
            for index in 0..K_TILE / group {
                groups[index] = scale_and_minimum::<S, F>(s, &F::group(s, k_tile, index * group));
            }
            let mut quads = [s.zero(); 8];
            unroll_8!(QUAD => {
                quads[QUAD] = F::unsigned(s, k_tile, QUAD);
            });
            // SAFETY: the scratch has space for the header and codes of each K tile of each panel.
            unsafe {
                for index in 0..2 * K_TILE / group {
                    s.write(header.add(index * LINE), groups[index / 2][index % 2]);
                }
                unroll_8!(QUAD => {
                    s.write(header.add(decoded.header_bytes + QUAD * LINE), quads[QUAD]);
                });
            }
            prefetcher.fetch_far_lines(s, FETCHES);
            header = header.wrapping_add(decoded.header_bytes + decoded.k_tile_bytes);
            cursor.advance(layout);
        }
    }
    prefetcher
}

/// # Safety
/// The slab must be valid and decoded in groups of `GROUP`, and `encoded_tokens` those of its call.
unsafe fn multiply<S: Simd, const GROUP: usize, const LARGEST: usize, const BYTES: usize>(
    s: S,
    slab: &Slab,
    encoded_tokens: &[&[u8]],
    mut prefetcher: Prefetcher,
) {
    for tokens in even_runs(encoded_tokens.len(), tile_tokens::<S>(BYTES)) {
        let (first, prefetcher) = (tokens.start, &mut prefetcher);
        // SAFETY: the slab is valid and decoded, with the target's panels, and these tokens are the call's.
        with_token_count!(s, TOKENS = tokens.len(), 1, tile_tokens::<S>(BYTES) => unsafe {
            if const { S::TUNING.panels == 2 } {
                register_tile::<S, GROUP, LARGEST, BYTES, TOKENS, 2>(s, slab, encoded_tokens, first, prefetcher)
            } else {
                register_tile::<S, GROUP, LARGEST, BYTES, TOKENS, 1>(s, slab, encoded_tokens, first, prefetcher)
            }
        });
    }
}

/// Multiplies a decoded slab by `TOKENS` of its call's tokens, from `first_token` on.
///
/// # Safety
/// The slab must be valid with `PANELS` and decoded in groups of `GROUP`, and `encoded_tokens` must be its call's.
#[inline(always)]
unsafe fn register_tile<
    S: Simd,
    const GROUP: usize,
    const LARGEST: usize,
    const BYTES: usize,
    const TOKENS: usize,
    const PANELS: usize,
>(
    s: S,
    slab: &Slab,
    encoded_tokens: &[&[u8]],
    first_token: usize,
    prefetcher: &mut Prefetcher,
) {
    let encoded_tokens = &encoded_tokens[first_token..][..TOKENS];
    let layout = Decoded::<GROUP, LARGEST>::layout();
    let mut state = SweepState {
        layout,
        gap: layout.panel_bytes,
        cursor: Cursor::before(&layout, slab.decoded, 0),
        prefetcher: *prefetcher,
        values: SweepState::values_of(encoded_tokens, slab.values_at),
    };
    let mut totals = [[s.zero(); PANELS]; TOKENS];
    for k_tile in slab.first_k_tile..slab.first_k_tile + slab.k_tiles {
        state.cursor.advance(&layout);
        state.prefetcher.fetch_far_lines(s, FETCHES);
        // SAFETY: the cursor is where this K tile of the call has been decoded.
        unsafe {
            I8Tile::<Decoded<GROUP, LARGEST>, BYTES>::add_k_tile(s, &state, k_tile, &mut totals)
        };
    }
    *prefetcher = state.prefetcher;
    unroll_8!(TOKEN => {
        if const { TOKEN < TOKENS } {
            let scale = s.splat(Head::of(encoded_tokens[TOKEN]).scale);
            for panel in 0..PANELS {
                // SAFETY: the slab is valid, and the call has these tokens.
                unsafe { slab.add(s, first_token + TOKEN, panel, totals[TOKEN][panel], scale) };
            }
        }
    });
}
