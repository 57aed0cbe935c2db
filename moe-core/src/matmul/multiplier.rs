//! A matrix together with the kernel that has been chosen for some tokens.

use super::budget::{MeasureNoise, Noise};
use super::call::{Operands, Runnable};
use super::in_place::ColumnProduct;
use super::{Encoding, Guarantee, KSplits, Matrix, Memory, Staging, TileBuffer, encode};
use crate::base::FloatSlice;
use crate::format::N_TILE;
use crate::simd::{Method, Simd};
use std::ops::Range;

/// [`Matrix::multiplier`] makes one.
#[derive(Clone, Copy)]
pub(crate) struct Multiplier<'a> {
    pub matrix: &'a Matrix<'a>,
    pub(super) kernel: &'a Runnable,
    /// The count of tokens that the kernel has been chosen for. A call may have fewer.
    pub(super) tokens: usize,
    /// Whether rows in place are multiplied without being staged. That is only for a token's first pass. In
    /// later ones, its bits must not depend on how many others came as far.
    pub(super) goes_direct: bool,
}

/// Some tokens times some N tiles.
pub(crate) struct NTileProduct<'a> {
    pub n_tiles: Range<usize>,
    /// A matrix in place takes only [`KSplits::WHOLE`].
    pub k_splits: KSplits,
    /// The tokens, in the kernel's encoding.
    pub encoded_tokens: &'a [&'a [u8]],
    /// Calls in a row with the same key have the same tokens.
    pub tokens_key: Option<usize>,
    /// The weights that this thread is likely to read next.
    pub next: *const u8,
    /// `[token][row]`, without the bias.
    pub out: &'a mut [f32],
    /// Up and its own `out`, if the multiplier is gate's and [takes that along](Multiplier::takes_along).
    pub up: Option<(&'a Matrix<'a>, &'a mut [f32])>,
    /// Scratch, as large as `out` for each K split after the first.
    pub later_k_splits: &'a mut [f32],
    pub scratch: &'a mut [u8],
}

impl Multiplier<'_> {
    /// The encoding that the kernel reads.
    pub fn encoding(self) -> Encoding {
        self.kernel.encoding()
    }

    /// Bytes of an encoded token.
    pub fn encoded_bytes(self) -> usize {
        self.encoding()
            .encoded_bytes(self.matrix.form.layout.k_tiles)
    }

    #[inline]
    pub(super) fn method(self) -> Method {
        self.kernel.kernel().method
    }

    /// Whether the kernel loses more than f32 arithmetic does, and that loss is to be estimated.
    #[inline]
    pub fn is_estimated(self) -> bool {
        self.method() != Method::F32 && self.matrix.form.kernels.guarantee() == Guarantee::Estimated
    }

    /// Whether odd panels are multiplied in f32. Without an estimate, only i16 needs that.
    #[inline]
    pub fn heeds_odd_panels(self) -> bool {
        self.is_estimated() || self.method() == Method::I16
    }

    /// Whether [`find_row_scales`](super::find_row_scales) has yet to run for this product.
    #[inline]
    pub fn lacks_row_scales(self) -> bool {
        self.heeds_odd_panels() && self.matrix.row_scales.get().is_none()
    }

    /// The odd panels among `panels`, counted from the start of that range.
    #[inline]
    pub(super) fn odd_panels_in(self, panels: Range<usize>) -> impl Iterator<Item = usize> + Clone {
        let all = match self.heeds_odd_panels() {
            true => self.matrix.odd_panels(),
            false => &[],
        };
        let from_first = all[all.partition_point(|&odd| odd < panels.start)..].iter();
        let within = from_first.take_while(move |&&odd| odd < panels.end);
        within.map(move |odd| odd - panels.start)
    }

    /// Whether this, as gate, is multiplied in one call with `up`. That is for weights stored as `[K, N]`, where
    /// the two share their rows, or even their lines.
    #[inline]
    pub fn takes_along(self, up: Self) -> bool {
        let both = self.matrix.memory.columns().zip(up.matrix.memory.columns());
        both.is_some_and(|(of_gate, of_up)| of_gate.is_like(of_up))
            && std::ptr::eq(self.kernel, up.kernel)
    }

    /// See [`Runnable::hold_tiles`].
    pub fn hold_tiles(self, tokens: usize) -> Option<impl Sized + use<>> {
        self.kernel.hold_tiles(&self.matrix.form.layout, tokens)
    }

    /// Where a product with these N tiles and K splits starts to read.
    pub fn first_read(self, n_tiles: &Range<usize>, k_splits: &KSplits) -> *const u8 {
        let layout = &self.matrix.form.layout;
        let offset = layout.bytes_of(&k_splits.k_tiles(layout.k_tiles)).start;
        self.matrix.address_of(n_tiles.start).wrapping_add(offset)
    }

    /// Encodes a token, with its inputs in the matrix's order.
    pub fn encode(self, token: FloatSlice, staging: &mut Staging, encoded: &mut [u8]) {
        let form = &self.matrix.form;
        let values = staging.load(form.isa(), token, form.order.as_ref(), form.layout.k_tiles);
        encode(
            form.isa(),
            self.encoding(),
            form.residuals(),
            values,
            encoded,
        );
    }

    /// A kernel on tiles needs `buffer` for at least one M tile, and is fastest if all tokens fit.
    pub fn multiply_n_tiles(self, product: NTileProduct, buffer: &mut TileBuffer) {
        let form = &self.matrix.form;
        let k_tiles = form.layout.k_tiles;
        let order = self.kernel.tile_order(k_tiles, product.encoded_tokens);
        let at_once = order.map_or(product.encoded_tokens.len(), |order| {
            buffer.most_tokens(order)
        });
        let key = product
            .tokens_key
            .filter(|_| product.encoded_tokens.len() <= at_once);
        let values_at_once = at_once * product.n_tiles.len() * N_TILE;
        let outs = product.out.chunks_mut(values_at_once);
        let mut up = (product.up).map(|(up, out)| (up, out.chunks_mut(values_at_once)));
        for (encoded_tokens, out) in product.encoded_tokens.chunks(at_once).zip(outs) {
            let order = self.kernel.tile_order(k_tiles, encoded_tokens);
            let tiles = order.map_or(&[][..], |order| {
                buffer.pack(form.isa(), order, encoded_tokens, key)
            });
            let tokens = &self.kernel.check_tokens(encoded_tokens, k_tiles, tiles);
            let n_tiles = product.n_tiles.clone();
            if let Memory::InPlace(rows) = &self.matrix.memory {
                assert_eq!(product.k_splits.count, 1);
                self.multiply_in_place(rows, tokens, n_tiles, product.next, out, product.scratch);
                continue;
            }
            if let Memory::InputsFirst(columns) = &self.matrix.memory {
                assert_eq!(product.k_splits.count, 1);
                let columns = ColumnProduct {
                    columns,
                    n_tiles,
                    next: product.next,
                    out,
                    up: up
                        .as_mut()
                        .and_then(|(up, outs)| up.memory.columns().zip(outs.next())),
                };
                self.multiply_inputs_first(columns, tokens, product.scratch);
                continue;
            }
            let operands = Operands {
                layout: &form.layout,
                weights: self.matrix.n_tiles(&n_tiles),
                k_splits: product.k_splits.clone(),
                next: product.next,
                ahead: None,
                first_k_tile: 0,
                out,
                later_k_splits: product.later_k_splits,
                scratch: product.scratch,
            };
            let odd_panels = self.odd_panels_in(2 * n_tiles.start..2 * n_tiles.end);
            tokens.multiply(operands, form.factor, odd_panels);
        }
    }

    /// What the kernel's rounding does to the products of an encoded token.
    pub fn noise(self, encoded: &[u8]) -> Noise {
        let mut noise = [Noise::default()];
        self.noise_of_each(&[encoded], &mut noise);
        noise[0]
    }

    /// [`Self::noise`] of each encoded token.
    pub fn noise_of_each(self, encoded_tokens: &[&[u8]], out: &mut [Noise]) {
        if !self.is_estimated() {
            return out[..encoded_tokens.len()].fill(Noise::default());
        }
        let form = &self.matrix.form;
        let measure = MeasureNoise {
            method: self.method(),
            encoding: self.encoding(),
            table: form.kernels.table(),
            k_tiles: form.layout.k_tiles,
            stats: self.matrix.stats(),
            encoded_tokens,
            out,
        };
        measure.run(form.isa())
    }

    /// Asks for what an estimate will read of some N tiles of an expert's width. It would otherwise
    /// come from memory line by line.
    #[inline(always)]
    pub fn prefetch_stats<S: Simd>(self, s: S, n_tiles: &Range<usize>) {
        self.matrix.stats().prefetch(s, self.method(), n_tiles);
    }
}
