//! The byte kernel for many tokens: decode a slab of weights to plain bytes once, then multiply it by
//! all of them.
//!
//! A decoded slab is a panel of a format whose decoder only loads, so the products are those of
//! [`I8Tile`], and are compiled once for all formats.

use super::i8_stream::I8Tile;
use super::prefetch::Prefetcher;
use super::slabs::{Slab, Slabs};
use super::stream::PassState;
use super::{PerTokenCount, with_token_count};
use crate::base::even_runs;
use crate::format::{
    Block, ByteFormat, Cursor, Format, GAINS_BYTES, Group, Layout, STEP, Step, group_columns,
};
use crate::matmul::call::{Call, SCRATCH_BYTES};
use crate::matmul::encoding::Head;
use crate::simd::{LINE, Method, Simd, unroll_8};

/// Steps in a slab, over all of its panels. They take about two thirds of the first-level cache.
const SLAB_STEPS: usize = 32;
/// Fetches for each step, in decoding a panel and in each pass.
const FETCHES: usize = 2;
const _: () = assert!(2 * Decoded::<16, 0>::panel_bytes(SLAB_STEPS) <= SCRATCH_BYTES);

/// A step's header has a line of scales and one of minimums for each group. Its codes are a line for
/// each quad, with bytes of up to `LARGEST`.
struct Decoded<const GROUP: usize, const LARGEST: usize>;

impl<const GROUP: usize, const LARGEST: usize> Decoded<GROUP, LARGEST> {
    const HEADER_BYTES: usize = STEP / GROUP * 2 * LINE;

    const fn panel_bytes(steps: usize) -> usize {
        GAINS_BYTES + steps * (Self::HEADER_BYTES + Self::STEP_BYTES)
    }

    #[inline(always)]
    fn layout() -> Layout {
        Layout::new(
            SLAB_STEPS * STEP,
            STEP,
            Self::HEADER_BYTES,
            Self::STEP_BYTES,
        )
    }
}

impl<const GROUP: usize, const LARGEST: usize> Format for Decoded<GROUP, LARGEST> {
    const BLOCK: Block = Block::Fixed {
        columns: STEP,
        header_bytes: Self::HEADER_BYTES,
    };
    const STEP_BYTES: usize = 8 * LINE;
    const GROUP: usize = GROUP;
    const HAS_MINIMUM: bool = true;

    #[inline(always)]
    fn value<S: Simd>(s: S, step: Step, _: &Group<S>, column: usize) -> S::V {
        let moved = s.shr(step.line(s, column / 4), 8 * (column % 4) as u32);
        s.float_from_i32(s.and(moved, s.splat_bits(0xff)))
    }

    #[inline(always)]
    fn group<S: Simd>(s: S, step: Step, column: usize) -> Group<S> {
        let start = column / GROUP * 2 * LINE;
        Group {
            minimum: s.load_bytes(step.header_bytes(start + LINE)),
            ..Group::scaled(s, s.load_bytes(step.header_bytes(start)))
        }
    }
}

impl<const GROUP: usize, const LARGEST: usize> ByteFormat for Decoded<GROUP, LARGEST> {
    const LARGEST_UNSIGNED: usize = LARGEST;

    #[inline(always)]
    fn unsigned_offset<S: Simd>(s: S, _: &Group<S>) -> S::V {
        s.zero()
    }

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, step: Step, quad: usize) -> S::V {
        step.line(s, quad)
    }

    #[inline(always)]
    fn signed<S: Simd>(s: S, step: Step, _: &Group<S>, quad: usize) -> S::V {
        step.line(s, quad)
    }
}

/// # Safety
/// The CPU must have `S`, and the call must be checked for `F` and for the encoding of its [`I8Tile`].
pub(in crate::matmul) unsafe fn run<S: Simd, F: ByteFormat>(call: &mut Call) {
    // SAFETY: the caller vouches for the CPU and the call.
    unsafe {
        if const { group_columns::<F>() == STEP } {
            run_in_groups::<S, F, STEP>(call)
        } else {
            run_in_groups::<S, F, 16>(call)
        }
    }
}

/// Whether the products for codes of up to `LARGEST` widen their sums as often as `F` needs.
const fn widens_in_time<S: Simd, F: ByteFormat, const GROUP: usize, const LARGEST: usize>() -> bool
{
    let of_decoded = I8Tile::<Decoded<GROUP, LARGEST>, 1>::quads_per_widening::<S>();
    of_decoded <= I8Tile::<F, 1>::quads_per_widening::<S>()
}

/// # Safety
/// That of [`run`], with the format's `GROUP`.
unsafe fn run_in_groups<S: Simd, F: ByteFormat, const GROUP: usize>(call: &mut Call) {
    // SAFETY: the caller vouches for the CPU.
    let s = unsafe { S::assume() };
    // Formats whose sums must be widened equally often share their products. Constant conditions keep
    // the other copies unbuilt.
    let multiply = if const { widens_in_time::<S, F, GROUP, 15>() } {
        multiply::<S, GROUP, 15>
    } else if const { widens_in_time::<S, F, GROUP, 63>() } {
        multiply::<S, GROUP, 63>
    } else if const { widens_in_time::<S, F, GROUP, 127>() } {
        multiply::<S, GROUP, 127>
    } else {
        multiply::<S, GROUP, 255>
    };
    let records = call.records;
    let panels = S::TUNING.panels;
    let passes = records
        .len()
        .div_ceil(S::TUNING.tile_tokens(Method::I8Slab));
    let slabs = Slabs {
        panels,
        depth: SLAB_STEPS / panels,
        fetches_per_step: FETCHES * (panels + passes),
    };
    slabs.each(call, |slab, prefetcher| {
        let prefetcher = s.enter(
            #[inline(always)]
            // SAFETY: the slab is of the checked call, and no deeper than the scratch allows.
            || unsafe { decode::<S, F, GROUP>(s, slab, prefetcher) },
        );
        // SAFETY: the valid slab has just been decoded, and these are its call's tokens.
        unsafe { multiply(s, slab, records, prefetcher) };
    });
}

/// # Safety
/// The slab must be valid for `F`, with the target's panels and at most [`SLAB_STEPS`].
#[inline(always)]
unsafe fn decode<S: Simd, F: ByteFormat, const GROUP: usize>(
    s: S,
    slab: &Slab,
    mut prefetcher: Prefetcher,
) -> Prefetcher {
    let layout = &slab.layout.known_to::<F>();
    let decoded = Decoded::<GROUP, 0>::layout();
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
            for index in 0..STEP / GROUP {
                groups[index] = scale_and_minimum::<S, F>(s, &F::group(s, step, index * GROUP));
            }
            let mut quads = [s.zero(); 8];
            unroll_8!(QUAD => {
                quads[QUAD] = F::unsigned(s, step, QUAD);
            });
            // SAFETY: the scratch has room for the header and codes of each step of each panel.
            unsafe {
                for index in 0..2 * STEP / GROUP {
                    s.write(header.add(index * LINE), groups[index / 2][index % 2]);
                }
                unroll_8!(QUAD => {
                    s.write(header.add(decoded.header_bytes + QUAD * LINE), quads[QUAD]);
                });
            }
            for _ in 0..FETCHES {
                prefetcher.fetch_far(s);
            }
            header = header.wrapping_add(decoded.header_bytes + decoded.step_bytes);
            cursor.advance(layout);
        }
    }
    prefetcher
}

/// What makes weights of a group's unsigned bytes.
#[inline(always)]
fn scale_and_minimum<S: Simd, F: ByteFormat>(s: S, group: &Group<S>) -> [S::V; 2] {
    let scale = s.mul(group.scale, s.splat(1.0 / F::UNSIGNED_SCALE));
    let offsets = F::unsigned_offset(s, group);
    match F::HAS_MINIMUM {
        true => [scale, group.minimum],
        false => [scale, s.mul(scale, s.mul(offsets, s.splat(-1.0)))],
    }
}

/// # Safety
/// The slab must be valid and decoded in groups of `GROUP`, and `records` those of its call.
unsafe fn multiply<S: Simd, const GROUP: usize, const LARGEST: usize>(
    s: S,
    slab: &Slab,
    records: &[&[u8]],
    mut prefetcher: Prefetcher,
) {
    for tokens in even_runs(records.len(), S::TUNING.tile_tokens(Method::I8Slab)) {
        let tile = Tile::<S, GROUP, LARGEST> {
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
struct Tile<'a, S, const GROUP: usize, const LARGEST: usize> {
    s: S,
    slab: &'a Slab<'a>,
    first_token: usize,
    records: &'a [&'a [u8]],
    prefetcher: &'a mut Prefetcher,
}

impl<S: Simd, const GROUP: usize, const LARGEST: usize> PerTokenCount
    for Tile<'_, S, GROUP, LARGEST>
{
    const MOST_TOKENS: usize = S::TUNING.tile_tokens(Method::I8Slab);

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

impl<S: Simd, const GROUP: usize, const LARGEST: usize> Tile<'_, S, GROUP, LARGEST> {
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
            values: PassState::values_of(records),
        };
        let mut totals = [[s.zero(); PANELS]; TOKENS];
        for step in slab.first_step..slab.first_step + slab.steps {
            state.cursor.advance(&layout);
            for _ in 0..FETCHES {
                state.prefetcher.fetch_far(s);
            }
            // SAFETY: the cursor is where this step of the call has been decoded.
            unsafe { I8Tile::<Decoded<GROUP, LARGEST>, 1>::add_step(s, &state, step, &mut totals) };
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
