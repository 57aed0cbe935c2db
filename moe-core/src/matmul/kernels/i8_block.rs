//! The byte kernel for many tokens: decode a slab of weights to plain bytes once, then multiply it by
//! all of them.
//!
//! A decoded slab is a [`Decoded`] panel, so the products are those of [`I8Tile`], and are compiled once
//! for all formats. Weights in place are staged as such panels, and share these products at any count of
//! tokens.

use super::i8_stream::I8Tile;
use super::prefetch::Prefetcher;
use super::slabs::{Slab, Slabs};
use super::stream::PassState;
use super::{PerTokenCount, with_token_count};
use crate::base::even_runs;
use crate::format::{
    ByteFormat, Cursor, DECODED_STEPS, Decoded, GAINS_BYTES, Layout, STEP, decoded_layout,
    group_columns, scale_and_minimum,
};
use crate::matmul::call::{Call, SCRATCH_BYTES};
use crate::matmul::encoding::Head;
use crate::simd::{LINE, Method, Simd, unroll_8};

/// Fetches for each step, in decoding a panel and in each pass.
pub(in crate::matmul) const FETCHES: usize = 2;
const _: () = assert!(2 * (GAINS_BYTES + DECODED_STEPS * 12 * LINE) <= SCRATCH_BYTES);

/// See [`multiply`].
type Multiply<S> = unsafe fn(S, &Slab, &[&[u8]], Prefetcher);

/// # Safety
/// The CPU must have `S`, and the call must be checked for `F` and for the encoding of its [`I8Tile`].
pub(in crate::matmul) unsafe fn run<S: Simd, F: ByteFormat>(call: &mut Call) {
    // SAFETY: the caller vouches for the CPU.
    let s = unsafe { S::assume() };
    let multiply = products_for::<S, F, 1>();
    let records = call.records;
    let panels = S::TUNING.panels;
    let slabs = Slabs {
        panels,
        depth: DECODED_STEPS / panels,
        fetches_per_step: FETCHES * (panels + records.len().div_ceil(tile_tokens::<S>(1))),
    };
    slabs.each(call, |slab, prefetcher| {
        let prefetcher = s.enter(
            #[inline(always)]
            // SAFETY: the slab is of the checked call, and no deeper than the scratch allows.
            || unsafe { decode::<S, F>(s, slab, prefetcher) },
        );
        // SAFETY: the valid slab has just been decoded, and these are its call's tokens.
        unsafe { multiply(s, slab, records, prefetcher) };
    });
}

/// The kernel for a strip of `F` that has been staged, with `BYTES` bytes for each activation.
///
/// # Safety
/// The CPU must have `S`. The call must be checked for [`Decoded`] panels in the groups of `F`, and for the
/// encoding of its [`I8Tile`].
pub(in crate::matmul) unsafe fn run_staged<S: Simd, F: ByteFormat, const BYTES: usize>(
    call: &mut Call,
) {
    let panel_bytes = slab_layout::<F>().panel_bytes;
    // SAFETY: the caller vouches for the CPU and the call, and these products are for `F`.
    unsafe { multiply_staged(call, panel_bytes, BYTES, products_for::<S, F, BYTES>()) }
}

/// # Safety
/// That of [`run_staged`], with the products for its format and `bytes`.
unsafe fn multiply_staged<S: Simd>(
    call: &mut Call,
    panel_bytes: usize,
    bytes: usize,
    multiply: Multiply<S>,
) {
    // The products know where the second panel lies, and start each at its first step.
    assert!(call.layout.panel_bytes == panel_bytes && call.weights.len() == 2 * panel_bytes);
    assert!(call.pieces.count == 1 && call.layout.steps <= DECODED_STEPS);
    // SAFETY: the caller vouches for the CPU.
    let s = unsafe { S::assume() };
    let records = call.records;
    let slabs = Slabs {
        panels: S::TUNING.panels,
        depth: DECODED_STEPS,
        fetches_per_step: FETCHES * records.len().div_ceil(tile_tokens::<S>(bytes)),
    };
    slabs.each(call, |slab, prefetcher| {
        // SAFETY: the slab is of the checked call, whose own panels are decoded ones.
        unsafe { multiply(s, &slab.decoded_already(), records, prefetcher) };
    });
}

#[inline(always)]
fn slab_layout<F: ByteFormat>() -> Layout {
    decoded_layout(group_columns::<F>(), DECODED_STEPS * STEP)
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
    if const { group_columns::<F>() == STEP } {
        products_in_groups::<S, F, STEP, BYTES>()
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
/// The slab must be valid for `F`, with the target's panels and at most [`DECODED_STEPS`].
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
            slab.first_step,
        );
        let mut header = slab
            .decoded
            .wrapping_add(panel * decoded.panel_bytes + GAINS_BYTES);
        for _ in 0..slab.steps {
            // SAFETY: the cursor stays within the slab's steps.
            let step = unsafe { cursor.step(layout, 0) };
            // All loads come before the stores, which the compiler must assume to overlap them.
            let mut groups = [[s.zero(); 2]; 2];
            for index in 0..STEP / group {
                groups[index] = scale_and_minimum::<S, F>(s, &F::group(s, step, index * group));
            }
            let mut quads = [s.zero(); 8];
            unroll_8!(QUAD => {
                quads[QUAD] = F::unsigned(s, step, QUAD);
            });
            // SAFETY: the scratch has room for the header and codes of each step of each panel.
            unsafe {
                for index in 0..2 * STEP / group {
                    s.write(header.add(index * LINE), groups[index / 2][index % 2]);
                }
                unroll_8!(QUAD => {
                    s.write(header.add(decoded.header_bytes + QUAD * LINE), quads[QUAD]);
                });
            }
            prefetcher.fetch_far_lines(s, FETCHES);
            header = header.wrapping_add(decoded.header_bytes + decoded.step_bytes);
            cursor.advance(layout);
        }
    }
    prefetcher
}

/// # Safety
/// The slab must be valid and decoded in groups of `GROUP`, and `records` those of its call.
unsafe fn multiply<S: Simd, const GROUP: usize, const LARGEST: usize, const BYTES: usize>(
    s: S,
    slab: &Slab,
    records: &[&[u8]],
    mut prefetcher: Prefetcher,
) {
    for tokens in even_runs(records.len(), tile_tokens::<S>(BYTES)) {
        let tile = Tile::<S, GROUP, LARGEST, BYTES> {
            s,
            slab,
            first_token: tokens.start,
            records: &records[tokens.clone()],
            prefetcher: &mut prefetcher,
        };
        // SAFETY: the caller vouches for the slab, and these tokens are the call's.
        unsafe { with_token_count(tokens.len(), tile) };
    }
}

/// To run it, the slab must be as for [`multiply`], and `records` those of its call from `first_token`
/// on.
struct Tile<'a, S, const GROUP: usize, const LARGEST: usize, const BYTES: usize> {
    s: S,
    slab: &'a Slab<'a>,
    first_token: usize,
    records: &'a [&'a [u8]],
    prefetcher: &'a mut Prefetcher,
}

impl<S: Simd, const GROUP: usize, const LARGEST: usize, const BYTES: usize> PerTokenCount
    for Tile<'_, S, GROUP, LARGEST, BYTES>
{
    const MOST_TOKENS: usize = tile_tokens::<S>(BYTES);

    #[inline(always)]
    unsafe fn run<const TOKENS: usize>(self) {
        self.s.enter(
            #[inline(always)]
            // SAFETY: the caller vouches for the tile, whose slab has the target's panels.
            || unsafe {
                if const { S::TUNING.panels == 2 } {
                    self.multiply::<TOKENS, 2>()
                } else {
                    self.multiply::<TOKENS, 1>()
                }
            },
        )
    }
}

impl<S: Simd, const GROUP: usize, const LARGEST: usize, const BYTES: usize>
    Tile<'_, S, GROUP, LARGEST, BYTES>
{
    /// # Safety
    /// That of the type, with the slab's `PANELS`.
    #[inline(always)]
    unsafe fn multiply<const TOKENS: usize, const PANELS: usize>(self) {
        let Self { s, slab, .. } = self;
        let records = &self.records[..TOKENS];
        let layout = Decoded::<GROUP, LARGEST>::layout();
        let mut state = PassState {
            layout,
            gap: layout.panel_bytes,
            cursor: Cursor::before(&layout, slab.decoded, 0),
            prefetcher: *self.prefetcher,
            values: PassState::values_of(records, slab.values_at),
        };
        let mut totals = [[s.zero(); PANELS]; TOKENS];
        for step in slab.first_step..slab.first_step + slab.steps {
            state.cursor.advance(&layout);
            state.prefetcher.fetch_far_lines(s, FETCHES);
            // SAFETY: the cursor is where this step of the call has been decoded.
            unsafe {
                I8Tile::<Decoded<GROUP, LARGEST>, BYTES>::add_step(s, &state, step, &mut totals)
            };
        }
        *self.prefetcher = state.prefetcher;
        unroll_8!(TOKEN => {
            if const { TOKEN < TOKENS } {
                let scale = s.splat(Head::of(records[TOKEN]).scale);
                for panel in 0..PANELS {
                    // SAFETY: the slab is valid, and the call has these tokens.
                    unsafe { slab.add(s, self.first_token + TOKEN, panel, totals[TOKEN][panel], scale) };
                }
            }
        });
    }
}
