//! Matrices that are packed before it is known what they will be used for.

use super::{MatrixPlan, PackedMatrix, Position, Room, check_sources, pack_all, survey_all};
use crate::base::{Error, Result};
use crate::sys::{Buffer, Threads};
use crate::tensor::Role;
use std::sync::Arc;

/// One of a host's tensors: a matrix for each expert, or just one.
///
/// [`Self::for_products`] and an [`Assembly`](crate::internal::Assembly) make it ready to run. Both
/// share its memory.
pub struct MatrixStack {
    /// They have not been surveyed.
    pub(crate) matrices: Vec<PackedMatrix<'static>>,
}

impl MatrixStack {
    /// Packs `plans` into one new buffer.
    pub fn pack(threads: &Threads, plans: &[MatrixPlan]) -> Result<Self> {
        let sources = Vec::from_iter(plans.iter().map(MatrixPlan::source));
        check_sources(threads, &sources)?;
        let mut buffer = Buffer::new(plans.iter().map(MatrixPlan::bytes).sum())?;
        pack_all(threads, &Vec::from_iter(plans), &mut buffer, &|_| Ok(()))?;
        let mut room = Room::new(Arc::new(buffer));
        let attach = |plan: &MatrixPlan| plan.attach(room.take(plan.bytes()));
        Ok(Self {
            matrices: plans.iter().map(attach).collect(),
        })
    }

    /// Bytes of packed weights.
    pub fn bytes(&self) -> usize {
        self.matrices.iter().map(|it| it.bytes().len()).sum()
    }

    /// Writes the weight tensor that one matrix was packed from.
    pub fn unpack(&self, index: usize, tensor: &mut [u8]) -> Result<()> {
        let count = self.matrices.len();
        let missing = || Error::mismatch("matrix", format_args!("one of {count}"), index);
        let matrix = self.matrices.get(index).ok_or_else(missing)?;
        matrix.unpack(Role::Weight, tensor)
    }

    /// The matrices, each ready to multiply alone. This reads all weights once.
    pub fn for_products(&self, threads: &Threads) -> Result<Vec<PackedMatrix<'static>>> {
        let mut matrices = self.matrices.clone();
        let mut all = Vec::from_iter(matrices.iter_mut().map(|it| (it, Position::Last)));
        survey_all(threads, &mut all)?;
        Ok(matrices)
    }
}
