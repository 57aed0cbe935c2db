//! What goes on beside the tile products: decoding weights, and prefetching weights and tokens.
//!
//! It comes in small, even portions. A long burst of vector work would fill the core's queues, and
//! leave the tile unit without instructions.

use super::order::Order;
use crate::format::{Cursor, Format, Layout};
use crate::matmul::call::Call;
use crate::matmul::kernels::prefetch::{Prefetcher, code_lines, header_lines};
use crate::simd::x86::Amx;
use crate::simd::{LINE, Simd};
use std::marker::PhantomData;

/// With one M pair, a K tile is decoded this long before its only use. That keeps the ring
/// in the first-level cache, and lets the stores finish before a tile loads them.
const SHORT_LEAD: usize = 4;
/// K tiles by which prefetching runs ahead of decoding.
const FETCH_LEAD: usize = 16;

/// Turns K tiles of an N tile into tiles.
pub trait Decoder {
    /// The portions in which it takes a K tile: 1 or 4.
    const PORTIONS: usize;
    /// K tiles in a slab: a power of two. The ring has slots for two slabs.
    const SLAB_K_TILES: usize;

    /// Decodes a portion of both panels' K tile into a `slot` of the ring. Portions come in order.
    ///
    /// # Safety
    /// The cursor must be at a K tile of an N tile's first panel, and the slot in the ring.
    unsafe fn decode(
        &mut self,
        s: Amx,
        layout: &Layout,
        cursor: Cursor,
        portion: usize,
        slot: usize,
    );
}

/// A K tile in the order of a call's slabs. Past the last come the N tiles of the next call.
struct Walker {
    cursor: Cursor,
    /// The K tiles that are left in the slab, this one included.
    k_tiles_left: usize,
    slab: usize,
}

impl Walker {
    #[inline(always)]
    fn new(call: &Call, layout: &Layout, order: &Order, index: usize) -> Self {
        let slab = order.slab(index);
        let (cursor, k_tiles_left) = if slab.k_tiles.is_empty() {
            let n_tile = call.next.wrapping_add(slab.n_tile * layout.n_tile_bytes());
            (Cursor::start(layout, n_tile), order.slab_k_tiles)
        } else {
            let n_tile = call.panel(2 * slab.n_tile);
            (
                Cursor::new(layout, n_tile, slab.k_tiles.start),
                slab.k_tiles.len(),
            )
        };
        Self {
            cursor,
            k_tiles_left,
            slab: index,
        }
    }

    #[inline(always)]
    fn advance(&mut self, call: &Call, layout: &Layout, order: &Order) {
        self.cursor.advance(layout);
        self.k_tiles_left -= 1;
        if self.k_tiles_left == 0 {
            std::hint::cold_path();
            *self = Self::new(call, layout, order, self.slab + 1);
        }
    }
}

/// Keeps the ring filled with the K tiles that the tiles take next.
pub struct WeightFeed<'a, F, D> {
    call: &'a Call<'a>,
    layout: Layout,
    order: &'a Order,
    decoder: D,
    decoding: Walker,
    fetching: Walker,
    /// For staged weights, what is prefetched in place of `fetching`, with its fetches for each K tile of each M pair.
    later_rows: Option<(Prefetcher, usize)>,
    /// K tiles in the call, and those decoded so far.
    k_tiles: usize,
    decoded: usize,
    portion: usize,
    /// The K tiles in the ring are a power of two, and this is one less.
    pub slot_mask: usize,
    m_pairs: usize,
    /// Portions that are due, times `m_pairs`.
    owed: usize,
    format: PhantomData<F>,
}

impl<'a, F: Format, D: Decoder> WeightFeed<'a, F, D> {
    /// Decodes the first K tiles. The call before has prefetched them.
    ///
    /// # Safety
    /// The call must be checked for `F`, and have this order, with the decoder's slab size. The decoder must be for
    /// `F`.
    #[inline(always)]
    pub unsafe fn start(s: Amx, call: &'a Call<'a>, order: &'a Order, decoder: D) -> Self {
        let layout = call.layout.known_to::<F>();
        let m_pairs = order.m_pairs;
        let (lead, ring_k_tiles) = match m_pairs {
            1 => (SHORT_LEAD, 2 * SHORT_LEAD),
            _ => (D::SLAB_K_TILES, 2 * D::SLAB_K_TILES),
        };
        let k_tiles = order.n_tiles * order.k_tiles.len();
        let later_rows = call.ahead.map(|ahead| {
            let fetches = ahead.bytes.div_ceil(LINE * k_tiles * m_pairs);
            (
                ahead.prefetcher((fetches * k_tiles * m_pairs).max(1)),
                fetches,
            )
        });
        let mut feed = Self {
            call,
            layout,
            order,
            decoder,
            decoding: Walker::new(call, &layout, order, 0),
            fetching: Walker::new(call, &layout, order, 0),
            later_rows,
            k_tiles,
            decoded: 0,
            portion: 0,
            slot_mask: ring_k_tiles - 1,
            m_pairs,
            owed: 0,
            format: PhantomData,
        };
        for _ in 0..FETCH_LEAD {
            feed.fetching.advance(call, &layout, order);
        }
        for _ in 0..lead * D::PORTIONS {
            feed.take_portion(s);
        }
        feed
    }

    /// The place in the ring of the K tile that has `count` before it in the call's order.
    #[inline(always)]
    pub fn slot(&self, count: usize) -> usize {
        count & self.slot_mask
    }

    /// Does what falls due once an M pair has been multiplied by some more `k_tiles`.
    #[inline(always)]
    pub fn keep_up(&mut self, s: Amx, k_tiles: usize) {
        if let Some((prefetcher, fetches)) = &mut self.later_rows {
            prefetcher.fetch_far_lines(s, k_tiles * *fetches);
        }
        self.owed += k_tiles * D::PORTIONS;
        while self.owed >= self.m_pairs {
            self.owed -= self.m_pairs;
            self.take_portion(s);
        }
    }

    #[inline(always)]
    fn take_portion(&mut self, s: Amx) {
        let layout = &self.layout.known_to::<F>();
        // The remainder tells the compiler the range, which saves the decoder's bounds checks.
        let portion = self.portion % D::PORTIONS;
        let lines = code_lines::<F>().div_ceil(D::PORTIONS);
        for panel in (0..2).filter(|_| self.later_rows.is_none()) {
            let codes = self
                .fetching
                .cursor
                .codes
                .wrapping_add(panel * layout.panel_bytes);
            if portion == 0 {
                for line in 1..=header_lines::<F>() {
                    s.prefetch_far(codes.wrapping_sub(line * LINE));
                }
            }
            for line in 0..lines {
                s.prefetch_far(codes.wrapping_add((portion * lines + line) * LINE));
            }
        }
        if self.decoded < self.k_tiles {
            let slot = self.slot(self.decoded);
            // SAFETY: the walker has not yet left the call's own K tiles.
            unsafe {
                self.decoder
                    .decode(s, layout, self.decoding.cursor, portion, slot)
            };
        }
        self.portion = portion + 1;
        if self.portion == D::PORTIONS {
            self.decoded += 1;
            self.decoding.advance(self.call, layout, self.order);
            self.fetching.advance(self.call, layout, self.order);
        }
    }
}

/// Prefetches, during one slab, the tiles of some M tiles for a later one.
pub struct TokenFeed {
    /// The first tile to fetch in the M tile that is next.
    at: *const u8,
    m_tile_bytes: usize,
    bytes: usize,
    offset: usize,
    m_tiles_left: usize,
    lines_per_k_tile: usize,
}

impl TokenFeed {
    /// The feed during the slab at `index`. A tile of tokens has `tile_k_tiles`.
    ///
    /// The first slab fetches its own later M tiles. The other N tiles share out the tiles of the next K range.
    #[inline(always)]
    pub fn new(order: &Order, index: usize, tile_k_tiles: usize) -> Self {
        let slab = order.slab(index);
        let m_tiles = order.tokens.m_tiles;
        let (k_tiles, m_tiles) = match slab.n_tile {
            0 if index == 0 => (slab.k_tiles.clone(), m_tiles.min(2)..m_tiles),
            0 => (0..0, 0..0),
            n_tile => {
                let edge = |n_tile: usize| m_tiles * n_tile / (order.n_tiles - 1);
                (
                    order.slab(index + order.n_tiles).k_tiles,
                    edge(n_tile - 1)..edge(n_tile),
                )
            }
        };
        let tile_bytes = order.tokens.tile_bytes();
        let bytes = k_tiles.len().div_ceil(tile_k_tiles) * tile_bytes;
        let first_m_tile = order.m_tile(m_tiles.start).tiles;
        Self {
            at: first_m_tile.wrapping_add(k_tiles.start / tile_k_tiles * tile_bytes),
            m_tile_bytes: order.tokens.m_tile_bytes(),
            bytes,
            offset: 0,
            m_tiles_left: m_tiles.len(),
            lines_per_k_tile: (m_tiles.len() * bytes / LINE)
                .div_ceil(order.m_pairs * slab.k_tiles.len()),
        }
    }

    /// Prefetches what falls due once an M pair has been multiplied by some more `k_tiles`.
    #[inline(always)]
    pub fn keep_up(&mut self, s: Amx, k_tiles: usize) {
        if self.m_tiles_left == 0 {
            return;
        }
        // The prefetches may run a little past an M tile's end, which is simpler than stopping there.
        for _ in 0..k_tiles * self.lines_per_k_tile {
            s.prefetch_far(self.at.wrapping_add(self.offset));
            self.offset += LINE;
        }
        if self.offset >= self.bytes {
            self.offset = 0;
            self.at = self.at.wrapping_add(self.m_tile_bytes);
            self.m_tiles_left -= 1;
        }
    }
}
