//! Everything about a layer but its packed bytes.

use crate::config::Plan;
use crate::kernel::encode::Encoding;
use crate::kernel::{Runnable, switch::Selection};
use crate::pack::layout::Layout;
use std::{ops::Range, sync::Arc};

pub(crate) struct Matrix {
    pub layout: Layout,
    /// Its place in its part's buffer.
    pub bytes: Range<usize>,
    pub kernels: Arc<Selection>,
    /// See `survey`.
    pub wild: bool,
    /// The channel of the input that each column reads, if that is not the identity.
    pub order: Option<Arc<[u32]>>,
    /// Padded to whole strips.
    pub bias: Option<Vec<f32>>,
}

impl Matrix {
    pub fn kernel(&self, tokens: usize) -> &Runnable {
        self.kernels.pick(tokens, self.wild)
    }

    /// The place of these strips in the part's buffer.
    pub fn strips(&self, strips: &Range<usize>) -> Range<usize> {
        let edge = |strip: usize| self.bytes.start + strip * self.layout.strip_bytes();
        edge(strips.start)..edge(strips.end)
    }
}

/// One part's share of an expert's width.
pub(crate) struct Slice {
    pub gate: Option<Matrix>,
    pub up: Matrix,
    pub down: Matrix,
}

impl Slice {
    /// Strips of gate and up, which are steps of down.
    pub fn strips(&self) -> usize {
        self.down.layout.steps
    }

    /// Bytes for a token's activations, first as f32 and then encoded in place.
    pub fn record_bytes(&self) -> usize {
        Encoding::Floats.record_bytes(self.strips())
    }

    /// The matrices that read the hidden states.
    pub fn readers(&self) -> impl Iterator<Item = &Matrix> {
        self.gate.iter().chain([&self.up])
    }
}

pub(crate) struct Expert {
    /// One for each part, except that a narrow expert leaves out the last parts.
    pub slices: Vec<Slice>,
}

impl Expert {
    /// Bytes of a token's activations in the parts before `part`.
    pub fn bytes_before(&self, part: usize) -> usize {
        self.slices.iter().take(part).map(Slice::record_bytes).sum()
    }
}

pub(crate) struct Blueprint {
    pub plan: Plan,
    /// For each id, its place in `experts`.
    pub slots: Vec<Option<u32>>,
    pub experts: Vec<Expert>,
    /// Whether the last expert is shared.
    pub shared: bool,
    /// For each encoding, whether the hidden states may be wanted in it.
    pub encodings: [bool; Encoding::ALL.len()],
    /// Bytes of one token's activations in all of its experts, at most.
    pub activation_bytes: usize,
    /// The most steps of any matrix, and of any that reorders the hidden states.
    pub most_steps: usize,
    pub reordered_steps: usize,
}

impl Blueprint {
    pub fn new(plan: &Plan, slots: Vec<Option<u32>>, experts: Vec<Expert>, shared: bool) -> Self {
        let slices = || experts.iter().flat_map(|expert| &expert.slices);
        let readers = || slices().flat_map(Slice::readers);
        let mut selections: Vec<_> = readers().map(|matrix| &matrix.kernels).collect();
        selections.dedup_by(|a, b| Arc::ptr_eq(a, b));
        let (routed, last) = experts.split_at(experts.len() - usize::from(shared));
        let widest = |experts: &[Expert]| {
            experts
                .iter()
                .map(|expert| expert.bytes_before(plan.parts))
                .max()
                .unwrap_or(0)
        };
        Self {
            encodings: Encoding::ALL
                .map(|encoding| selections.iter().any(|kernels| kernels.uses(encoding))),
            activation_bytes: plan.config.top_k * widest(routed) + widest(last),
            most_steps: readers()
                .map(|matrix| matrix.layout.steps)
                .chain(slices().map(Slice::strips))
                .max()
                .unwrap_or(0),
            reordered_steps: readers()
                .filter(|matrix| matrix.order.is_some())
                .map(|matrix| matrix.layout.steps)
                .max()
                .unwrap_or(0),
            plan: plan.clone(),
            slots,
            experts,
            shared,
        }
    }

    /// Every matrix, with its part.
    pub fn matrices_mut(&mut self) -> impl Iterator<Item = (usize, &mut Matrix)> {
        let slices = self
            .experts
            .iter_mut()
            .flat_map(|expert| expert.slices.iter_mut().enumerate());
        slices.flat_map(|(part, slice)| {
            slice
                .gate
                .iter_mut()
                .chain([&mut slice.up, &mut slice.down])
                .map(move |matrix| (part, matrix))
        })
    }
}
