//! A matrix together with the kernel that has been chosen for some tokens.

use super::budget::{MeasureNoise, Noise};
use super::call::{Operands, Runnable};
use super::in_place::ColumnProduct;
use super::{Encode, Encoding, Guarantee, Matrix, Memory, Pieces, Staging, TileRoom};
use crate::base::FloatSlice;
use crate::format::STRIP;
use crate::simd::{Method, Simd, dispatch};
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

/// Some tokens times some strips.
pub(crate) struct StripProduct<'a> {
    pub strips: Range<usize>,
    /// A matrix in place takes only [`Pieces::WHOLE`].
    pub pieces: Pieces,
    /// In the kernel's encoding.
    pub records: &'a [&'a [u8]],
    /// Calls in a row with the same key have the same tokens.
    pub tokens_key: Option<usize>,
    /// The weights that this thread is likely to read next.
    pub next: *const u8,
    /// `[token][row]`, without the bias.
    pub out: &'a mut [f32],
    /// Up and its own `out`, if the multiplier is gate's and [takes that along](Multiplier::takes_along).
    pub up: Option<(&'a Matrix<'a>, &'a mut [f32])>,
    /// Scratch, as large as `out` for each piece after the first.
    pub later_pieces: &'a mut [f32],
    pub scratch: &'a mut [u8],
}

impl Multiplier<'_> {
    /// What the kernel reads.
    pub fn encoding(self) -> Encoding {
        self.kernel.encoding()
    }

    /// Bytes of a record.
    pub fn record_bytes(self) -> usize {
        self.encoding().record_bytes(self.matrix.form.layout.steps)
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

    /// Whether [`find_gains`](super::find_gains) has yet to run for this product.
    #[inline]
    pub fn lacks_gains(self) -> bool {
        self.heeds_odd_panels() && self.matrix.gains.get().is_none()
    }

    /// Those of some panels that are to be multiplied in f32, counted from the first of them.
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

    /// Where a product with these strips and pieces starts to read.
    pub fn first_read(self, strips: &Range<usize>, pieces: &Pieces) -> *const u8 {
        let layout = &self.matrix.form.layout;
        let offset = layout.bytes_of(&pieces.steps(layout.steps)).start;
        self.matrix.address_of(strips.start).wrapping_add(offset)
    }

    /// Encodes a token, with its inputs in the matrix's order.
    pub fn encode(self, token: FloatSlice, staging: &mut Staging, record: &mut [u8]) {
        let form = &self.matrix.form;
        let values = staging.load(form.isa(), token, form.order.as_ref(), form.layout.steps);
        let encode = Encode {
            encoding: self.encoding(),
            values,
            residuals: form.residuals(),
            record,
        };
        dispatch(form.isa(), encode);
    }

    /// A kernel on tiles needs `room` for at least one band, and is fastest if all tokens fit.
    pub fn multiply_strips(self, product: StripProduct, room: &mut TileRoom) {
        let form = &self.matrix.form;
        let steps = form.layout.steps;
        let order = self.kernel.tile_order(steps, product.records);
        let at_once = order.map_or(product.records.len(), |order| room.most_tokens(order));
        let key = product
            .tokens_key
            .filter(|_| product.records.len() <= at_once);
        let values_at_once = at_once * product.strips.len() * STRIP;
        let outs = product.out.chunks_mut(values_at_once);
        let mut up = (product.up).map(|(up, out)| (up, out.chunks_mut(values_at_once)));
        for (records, out) in product.records.chunks(at_once).zip(outs) {
            let order = self.kernel.tile_order(steps, records);
            let tiles = order.map_or(&[][..], |order| {
                room.line_up(form.isa(), order, records, key)
            });
            let tokens = &self.kernel.check_tokens(records, steps, tiles);
            let strips = product.strips.clone();
            if let Memory::InPlace(rows) = &self.matrix.memory {
                assert_eq!(product.pieces.count, 1);
                self.multiply_in_place(rows, tokens, strips, product.next, out, product.scratch);
                continue;
            }
            if let Memory::InputsFirst(columns) = &self.matrix.memory {
                assert_eq!(product.pieces.count, 1);
                let columns = ColumnProduct {
                    columns,
                    strips,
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
                weights: self.matrix.strips(&strips),
                pieces: product.pieces.clone(),
                next: product.next,
                ahead: None,
                first_step: 0,
                out,
                later_pieces: product.later_pieces,
                scratch: product.scratch,
            };
            let odd_panels = self.odd_panels_in(2 * strips.start..2 * strips.end);
            tokens.multiply(operands, form.factor, odd_panels);
        }
    }

    /// What the kernel's rounding does to the products of a record.
    pub fn noise(self, record: &[u8]) -> Noise {
        let mut noise = [Noise::default()];
        self.noise_of_each(&[record], &mut noise);
        noise[0]
    }

    /// [`Self::noise`] of each record.
    pub fn noise_of_each(self, records: &[&[u8]], out: &mut [Noise]) {
        if !self.is_estimated() {
            return out[..records.len()].fill(Noise::default());
        }
        let form = &self.matrix.form;
        let measure = MeasureNoise {
            method: self.method(),
            encoding: self.encoding(),
            table: form.kernels.table(),
            steps: form.layout.steps,
            profile: self.matrix.profile(),
            records,
            out,
        };
        dispatch(form.isa(), measure)
    }

    /// Asks for what an estimate will read of some strips of an expert's width. It would otherwise
    /// come from memory line by line.
    #[inline(always)]
    pub fn prefetch_profile<S: Simd>(self, s: S, strips: &Range<usize>) {
        self.matrix.profile().prefetch(s, self.method(), strips);
    }
}
