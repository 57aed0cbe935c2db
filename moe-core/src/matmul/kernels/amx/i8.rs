//! The kernel on int8 tiles, for formats whose groups are whole steps and have no minimum.
//!
//! A tile is two steps deep, or one where the weights have a scale for each step. Activations have a
//! scale for each tile, so each is a product of its own. A *round* is two such products. Vectors
//! scale the sums of one round while the tile unit works on the next.

use super::configure;
use super::feed::{Decoder, TokenFeed, WeightFeed};
use super::order::{Block, Order, SLAB_BYTES};
use crate::format::{ByteFormat, Cursor, Layout, STEP, STRIP};
use crate::matmul::call::{Call, SCRATCH_BYTES};
use crate::matmul::encoding::{Encoding, Head};
use crate::matmul::table::has_long_groups;
use crate::matmul::tile_order::TileOrder;
use crate::simd::math::power_of_two;
use crate::simd::x86::{Amx, amx::AmxGuard};
use crate::simd::{LANES, LINE, Method, Simd, unroll_8};
use std::marker::PhantomData;

type Vector = <Amx as Simd>::V;

/// A decoded step of a panel has a line for each quad. Two in a row are a whole tile.
const STEP_BYTES: usize = 8 * LINE;
const DEPTH: usize = SLAB_BYTES / (2 * STEP_BYTES);
/// Sums and totals have a line for each panel of each token, and room for 16 tokens in each band.
const SUM_PITCH: usize = 2 * LINE;
const BAND_BYTES: usize = LANES * SUM_PITCH;
const SUMS_BYTES: usize = 2 * BAND_BYTES;

// The scratch holds a ring for each panel, the scales of each slot, the integer sums of two rounds,
// and the totals of a block.
const RING_BYTES: usize = 2 * DEPTH * STEP_BYTES;
const SCALES_AT: usize = 2 * RING_BYTES;
const SUMS_AT: usize = SCALES_AT + 2 * DEPTH * 2 * LINE;
const TOTALS_AT: usize = SUMS_AT + 4 * SUMS_BYTES;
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

/// One band's share of a round whose integer sums have yet to be scaled.
#[derive(Clone, Copy)]
struct Unscaled {
    /// 0 if the block lacks the band.
    tokens: usize,
    /// Those of the first product. The second's are [`SUMS_BYTES`] further on.
    sums: *const u8,
    /// For each product, an f32 for each token.
    token_scales: [*const u8; 2],
    totals: *mut u8,
    /// The band's first token, in the slab's strip. Totals come from there and go back, so that
    /// their bits do not depend on the depth of slabs.
    out: *mut u8,
    out_pitch: usize,
    /// Tokens at the band's start that are the band's before, which alone writes them.
    overlap: usize,
    starts_strip: bool,
    starts_slab: bool,
    ends_slab: bool,
}

impl Unscaled {
    /// Adds the sums to the totals. `weight_scales` are for each product and panel.
    ///
    /// # Safety
    /// Every pointer must have the band's tokens.
    #[inline(always)]
    unsafe fn scale(&self, s: Amx, weight_scales: &[[Vector; 2]; 2]) {
        // SAFETY: the caller vouches for all of these.
        unsafe {
            if self.starts_slab {
                for token in 0..self.tokens {
                    for panel in 0..2 {
                        let total = self.totals.add(token * SUM_PITCH + panel * LINE);
                        let out = self.out.add(token * self.out_pitch + panel * LINE);
                        s.write(
                            total,
                            if self.starts_strip {
                                s.zero()
                            } else {
                                s.read(out)
                            },
                        );
                    }
                }
            }
            for token in 0..self.tokens {
                for panel in 0..2 {
                    let at = token * SUM_PITCH + panel * LINE;
                    let mut total = s.read(self.totals.add(at));
                    for product in 0..2 {
                        let scale =
                            s.read_splat(self.token_scales[product].add(token * size_of::<f32>()));
                        let sum =
                            s.float_from_i32(s.read(self.sums.add(product * SUMS_BYTES + at)));
                        total = s.mul_add(s.mul(sum, scale), weight_scales[product][panel], total);
                    }
                    s.write(self.totals.add(at), total);
                }
            }
            if self.ends_slab {
                for token in self.overlap..self.tokens {
                    for panel in 0..2 {
                        let total = self.totals.add(token * SUM_PITCH + panel * LINE);
                        s.write(
                            self.out.add(token * self.out_pitch + panel * LINE),
                            s.read(total),
                        );
                    }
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
    let out = call.out.as_mut_ptr().cast::<u8>();
    let scratch = call.scratch.as_mut_ptr();
    let call = &*call;
    let has_long_groups = has_long_groups(F::GROUP, call.layout);
    let product_steps = if has_long_groups { 2 } else { 1 };
    let tokens = TileOrder::of(
        Encoding::I8By64,
        call.layout.steps,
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
    let out_pitch = order.strips * STRIP * size_of::<f32>();
    let tile_at = |step: usize| step / 2 * tokens.tile_bytes();
    let no_band = Unscaled {
        tokens: 0,
        sums: scratch,
        token_scales: [scratch.cast_const(); 2],
        totals: scratch,
        out,
        out_pitch,
        overlap: 0,
        starts_strip: false,
        starts_slab: false,
        ends_slab: false,
    };
    let mut waiting = [no_band; 2];
    let mut waiting_scales = [[s.zero(); 2]; 2];
    let mut unstored = None;
    let mut steps_before = 0;
    let mut rounds = 0;
    for index in 0..order.slabs() {
        let slab = order.slab(index);
        let mut token_feed = TokenFeed::new(order, index, 2);
        for block in 0..order.blocks {
            let block = order.block(block);
            for first in slab.steps.clone().step_by(2 * product_steps) {
                let end = slab.steps.end.min(first + 2 * product_steps);
                let sums = scratch.wrapping_add(SUMS_AT + rounds % 2 * 2 * SUMS_BYTES);
                // A product that the round lacks has stale sums, and these scales of zero.
                let mut weight_scales = [[s.zero(); 2]; 2];
                for product in 0..2 {
                    let step = first + product * product_steps;
                    if step < end {
                        let slot = weight_feed.slot(steps_before + step - slab.steps.start);
                        // SAFETY: a checked call's bands have these steps. The feed has them in the
                        // ring by now, and two steps start at an even slot.
                        unsafe {
                            for panel in 0..2 {
                                let scales = scratch.add(SCALES_AT + (2 * slot + panel) * LINE);
                                weight_scales[product][panel] = s.read(scales);
                            }
                            let offset = tile_at(step) + step % 2 * STEP;
                            let weights = scratch.add(slot * STEP_BYTES);
                            multiply_block(tiles, block, offset, weights, unstored);
                        }
                        unstored = Some(Unstored {
                            sums: sums.wrapping_add(product * SUMS_BYTES),
                            has_second_band: block.second.is_some(),
                        });
                        weight_feed.keep_up(s, product_steps);
                        token_feed.keep_up(s, product_steps);
                    }
                    // SAFETY: a round is made as below. Its sums have been stored by now, and the next
                    // round has others.
                    unsafe { waiting[product].scale(s, &waiting_scales) };
                }

                waiting_scales = weight_scales;
                for (place, band) in [Some(block.first), block.second].into_iter().enumerate() {
                    let Some(band) = band else {
                        waiting[place] = no_band;
                        continue;
                    };
                    let scales = band.tiles.wrapping_add(tokens.rows * LINE);
                    waiting[place] = Unscaled {
                        tokens: tokens.rows,
                        sums: sums.wrapping_add(place * BAND_BYTES),
                        token_scales: [
                            scales.wrapping_add(tile_at(first)),
                            scales.wrapping_add(tile_at(end - 1)),
                        ],
                        totals: scratch.wrapping_add(TOTALS_AT + place * BAND_BYTES),
                        out: out
                            .wrapping_add(band.first_token * out_pitch + slab.strip * SUM_PITCH),
                        out_pitch,
                        overlap: block.first.first_token + place * tokens.rows - band.first_token,
                        starts_strip: first == order.steps.start,
                        starts_slab: first == slab.steps.start,
                        ends_slab: end == slab.steps.end,
                    };
                }
                rounds += 1;
            }
        }
        steps_before += slab.steps.len();
    }
    if let Some(last) = unstored {
        // SAFETY: its sums lie in the scratch.
        unsafe { last.store(tiles) };
    }
    for band in &waiting {
        // SAFETY: a round is made as above.
        unsafe { band.scale(s, &waiting_scales) };
    }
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
