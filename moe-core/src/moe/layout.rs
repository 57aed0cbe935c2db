//! The sizes of a layer, as plain numbers. Its scratch and its schedule follow from these alone.

use super::Plan;
use super::expert::{Expert, Slice};
use crate::format::STRIP;
use crate::matmul::{Encoding, MatrixForm, Residuals, StripErrors, Tier};

/// The sizes of gate and up together, or of down.
#[derive(Clone, Copy, Debug)]
pub(super) struct WeightSize {
    /// 2 for gate and up, and otherwise 1.
    pub matrices: usize,
    /// Of one strip of each.
    pub strip_bytes: usize,
    /// The least of any.
    pub steps: usize,
}

impl WeightSize {
    pub fn of<'a, M: AsRef<MatrixForm> + 'a>(matrices: impl Iterator<Item = &'a M>) -> Self {
        let mut size = Self {
            matrices: 0,
            strip_bytes: 0,
            steps: usize::MAX,
        };
        for form in matrices.map(M::as_ref) {
            size.matrices += 1;
            size.strip_bytes += form.strip_bytes;
            size.steps = size.steps.min(form.layout.steps);
        }
        size
    }
}

/// The sizes of one part's share of an expert.
#[derive(Clone, Copy, Debug)]
pub(super) struct SliceSize {
    /// Strips of gate and of up.
    pub strips: usize,
    /// Bytes for a token's activations. They come as f32, followed by the errors of each strip, and
    /// are then encoded in their place.
    pub record_bytes: usize,
    pub up: WeightSize,
    pub down: WeightSize,
}

impl SliceSize {
    pub fn new(strips: usize, up: WeightSize, down: WeightSize) -> Self {
        let unencoded = strips * (STRIP * size_of::<f32>() + size_of::<StripErrors>());
        let encoded = Encoding::most_record_bytes(strips.max(down.steps));
        Self {
            strips,
            record_bytes: Encoding::pitch(unencoded).max(encoded),
            up,
            down,
        }
    }

    /// Where the errors of the strips start.
    pub fn errors_at(self) -> usize {
        self.strips * STRIP * size_of::<f32>()
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct LayerLayout {
    pub hidden: usize,
    pub top_k: usize,
    pub parts: usize,
    /// For each id, its place in `experts`.
    pub slots: Vec<Option<u32>>,
    pub experts: Vec<Vec<SliceSize>>,
    /// Whether the last expert is shared.
    pub has_shared: bool,
    /// Bytes of one token's activations in all of its experts, at most.
    pub activation_bytes: usize,
    /// For each tier, the set of encodings in which the hidden states may be wanted.
    pub encodings: [u16; Tier::ALL.len()],
    /// Of the hidden states. It follows from the options, so all matrices agree.
    pub residuals: Residuals,
    /// Whether any matrix has a usual kernel that is not wide.
    pub has_narrow_kernels: bool,
    /// The most steps of any token that a worker holds.
    pub most_steps: usize,
    /// The most steps of any matrix that reads the hidden states.
    pub reader_steps: usize,
    /// Whether any such matrix has an order of its own.
    pub is_reordered: bool,
    /// Whether any matrix has a kernel on tiles.
    pub has_tiles: bool,
    /// Whether the matrices are their owner's rows, rather than packed.
    pub is_in_place: bool,
    /// Whether any of those is stored as `[K, N]`.
    pub is_inputs_first: bool,
    pub scratch_budget: usize,
}

impl LayerLayout {
    pub fn new<M: AsRef<MatrixForm>>(
        plan: &Plan,
        parts: usize,
        experts: &[Expert<M>],
        has_shared: bool,
    ) -> Self {
        let size = |slice: &Slice<M>| {
            let up = WeightSize::of(slice.readers());
            let down = WeightSize::of([&slice.down].into_iter());
            SliceSize::new(slice.up.as_ref().strips(), up, down)
        };
        let mut layout = Self {
            hidden: plan.config.hidden,
            top_k: plan.config.top_k,
            parts,
            slots: plan.slots.clone(),
            experts: experts
                .iter()
                .map(|slices| slices.iter().map(size).collect())
                .collect(),
            has_shared,
            scratch_budget: plan.options.scratch_budget,
            ..Self::default()
        };
        layout.activation_bytes = layout.most_activation_bytes();
        for slice in experts.iter().flatten() {
            layout.most_steps = layout.most_steps.max(slice.inner_steps());
            layout.is_in_place |= slice.up.as_ref().is_in_place;
            layout.is_inputs_first |= slice.matrices().any(|it| it.as_ref().is_inputs_first);
            for kernels in slice.matrices().map(|matrix| &matrix.as_ref().kernels) {
                layout.has_narrow_kernels |= kernels.has_narrow_kernels();
                layout.has_tiles |= kernels.uses_tiles();
            }
            slice
                .readers()
                .for_each(|reader| layout.add_reader(reader.as_ref()));
        }
        layout
    }

    /// Makes room for what a matrix that reads the hidden states needs.
    fn add_reader(&mut self, reader: &MatrixForm) {
        let steps = reader.layout.steps;
        self.most_steps = self.most_steps.max(steps);
        self.reader_steps = self.reader_steps.max(steps);
        self.residuals = reader.residuals();
        match reader.order {
            Some(_) => self.is_reordered = true,
            None => {
                for tier in Tier::ALL {
                    self.encodings[tier as usize] |= reader.kernels.encodings(tier);
                }
            }
        }
    }

    /// The value for [`Self::activation_bytes`].
    pub fn most_activation_bytes(&self) -> usize {
        let bytes = |expert: usize| self.bytes_before(expert, self.parts);
        let routed = self.shared().unwrap_or(self.experts.len());
        let widest = (0..routed).map(bytes).max().unwrap_or(0);
        self.top_k * widest + self.shared().map_or(0, bytes)
    }

    /// The most experts that a token goes through.
    pub fn choices(&self) -> usize {
        self.top_k + usize::from(self.has_shared)
    }

    /// The place in `experts` of the shared one.
    pub fn shared(&self) -> Option<usize> {
        self.has_shared.then(|| self.experts.len() - 1)
    }

    /// Bytes of a token's activations in an expert's parts before `part`.
    pub fn bytes_before(&self, expert: usize, part: usize) -> usize {
        let slices = self.experts[expert].iter().take(part);
        slices.map(|slice| slice.record_bytes).sum()
    }

    /// Strips of down's outputs, and also steps of the hidden states.
    pub fn hidden_strips(&self) -> usize {
        self.hidden.div_ceil(STRIP)
    }
}
