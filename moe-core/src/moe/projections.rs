//! One projection of the experts at a time, for a host that puts something between them, such as an adapter.

use super::dense::DenseOptions;
use super::{ExpertSet, Routed, require_ids};
use crate::base::{Error, FloatSliceMut, Result};
use crate::matmul::{Matrix, Workspace};

impl ExpertSet<'_> {
    /// Whether [`Self::project`] can run. Each projection must be one matrix, with its rows and columns in
    /// their stored order.
    pub fn can_project(&self) -> bool {
        let is_in_order = |matrix: &Matrix| matrix.form.columns.order.is_none();
        let mut matrices = self.experts.iter().flatten().flat_map(|it| it.matrices());
        self.layout.parts == 1 && self.rotation.is_none() && matrices.all(is_in_order)
    }

    /// Overwrites `output`, `[T, k, outputs]`, with the products of tokens with one projection of the experts
    /// that their ids name, plus any bias. `projection` counts gate, up and down, or up and down.
    ///
    /// It runs in f32. The estimate of errors is one for whole experts, and lacks the tables for gate or up alone.
    pub fn project(
        &self,
        workspace: &mut Workspace,
        projection: usize,
        routed: Routed,
        output: FloatSliceMut,
    ) -> Result<()> {
        if !self.can_project() {
            return Err(Error::unsupported(
                "these experts' projections cannot run alone",
            ));
        }
        require_ids(routed.ids, self.layout.slots.len())?;
        // Only the matrices in use are listed, in the order of their first use.
        let mut matrices = Vec::new();
        let mut places = vec![-1; self.layout.slots.len()];
        let mut ids = routed.ids.to_vec();
        for id in ids.iter_mut().filter(|id| **id >= 0) {
            let place = &mut places[*id as usize];
            if *place < 0 {
                *place = matrices.len() as i32;
                let matrix = self.slices_of(*id as usize)?[0].matrices().nth(projection);
                matrices.push(matrix.ok_or_else(|| {
                    Error::mismatch("projection", "gate, up or down", projection)
                })?);
            }
            *id = *place;
        }
        let options = DenseOptions {
            is_exact: true,
            ..self.plan.options.dense()
        };
        let routed = Routed {
            ids: &ids,
            ..routed
        };
        options.run_by_ids(workspace, &matrices, routed, output)
    }
}
