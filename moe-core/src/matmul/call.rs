//! The contract of a kernel, and the one checked gate that leads to all of them.
#![allow(unsafe_code)]

use super::encoding::{Encoding, Head};
use super::in_place::StoredColumns;
use super::kernels::along_columns::{ColumnCall, ColumnKernel, GroupSums};
use super::kernels::direct::Direct;
use super::kernels::prefetch::{Ahead, LaterRuns};
use super::kernels::span::Stretch;
use super::tile_order::TileOrder;
use super::{KSplits, Kernel, KernelTable, odd_panels};
use crate::format::{K_TILE, Layout, N_TILE};
use crate::simd::{Isa, LANES, Method, Simd, add, dispatch};
use std::ops::Range;

/// The most tokens in a call.
pub const MOST_TOKENS: usize = 384;
/// Bytes of a call's scratch.
pub const SCRATCH_BYTES: usize = 96 << 10;

/// One call of a kernel. It is *checked* once [`CheckedTokens::multiply`] has passed it.
pub(super) struct Call<'a> {
    pub layout: &'a Layout,
    /// Whole N tiles.
    pub weights: &'a [u8],
    /// Only a kernel that [streams](Method::streams) gets more than one.
    pub k_splits: KSplits,
    /// The weights that this thread is likely to read next. They are only prefetched.
    pub next: *const u8,
    /// If the weights have just been staged, the bytes to prefetch in place of those and of `next`.
    pub ahead: Option<Ahead>,
    /// The tokens, in the kernel's encoding.
    pub encoded_tokens: &'a [&'a [u8]],
    /// The K tiles in an encoded token, of which the weights may have only some.
    pub encoded_k_tiles: usize,
    /// The K tile of the encoded tokens that the weights start at.
    pub first_k_tile: usize,
    /// Where in an encoded token the values of that K tile start.
    pub values_at: usize,
    /// For a kernel on tiles, the same tokens in [`TileOrder`]. Otherwise it is empty.
    #[cfg_attr(not(x86_kernels), allow(dead_code))]
    pub tiles: &'a [u8],
    /// `[token][row]`. The kernel overwrites all of it.
    pub out: &'a mut [f32],
    /// As much again for each K split after the first.
    pub later_k_splits: &'a mut [f32],
    pub scratch: &'a mut [u8],
}

#[cfg_attr(not(x86_kernels), allow(dead_code))]
impl Call<'_> {
    #[inline(always)]
    pub fn n_tiles(&self) -> usize {
        self.weights.len() / self.layout.n_tile_bytes()
    }

    /// The K tiles of all of the call's K splits.
    #[inline(always)]
    pub fn k_tiles(&self) -> Range<usize> {
        self.k_splits.k_tiles(self.layout.k_tiles)
    }

    /// The call for one `k_split`, which has `index` before it.
    #[inline]
    fn k_split(&mut self, index: usize, k_split: KSplits) -> Call<'_> {
        let values = self.out.len();
        let mut next = self.next;
        if k_split.taken.end != self.k_splits.taken.end {
            let end = k_split.k_tiles(self.layout.k_tiles).end;
            next = self
                .panel(0)
                .wrapping_add(self.layout.bytes_of(&(end..end)).start);
        }
        Call {
            next,
            k_splits: k_split,
            out: match index.checked_sub(1) {
                None => self.out,
                Some(later) => &mut self.later_k_splits[later * values..][..values],
            },
            later_k_splits: &mut [],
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

    /// See [`DirectKernel::most_tokens`](super::kernels::direct::DirectKernel::most_tokens).
    #[inline]
    pub(super) fn direct_tokens(&self) -> usize {
        self.kernel.direct.map_or(0, |direct| direct.most_tokens)
    }

    /// Whether the kernel multiplies so many tokens by rows in place without staging the rows.
    #[inline]
    pub(super) fn goes_direct(&self, tokens: usize) -> bool {
        (self.kernel.direct).is_some_and(|it| it.takes_any_count || tokens <= it.most_tokens)
    }

    /// The kernel's form for floats in place that are stored as `[K, N]`, if that form suits so many tokens.
    #[inline]
    pub(super) fn along_columns(&self, tokens: usize) -> Option<ColumnKernel> {
        self.kernel
            .along_columns
            .filter(|it| tokens <= it.most_tokens)
    }

    /// The order in which the kernel wants these tokens packed, if it uses AMX tiles.
    pub(super) fn tile_order(&self, k_tiles: usize, encoded_tokens: &[&[u8]]) -> Option<TileOrder> {
        let order = || {
            TileOrder::new(
                self.encoding(),
                k_tiles,
                encoded_tokens,
                self.table.fits_bf16,
            )
        };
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

    /// Checks all that the calls with these tokens have in common.
    pub(super) fn check_tokens<'a>(
        &'a self,
        encoded_tokens: &'a [&'a [u8]],
        k_tiles: usize,
        tiles: &'a [u8],
    ) -> CheckedTokens<'a> {
        let encoded_bytes = self.encoding().encoded_bytes(k_tiles);
        assert!((1..=MOST_TOKENS).contains(&encoded_tokens.len()));
        assert!(
            encoded_tokens
                .iter()
                .all(|encoded| encoded.len() >= encoded_bytes)
        );
        let order = self.tile_order(k_tiles, encoded_tokens);
        assert!(tiles.len() == order.map_or(0, |order| order.bytes()));
        CheckedTokens {
            runnable: self,
            encoded_tokens,
            k_tiles,
            tiles,
            has_outliers: encoded_tokens
                .iter()
                .any(|encoded| Head::of(encoded).outliers > 0),
        }
    }
}

/// Some weights to multiply by [`CheckedTokens`]. The fields are those of a [`Call`].
pub(super) struct Operands<'a> {
    pub layout: &'a Layout,
    pub weights: &'a [u8],
    pub k_splits: KSplits,
    pub next: *const u8,
    pub ahead: Option<Ahead>,
    pub first_k_tile: usize,
    pub out: &'a mut [f32],
    pub later_k_splits: &'a mut [f32],
    pub scratch: &'a mut [u8],
}

/// A kernel, and tokens that it can read.
pub(super) struct CheckedTokens<'a> {
    runnable: &'a Runnable,
    encoded_tokens: &'a [&'a [u8]],
    k_tiles: usize,
    tiles: &'a [u8],
    has_outliers: bool,
}

impl CheckedTokens<'_> {
    #[inline]
    pub fn count(&self) -> usize {
        self.encoded_tokens.len()
    }

    #[inline]
    fn checked_call<'a>(&'a self, operands: Operands<'a>) -> Call<'a> {
        let (table, encoding) = (self.runnable.table, self.runnable.encoding());
        let call = Call {
            layout: operands.layout,
            weights: operands.weights,
            k_splits: operands.k_splits,
            next: operands.next,
            ahead: operands.ahead,
            encoded_tokens: self.encoded_tokens,
            encoded_k_tiles: self.k_tiles,
            first_k_tile: operands.first_k_tile,
            values_at: encoding.values_at(operands.first_k_tile),
            tiles: self.tiles,
            out: operands.out,
            later_k_splits: operands.later_k_splits,
            scratch: operands.scratch,
        };
        let layout = call.layout;
        let n_tiles = call.n_tiles();
        let KSplits { taken, count } = call.k_splits.clone();
        assert!((table.reads)(layout) && layout.k_tiles > 0);
        // Tiles of bytes take K tiles in pairs.
        assert!(
            call.first_k_tile.is_multiple_of(2)
                && call.first_k_tile + layout.k_tiles <= self.k_tiles
        );
        assert!(!taken.is_empty() && taken.end <= count && count <= (layout.k_tiles / 2).max(1));
        assert!(call.later_k_splits.len() >= (taken.len() - 1) * call.out.len());
        assert!(n_tiles > 0 && call.weights.len() == n_tiles * layout.n_tile_bytes());
        assert!(call.out.len() == self.encoded_tokens.len() * n_tiles * N_TILE);
        assert!(call.scratch.len() >= SCRATCH_BYTES);
        call
    }

    /// Adds the products with a stretch of the table's stored rows, which starts at `first_k_tile`, to `sums`.
    /// They lack those of the outliers. See [`Direct`] for the rest.
    #[inline]
    pub fn multiply_directly(
        &self,
        rows: Stretch,
        first_k_tile: usize,
        ahead: Ahead,
        sums: &mut [f32],
    ) {
        let Runnable { kernel, table, .. } = *self.runnable;
        let (Some(direct), Some(in_place)) = (kernel.direct, &table.in_place) else {
            unreachable!("only a kernel with a direct entry is chosen for this")
        };
        in_place.stager.check(&rows);
        assert!(
            first_k_tile + rows.k_tiles <= self.k_tiles && self.runnable.goes_direct(self.count())
        );
        let mut call = Direct {
            rows,
            encoded_tokens: self.encoded_tokens,
            values_at: kernel.encoding.values_at(first_k_tile),
            ahead,
            sums,
        };
        // SAFETY: `Runnable::all` has found that the CPU has the target. `check_tokens` and the lines above
        // check the call.
        unsafe { (direct.entry)(&mut call) }
    }

    /// Adds to `sums` the products with some `bytes` of each stored row of one or two matrices of the table's
    /// type. `next` is the first weight that this thread is likely to read next. See [`ColumnCall`] for the rest.
    pub fn multiply_along_columns(
        &self,
        matrices: &[&StoredColumns],
        bytes: Range<usize>,
        next: *const u8,
        sums: &mut [GroupSums],
    ) {
        let kernel = self.runnable.kernel;
        let entry = kernel
            .along_columns
            .expect("only such a kernel is chosen for this")
            .entry;
        let StoredColumns { pitch, inputs, .. } = *matrices[0];
        assert!(inputs <= self.k_tiles * K_TILE);
        let runs = [matrices[0], matrices[matrices.len() - 1]].map(|it| &it.bytes[bytes.start..]);
        let starts = &runs.map(<[u8]>::as_ptr)[..matrices.len()];
        let mut call = ColumnCall {
            runs: &runs[..matrices.len()],
            run_bytes: bytes.len(),
            pitch,
            inputs,
            encoded_tokens: self.encoded_tokens,
            values_at: kernel.encoding.values_at(0),
            later: LaterRuns::new(starts, bytes.len(), pitch, inputs, next),
            sums,
        };
        // SAFETY: `Runnable::all` has found that the CPU has the target. `check_tokens` and the assertion above
        // check the call.
        unsafe { entry(&mut call) }
    }

    /// What multiplies all values of each token.
    pub fn scales(&self) -> impl Iterator<Item = f32> {
        self.encoded_tokens
            .iter()
            .map(|encoded| Head::of(encoded).scale)
    }

    /// The earliest K tile from `first` on in which any token has an outlier.
    #[inline]
    pub fn k_tile_with_outlier(&self, first: usize) -> Option<usize> {
        let encoded_tokens = if self.has_outliers {
            self.encoded_tokens
        } else {
            &[]
        };
        let encoding = self.runnable.encoding();
        let outliers = encoded_tokens
            .iter()
            .flat_map(|it| encoding.outliers(it, self.k_tiles));
        let k_tiles = outliers.map(|it| it.column as usize / K_TILE);
        k_tiles.filter(|&k_tile| k_tile >= first).min()
    }

    /// Adds the products of the outliers alone to the output.
    pub fn add_outliers(&self, operands: Operands) {
        let Runnable { kernel, table, isa } = *self.runnable;
        (table.add_outliers)(isa, kernel.encoding, &mut self.checked_call(operands));
    }

    /// Leaves the sum of the K splits in the output, each times `factor`. `odd_panels` are counted from
    /// the first of the call.
    #[inline]
    pub fn multiply(
        &self,
        operands: Operands,
        factor: f32,
        odd_panels: impl Iterator<Item = usize> + Clone,
    ) {
        let Runnable { kernel, table, isa } = *self.runnable;
        let encoding = kernel.encoding;
        let mut call = self.checked_call(operands);
        let taken = call.k_splits.taken.clone();
        let streams = kernel.method.streams();
        if streams {
            // SAFETY: `Runnable::all` has found that the CPU has the target. `check_tokens` and the lines
            // above check the call.
            unsafe { (kernel.entry)(&mut call) };
        }
        for (index, k_split) in call.k_splits.each().enumerate() {
            let mut call = call.k_split(index, k_split);
            if !streams {
                // SAFETY: the CPU has the target, and a K split of a checked call is checked too.
                unsafe { (kernel.entry)(&mut call) };
            }
            if kernel.method != Method::F32 {
                for panel in odd_panels.clone() {
                    odd_panels::multiply(isa, table, encoding, &mut call, panel);
                }
            }
            if self.has_outliers {
                (table.add_outliers)(isa, encoding, &mut call);
            }
            // Applied to their sum, it would give other bits than K splits that run one by one.
            if factor != 1.0 {
                scale(isa, call.out, factor);
            }
        }
        for later in 0..taken.len() - 1 {
            let values = &call.later_k_splits[later * call.out.len()..][..call.out.len()];
            add(isa, values, values.as_ptr(), call.out);
        }
    }
}

/// Multiplies whole vectors by a factor.
fn scale(isa: Isa, values: &mut [f32], factor: f32) {
    dispatch!(isa, |s| {
        let factor = s.splat(factor);
        for vector in values.as_chunks_mut::<LANES>().0 {
            *vector = s.to_floats(s.mul(s.load(vector), factor));
        }
    })
}
