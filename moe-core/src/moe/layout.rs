//! The sizes of a layer, as plain numbers. Its scratch and its schedule follow from these alone.

use super::Plan;
use super::expert::{Expert, Slice};
use crate::format::N_TILE;
use crate::matmul::{Encoding, MatrixForm, NTileErrors, Residuals, Tier};

/// The sizes of gate and up together, or of down.
#[derive(Clone, Copy, Debug)]
pub(super) struct WeightSize {
    /// 2 for gate and up, and otherwise 1.
    pub matrices: usize,
    /// The size of one N tile of each matrix, added up.
    pub n_tile_bytes: usize,
    /// The fewest K tiles of any of the matrices.
    pub k_tiles: usize,
}

impl WeightSize {
    pub fn of<'a, M: AsRef<MatrixForm> + 'a>(matrices: impl Iterator<Item = &'a M>) -> Self {
        let mut size = Self {
            matrices: 0,
            n_tile_bytes: 0,
            k_tiles: usize::MAX,
        };
        for form in matrices.map(M::as_ref) {
            size.matrices += 1;
            size.n_tile_bytes += form.n_tile_bytes;
            size.k_tiles = size.k_tiles.min(form.layout.k_tiles);
        }
        size
    }
}

/// The sizes of one part's share of an expert.
#[derive(Clone, Copy, Debug)]
pub(super) struct SliceSize {
    /// N tiles of gate and of up.
    pub n_tiles: usize,
    /// Bytes for a token's activations. They come as f32, followed by the errors of each N tile, and
    /// are then encoded in their place.
    pub encoded_bytes: usize,
    pub up: WeightSize,
    pub down: WeightSize,
}

impl SliceSize {
    pub fn new(n_tiles: usize, up: WeightSize, down: WeightSize) -> Self {
        let unencoded = n_tiles * (N_TILE * size_of::<f32>() + size_of::<NTileErrors>());
        let encoded = Encoding::most_encoded_bytes(n_tiles.max(down.k_tiles));
        Self {
            n_tiles,
            encoded_bytes: Encoding::pitch(unencoded).max(encoded),
            up,
            down,
        }
    }

    /// Where the errors of the N tiles start.
    pub fn errors_at(self) -> usize {
        self.n_tiles * N_TILE * size_of::<f32>()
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
    /// What bf16 does with the rounding errors of the hidden states. That follows from the options, so all matrices
    /// agree.
    pub residuals: Residuals,
    /// Whether any matrix has a usual kernel that is not wide.
    pub has_narrow_kernels: bool,
    /// The most K tiles of any token that a worker holds.
    pub most_k_tiles: usize,
    /// The most K tiles of any matrix that reads the hidden states.
    pub input_k_tiles: usize,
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
            let up = WeightSize::of(slice.gate_and_up());
            let down = WeightSize::of([&slice.down].into_iter());
            SliceSize::new(slice.up.as_ref().n_tiles(), up, down)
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
            layout.most_k_tiles = layout.most_k_tiles.max(slice.inner_k_tiles());
            layout.is_in_place |= slice.up.as_ref().is_in_place;
            layout.is_inputs_first |= slice.matrices().any(|it| it.as_ref().is_inputs_first);
            for kernels in slice.matrices().map(|matrix| &matrix.as_ref().kernels) {
                layout.has_narrow_kernels |= kernels.has_narrow_kernels();
                layout.has_tiles |= kernels.uses_tiles();
            }
            slice
                .gate_and_up()
                .for_each(|matrix| layout.add_gate_or_up(matrix.as_ref()));
        }
        layout
    }

    /// Grows the sizes to cover a gate or an up.
    fn add_gate_or_up(&mut self, matrix: &MatrixForm) {
        let k_tiles = matrix.layout.k_tiles;
        self.most_k_tiles = self.most_k_tiles.max(k_tiles);
        self.input_k_tiles = self.input_k_tiles.max(k_tiles);
        self.residuals = matrix.residuals();
        match matrix.order {
            Some(_) => self.is_reordered = true,
            None => {
                for tier in Tier::ALL {
                    self.encodings[tier as usize] |= matrix.kernels.encodings(tier);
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
        slices.map(|slice| slice.encoded_bytes).sum()
    }

    /// N tiles of down's outputs, and also K tiles of the hidden states.
    pub fn hidden_n_tiles(&self) -> usize {
        self.hidden.div_ceil(N_TILE)
    }
}
