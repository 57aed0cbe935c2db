//! The contract of a kernel, and the one checked gate that leads to all of them.
#![allow(unsafe_code)]

use super::encoding::{Encoding, Head};
use super::tile_order::TileOrder;
use super::{Kernel, KernelTable, Pieces, odd_panels};
use crate::format::{Layout, STRIP};
use crate::simd::{Add, Isa, LANES, Method, Routine, Simd, dispatch};
use std::ops::Range;

/// The most tokens in a call.
pub const MOST_TOKENS: usize = 384;
/// Bytes of a call's scratch.
pub const SCRATCH_BYTES: usize = 96 << 10;

/// One call of a kernel. It is *checked* once [`Runnable::run`] has passed it.
pub(super) struct Call<'a> {
    pub layout: &'a Layout,
    /// Whole strips.
    pub weights: &'a [u8],
    /// Only a kernel that [streams](Method::streams) gets more than one.
    pub pieces: Pieces,
    /// The weights that this thread is likely to read next. They are only prefetched.
    pub next: *const u8,
    /// One record for each token, in the kernel's encoding.
    pub records: &'a [&'a [u8]],
    /// For a kernel on tiles, the same tokens in [`TileOrder`]. Otherwise it is empty.
    pub tiles: &'a [u8],
    /// `[token][row]`. The kernel overwrites all of it.
    pub out: &'a mut [f32],
    /// As much again for each piece after the first.
    pub later_pieces: &'a mut [f32],
    pub scratch: &'a mut [u8],
}

#[cfg_attr(not(x86_kernels), allow(dead_code))]
impl Call<'_> {
    #[inline(always)]
    pub fn strips(&self) -> usize {
        self.weights.len() / self.layout.strip_bytes()
    }

    /// Those of all its pieces.
    #[inline(always)]
    pub fn steps(&self) -> Range<usize> {
        self.pieces.steps(self.layout.steps)
    }

    /// The call for one `piece`, which has `index` before it.
    fn piece(&mut self, index: usize, piece: Pieces) -> Call<'_> {
        let values = self.out.len();
        let end = piece.steps(self.layout.steps).end;
        let is_last = piece.taken.end == self.pieces.taken.end;
        let after = self
            .panel(0)
            .wrapping_add(self.layout.bytes_of(&(end..end)).start);
        Call {
            next: if is_last { self.next } else { after },
            pieces: piece,
            out: match index.checked_sub(1) {
                None => self.out,
                Some(later) => &mut self.later_pieces[later * values..][..values],
            },
            later_pieces: &mut [],
            scratch: self.scratch,
            ..*self
        }
    }

    /// The start of a panel.
    #[inline(always)]
    pub fn panel(&self, index: usize) -> *const u8 {
        let offset = index * self.layout.panel_bytes;
        self.weights.as_ptr().wrapping_add(offset)
    }

    /// Where reading goes on after the panel at `index`, for a kernel that walks the first `count`
    /// and starts `offset` bytes into each.
    #[inline(always)]
    pub fn read_after(&self, index: usize, count: usize, offset: usize) -> *const u8 {
        if index + 1 < count {
            self.panel(index + 1).wrapping_add(offset)
        } else {
            self.next
        }
    }
}

/// A kernel that this CPU has been found to have.
#[derive(Clone, Copy)]
pub struct Runnable {
    kernel: &'static Kernel,
    table: &'static KernelTable,
    isa: Isa,
}

impl Runnable {
    /// The table's entries for `method` that a resolved `isa` can run here, best first.
    pub(super) fn all(
        table: &'static KernelTable,
        method: Method,
        isa: Isa,
    ) -> impl Iterator<Item = Self> {
        let available = isa.targets().iter().filter(|target| target.check().is_ok());
        available.filter_map(move |&target| {
            let is_wanted = |kernel: &&Kernel| kernel.method == method && kernel.target == target;
            let kernel = table.kernels().iter().find(is_wanted)?;
            Some(Self { kernel, table, isa })
        })
    }

    pub(super) fn kernel(&self) -> &'static Kernel {
        self.kernel
    }

    pub fn encoding(&self) -> Encoding {
        self.kernel.encoding
    }

    /// How the kernel wants these tokens lined up, if it uses tiles.
    pub(super) fn tile_order(&self, layout: &Layout, records: &[&[u8]]) -> Option<TileOrder> {
        let order = || TileOrder::new(self.encoding(), layout.steps, records, self.table.fits_bf16);
        self.kernel.method.uses_tiles().then(order)
    }

    /// Sets the tiles up for calls with this many tokens, if the kernel uses any, for as long as the
    /// result lives. Such calls then leave them as they are.
    pub(super) fn hold_tiles(&self, layout: &Layout, tokens: usize) -> Option<impl Sized + use<>> {
        #[cfg(x86_kernels)]
        return super::kernels::amx::hold_tiles(
            self.kernel.method,
            self.table.has_long_groups(layout),
            tokens,
        );
        #[cfg(not(x86_kernels))]
        {
            let _ = (layout, tokens);
            None::<()>
        }
    }

    /// Leaves the sum of the pieces in the output, each times `factor`. `odd_panels` are counted from
    /// the first of the call.
    pub(super) fn run(
        &self,
        mut call: Call,
        factor: f32,
        odd_panels: impl Iterator<Item = usize> + Clone,
    ) {
        let layout = call.layout;
        let strips = call.strips();
        let tokens = call.records.len();
        let Pieces { taken, count } = call.pieces.clone();
        let record_bytes = self.encoding().record_bytes(layout.steps);
        assert!((self.table.reads)(layout) && layout.steps > 0);
        assert!(!taken.is_empty() && taken.end <= count && count <= (layout.steps / 2).max(1));
        assert!(call.later_pieces.len() >= (taken.len() - 1) * call.out.len());
        assert!(strips > 0 && call.weights.len() == strips * layout.strip_bytes());
        assert!((1..=MOST_TOKENS).contains(&tokens));
        assert!(call.out.len() == tokens * strips * STRIP);
        assert!(call.scratch.len() >= SCRATCH_BYTES);
        assert!(
            call.records
                .iter()
                .all(|record| record.len() >= record_bytes)
        );
        let order = self.tile_order(layout, call.records);
        assert!(call.tiles.len() == order.map_or(0, |order| order.bytes()));
        let streams = self.kernel.method.streams();
        if streams {
            // SAFETY: `all` has found that the CPU has the target, and the lines above check the call.
            unsafe { (self.kernel.entry)(&mut call) };
        }
        let has_outliers = call
            .records
            .iter()
            .any(|record| Head::of(record).outliers > 0);
        for (index, piece) in call.pieces.each().enumerate() {
            let mut call = call.piece(index, piece);
            if !streams {
                // SAFETY: as above, since a piece of a checked call is checked too.
                unsafe { (self.kernel.entry)(&mut call) };
            }
            if self.kernel.method != Method::F32 {
                for panel in odd_panels.clone() {
                    odd_panels::multiply(self.isa, self.table, self.encoding(), &mut call, panel);
                }
            }
            if has_outliers {
                (self.table.add_outliers)(self.isa, self.encoding(), &mut call);
            }
            // Applied to their sum, it would give other bits than pieces that run one by one.
            if factor != 1.0 {
                dispatch(self.isa, Multiply(call.out, factor));
            }
        }
        for values in call
            .later_pieces
            .chunks(call.out.len())
            .take(taken.len() - 1)
        {
            dispatch(self.isa, Add::new(values, call.out));
        }
    }
}

/// Multiplies whole vectors by a factor.
struct Multiply<'a>(&'a mut [f32], f32);

impl Routine for Multiply<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let factor = s.splat(self.1);
        for vector in self.0.as_chunks_mut::<LANES>().0 {
            *vector = s.to_floats(s.mul(s.load(vector), factor));
        }
    }
}
