//! What the CPU does for one layer of a host's model, wherever its batches come from.

use super::Mask;
use super::deferral::{Carry, Deferred, Sums};
use crate::array::Array;
use crate::errors::Raise;
use crate::experts::{self, routing};
use crate::loan::Loan;
use crate::scratch::with_workspace;
use moe_kernels::host::{FloatSlice, FloatSliceMut};
use moe_kernels::{Batch, Error, ErrorKind, Experts, Result};
use pyo3::prelude::*;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// What lasts from [`CpuLayer::answer`] to [`CpuLayer::run_deferred`].
#[derive(Default)]
pub struct Scratch {
    ids: Vec<i32>,
    mask: Vec<bool>,
    deferred: Deferred,
}

#[pyclass(frozen)]
#[derive(Clone)]
pub struct CpuLayer {
    pub experts: Arc<Experts>,
    mask: Arc<[AtomicU8]>,
    layer: usize,
    /// Experts that a token may defer.
    most_deferred: usize,
    carry: Carry,
}

#[pymethods]
impl CpuLayer {
    #[new]
    fn new(
        experts: &experts::Experts,
        mask: &Mask,
        layer: usize,
        most_deferred: usize,
        carry: &Carry,
    ) -> PyResult<Self> {
        let ids = experts.inner.as_host().id_count();
        if mask.0.len() != ids {
            let found = format!("{ids} ids");
            let expected = format!("{} ids, as in gpu_experts_mask", mask.0.len());
            return Err(Error::mismatch("new experts", expected, found)).raise();
        }
        // Any carried sums would be from other weights.
        carry.clear();
        Ok(Self {
            experts: experts.inner.clone(),
            mask: mask.0.clone(),
            layer,
            most_deferred,
            carry: carry.clone(),
        })
    }

    /// Runs a batch on the calling thread, with its deferred experts.
    fn forward(
        &self,
        py: Python,
        hidden: &Array,
        ids: &Array,
        weights: &Array,
        output: &Array,
    ) -> PyResult<()> {
        let (ids, weights) = routing(
            [self.experts.hidden_size(), self.experts.top_k()],
            hidden,
            ids,
            weights,
        )?;
        let (loan, shape) = (Loan::default(), &hidden.shape);
        let hidden = loan.floats(hidden)?;
        let output = loan.floats_mut(output.require_shape(shape)?)?;
        loan.run(py, || {
            let scratch = &mut Scratch::default();
            self.answer(hidden, &ids, &weights, output, scratch)?;
            self.run_deferred(scratch);
            Ok(())
        })
    }
}

impl CpuLayer {
    /// Overwrites `output` with the sum of the experts that are neither masked nor deferred, and of
    /// those that the layer before deferred. An id that is out of range is skipped.
    pub fn answer(
        &self,
        hidden: FloatSlice,
        ids: &[i64],
        weights: &[f32],
        mut output: FloatSliceMut,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let earlier = self.carry.take(self.layer);
        self.read_routing(ids, scratch)?;
        let Scratch {
            ids,
            mask,
            deferred,
        } = scratch;
        let top_k = self.experts.top_k();
        let kept = top_k.saturating_sub(self.most_deferred);
        deferred.take_from(hidden, ids, weights, mask, [top_k, kept]);
        let batch = Batch::erased(hidden, ids, weights).mask(mask);
        self.run(batch, output.slice(0..hidden.count()))?;
        earlier.map_or(Ok(()), |sums| {
            sums.add_to(output, self.experts.hidden_size())
        })
    }

    /// Follows an [`Self::answer`] that succeeded. A failure here becomes that of the next layer.
    pub fn run_deferred(&self, scratch: &Scratch) {
        let deferred = &scratch.deferred;
        if deferred.tokens.is_empty() {
            return;
        }
        let mut values = vec![0.0; deferred.hidden.len()];
        let batch = Batch::new(&deferred.hidden, &deferred.ids, &deferred.weights);
        let outcome = without_panic(|| self.run(batch, FloatSliceMut::new(&mut values)));
        self.carry.put(Sums {
            layer: self.layer,
            tokens: deferred.tokens.clone(),
            batch: deferred.batch,
            values: outcome.map(|()| values),
        });
    }

    fn run(&self, batch: Batch, output: FloatSliceMut) -> Result<()> {
        with_workspace(|workspace| self.experts.as_host().forward(workspace, batch, output))
    }

    /// Copies the mask as it is now, and the ids.
    fn read_routing(&self, ids: &[i64], scratch: &mut Scratch) -> Result<()> {
        let valid = 0..self.mask.len() as i64;
        let narrow = |id: &i64| if valid.contains(id) { *id as i32 } else { -1 };
        scratch.ids.clear();
        scratch.ids.extend(ids.iter().map(narrow));
        scratch.mask.clear();
        scratch
            .mask
            .extend(self.mask.iter().map(|byte| byte.load(Relaxed) != 0));
        let is_missing = |&id: &usize| !scratch.mask[id] && !self.experts.as_host().is_loaded(id);
        match (0..scratch.mask.len()).find(is_missing) {
            Some(id) => Err(Error::invalid(format_args!(
                "gpu_experts_mask: expert {id} is unmasked, but load_masked_experts=False left it out"
            ))),
            None => Ok(()),
        }
    }
}

/// Turns a panic into an error, since the poller must go on.
pub fn without_panic(work: impl FnOnce() -> Result<()>) -> Result<()> {
    let panicked = |_| Err(Error::new(ErrorKind::Internal, "the poller panicked"));
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked)
}
