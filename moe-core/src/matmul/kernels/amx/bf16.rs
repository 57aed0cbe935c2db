//! The kernel on BF16 tiles. Stored BF16 loads as it is. Other weights are decoded with their scales
//! folded in, so that sums stay in the tiles for a whole slab.

use super::configure;
use super::feed::{Decoder, TokenFeed, WeightFeed};
use super::order::{Block, Order, SLAB_BYTES};
use crate::format::{
    Cursor, Format, Group, Layout, STRIP, Step, has_long_decoder, kept_values, starts_group,
};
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
        // SAFETY: the caller vouches for the step and the slot, and the portion is the same.
        unsafe {
            // Where each portion is arranged in a way of its own, the decoder must know which it has.
            if const { has_long_decoder::<F>() } {
                unroll_4!(PORTION => {
                    if portion == PORTION {
                        self.decode_portion(s, layout, cursor, PORTION, slot);
                    }
                });
            } else {
                self.decode_portion(s, layout, cursor, portion, slot);
            }
        }
    }
}

impl<F: Format> ToBf16<F> {
    /// # Safety
    /// That of [`Decoder::decode`].
    #[inline(always)]
    unsafe fn decode_portion(
        &mut self,
        s: Amx,
        layout: &Layout,
        cursor: Cursor,
        portion: usize,
        slot: usize,
    ) {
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
                pairs[PAIR] = match F::FITS_BF16 {
                    // The low half of each is zero, so nothing needs rounding or shuffling.
                    true => s.merge_u16(s.shr(low, 16), high),
                    false => s.pack_bf16(low, high),
                };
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
    let tokens = TileOrder::new(
        Encoding::Bf16,
        call.record_steps,
        call.records,
        F::FITS_BF16,
    );
    let order = &Order::new(call, tokens, DEPTH);
    let tiles = &configure(s, Method::AmxBf16, true, call.records.len());
    let decoder = ToBf16::<F> {
        ring,
        groups: [Group::scaled(s, s.zero()); 2],
        format: PhantomData,
    };
    // SAFETY: the caller vouches for the call.
    let mut weight_feed = unsafe { WeightFeed::<F, _>::start(s, call, order, decoder) };
    let out_pitch = order.strips * STRIP * size_of::<f32>();
    let sums_of = |strip: usize| out.wrapping_add(strip * STRIP * size_of::<f32>());
    let mut steps_before = 0;
    for index in 0..order.slabs() {
        let slab = order.slab(index);
        let mut token_feed = TokenFeed::new(order, index, 1);
        let turns = Turns {
            residual_bit: usize::from(tokens.has_residuals),
            first_tile: slab.steps.start * tokens.tile_bytes(),
            tile_bytes: tokens.tile_bytes(),
            plane_bytes: call.record_steps * tokens.tile_bytes(),
            weights: match F::PLAIN_BF16 {
                true => Cursor::new(layout, call.panel(2 * slab.strip), slab.steps.start).codes,
                false => ring,
            },
            gap: if F::PLAIN_BF16 {
                layout.panel_bytes
            } else {
                TILE_BYTES
            },
            steps_before,
            slot_mask: weight_feed.slot_mask,
        };
        let sums = sums_of(slab.strip);
        let before = (slab.steps.start != order.steps.start).then_some(sums);
        for block in 0..order.blocks {
            // After the last block comes the first, in the next strip.
            let mut next_sums = match block + 1 < order.blocks {
                true => sums.wrapping_add(order.block(block + 1).first.first_token * out_pitch),
                false => sums_of(order.slab(index + 1).strip),
            };
            let block = order.block(block);
            let last_turn = (slab.steps.len() << turns.residual_bit) - 1;
            // SAFETY: a checked call's bands have a tile for each step, and another if the order has
            // residuals. The output has this strip for each of their tokens. A slab's steps lie
            // within its strip, and the feed has them in the ring, with at least one more.
            unsafe {
                let first = turns.operands::<F>(0);
                first.load_first_band(tiles, block);
                first.load_others(tiles, block);
                begin_sums(tiles, block, before, out_pitch);
                for turn in 0..=last_turn {
                    match turn < last_turn {
                        true => {
                            multiply_and_load(tiles, block, Some(turns.operands::<F>(turn + 1)))
                        }
                        false => multiply_and_load(tiles, block, None),
                    }
                    if turn & turns.residual_bit != 0 {
                        continue;
                    }
                    if order.blocks > 1 {
                        // At this pace, the sums of a whole block arrive within a slab.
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

/// Where a slab's operands are. A *turn* is one step, or with residuals one plane of a step.
struct Turns {
    /// 1 with residuals, where the low bit of a turn is its plane, and otherwise 0.
    residual_bit: usize,
    /// Bytes from the start of a band to the slab's first tile, to the next, and to its residuals.
    first_tile: usize,
    tile_bytes: usize,
    plane_bytes: usize,
    /// The slab's first stored step, or else the ring.
    weights: *const u8,
    gap: usize,
    /// In the call's order.
    steps_before: usize,
    slot_mask: usize,
}

/// The four tiles that a turn multiplies.
#[derive(Clone, Copy)]
struct Operands {
    /// Of a tile in each band.
    offset: usize,
    /// The first panel's tile, and the bytes from there to the second's.
    weights: *const u8,
    gap: usize,
}

impl Turns {
    #[inline(always)]
    fn operands<F: Format>(&self, turn: usize) -> Operands {
        let step = turn >> self.residual_bit;
        let plane = turn & self.residual_bit;
        let tile = match F::PLAIN_BF16 {
            true => step,
            false => 2 * ((self.steps_before + step) & self.slot_mask),
        };
        Operands {
            offset: self.first_tile + step * self.tile_bytes + plane * self.plane_bytes,
            weights: self.weights.wrapping_add(tile * TILE_BYTES),
            gap: self.gap,
        }
    }
}

impl Operands {
    /// # Safety
    /// The block's bands and the weights must have these tiles.
    #[inline(always)]
    unsafe fn load_first_band(self, tiles: &AmxGuard, block: Block) {
        // SAFETY: the caller vouches for this tile.
        unsafe { tiles.stream::<4>(block.first.tiles.add(self.offset), LINE) };
    }

    /// # Safety
    /// That of [`Self::load_first_band`].
    #[inline(always)]
    unsafe fn load_others(self, tiles: &AmxGuard, block: Block) {
        // SAFETY: the caller vouches for these tiles.
        unsafe {
            tiles.load::<6>(self.weights, LINE);
            tiles.load::<7>(self.weights.add(self.gap), LINE);
            if let Some(second) = block.second {
                tiles.stream::<5>(second.tiles.add(self.offset), LINE);
            }
        }
    }
}

/// Multiplies the operands in the tiles, and loads the `next`. A product that follows its own load
/// waits for all of that load's latency, so each tile is loaded as soon as it is free.
///
/// # Safety
/// That of [`Operands::load_first_band`], for `next`.
#[inline(always)]
unsafe fn multiply_and_load(tiles: &AmxGuard, block: Block, next: Option<Operands>) {
    tiles.dot_bf16::<0, 4, 6>();
    tiles.dot_bf16::<1, 4, 7>();
    if block.second.is_some() {
        tiles.dot_bf16::<2, 5, 6>();
    }
    if let Some(next) = next {
        // SAFETY: the caller vouches for the operands.
        unsafe { next.load_first_band(tiles, block) };
    }
    if block.second.is_some() {
        tiles.dot_bf16::<3, 5, 7>();
    }
    if let Some(next) = next {
        // SAFETY: the caller vouches for the operands.
        unsafe { next.load_others(tiles, block) };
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
