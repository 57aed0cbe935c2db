//! The kernel on BF16 tiles. Stored BF16 loads as it is. Other weights are decoded with their scales
//! folded in, so that sums stay in the tiles for a whole slab.

use super::configure;
use super::feed::{Decoder, TokenFeed, WeightFeed};
use super::order::{MPair, Order, SLAB_BYTES};
use crate::format::{
    Cursor, Format, Group, KTile, Layout, N_TILE, has_long_decoder, kept_values, starts_group,
};
use crate::matmul::call::{Call, SCRATCH_BYTES};
use crate::matmul::encoding::{Encoding, Head};
use crate::matmul::tile_order::TileOrder;
use crate::simd::math::power_of_two;
use crate::simd::x86::{Amx, amx::AmxGuard};
use crate::simd::{LANES, LINE, Method, Simd, unroll_4};
use std::marker::PhantomData;

/// One K tile of a panel. A slot of the ring has two.
const TILE_BYTES: usize = LANES * LINE;
const SLAB_K_TILES: usize = SLAB_BYTES / (2 * TILE_BYTES);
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
    fn weights(s: Amx, k_tile: KTile, group: &Group<Amx>, column: usize) -> <Amx as Simd>::V {
        let values = match Self::FOLDS_SHIFT {
            true => F::value(s, k_tile, group, column),
            false => kept_values::<_, F>(s, k_tile, group, column),
        };
        group.weights::<F>(s, values)
    }
}

impl<F: Format> Decoder for ToBf16<F> {
    const PORTIONS: usize = 4;
    const SLAB_K_TILES: usize = SLAB_K_TILES;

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
        // SAFETY: the cursor is at a K tile of a first panel, and the ring has the slot.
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
    /// The cursor must be at a K tile of an N tile's first panel, and the ring must have `slot`.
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
            // SAFETY: the cursor is at a K tile of a first panel, and the second panel follows that.
            let k_tile = unsafe { cursor.k_tile(layout, panel * layout.panel_bytes) };
            let group = &mut self.groups[panel];
            // The next K tile may be of another N tile, so each counts as the start of an M pair.
            if starts_group::<F>(true, first) {
                *group = F::group(s, k_tile, first);
                if Self::FOLDS_SHIFT {
                    group.scale = s.mul(group.scale, s.splat(power_of_two(-F::VALUE_SHIFT)));
                }
            }
            let mut pairs = [s.zero(); 4];
            unroll_4!(PAIR => {
                let low = Self::weights(s, k_tile, group, first + 2 * PAIR);
                let high = Self::weights(s, k_tile, group, first + 2 * PAIR + 1);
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
    // SAFETY: an entry runs only on a CPU that has AMX.
    let s = unsafe { Amx::assume() };
    s.enter(
        #[inline(always)]
        // SAFETY: the call is checked for `F`.
        || unsafe { multiply::<F>(s, call) },
    );
    // This encoding has no scale, except the NaN of a token that is not finite.
    let rows = call.n_tiles() * N_TILE;
    for (out, encoded) in call.out.chunks_exact_mut(rows).zip(call.encoded_tokens) {
        if Head::of(encoded).scale.is_nan() {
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
        call.encoded_k_tiles,
        call.encoded_tokens,
        F::FITS_BF16,
    );
    let order = &Order::new(call, tokens, SLAB_K_TILES);
    let tiles = &configure(s, Method::AmxBf16, true, call.encoded_tokens.len());
    let decoder = ToBf16::<F> {
        ring,
        groups: [Group::scaled(s, s.zero()); 2],
        format: PhantomData,
    };
    // SAFETY: the call is checked for `F`.
    let mut weight_feed = unsafe { WeightFeed::<F, _>::start(s, call, order, decoder) };
    let out_pitch = order.n_tiles * N_TILE * size_of::<f32>();
    let sums_of = |n_tile: usize| out.wrapping_add(n_tile * N_TILE * size_of::<f32>());
    let mut k_tiles_before = 0;
    for index in 0..order.slabs() {
        let slab = order.slab(index);
        let mut token_feed = TokenFeed::new(order, index, 1);
        let turns = Turns {
            residual_bit: usize::from(tokens.has_residuals),
            first_tile: slab.k_tiles.start * tokens.tile_bytes(),
            tile_bytes: tokens.tile_bytes(),
            plane_bytes: call.encoded_k_tiles * tokens.tile_bytes(),
            weights: match F::PLAIN_BF16 {
                true => Cursor::new(layout, call.panel(2 * slab.n_tile), slab.k_tiles.start).codes,
                false => ring,
            },
            gap: if F::PLAIN_BF16 {
                layout.panel_bytes
            } else {
                TILE_BYTES
            },
            k_tiles_before,
            slot_mask: weight_feed.slot_mask,
        };
        let sums = sums_of(slab.n_tile);
        let before = (slab.k_tiles.start != order.k_tiles.start).then_some(sums);
        for m_pair in 0..order.m_pairs {
            // After the last M pair comes the first, in the next N tile.
            let mut next_sums = match m_pair + 1 < order.m_pairs {
                true => sums.wrapping_add(order.m_pair(m_pair + 1).first.first_token * out_pitch),
                false => sums_of(order.slab(index + 1).n_tile),
            };
            let m_pair = order.m_pair(m_pair);
            let last_turn = (slab.k_tiles.len() << turns.residual_bit) - 1;
            // SAFETY: a checked call's M tiles have a tile for each K tile, and another if the order has
            // residuals. The output has this N tile for each of their tokens. A slab's K tiles lie
            // within its N tile, and the feed has them in the ring, with at least one more.
            unsafe {
                let first = turns.operands::<F>(0);
                first.load_first_m_tile(tiles, m_pair);
                first.load_others(tiles, m_pair);
                begin_sums(tiles, m_pair, before, out_pitch);
                for turn in 0..=last_turn {
                    match turn < last_turn {
                        true => {
                            multiply_and_load(tiles, m_pair, Some(turns.operands::<F>(turn + 1)))
                        }
                        false => multiply_and_load(tiles, m_pair, None),
                    }
                    if turn & turns.residual_bit != 0 {
                        continue;
                    }
                    if order.m_pairs > 1 {
                        // At this pace, the sums of a whole M pair arrive within a slab.
                        for _ in 0..2 * LANES / SLAB_K_TILES {
                            s.prefetch(next_sums);
                            s.prefetch(next_sums.wrapping_add(LINE));
                            next_sums = next_sums.wrapping_add(out_pitch);
                        }
                    }
                    weight_feed.keep_up(s, 1);
                    token_feed.keep_up(s, 1);
                }
                store_sums(tiles, m_pair, sums, out_pitch);
            }
        }
        k_tiles_before += slab.k_tiles.len();
    }
}

/// Where a slab's operands are. A *turn* is one K tile, or with residuals one plane of a K tile.
struct Turns {
    /// 1 with residuals, where the low bit of a turn is its plane, and otherwise 0.
    residual_bit: usize,
    /// Bytes from the start of an M tile to the slab's first tile, to the next, and to its residuals.
    first_tile: usize,
    tile_bytes: usize,
    plane_bytes: usize,
    /// The slab's first stored K tile, or else the ring.
    weights: *const u8,
    gap: usize,
    /// The K tiles that come before the slab, in the call's order.
    k_tiles_before: usize,
    slot_mask: usize,
}

/// The four tiles that a turn multiplies.
#[derive(Clone, Copy)]
struct Operands {
    /// Where the tile of tokens lies in each M tile.
    offset: usize,
    /// The first panel's tile, and the bytes from there to the second's.
    weights: *const u8,
    gap: usize,
}

impl Turns {
    #[inline(always)]
    fn operands<F: Format>(&self, turn: usize) -> Operands {
        let k_tile = turn >> self.residual_bit;
        let plane = turn & self.residual_bit;
        let tile = match F::PLAIN_BF16 {
            true => k_tile,
            false => 2 * ((self.k_tiles_before + k_tile) & self.slot_mask),
        };
        Operands {
            offset: self.first_tile + k_tile * self.tile_bytes + plane * self.plane_bytes,
            weights: self.weights.wrapping_add(tile * TILE_BYTES),
            gap: self.gap,
        }
    }
}

impl Operands {
    /// # Safety
    /// The M pair's M tiles and the weights must have these tiles.
    #[inline(always)]
    unsafe fn load_first_m_tile(self, tiles: &AmxGuard, m_pair: MPair) {
        // SAFETY: the first M tile has a tile at `offset`.
        unsafe { tiles.stream::<4>(m_pair.first.tiles.add(self.offset), LINE) };
    }

    /// # Safety
    /// The M tiles and the weights must have these tiles.
    #[inline(always)]
    unsafe fn load_others(self, tiles: &AmxGuard, m_pair: MPair) {
        // SAFETY: both panels have a tile at `weights`, and the second M tile has one at `offset`.
        unsafe {
            tiles.load::<6>(self.weights, LINE);
            tiles.load::<7>(self.weights.add(self.gap), LINE);
            if let Some(second) = m_pair.second {
                tiles.stream::<5>(second.tiles.add(self.offset), LINE);
            }
        }
    }
}

/// Multiplies the operands in the tiles, and loads the `next`. A product that follows its own load waits for all of
/// that load's latency, so each tile is loaded as soon as it is free.
///
/// # Safety
/// The M tiles and the weights must have the tiles that `next` names.
#[inline(always)]
unsafe fn multiply_and_load(tiles: &AmxGuard, m_pair: MPair, next: Option<Operands>) {
    tiles.dot_bf16::<0, 4, 6>();
    tiles.dot_bf16::<1, 4, 7>();
    if m_pair.second.is_some() {
        tiles.dot_bf16::<2, 5, 6>();
    }
    if let Some(next) = next {
        // SAFETY: the M tiles and the weights have the tiles that `next` names.
        unsafe { next.load_first_m_tile(tiles, m_pair) };
    }
    if m_pair.second.is_some() {
        tiles.dot_bf16::<3, 5, 7>();
    }
    if let Some(next) = next {
        // SAFETY: the M tiles and the weights have the tiles that `next` names.
        unsafe { next.load_others(tiles, m_pair) };
    }
}

/// Starts an M pair's sums at zero, or at what the slabs `before` have left.
///
/// # Safety
/// `before` must have two lines for each of the call's tokens, `pitch` bytes apart.
#[inline(always)]
unsafe fn begin_sums(tiles: &AmxGuard, m_pair: MPair, before: Option<*mut u8>, pitch: usize) {
    let Some(sums) = before else {
        tiles.zero::<0>();
        tiles.zero::<1>();
        tiles.zero::<2>();
        tiles.zero::<3>();
        return;
    };
    // SAFETY: `sums` has two lines for each token of the call, `pitch` bytes apart.
    unsafe {
        let first = sums.add(m_pair.first.first_token * pitch);
        tiles.load::<0>(first, pitch);
        tiles.load::<1>(first.add(LINE), pitch);
        if let Some(second) = m_pair.second {
            let second = sums.add(second.first_token * pitch);
            tiles.load::<2>(second, pitch);
            tiles.load::<3>(second.add(LINE), pitch);
        }
    }
}

/// # Safety
/// `sums` must have two writable lines for each of the call's tokens, `pitch` bytes apart.
#[inline(always)]
unsafe fn store_sums(tiles: &AmxGuard, m_pair: MPair, sums: *mut u8, pitch: usize) {
    // SAFETY: `sums` has two lines for each token of the call, `pitch` bytes apart.
    unsafe {
        let first = sums.add(m_pair.first.first_token * pitch);
        tiles.store::<0>(first, pitch);
        tiles.store::<1>(first.add(LINE), pitch);
        if let Some(second) = m_pair.second {
            let second = sums.add(second.first_token * pitch);
            tiles.store::<2>(second, pitch);
            tiles.store::<3>(second.add(LINE), pitch);
        }
    }
}
