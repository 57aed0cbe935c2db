//! Deferred experts: an approximation, in which a layer's lighter experts run after it has
//! answered, and their sum appears in the next layer's output.

use super::lock;
use moe_kernels::host::{FloatSlice, FloatSliceMut};
use moe_kernels::{Error, Result};
use pyo3::prelude::*;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

/// The tokens of a batch that have deferred experts, as a batch of their own. It holds copies,
/// since the stream may reuse its buffer.
#[derive(Default)]
pub struct Deferred {
    /// The places of the deferring tokens in the whole batch.
    pub tokens: Vec<usize>,
    pub hidden: Vec<f32>,
    pub ids: Vec<i32>,
    pub weights: Vec<f32>,
    /// Tokens in the whole batch.
    pub batch: usize,
}

impl Deferred {
    /// Takes the experts out of `ids` that are among no token's `kept` heaviest.
    ///
    /// Experts that are `masked` count among the heaviest, but are never taken.
    pub fn take_from(
        &mut self,
        hidden: FloatSlice,
        ids: &mut [i32],
        weights: &[f32],
        masked: &[bool],
        [top_k, kept]: [usize; 2],
    ) {
        self.batch = ids.len() / top_k;
        self.tokens.clear();
        self.hidden.clear();
        self.ids.clear();
        self.weights.clear();
        if kept >= top_k {
            return;
        }
        let mut stays = masked.to_vec();
        let mut slots = Vec::new();
        for (ids, weights) in ids.chunks(top_k).zip(weights.chunks(top_k)) {
            slots.clear();
            slots.extend((0..top_k).filter(|&slot| ids[slot] >= 0));
            // The sort is stable, so of equal weights the earlier stays.
            slots.sort_by(|&a, &b| weights[b].total_cmp(&weights[a]));
            for &slot in slots.iter().take(kept) {
                stays[ids[slot] as usize] = true;
            }
        }
        let is_deferred = |id: i32| id >= 0 && !stays[id as usize];
        for (token, ids) in ids.chunks_mut(top_k).enumerate() {
            if !ids.iter().any(|&id| is_deferred(id)) {
                continue;
            }
            self.tokens.push(token);
            self.weights.extend(&weights[token * top_k..][..top_k]);
            for id in ids {
                let deferred = if is_deferred(*id) {
                    std::mem::replace(id, -1)
                } else {
                    -1
                };
                self.ids.push(deferred);
            }
            let width = hidden.count() / self.batch;
            let start = self.hidden.len();
            self.hidden.resize(start + width, 0.0);
            let own = hidden.slice(token * width..(token + 1) * width);
            own.copy_to(&mut self.hidden[start..]);
        }
    }
}

/// What a layer's deferred experts gave.
pub struct Sums {
    pub layer: usize,
    /// See [`Deferred`].
    pub tokens: Vec<usize>,
    pub batch: usize,
    pub values: Result<Vec<f32>>,
}

impl Sums {
    /// Adds them to a batch of tokens of `width`.
    pub fn add_to(self, mut output: FloatSliceMut, width: usize) -> Result<()> {
        let values = self.values?;
        if output.count() != self.batch * width {
            let expected = format!(
                "the {} for which layer {} deferred experts",
                self.batch, self.layer
            );
            return Err(Error::mismatch("tokens", expected, output.count() / width));
        }
        let mut sum = vec![0.0; width];
        for (token, values) in self.tokens.iter().zip(values.chunks(width)) {
            let (dtype, bytes) = output
                .slice(token * width..(token + 1) * width)
                .into_bytes();
            let is_float = "they came from floats";
            FloatSlice::from_bytes(dtype, bytes)
                .expect(is_float)
                .copy_to(&mut sum);
            sum.iter_mut()
                .zip(values)
                .for_each(|(sum, value)| *sum += value);
            FloatSliceMut::from_bytes(dtype, bytes)
                .expect(is_float)
                .copy_from(&sum);
        }
        Ok(())
    }
}

/// Carries sums from one layer of a model to the next. Each thread that runs batches has its own: the
/// poller for all that come from a GPU, and any of Python's for CPU tensors.
#[pyclass(frozen)]
#[derive(Clone, Default)]
pub struct Carry(Arc<Mutex<HashMap<ThreadId, Sums>>>);

#[pymethods]
impl Carry {
    #[new]
    fn new() -> Self {
        Self::default()
    }
}

impl Carry {
    pub fn put(&self, sums: Sums) {
        lock(&self.0).insert(thread::current().id(), sums);
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }

    /// The sums that are waiting for `layer`. Those of a pass that has ended are dropped.
    pub fn take(&self, layer: usize) -> Option<Sums> {
        static REPORTED: AtomicBool = AtomicBool::new(false);
        let sums = lock(&self.0).remove(&thread::current().id())?;
        if sums.layer < layer {
            return Some(sums);
        }
        if !REPORTED.swap(true, Relaxed) {
            log::warn!(
                "layer {} deferred experts, but no later layer ran, so they were dropped; the last \
                 layer needs max_deferred_experts_per_token=0",
                sums.layer
            );
        }
        None
    }
}
