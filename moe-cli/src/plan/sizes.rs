//! The bytes of a model's routed experts in one way of holding them.

use crate::compute::Holding;
use anyhow::Result;
use moe_kernels::backend::KernelTable;
use moe_kernels::checkpoint::{Outline, Shape};
use moe_kernels::{Checked, Options, progress};

pub struct Sizes {
    /// Each kind of layer, with how many there are.
    pub kinds: Vec<(Kind, usize)>,
    pub formats: Vec<&'static str>,
    /// For a batch of any length.
    pub scratch_bytes: u64,
}

/// All that decides the size and the speed of a layer's experts.
#[derive(Clone, PartialEq)]
pub struct Kind {
    pub shape: Shape,
    pub bytes: u64,
    /// Any gate, then up and down.
    pub matrices: Vec<Packing>,
}

#[derive(Clone, Copy)]
pub struct Packing {
    pub table: &'static KernelTable,
    pub bytes_per_weight: f64,
}

impl PartialEq for Packing {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.table, other.table) && self.bytes_per_weight == other.bytes_per_weight
    }
}

impl Sizes {
    pub fn of(outline: &Outline, holding: Holding, options: &Options) -> Result<Self> {
        let mut sizes = Self {
            kinds: Vec::new(),
            formats: Vec::new(),
            scratch_bytes: 0,
        };
        let layers = outline.model().moe_layers();
        let mut last: Option<Kind> = None;
        for layer in progress::of_steps("sizing", layers.len()).wrap_iter(layers.into_iter()) {
            let shape = outline.model().settings(layer)?.shape();
            // A config alone gives all layers one format, so those of one shape are alike.
            let kind = match last.filter(|last| last.shape == shape && !outline.has_headers()) {
                Some(last) => last,
                None => sizes.measure(
                    shape,
                    &outline.experts(layer, &holding.backend(), options.clone())?,
                ),
            };
            match sizes.kinds.iter_mut().find(|(known, _)| *known == kind) {
                Some((_, count)) => *count += 1,
                None => sizes.kinds.push((kind.clone(), 1)),
            }
            last = Some(kind);
        }
        Ok(sizes)
    }

    /// Notes a layer's formats and scratch, and tells its kind.
    fn measure(&mut self, shape: Shape, experts: &Checked) -> Kind {
        for format in experts.formats() {
            if !self.formats.contains(&format) {
                self.formats.push(format);
            }
        }
        self.scratch_bytes = self
            .scratch_bytes
            .max(experts.scratch_bytes(usize::MAX) as u64);
        let matrices = experts.first_matrices().into_iter().map(|matrix| Packing {
            table: matrix.table(),
            bytes_per_weight: matrix.bytes_per_weight(),
        });
        Kind {
            shape,
            bytes: experts.weight_bytes() as u64,
            matrices: matrices.collect(),
        }
    }

    pub fn experts_bytes(&self) -> u64 {
        let of_kind = |(kind, count): &(Kind, usize)| kind.bytes.saturating_mul(*count as u64);
        self.kinds.iter().map(of_kind).fold(0, u64::saturating_add)
    }

    pub fn weights(&self) -> f64 {
        let of_layer = |shape: Shape| shape.experts as f64 * shape.expert_weights() as f64;
        let of_kind = |(kind, count): &(Kind, usize)| of_layer(kind.shape) * *count as f64;
        self.kinds.iter().map(of_kind).sum()
    }
}
