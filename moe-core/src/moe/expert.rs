//! The matrices of one expert. They are plans before a layer loads, and packed matrices after.

use crate::matmul::MatrixForm;

/// One part's share of an expert's width.
pub(super) struct Slice<M> {
    pub gate: Option<M>,
    pub up: M,
    pub down: M,
}

/// A slice for each part, except that a narrow expert leaves out the last parts.
pub(super) type Expert<M> = Vec<Slice<M>>;

impl<M> Slice<M> {
    /// The matrices that read the hidden states.
    pub fn gate_and_up(&self) -> impl Iterator<Item = &M> {
        self.gate.iter().chain([&self.up])
    }

    /// Gate, up and down, in the order of their packed bytes.
    pub fn matrices(&self) -> impl Iterator<Item = &M> {
        self.gate_and_up().chain([&self.down])
    }

    /// Converts each matrix, in the order of [`Self::matrices`].
    pub fn map<'a, N>(&'a self, mut convert: impl FnMut(&'a M) -> N) -> Slice<N> {
        Slice {
            gate: self.gate.as_ref().map(&mut convert),
            up: convert(&self.up),
            down: convert(&self.down),
        }
    }
}

impl<M: AsRef<MatrixForm>> Slice<M> {
    /// The most K tiles that a token takes on its way from up into down.
    pub fn inner_k_tiles(&self) -> usize {
        // An N tile of up's outputs is as long as a K tile of down's inputs.
        self.up
            .as_ref()
            .n_tiles()
            .max(self.down.as_ref().layout.k_tiles)
    }
}
