//! What goes on beside the tile products: decoding weights, and prefetching weights and tokens.
//!
//! It comes in small, even portions. A long burst of vector work would fill the core's queues, and
//! leave the tile unit without instructions.

use super::order::Order;
use crate::format::{Cursor, Format, Layout};
use crate::matmul::call::Call;
use crate::matmul::kernels::prefetch::{code_lines, header_lines};
use crate::simd::x86::Amx;
use crate::simd::{LINE, Simd};
use std::marker::PhantomData;

/// With one block of tokens, a step is decoded this long before its only use. That keeps the ring
/// in the first-level cache, and lets the stores finish before a tile loads them.
const SHORT_LEAD: usize = 4;
/// Steps by which prefetching runs ahead of decoding.
const FETCH_LEAD: usize = 16;

/// Turns steps of a strip into tiles.
pub trait Decoder {
    /// The portions in which it takes a step: 1 or 4.
    const PORTIONS: usize;
    /// Steps in a slab: a power of two. The ring has slots for two slabs.
    const DEPTH: usize;

    /// Decodes a portion of both panels' step into a `slot` of the ring. Portions come in order.
    ///
    /// # Safety
    /// The cursor must be at a step of a strip's first panel, and the slot in the ring.
    unsafe fn decode(
        &mut self,
        s: Amx,
        layout: &Layout,
        cursor: Cursor,
        portion: usize,
        slot: usize,
    );
}

/// A step in the order of a call's slabs. Past the last come the strips of the next call.
struct Walker {
    cursor: Cursor,
    /// In the slab, this one included.
    steps_left: usize,
    slab: usize,
}

impl Walker {
    #[inline(always)]
    fn new(call: &Call, layout: &Layout, order: &Order, index: usize) -> Self {
        let slab = order.slab(index);
        let (cursor, steps_left) = if slab.steps.is_empty() {
            let strip = call.next.wrapping_add(slab.strip * layout.strip_bytes());
            (Cursor::start(layout, strip), order.depth)
        } else {
            let strip = call.panel(2 * slab.strip);
            (
                Cursor::new(layout, strip, slab.steps.start),
                slab.steps.len(),
            )
        };
        Self {
            cursor,
            steps_left,
            slab: index,
        }
    }

    #[inline(always)]
    fn advance(&mut self, call: &Call, layout: &Layout, order: &Order) {
        self.cursor.advance(layout);
        self.steps_left -= 1;
        if self.steps_left == 0 {
            std::hint::cold_path();
            *self = Self::new(call, layout, order, self.slab + 1);
        }
    }
}

/// Keeps the ring filled with the steps that the tiles take next.
pub struct WeightFeed<'a, F, D> {
    call: &'a Call<'a>,
    layout: Layout,
    order: &'a Order,
    decoder: D,
    decoding: Walker,
    fetching: Walker,
    /// Steps in the call, and those decoded so far.
    steps: usize,
    decoded: usize,
    portion: usize,
    /// The steps in the ring are a power of two, and this is one less.
    pub slot_mask: usize,
    blocks: usize,
    /// Portions that are due, times `blocks`.
    owed: usize,
    format: PhantomData<F>,
}

impl<'a, F: Format, D: Decoder> WeightFeed<'a, F, D> {
    /// Decodes the first steps. The call before has prefetched them.
    ///
    /// # Safety
    /// The call must be checked for `F`, and have this order, at the decoder's depth. The decoder
    /// must be for `F`.
    #[inline(always)]
    pub unsafe fn start(s: Amx, call: &'a Call<'a>, order: &'a Order, decoder: D) -> Self {
        let layout = call.layout.known_to::<F>();
        let blocks = order.blocks;
        let (lead, ring_steps) = match blocks {
            1 => (SHORT_LEAD, 2 * SHORT_LEAD),
            _ => (D::DEPTH, 2 * D::DEPTH),
        };
        let mut feed = Self {
            call,
            layout,
            order,
            decoder,
            decoding: Walker::new(call, &layout, order, 0),
            fetching: Walker::new(call, &layout, order, 0),
            steps: order.strips * order.steps.len(),
            decoded: 0,
            portion: 0,
            slot_mask: ring_steps - 1,
            blocks,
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

    /// The place in the ring of the step that has `count` before it in the call's order.
    #[inline(always)]
    pub fn slot(&self, count: usize) -> usize {
        count & self.slot_mask
    }

    /// Does what falls due once a block of tokens has been multiplied by some more `steps`.
    #[inline(always)]
    pub fn keep_up(&mut self, s: Amx, steps: usize) {
        self.owed += steps * D::PORTIONS;
        while self.owed >= self.blocks {
            self.owed -= self.blocks;
            self.take_portion(s);
        }
    }

    #[inline(always)]
    fn take_portion(&mut self, s: Amx) {
        let layout = &self.layout.known_to::<F>();
        // The remainder tells the compiler the range, which saves the decoder's bounds checks.
        let portion = self.portion % D::PORTIONS;
        let lines = code_lines::<F>().div_ceil(D::PORTIONS);
        for panel in 0..2 {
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
        if self.decoded < self.steps {
            let slot = self.slot(self.decoded);
            // SAFETY: the walker has not yet left the call's own steps.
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

/// Prefetches, during one slab, the tiles of some bands for a later one.
pub struct TokenFeed {
    /// The first tile to fetch in the band that is next.
    at: *const u8,
    band_bytes: usize,
    bytes: usize,
    offset: usize,
    bands_left: usize,
    lines_per_step: usize,
}

impl TokenFeed {
    /// For the slab at `index`. A tile of tokens has `tile_steps`.
    ///
    /// The first slab fetches its own later bands. The other strips share out the next depth.
    #[inline(always)]
    pub fn new(order: &Order, index: usize, tile_steps: usize) -> Self {
        let slab = order.slab(index);
        let bands = order.tokens.bands;
        let (steps, bands) = match slab.strip {
            0 if index == 0 => (slab.steps.clone(), bands.min(2)..bands),
            0 => (0..0, 0..0),
            strip => {
                let edge = |strip: usize| bands * strip / (order.strips - 1);
                (
                    order.slab(index + order.strips).steps,
                    edge(strip - 1)..edge(strip),
                )
            }
        };
        let tile_bytes = order.tokens.tile_bytes();
        let bytes = steps.len().div_ceil(tile_steps) * tile_bytes;
        let first_band = order.band(bands.start).tiles;
        Self {
            at: first_band.wrapping_add(steps.start / tile_steps * tile_bytes),
            band_bytes: order.tokens.band_bytes(),
            bytes,
            offset: 0,
            bands_left: bands.len(),
            lines_per_step: (bands.len() * bytes / LINE).div_ceil(order.blocks * slab.steps.len()),
        }
    }

    /// As [`WeightFeed::keep_up`].
    #[inline(always)]
    pub fn keep_up(&mut self, s: Amx, steps: usize) {
        if self.bands_left == 0 {
            return;
        }
        // It may run a little past a band's end, which is simpler than stopping there.
        for _ in 0..steps * self.lines_per_step {
            s.prefetch_far(self.at.wrapping_add(self.offset));
            self.offset += LINE;
        }
        if self.offset >= self.bytes {
            self.offset = 0;
            self.at = self.at.wrapping_add(self.band_bytes);
            self.bands_left -= 1;
        }
    }
}
