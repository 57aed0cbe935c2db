//! Experts from matrices that were packed one by one, as a host hands them over.

use super::expert::Slice;
use super::layout::LayerLayout;
use super::{ExpertSet, Plan};
use crate::base::{Error, Result};
use crate::matmul::{KernelChoice, MatrixStack, PackedMatrix};
use std::ops::Range;

/// The place of a matrix in an expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// `[I, H]`. Experts have none if their activation takes none.
    Gate,
    /// `[I, H]`.
    Up,
    /// `[H, I]`.
    Down,
}

/// The matrices so far. They may come in any order, and each may have a format of its own.
pub struct Assembly<'m> {
    plan: Plan,
    kernels: KernelChoice,
    /// By slot, then by [`Place`].
    matrices: Vec<[Option<PackedMatrix<'m>>; 3]>,
}

impl<'m> Assembly<'m> {
    /// No matrix yet. Whole matrices make one part, whatever the plan's options say.
    pub fn new(plan: &Plan) -> Result<Self> {
        Ok(Self {
            plan: plan.clone(),
            kernels: plan.options.kernels()?,
            matrices: vec![Default::default(); plan.loaded.len()],
        })
    }

    /// Adds a matrix, which will run on the plan's instruction set and precision. One of an expert
    /// that no id runs is left out.
    pub fn insert(&mut self, expert: usize, place: Place, matrix: PackedMatrix<'m>) -> Result<()> {
        let config = &self.plan.config;
        let name = format!("{place:?} of expert {expert}");
        if expert >= config.experts {
            return Err(Error::mismatch(
                "expert",
                format_args!("0 to {}", config.experts - 1),
                expert,
            ));
        }
        let shape = match place {
            Place::Gate | Place::Up => [config.width, config.hidden],
            Place::Down => [config.hidden, config.width],
        };
        if matrix.shape() != shape {
            return Err(Error::mismatch(
                name,
                format_args!("{shape:?}"),
                format_args!("{:?}", matrix.shape()),
            ));
        }
        let Ok(slot) = self.plan.loaded.binary_search(&expert) else {
            return Ok(());
        };
        let entry = &mut self.matrices[slot][place as usize];
        if entry.is_some() {
            return Err(Error::mismatch(name, "one matrix", "a second"));
        }
        *entry = Some(matrix.with_kernels(&mut self.kernels)?);
        Ok(())
    }

    /// Adds the same `rows` of each matrix of a stack, one for each expert. They must be
    /// [whole strips](PackedMatrix::rows). A bias is `[experts, outputs]`, over all of the rows.
    pub fn insert_stack(
        &mut self,
        place: Place,
        stack: &MatrixStack,
        rows: Range<usize>,
        bias: Option<&[f32]>,
    ) -> Result<()> {
        let mut rest_of_bias = bias;
        for (expert, whole) in stack.matrices.iter().enumerate() {
            let mut matrix = whole.unsurveyed_rows(rows.clone())?;
            if let Some(rest) = &mut rest_of_bias {
                let [outputs, _] = whole.shape();
                let missing = || Error::invalid(format_args!("expert {expert} has no whole bias"));
                let own = rest.split_off(..outputs).ok_or_else(missing)?;
                matrix.set_bias(&own[rows.clone()]);
            }
            self.insert(expert, place, matrix)?;
        }
        Ok(())
    }

    /// The experts, if every matrix is there.
    pub fn finish(self) -> Result<ExpertSet<'m>> {
        let plan = self.plan;
        let mut experts = Vec::new();
        for (expert, [gate, up, down]) in plan.loaded.iter().zip(self.matrices) {
            let missing = |place: Place| {
                Error::invalid(format_args!("{place:?} of expert {expert} is missing"))
            };
            let up = up.ok_or_else(|| missing(Place::Up))?;
            let down = down.ok_or_else(|| missing(Place::Down))?;
            plan.require_gate_to_fit(gate.is_some(), false)
                .map_err(|error| error.about(format_args!("expert {expert}")))?;
            experts.push(vec![Slice { gate, up, down }]);
        }
        let layout = LayerLayout::new(&plan, 1, &experts, false);
        ExpertSet::new(plan, layout, experts)
    }
}
