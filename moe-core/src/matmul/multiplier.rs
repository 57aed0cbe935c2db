//! A packed matrix together with the kernel that has been chosen for some tokens.

use super::budget::{MeasureNoise, Noise};
use super::call::{Call, Runnable};
use super::{Encode, Encoding, PackedMatrix, Pieces, Staging, TileRoom};
use crate::base::FloatSlice;
use crate::format::STRIP;
use crate::simd::{Method, Simd, dispatch};
use std::ops::Range;

/// [`PackedMatrix::multiplier`] makes one.
#[derive(Clone, Copy)]
pub(crate) struct Multiplier<'a> {
    pub matrix: &'a PackedMatrix<'a>,
    pub(super) kernel: &'a Runnable,
}

/// Some tokens times some strips.
pub(crate) struct StripProduct<'a> {
    pub strips: Range<usize>,
    pub pieces: Pieces,
    /// In the kernel's encoding.
    pub records: &'a [&'a [u8]],
    /// Calls in a row with the same key have the same tokens.
    pub tokens_key: Option<usize>,
    /// The weights that this thread is likely to read next.
    pub next: *const u8,
    /// `[token][row]`, without the bias.
    pub out: &'a mut [f32],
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

    /// Whether the kernel loses more than f32 arithmetic does.
    pub fn rounds(self) -> bool {
        self.kernel.kernel().method != Method::F32
    }

    pub fn uses_tiles(self) -> bool {
        self.kernel.kernel().method.uses_tiles()
    }

    /// See [`Runnable::hold_tiles`].
    pub fn hold_tiles(self, tokens: usize) -> Option<impl Sized + use<>> {
        self.kernel.hold_tiles(&self.matrix.form.layout, tokens)
    }

    /// Where a product with these strips and pieces starts to read.
    pub fn first_read(self, strips: &Range<usize>, pieces: &Pieces) -> *const u8 {
        let layout = &self.matrix.form.layout;
        let offset = layout.bytes_of(&pieces.steps(layout.steps)).start;
        self.matrix.strips(strips).as_ptr().wrapping_add(offset)
    }

    /// Encodes a token, with its inputs in the matrix's order.
    pub fn encode(self, token: FloatSlice, staging: &mut Staging, record: &mut [u8]) {
        let form = &self.matrix.form;
        let values = staging.load(form.isa(), token, form.order.as_ref(), form.layout.steps);
        let encode = Encode {
            encoding: self.encoding(),
            values,
            keep_residuals: true,
            record,
        };
        dispatch(form.isa(), encode);
    }

    /// A kernel on tiles needs `room` for at least one band, and is fastest if all tokens fit.
    pub fn multiply_strips(self, product: StripProduct, room: &mut TileRoom) {
        let form = &self.matrix.form;
        let order = self.kernel.tile_order(&form.layout, product.records);
        let at_once = order.map_or(product.records.len(), |order| room.most_tokens(order));
        let key = product
            .tokens_key
            .filter(|_| product.records.len() <= at_once);
        let outs = product
            .out
            .chunks_mut(at_once * product.strips.len() * STRIP);
        for (records, out) in product.records.chunks(at_once).zip(outs) {
            let order = self.kernel.tile_order(&form.layout, records);
            let call = Call {
                layout: &form.layout,
                weights: self.matrix.strips(&product.strips),
                pieces: product.pieces.clone(),
                next: product.next,
                records,
                tiles: order.map_or(&[], |order| room.line_up(form.isa(), order, records, key)),
                out,
                later_pieces: product.later_pieces,
                scratch: product.scratch,
            };
            let panels = 2 * product.strips.start..2 * product.strips.end;
            let odd_panels = self.matrix.odd_panels_in(panels);
            self.kernel.run(call, form.factor, odd_panels);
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
        if !self.rounds() {
            return out[..records.len()].fill(Noise::default());
        }
        let form = &self.matrix.form;
        let measure = MeasureNoise {
            method: self.kernel.kernel().method,
            encoding: self.encoding(),
            table: form.kernels.table(),
            steps: form.layout.steps,
            profile: &self.matrix.profile,
            records,
            out,
        };
        dispatch(form.isa(), measure)
    }

    /// Asks for what an estimate will read of some strips of an expert's width. It would otherwise
    /// come from memory line by line.
    #[inline(always)]
    pub fn prefetch_profile<S: Simd>(self, s: S, strips: &Range<usize>) {
        self.matrix
            .profile
            .prefetch(s, self.kernel.kernel().method, strips);
    }
}
