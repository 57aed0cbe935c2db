//! The outer loop of the kernels that decode weights to memory.
//!
//! ```text
//! for each panel, or pair of panels:
//!     for each slab of those:                       as many K tiles as fill half of the first-level cache
//!         scratch = decode(slab)
//!         for each register tile of tokens:
//!             out += scratch · those tokens
//! ```
//!
//! Many tokens are limited by arithmetic. Each weight is therefore decoded once, and the inner loop only multiplies.

use super::prefetch::{Ahead, Prefetcher};
use crate::format::{Cursor, Layout, N_TILE};
use crate::matmul::call::Call;
use crate::simd::{LANES, Simd};

/// Some K tiles of one or two panels. It is *valid* if those and `out` lie within a checked call,
/// whose scratch `decoded` is.
pub(super) struct Slab<'a> {
    pub decoded: *mut u8,
    /// The first panel.
    pub panel: *const u8,
    /// Bytes to the second, as in `stream`.
    pub gap: usize,
    pub layout: &'a Layout,
    pub first_k_tile: usize,
    pub k_tiles: usize,
    /// See [`Call::values_at`].
    pub values_at: usize,
    /// Whether no slab has written to `out` yet.
    is_first: bool,
    /// The first token's sums for the first panel.
    out: *mut f32,
    out_pitch: usize,
}

impl Slab<'_> {
    /// The slab of panels that need no decoding.
    #[inline(always)]
    pub fn decoded_already(&self) -> Self {
        Self {
            decoded: self.panel.cast_mut(),
            ..*self
        }
    }

    /// Adds `sums · scale` to what the slabs before have left for a token and a panel.
    ///
    /// # Safety
    /// The slab must be valid and have this panel, and its call must have this token.
    #[inline(always)]
    pub unsafe fn add<S: Simd>(&self, s: S, token: usize, panel: usize, sums: S::V, scale: S::V) {
        let offset = token * self.out_pitch + panel * self.out_pitch / 2;
        // SAFETY: the call's output has 16 values for each of its tokens and panels.
        unsafe {
            let out = self.out.add(offset).cast::<u8>();
            let before = if self.is_first { s.zero() } else { s.read(out) };
            s.write(out, s.mul_add(sums, scale, before));
        }
    }
}

/// The size of a kernel's slabs, and how it fetches the next one.
#[derive(Clone, Copy)]
pub(super) struct Slabs {
    /// The panels in a slab: 1 or 2.
    pub panels: usize,
    /// The most K tiles in a slab.
    pub slab_k_tiles: usize,
    /// Over decoding and all sweeps.
    pub fetches_per_k_tile: usize,
}

impl Slabs {
    /// Calls `multiply` on each slab of a call, with a prefetcher for the one after it. If the call is
    /// checked, the slabs are valid. This loop is not generic, so that it is compiled once.
    #[inline(never)]
    pub fn each(self, call: &mut Call, multiply: &dyn Fn(&Slab, Prefetcher)) {
        let Self {
            panels,
            slab_k_tiles,
            ..
        } = self;
        let layout = call.layout;
        let first_panels = 2 * call.n_tiles() / panels;
        let gap = call.n_tiles() * layout.panel_bytes;
        let all_k_tiles = call.k_tiles();
        let mut ahead = call.ahead;
        for first_panel in 0..first_panels {
            for first_k_tile in all_k_tiles.clone().step_by(slab_k_tiles) {
                let k_tiles = slab_k_tiles.min(all_k_tiles.end - first_k_tile);
                let slab = Slab {
                    decoded: call.scratch.as_mut_ptr(),
                    panel: call.panel(first_panel),
                    gap,
                    layout,
                    first_k_tile,
                    k_tiles,
                    values_at: call.values_at,
                    is_first: first_k_tile == all_k_tiles.start,
                    out: call.out.as_mut_ptr().wrapping_add(first_panel * LANES),
                    out_pitch: call.n_tiles() * N_TILE,
                };
                let next = match &mut ahead {
                    Some(ahead) => {
                        let k_tiles_left = (first_panels - first_panel) * all_k_tiles.len();
                        ahead.take(
                            ahead.bytes * k_tiles
                                / (k_tiles_left + all_k_tiles.start - first_k_tile),
                        )
                    }
                    None => self.slab_after(call, &slab, first_panel, first_panels),
                };
                multiply(&slab, next.prefetcher(self.fetches_per_k_tile * k_tiles));
            }
        }
    }

    /// The packed bytes of the slab that follows one of `first_panel`.
    #[inline(always)]
    fn slab_after(
        self,
        call: &Call,
        slab: &Slab,
        first_panel: usize,
        first_panels: usize,
    ) -> Ahead {
        let layout = call.layout;
        let slab_bytes = self.slab_k_tiles * layout.panel_bytes / layout.k_tiles;
        let end = slab.first_k_tile + slab.k_tiles;
        let (at, bytes) = match call.k_tiles().end - end {
            0 => {
                let read = layout.bytes_of(&call.k_tiles());
                let at = call.read_after(first_panel, first_panels, read.start);
                (at, slab_bytes.min(read.len()))
            }
            left => (
                Cursor::new(layout, slab.panel, end).first_unread(layout),
                slab_bytes * left.min(self.slab_k_tiles) / self.slab_k_tiles,
            ),
        };
        let (gap, bytes) = match self.panels {
            2 => (slab.gap, bytes),
            // A single panel's next slab is fetched as two halves.
            _ => (bytes / 2, bytes / 2),
        };
        Ahead { at, gap, bytes }
    }
}
