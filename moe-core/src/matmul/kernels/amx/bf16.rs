//! The kernel on BF16 tiles. Stored BF16 loads as it is. Other weights are decoded with their scales
//! folded in, so that sums stay in the tiles for a whole slab.

use super::configure;
use super::feed::{Decoder, TokenFeed, WeightFeed};
use super::order::{Block, Order, SLAB_BYTES};
use crate::format::{Cursor, Format, Group, Layout, STRIP, Step, kept_values, starts_group};
use crate::matmul::call::{Call, SCRATCH_BYTES};
use crate::matmul::encoding::{Encoding, Head};
use crate::matmul::tile_order::TileOrder;
use crate::simd::math::power_of_two;
use crate::simd::x86::{Amx, amx::AmxGuard};
use crate::simd::{LANES, LINE, Method, Simd, unroll_4};
use std::marker::PhantomData;

/// One step of a panel. A slot of the ring has two.
const TILE_BYTES: usize = LANES * LINE;
const DEPTH: usize = SLAB_BYTES / (2 * TILE_BYTES);
const _: () = assert!(2 * SLAB_BYTES <= SCRATCH_BYTES);

/// Decodes eight columns at a time.
struct ToBf16<F> {
    ring: *mut u8,
    groups: [Group<Amx>; 2],
    format: PhantomData<F>,
}

impl<F: Format> ToBf16<F> {
    /// Whether the scales take over the decoder's shift. One that made them larger could overflow.
    const FOLDS_SHIFT: bool = F::VALUE_SHIFT > 0;

    #[inline(always)]
    fn weights(s: Amx, step: Step, group: &Group<Amx>, column: usize) -> <Amx as Simd>::V {
        let values = match Self::FOLDS_SHIFT {
            true => F::value(s, step, group, column),
            false => kept_values::<_, F>(s, step, group, column),
        };
        group.weights::<F>(s, values)
    }
}

impl<F: Format> Decoder for ToBf16<F> {
    const PORTIONS: usize = 4;
    const DEPTH: usize = DEPTH;

    #[inline(always)]
    unsafe fn decode(
        &mut self,
        s: Amx,
        layout: &Layout,
        cursor: Cursor,
        portion: usize,
        slot: usize,
    ) {
        if F::PLAIN_BF16 {
            return;
        }
        let first = 8 * portion;
        for panel in 0..2 {
            // SAFETY: the caller vouches for the step, and the second panel follows the first.
            let step = unsafe { cursor.step(layout, panel * layout.panel_bytes) };
            let group = &mut self.groups[panel];
            // The next step may be of another strip, so each counts as the start of a block.
            if starts_group::<F>(true, first) {
                *group = F::group(s, step, first);
                if Self::FOLDS_SHIFT {
                    group.scale = s.mul(group.scale, s.splat(power_of_two(-F::VALUE_SHIFT)));
                }
            }
            let mut pairs = [s.zero(); 4];
            unroll_4!(PAIR => {
                let low = Self::weights(s, step, group, first + 2 * PAIR);
                let high = Self::weights(s, step, group, first + 2 * PAIR + 1);
                pairs[PAIR] = s.pack_bf16(low, high);
            });
            let tile = (2 * slot + panel) * TILE_BYTES;
            for pair in 0..4 {
                // SAFETY: the ring has this slot, and a tile has a line for each pair of columns.
                unsafe {
                    s.write(
                        self.ring.add(tile + (4 * portion + pair) * LINE),
                        pairs[pair],
                    )
                };
            }
        }
    }
}

/// # Safety
/// The CPU must have AMX, and the call must be checked for `F` and for bf16.
pub(in crate::matmul) unsafe fn run<F: Format>(call: &mut Call) {
    // SAFETY: the caller vouches for the CPU.
    let s = unsafe { Amx::assume() };
    s.enter(
        #[inline(always)]
        // SAFETY: the caller vouches for the call.
        || unsafe { multiply::<F>(s, call) },
    );
    // This encoding has no scale, except the NaN of a token that is not finite.
    let rows = call.strips() * STRIP;
    for (out, record) in call.out.chunks_exact_mut(rows).zip(call.records) {
        if Head::of(record).scale.is_nan() {
            out.fill(f32::NAN);
        }
    }
}

/// # Safety
/// The call must be checked for `F` and for bf16.
#[inline(always)]
unsafe fn multiply<F: Format>(s: Amx, call: &mut Call) {
    let out = call.out.as_mut_ptr().cast::<u8>();
    let ring = call.scratch.as_mut_ptr();
    let call = &*call;
    let layout = &call.layout.known_to::<F>();
    let tokens = TileOrder::new(Encoding::Bf16, layout.steps, call.records, F::PLAIN_BF16);
    let order = &Order::new(call, tokens, DEPTH);
    let tiles = &configure(s, Method::AmxBf16, true, call.records.len());
    let decoder = ToBf16::<F> {
        ring,
        groups: [Group::scaled(s, s.zero()); 2],
        format: PhantomData,
    };
    // SAFETY: the caller vouches for the call.
    let mut weight_feed = unsafe { WeightFeed::<F, _>::start(s, call, order, decoder) };
    let tile_bytes = tokens.tile_bytes();
    let out_pitch = order.strips * STRIP * size_of::<f32>();
    let mut steps_before = 0;
    for index in 0..order.slabs() {
        let slab = order.slab(index);
        let mut token_feed = TokenFeed::new(order, index, 1);
        let stored = Cursor::new(layout, call.panel(2 * slab.strip), slab.steps.start).codes;
        let sums = out.wrapping_add(slab.strip * STRIP * size_of::<f32>());
        for block in 0..order.blocks {
            // After the last block comes the first, in the next strip.
            let mut next_sums = match block + 1 < order.blocks {
                true => sums.wrapping_add(order.block(block + 1).first.first_token * out_pitch),
                false => out.wrapping_add(order.slab(index + 1).strip * STRIP * size_of::<f32>()),
            };
            let block = order.block(block);
            // SAFETY: a checked call's bands have a tile for each step, and another if the order has
            // residuals. The output has this strip for each of their tokens. A slab's steps lie
            // within its strip, and the feed has them in the ring by now.
            unsafe {
                let before = (slab.steps.start != order.steps.start).then_some(sums);
                begin_sums(tiles, block, before, out_pitch);
                for (count, step) in slab.steps.clone().enumerate() {
                    let (weights, gap) = if F::PLAIN_BF16 {
                        (stored.add(count * TILE_BYTES), layout.panel_bytes)
                    } else {
                        let slot = weight_feed.slot(steps_before + count);
                        (ring.add(2 * slot * TILE_BYTES).cast_const(), TILE_BYTES)
                    };
                    // Each tile is loaded just before its first product, and so as long as possible
                    // after its last.
                    tiles.stream::<4>(block.first.tiles.add(step * tile_bytes), LINE);
                    tiles.load::<6>(weights, LINE);
                    tiles.dot_bf16::<0, 4, 6>();
                    tiles.load::<7>(weights.add(gap), LINE);
                    tiles.dot_bf16::<1, 4, 7>();
                    multiply_second_band(tiles, block, step * tile_bytes);
                    if !F::PLAIN_BF16 && tokens.has_residuals {
                        let residuals = (layout.steps + step) * tile_bytes;
                        tiles.stream::<4>(block.first.tiles.add(residuals), LINE);
                        tiles.dot_bf16::<0, 4, 6>();
                        tiles.dot_bf16::<1, 4, 7>();
                        multiply_second_band(tiles, block, residuals);
                    }
                    if order.blocks > 1 {
                        // Two tokens a step are a whole block in a slab.
                        for _ in 0..2 * LANES / DEPTH {
                            s.prefetch(next_sums);
                            s.prefetch(next_sums.wrapping_add(LINE));
                            next_sums = next_sums.wrapping_add(out_pitch);
                        }
                    }
                    weight_feed.keep_up(s, 1);
                    token_feed.keep_up(s, 1);
                }
                store_sums(tiles, block, sums, out_pitch);
            }
        }
        steps_before += slab.steps.len();
    }
}

/// # Safety
/// The block's bands must have a tile at `offset`.
#[inline(always)]
unsafe fn multiply_second_band(tiles: &AmxGuard, block: Block, offset: usize) {
    if let Some(second) = block.second {
        // SAFETY: the caller vouches for this tile.
        unsafe { tiles.stream::<5>(second.tiles.add(offset), LINE) };
        tiles.dot_bf16::<2, 5, 6>();
        tiles.dot_bf16::<3, 5, 7>();
    }
}

/// Starts a block's sums at zero, or at what the slabs `before` have left.
///
/// # Safety
/// `before` must have two lines for each of the call's tokens, `pitch` bytes apart.
#[inline(always)]
unsafe fn begin_sums(tiles: &AmxGuard, block: Block, before: Option<*mut u8>, pitch: usize) {
    let Some(sums) = before else {
        tiles.zero::<0>();
        tiles.zero::<1>();
        tiles.zero::<2>();
        tiles.zero::<3>();
        return;
    };
    // SAFETY: the caller vouches for these tokens.
    unsafe {
        let first = sums.add(block.first.first_token * pitch);
        tiles.load::<0>(first, pitch);
        tiles.load::<1>(first.add(LINE), pitch);
        if let Some(second) = block.second {
            let second = sums.add(second.first_token * pitch);
            tiles.load::<2>(second, pitch);
            tiles.load::<3>(second.add(LINE), pitch);
        }
    }
}

/// # Safety
/// `sums` must have two writable lines for each of the call's tokens, `pitch` bytes apart.
#[inline(always)]
unsafe fn store_sums(tiles: &AmxGuard, block: Block, sums: *mut u8, pitch: usize) {
    // SAFETY: the caller vouches for these tokens.
    unsafe {
        let first = sums.add(block.first.first_token * pitch);
        tiles.store::<0>(first, pitch);
        tiles.store::<1>(first.add(LINE), pitch);
        if let Some(second) = block.second {
            let second = sums.add(second.first_token * pitch);
            tiles.store::<2>(second, pitch);
            tiles.store::<3>(second.add(LINE), pitch);
        }
    }
}
