//! The kernel on int8 tiles, for formats whose groups are whole K tiles and have no minimum, and for any that
//! have been [rounded](super::rounded) to such a form.
//!
//! A tile is two K tiles deep, or one where the weights have a scale for each K tile. Activations have a
//! scale for each tile, so each is a product of its own. A *round* is two such products where they
//! share the weights' scales, and otherwise one. Vectors scale the sums of a round while the tile
//! unit works on the first product of the next.

use super::configure;
use super::feed::{Decoder, TokenFeed, WeightFeed};
use super::order::{MPair, Order, SLAB_BYTES};
use super::totals::{M_TILE_BYTES, Round, SUM_PITCH, SUMS_BYTES, Totals};
use crate::format::{ByteFormat, Cursor, Format, K_TILE, Layout, N_TILE};
use crate::matmul::call::{Call, SCRATCH_BYTES};
use crate::matmul::encoding::{Encoding, Head};
use crate::matmul::table::has_long_groups;
use crate::matmul::tile_order::TileOrder;
use crate::simd::math::power_of_two;
use crate::simd::x86::{Amx, amx::AmxGuard};
use crate::simd::{LINE, Method, Simd, unroll_8};
use std::marker::PhantomData;

/// A decoded K tile of a panel has a line for each quad. Two in a row are a whole tile.
const K_TILE_BYTES: usize = 8 * LINE;
pub(super) const SLAB_K_TILES: usize = SLAB_BYTES / (2 * K_TILE_BYTES);

// The scratch holds a ring for each panel, the scales of each slot, the integer sums of a round, and
// the totals of an M pair. A second round's sums would push the first's out of the first-level cache.
const RING_BYTES: usize = 2 * SLAB_K_TILES * K_TILE_BYTES;
const SCALES_AT: usize = 2 * RING_BYTES;
const SUMS_AT: usize = SCALES_AT + 2 * SLAB_K_TILES * 2 * LINE;
const TOTALS_AT: usize = SUMS_AT + 2 * SUMS_BYTES;
const _: () = assert!(TOTALS_AT + SUMS_BYTES <= SCRATCH_BYTES);

/// The ring in a call's scratch.
#[derive(Clone, Copy)]
pub(super) struct Ring(*mut u8);

impl Ring {
    /// The line of a `quad` in a panel's `slot`.
    #[inline(always)]
    pub fn quad(self, panel: usize, slot: usize, quad: usize) -> *mut u8 {
        (self.0).wrapping_add(panel * RING_BYTES + slot * K_TILE_BYTES + quad * LINE)
    }

    /// The line with a panel's scales for the round that starts at `slot`.
    #[inline(always)]
    pub fn scales(self, panel: usize, slot: usize) -> *mut u8 {
        self.0.wrapping_add(SCALES_AT + (2 * slot + panel) * LINE)
    }
}

/// How many K tiles a product and a round have.
#[derive(Clone, Copy)]
pub(super) struct Depths {
    pub product: usize,
    pub round: usize,
}

struct ToBytes<F> {
    ring: Ring,
    format: PhantomData<F>,
}

impl<F: ByteFormat> Decoder for ToBytes<F> {
    const PORTIONS: usize = 1;
    const SLAB_K_TILES: usize = SLAB_K_TILES;

    #[inline(always)]
    unsafe fn decode(&mut self, s: Amx, layout: &Layout, cursor: Cursor, _: usize, slot: usize) {
        for panel in 0..2 {
            // SAFETY: the cursor is at a K tile of a first panel, the second panel follows that, and the ring has the
            // slot.
            unsafe {
                let k_tile = cursor.k_tile(layout, panel * layout.panel_bytes);
                let group = F::group(s, k_tile, 0);
                unroll_8!(QUAD => {
                    s.write(self.ring.quad(panel, slot, QUAD), F::signed(s, k_tile, &group, QUAD));
                });
                let scales = s.mul(group.scale, s.splat(power_of_two(-F::SIGNED_SHIFT)));
                s.write(self.ring.scales(panel, slot), scales);
            }
        }
    }
}

/// # Safety
/// The CPU must have AMX, and the call must be checked for `F` and for bytes in groups of 64.
pub(in crate::matmul) unsafe fn run<F: ByteFormat>(call: &mut Call) {
    let depths = |call: &Call| match has_long_groups(F::GROUP, call.layout) {
        true if shares_scales_in_pairs(call) => Depths {
            product: 2,
            round: 4,
        },
        true => Depths {
            product: 2,
            round: 2,
        },
        false => Depths {
            product: 1,
            round: 1,
        },
    };
    let format = PhantomData::<F>;
    // SAFETY: the call is checked for `F`, and this decoder gives each round its scales.
    unsafe { run_with::<F, _>(call, depths, |ring| ToBytes { ring, format }) }
}

/// # Safety
/// The CPU must have AMX, and the call must be checked for `F` and for bytes in groups of 64. The decoder must be for
/// `F`, and fill the ring for whole products of these `depths`.
#[inline(always)]
pub(super) unsafe fn run_with<F: Format, D: Decoder>(
    call: &mut Call,
    depths: impl FnOnce(&Call) -> Depths,
    decoder: impl FnOnce(Ring) -> D,
) {
    // SAFETY: an entry runs only on a CPU that has AMX.
    let s = unsafe { Amx::assume() };
    s.enter(
        #[inline(always)]
        || {
            let depths = depths(call);
            // SAFETY: the call is checked for `F`.
            unsafe { multiply::<F, D>(s, call, depths, decoder) };
            let rows = call.n_tiles() * N_TILE;
            for (out, encoded) in call.out.chunks_exact_mut(rows).zip(call.encoded_tokens) {
                let scale = s.splat(Head::of(encoded).scale);
                for out in out.as_chunks_mut().0 {
                    *out = s.to_floats(s.mul(s.load(out), scale));
                }
            }
        },
    )
}

/// Multiplies a call, but leaves out the scale of each whole token.
///
/// # Safety
/// The conditions of [`run_with`] must hold.
#[inline(always)]
unsafe fn multiply<F: Format, D: Decoder>(
    s: Amx,
    call: &mut Call,
    depths: Depths,
    decoder: impl FnOnce(Ring) -> D,
) {
    let out = call.out.as_mut_ptr().cast::<u8>();
    let scratch = call.scratch.as_mut_ptr();
    let call = &*call;
    let ring = Ring(scratch);
    let (product_k_tiles, round_k_tiles) = (depths.product, depths.round);
    let tokens = TileOrder::of(
        Encoding::I8By64,
        call.encoded_k_tiles,
        call.encoded_tokens.len(),
        false,
    );
    let order = &Order::new(call, tokens, SLAB_K_TILES);
    let tiles = &configure(
        s,
        Method::AmxI8,
        product_k_tiles == 2,
        call.encoded_tokens.len(),
    );
    // SAFETY: the call is checked for `F`.
    let mut weight_feed = unsafe { WeightFeed::<F, _>::start(s, call, order, decoder(ring)) };
    let totals = Totals {
        sums: scratch.wrapping_add(SUMS_AT),
        between: scratch.wrapping_add(TOTALS_AT),
        out_pitch: order.n_tiles * N_TILE * size_of::<f32>(),
        tokens,
    };
    let mut unstored = None;
    let mut unscaled: Option<Round> = None;
    let mut k_tiles_before = 0;
    for index in 0..order.slabs() {
        let slab = order.slab(index);
        let mut token_feed = TokenFeed::new(order, index, 2);
        for m_pair in 0..order.m_pairs {
            let m_pair = order.m_pair(m_pair);
            for first in slab.k_tiles.clone().step_by(round_k_tiles) {
                let end = slab.k_tiles.end.min(first + round_k_tiles);
                let first_slot = weight_feed.slot(k_tiles_before + first - slab.k_tiles.start);
                let round = Round {
                    m_pair,
                    tile: first / 2,
                    has_two_products: end - first > product_k_tiles,
                    // SAFETY: the feed has this K tile in the ring by now.
                    weight_scales: unsafe {
                        [
                            s.read(ring.scales(0, first_slot)),
                            s.read(ring.scales(1, first_slot)),
                        ]
                    },
                    out: out.wrapping_add(slab.n_tile * SUM_PITCH),
                    starts_n_tile: first == order.k_tiles.start,
                    starts_slab: first == slab.k_tiles.start,
                    ends_slab: end == slab.k_tiles.end,
                };
                for (product, k_tile) in (first..end).step_by(product_k_tiles).enumerate() {
                    let slot = weight_feed.slot(k_tiles_before + k_tile - slab.k_tiles.start);
                    let offset = k_tile / 2 * tokens.tile_bytes() + k_tile % 2 * K_TILE;
                    // SAFETY: a checked call's M tiles have these K tiles. The feed has them in the ring
                    // by now, and two K tiles start at an even slot.
                    unsafe {
                        multiply_pair(tiles, m_pair, offset, ring.quad(0, slot, 0), unstored)
                    };
                    unstored = Some(Unstored {
                        sums: totals.sums.wrapping_add(product * SUMS_BYTES),
                        has_second_m_tile: m_pair.second.is_some(),
                    });
                    weight_feed.keep_up(s, product_k_tiles);
                    token_feed.keep_up(s, product_k_tiles);
                    if let Some(before) = unscaled.take() {
                        // SAFETY: `before` is a round of this call, whose last sums have just been stored.
                        unsafe { totals.add(s, &before) };
                    }
                }
                unscaled = Some(round);
            }
        }
        k_tiles_before += slab.k_tiles.len();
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
    let is_aligned = |k_tiles: usize| k_tiles.is_multiple_of(4);
    call.layout.blocks() == 1
        || is_aligned(call.layout.block_k_tiles) && is_aligned(call.k_tiles().start)
}

/// Where the sums that are in the tiles belong.
#[derive(Clone, Copy)]
struct Unstored {
    /// The start of [`SUMS_BYTES`] bytes.
    sums: *mut u8,
    has_second_m_tile: bool,
}

impl Unstored {
    /// # Safety
    /// The sums must be writable.
    #[inline(always)]
    unsafe fn store(self, tiles: &AmxGuard) {
        // SAFETY: `sums` is writable, and has space for two M tiles.
        unsafe {
            tiles.store::<0>(self.sums, SUM_PITCH);
            tiles.store::<1>(self.sums.add(LINE), SUM_PITCH);
            if self.has_second_m_tile {
                tiles.store::<2>(self.sums.add(M_TILE_BYTES), SUM_PITCH);
                tiles.store::<3>(self.sums.add(M_TILE_BYTES + LINE), SUM_PITCH);
            }
        }
    }
}

/// Leaves one product of an M pair in the tiles. The product `before` is stored in between, so that
/// no instruction waits for the one just before it.
///
/// # Safety
/// The M pair's M tiles must have a tile, or its second half, at `offset`. `weights` must lie in the
/// first panel's ring, and `before` be writable.
#[inline(always)]
unsafe fn multiply_pair(
    tiles: &AmxGuard,
    m_pair: MPair,
    offset: usize,
    weights: *const u8,
    before: Option<Unstored>,
) {
    // SAFETY: the M tiles have a tile at `offset`, the ring has one for each panel at `weights`, and `before` is
    // writable.
    unsafe {
        tiles.stream::<4>(m_pair.first.tiles.add(offset), LINE);
        if let Some(second) = m_pair.second {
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
    if m_pair.second.is_some() {
        tiles.dot_i8::<2, 5, 6>();
        tiles.dot_i8::<3, 5, 7>();
    }
}
