//! The kernel on int8 tiles, for formats whose groups are whole steps and have no minimum.
//!
//! A tile is two steps deep, or one where the weights have a scale for each step. Activations have a
//! scale for each tile, so each is a product of its own. A *round* is two such products where they
//! share the weights' scales, and otherwise one. Vectors scale the sums of a round while the tile
//! unit works on the first product of the next.

use super::configure;
use super::feed::{Decoder, TokenFeed, WeightFeed};
use super::order::{Block, Order, SLAB_BYTES};
use super::totals::{BAND_BYTES, Round, SUM_PITCH, SUMS_BYTES, Totals};
use crate::format::{ByteFormat, Cursor, Layout, STEP, STRIP};
use crate::matmul::call::{Call, SCRATCH_BYTES};
use crate::matmul::encoding::{Encoding, Head};
use crate::matmul::table::has_long_groups;
use crate::matmul::tile_order::TileOrder;
use crate::simd::math::power_of_two;
use crate::simd::x86::{Amx, amx::AmxGuard};
use crate::simd::{LINE, Method, Simd, unroll_8};
use std::marker::PhantomData;

/// A decoded step of a panel has a line for each quad. Two in a row are a whole tile.
const STEP_BYTES: usize = 8 * LINE;
const DEPTH: usize = SLAB_BYTES / (2 * STEP_BYTES);

// The scratch holds a ring for each panel, the scales of each slot, the integer sums of a round, and
// the totals of a block. A second round's sums would push the first's out of the first-level cache.
const RING_BYTES: usize = 2 * DEPTH * STEP_BYTES;
const SCALES_AT: usize = 2 * RING_BYTES;
const SUMS_AT: usize = SCALES_AT + 2 * DEPTH * 2 * LINE;
const TOTALS_AT: usize = SUMS_AT + 2 * SUMS_BYTES;
const _: () = assert!(TOTALS_AT + SUMS_BYTES <= SCRATCH_BYTES);

struct ToBytes<F> {
    scratch: *mut u8,
    format: PhantomData<F>,
}

impl<F: ByteFormat> Decoder for ToBytes<F> {
    const PORTIONS: usize = 1;
    const DEPTH: usize = DEPTH;

    #[inline(always)]
    unsafe fn decode(&mut self, s: Amx, layout: &Layout, cursor: Cursor, _: usize, slot: usize) {
        for panel in 0..2 {
            // SAFETY: the caller vouches for the step and the slot, and the second panel follows
            // the first.
            unsafe {
                let step = cursor.step(layout, panel * layout.panel_bytes);
                let to = self.scratch.add(panel * RING_BYTES + slot * STEP_BYTES);
                let group = F::group(s, step, 0);
                unroll_8!(QUAD => {
                    s.write(to.add(QUAD * LINE), F::signed(s, step, &group, QUAD));
                });
                let scales = s.mul(group.scale, s.splat(power_of_two(-F::SIGNED_SHIFT)));
                s.write(
                    self.scratch.add(SCALES_AT + (2 * slot + panel) * LINE),
                    scales,
                );
            }
        }
    }
}

/// # Safety
/// The CPU must have AMX, and the call must be checked for `F` and for bytes in groups of 64.
pub(in crate::matmul) unsafe fn run<F: ByteFormat>(call: &mut Call) {
    // SAFETY: the caller vouches for the CPU.
    let s = unsafe { Amx::assume() };
    s.enter(
        #[inline(always)]
        || {
            // SAFETY: the caller vouches for the call.
            unsafe { multiply::<F>(s, call) };
            let rows = call.strips() * STRIP;
            for (out, record) in call.out.chunks_exact_mut(rows).zip(call.records) {
                let scale = s.splat(Head::of(record).scale);
                for out in out.as_chunks_mut().0 {
                    *out = s.to_floats(s.mul(s.load(out), scale));
                }
            }
        },
    )
}

/// Leaves out the scale of each whole token.
///
/// # Safety
/// That of [`run`].
#[inline(always)]
unsafe fn multiply<F: ByteFormat>(s: Amx, call: &mut Call) {
    assert!(call.first_step == 0, "no staged format has this kernel");
    let out = call.out.as_mut_ptr().cast::<u8>();
    let scratch = call.scratch.as_mut_ptr();
    let call = &*call;
    let has_long_groups = has_long_groups(F::GROUP, call.layout);
    let product_steps = if has_long_groups { 2 } else { 1 };
    let tokens = TileOrder::of(
        Encoding::I8By64,
        call.record_steps,
        call.records.len(),
        false,
    );
    let order = &Order::new(call, tokens, DEPTH);
    let tiles = &configure(s, Method::AmxI8, has_long_groups, call.records.len());
    let decoder = ToBytes::<F> {
        scratch,
        format: PhantomData,
    };
    // SAFETY: the caller vouches for the call.
    let mut weight_feed = unsafe { WeightFeed::<F, _>::start(s, call, order, decoder) };
    let totals = Totals {
        sums: scratch.wrapping_add(SUMS_AT),
        between: scratch.wrapping_add(TOTALS_AT),
        out_pitch: order.strips * STRIP * size_of::<f32>(),
        tokens,
    };
    let round_steps = match has_long_groups && shares_scales_in_pairs(call) {
        true => 2 * product_steps,
        false => product_steps,
    };
    let mut unstored = None;
    let mut unscaled: Option<Round> = None;
    let mut steps_before = 0;
    for index in 0..order.slabs() {
        let slab = order.slab(index);
        let mut token_feed = TokenFeed::new(order, index, 2);
        for block in 0..order.blocks {
            let block = order.block(block);
            for first in slab.steps.clone().step_by(round_steps) {
                let end = slab.steps.end.min(first + round_steps);
                let first_slot = weight_feed.slot(steps_before + first - slab.steps.start);
                let scales = scratch.wrapping_add(SCALES_AT + 2 * first_slot * LINE);
                let round = Round {
                    block,
                    tile: first / 2,
                    has_two_products: end - first > product_steps,
                    // SAFETY: the feed has this step in the ring by now.
                    weight_scales: unsafe { [s.read(scales), s.read(scales.add(LINE))] },
                    out: out.wrapping_add(slab.strip * SUM_PITCH),
                    starts_strip: first == order.steps.start,
                    starts_slab: first == slab.steps.start,
                    ends_slab: end == slab.steps.end,
                };
                for (product, step) in (first..end).step_by(product_steps).enumerate() {
                    let slot = weight_feed.slot(steps_before + step - slab.steps.start);
                    let offset = step / 2 * tokens.tile_bytes() + step % 2 * STEP;
                    // SAFETY: a checked call's bands have these steps. The feed has them in the ring
                    // by now, and two steps start at an even slot.
                    unsafe {
                        let weights = scratch.add(slot * STEP_BYTES);
                        multiply_block(tiles, block, offset, weights, unstored);
                    }
                    unstored = Some(Unstored {
                        sums: totals.sums.wrapping_add(product * SUMS_BYTES),
                        has_second_band: block.second.is_some(),
                    });
                    weight_feed.keep_up(s, product_steps);
                    token_feed.keep_up(s, product_steps);
                    if let Some(before) = unscaled.take() {
                        // SAFETY: it is a round of this call, whose last sums have just been stored.
                        unsafe { totals.add(s, &before) };
                    }
                }
                unscaled = Some(round);
            }
        }
        steps_before += slab.steps.len();
    }
    if let (Some(product), Some(round)) = (unstored, unscaled) {
        // SAFETY: the sums lie in the scratch, and the round is one of this call.
        unsafe {
            product.store(tiles);
            totals.add(s, &round);
        }
    }
}

/// Whether a call's whole tiles, taken two at a time, never straddle blocks of the weights.
#[inline(always)]
fn shares_scales_in_pairs(call: &Call) -> bool {
    let is_aligned = |steps: usize| steps.is_multiple_of(4);
    call.layout.blocks() == 1
        || is_aligned(call.layout.block_steps) && is_aligned(call.steps().start)
}

/// Where the sums that are in the tiles belong.
#[derive(Clone, Copy)]
struct Unstored {
    /// It has [`SUMS_BYTES`].
    sums: *mut u8,
    has_second_band: bool,
}

impl Unstored {
    /// # Safety
    /// The sums must be writable.
    #[inline(always)]
    unsafe fn store(self, tiles: &AmxGuard) {
        // SAFETY: the caller vouches for the sums, which have room for two bands.
        unsafe {
            tiles.store::<0>(self.sums, SUM_PITCH);
            tiles.store::<1>(self.sums.add(LINE), SUM_PITCH);
            if self.has_second_band {
                tiles.store::<2>(self.sums.add(BAND_BYTES), SUM_PITCH);
                tiles.store::<3>(self.sums.add(BAND_BYTES + LINE), SUM_PITCH);
            }
        }
    }
}

/// Leaves one product of a block in the tiles. The product `before` is stored in between, so that
/// no instruction waits for the one just before it.
///
/// # Safety
/// The block's bands must have a tile, or its second half, at `offset`. `weights` must lie in the
/// first panel's ring, and `before` be writable.
#[inline(always)]
unsafe fn multiply_block(
    tiles: &AmxGuard,
    block: Block,
    offset: usize,
    weights: *const u8,
    before: Option<Unstored>,
) {
    // SAFETY: the caller vouches for all three.
    unsafe {
        tiles.stream::<4>(block.first.tiles.add(offset), LINE);
        if let Some(second) = block.second {
            tiles.stream::<5>(second.tiles.add(offset), LINE);
        }
        tiles.load::<6>(weights, LINE);
        tiles.load::<7>(weights.add(RING_BYTES), LINE);
        if let Some(before) = before {
            before.store(tiles);
        }
    }
    tiles.zero::<0>();
    tiles.zero::<1>();
    tiles.zero::<2>();
    tiles.zero::<3>();
    tiles.dot_i8::<0, 4, 6>();
    tiles.dot_i8::<1, 4, 7>();
    if block.second.is_some() {
        tiles.dot_i8::<2, 5, 6>();
        tiles.dot_i8::<3, 5, 7>();
    }
}
