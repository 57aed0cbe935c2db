//! The kernel on int8 tiles, for formats whose groups are whole steps and have no minimum.
//!
//! A tile is two steps deep, or one where the weights have a scale for each step. Activations have a
//! scale for each tile, so each is a product of its own. A *round* is two such products. Vectors
//! scale the sums of one round while the tile unit works on the next.

use super::configure;
use super::feed::{Decoder, RING_STEPS, TokenFeed, WeightFeed};
use super::order::{Order, TokenBlock};
use crate::format::{ByteFormat, Cursor, Layout, STEP, STRIP};
use crate::matmul::call::{Call, SCRATCH_BYTES};
use crate::matmul::encoding::Head;
use crate::matmul::table::has_long_groups;
use crate::simd::math::power_of_two;
use crate::simd::x86::{Amx, amx::AmxGuard};
use crate::simd::{LANES, LINE, Method, Simd, unroll_8};
use std::marker::PhantomData;
use std::ops::Range;

type Vector = <Amx as Simd>::V;

/// A decoded step of a panel has a line for each quad. Two in a row are a whole tile.
const STEP_BYTES: usize = 8 * LINE;
/// Sums have a line for each panel, and a block has up to 32 tokens.
const SUM_PITCH: usize = 2 * LINE;
const SUMS_BYTES: usize = 2 * LANES * SUM_PITCH;

// The scratch holds a ring for each panel, the scales of each slot, the integer sums of two rounds,
// and the totals of a block.
const RING_BYTES: usize = RING_STEPS * STEP_BYTES;
const SCALES_AT: usize = 2 * RING_BYTES;
const SUMS_AT: usize = SCALES_AT + RING_STEPS * 2 * LINE;
const TOTALS_AT: usize = SUMS_AT + 4 * SUMS_BYTES;
const _: () = assert!(TOTALS_AT + SUMS_BYTES <= SCRATCH_BYTES);

struct ToBytes<F> {
    scratch: *mut u8,
    format: PhantomData<F>,
}

impl<F: ByteFormat> Decoder for ToBytes<F> {
    const PORTIONS: usize = 1;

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

/// Some tokens' values for a strip, two lines each.
#[derive(Clone, Copy)]
struct Totals {
    first: *mut u8,
    pitch: usize,
}

/// A round whose integer sums have yet to be scaled.
struct Unscaled<'a> {
    /// Of the block's tokens, each once.
    records: &'a [&'a [u8]],
    /// The sums of the first product, which those of the second follow.
    sums: *const u8,
    /// For each product, where in a record the token's scale is.
    scale_offsets: [usize; 2],
    /// For each product and panel. They are zero if the round has no second product.
    weight_scales: [[Vector; 2]; 2],
    /// `None` in the first round of a strip.
    from: Option<Totals>,
    to: Totals,
    /// Whether it is the last round of a strip, which applies the scale of each whole token.
    is_last: bool,
}

impl Unscaled<'_> {
    /// Adds the scaled sums of some of the block's tokens to their totals.
    ///
    /// # Safety
    /// The sums and both totals must have the block's tokens, and the records these scales.
    #[inline(always)]
    unsafe fn scale(&self, s: Amx, tokens: Range<usize>) {
        for (token, record) in tokens.clone().zip(&self.records[tokens]) {
            // SAFETY: the caller vouches for all of these.
            unsafe {
                let mut totals = [s.zero(); 2];
                if let Some(from) = self.from {
                    for panel in 0..2 {
                        totals[panel] = s.read(from.first.add(token * from.pitch + panel * LINE));
                    }
                }
                for product in 0..2 {
                    let scale = s.read_splat(record.as_ptr().add(self.scale_offsets[product]));
                    let sums = self.sums.add(product * SUMS_BYTES + token * SUM_PITCH);
                    for panel in 0..2 {
                        let sum = s.mul(s.float_from_i32(s.read(sums.add(panel * LINE))), scale);
                        totals[panel] =
                            s.mul_add(sum, self.weight_scales[product][panel], totals[panel]);
                    }
                }
                if self.is_last {
                    let scale = s.splat(Head::of(record).scale);
                    totals = [s.mul(totals[0], scale), s.mul(totals[1], scale)];
                }
                for panel in 0..2 {
                    s.write(
                        self.to.first.add(token * self.to.pitch + panel * LINE),
                        totals[panel],
                    );
                }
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
        // SAFETY: the caller vouches for the call.
        || unsafe { multiply::<F>(s, call) },
    )
}

/// # Safety
/// That of [`run`].
#[inline(always)]
unsafe fn multiply<F: ByteFormat>(s: Amx, call: &mut Call) {
    let out = call.out.as_mut_ptr().cast::<u8>();
    let scratch = call.scratch.as_mut_ptr();
    let call = &*call;
    let has_long_groups = has_long_groups(F::GROUP, call.layout);
    let tile_steps = if has_long_groups { 2 } else { 1 };
    let order = &Order::new(call, 1);
    let tiles = &configure(s, Method::AmxI8, has_long_groups, call.records.len());
    let decoder = ToBytes::<F> {
        scratch,
        format: PhantomData,
    };
    // SAFETY: the caller vouches for the call.
    let mut weight_feed = unsafe { WeightFeed::<F, _>::start(s, call, order, decoder) };
    let values = call.records[0].as_ptr().wrapping_add(LINE);
    let pitch = call.record_pitch();
    let scales_at = LINE + call.layout.steps * STEP;
    let out_pitch = order.strips * STRIP * size_of::<f32>();
    // The rows of the output would fall into a few sets of the cache.
    let in_scratch = Totals {
        first: scratch.wrapping_add(TOTALS_AT),
        pitch: SUM_PITCH,
    };
    let mut waiting = Unscaled {
        records: &[],
        sums: scratch,
        scale_offsets: [0; 2],
        weight_scales: [[s.zero(); 2]; 2],
        from: None,
        to: in_scratch,
        is_last: false,
    };
    let mut steps_before = 0;
    let mut rounds = 0;
    for index in 0..order.slabs() {
        let slab = order.slab(index);
        let mut token_feed = TokenFeed::new(call, order, index, STEP);
        for block in 0..order.tiles.blocks() {
            let block = order.tiles.block(block);
            let records =
                &call.records[block.first..block.second.unwrap_or(block.first) + order.tiles.rows];
            let in_output = Totals {
                first: out.wrapping_add(block.first * out_pitch + slab.strip * SUM_PITCH),
                pitch: out_pitch,
            };
            for first in slab.steps.clone().step_by(2 * tile_steps) {
                let end = slab.steps.end.min(first + 2 * tile_steps);
                let sums = scratch.wrapping_add(SUMS_AT + rounds % 2 * 2 * SUMS_BYTES);
                let from = if first == slab.steps.start {
                    in_output
                } else {
                    in_scratch
                };
                let mut round = Unscaled {
                    records,
                    sums,
                    scale_offsets: [scales_at + first * size_of::<f32>(); 2],
                    weight_scales: [[s.zero(); 2]; 2],
                    from: (first != order.steps.start).then_some(from),
                    to: if end == slab.steps.end {
                        in_output
                    } else {
                        in_scratch
                    },
                    is_last: end == order.steps.end,
                };
                for product in 0..2 {
                    let step = first + product * tile_steps;
                    if step < end {
                        let slot = weight_feed.slot(steps_before + step - slab.steps.start);
                        round.scale_offsets[product] = scales_at + step * size_of::<f32>();
                        // SAFETY: the records are evenly spaced and have these steps. The feed has
                        // them in the ring by now, and two steps start at an even slot.
                        unsafe {
                            for panel in 0..2 {
                                let scales = scratch.add(SCALES_AT + (2 * slot + panel) * LINE);
                                round.weight_scales[product][panel] = s.read(scales);
                            }
                            let values = values.add(step * STEP);
                            let weights = scratch.add(slot * STEP_BYTES);
                            let sums = sums.add(product * SUMS_BYTES);
                            multiply_block(tiles, block, values, pitch, weights, sums);
                        }
                        weight_feed.keep_up(s, tile_steps);
                        token_feed.keep_up(s, tile_steps);
                    }
                    let count = waiting.records.len();
                    // SAFETY: a round is made as above, and the next writes other sums.
                    unsafe { waiting.scale(s, count * product / 2..count * (product + 1) / 2) };
                }
                waiting = round;
                rounds += 1;
            }
        }
        steps_before += slab.steps.len();
    }
    // SAFETY: a round is made as above.
    unsafe { waiting.scale(s, 0..waiting.records.len()) };
}

/// Writes the integer sums of one tile's depth, for each of the block's tokens.
///
/// # Safety
/// `values` must have that depth for the block's tokens, `pitch` bytes apart. `weights` must lie in
/// the first panel's ring, and `sums` have [`SUMS_BYTES`].
#[inline(always)]
unsafe fn multiply_block(
    tiles: &AmxGuard,
    block: TokenBlock,
    values: *const u8,
    pitch: usize,
    weights: *const u8,
    sums: *mut u8,
) {
    // SAFETY: the caller vouches for all three. A second tile starts within 16 tokens of the first.
    unsafe {
        tiles.stream::<4>(values.add(block.first * pitch), pitch);
        tiles.load::<6>(weights, LINE);
        tiles.zero::<0>();
        tiles.dot_i8::<0, 4, 6>();
        tiles.load::<7>(weights.add(RING_BYTES), LINE);
        tiles.zero::<1>();
        tiles.dot_i8::<1, 4, 7>();
        if let Some(second) = block.second {
            tiles.stream::<5>(values.add(second * pitch), pitch);
            tiles.zero::<2>();
            tiles.dot_i8::<2, 5, 6>();
            tiles.zero::<3>();
            tiles.dot_i8::<3, 5, 7>();
        }
        tiles.store::<0>(sums, SUM_PITCH);
        tiles.store::<1>(sums.add(LINE), SUM_PITCH);
        if let Some(second) = block.second {
            let sums = sums.add((second - block.first) * SUM_PITCH);
            tiles.store::<2>(sums, SUM_PITCH);
            tiles.store::<3>(sums.add(LINE), SUM_PITCH);
        }
    }
}
