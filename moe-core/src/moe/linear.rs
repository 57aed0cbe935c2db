//! A dense layer: one packed matrix, with the options and threads of a layer of experts.

use super::cache::{Cache, Report};
use super::options::Resolved;
use super::{AnyLinear, Options};
use crate::base::{Error, Float, FloatSlice, FloatSliceMut, Result};
use crate::matmul::{
    Backend, MatrixPlan, Memory, ScratchSize, Workspace, check_sources, pack_all, report_odd_panels,
};
use crate::simd::Isa;
use crate::sys::{Buffer, Threads};
use crate::tensor::Projection;
use std::sync::Arc;

/// The shape and options of a [`Linear`].
#[derive(Clone, Debug)]
pub struct LinearConfig {
    in_features: usize,
    out_features: usize,
    options: Options,
}

impl LinearConfig {
    /// A layer that turns tokens of `in_features` values into tokens of `out_features`.
    pub fn new(in_features: usize, out_features: usize) -> Self {
        Self {
            in_features,
            out_features,
            options: Options::default(),
        }
    }

    /// Sets how the layer is loaded and run.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Has `backend` check a weight of `[out_features, in_features]`, and its
    /// [bias](Projection::bias) if it has one. No weight is read or allocated yet.
    pub fn check<'a>(
        &self,
        backend: &dyn Backend,
        weight: impl Into<Projection<'a>>,
    ) -> Result<CheckedLinear<'a>> {
        let options = Resolved::new(&self.options)?;
        let shape = [self.out_features, self.in_features];
        let plan = MatrixPlan::new(backend, &weight.into(), shape, &options.kernels()?)?;
        Ok(CheckedLinear { plan, options })
    }
}

/// A dense layer whose weights have been checked, but not yet read.
pub struct CheckedLinear<'a> {
    pub(super) plan: MatrixPlan<'a>,
    pub(super) options: Resolved,
}

impl CheckedLinear<'_> {
    /// Bytes that the packed weights will take.
    pub fn weight_bytes(&self) -> usize {
        self.plan.bytes()
    }

    /// Bytes of [`Workspace`] that a batch of `tokens` needs. It stops growing at about 1500.
    pub fn scratch_bytes(&self, tokens: usize) -> usize {
        self.scratch_size(tokens).bytes()
    }

    /// [`Self::scratch_bytes`] in the form that adds up across layers.
    pub fn scratch_size(&self, tokens: usize) -> ScratchSize {
        self.options.dense().scratch_size(&self.plan.form, tokens)
    }

    /// Packs the weights, or takes them from the cache. It refuses at once if they would not fit in
    /// memory.
    pub fn load(self) -> Result<Linear> {
        let plan = &self.plan;
        let threads = &self.options.threads;
        threads
            .machine()
            .check_memory("the weights", plan.bytes())?;
        check_sources(threads, &[plan.source()])?;
        let mut buffer = allocate(plan.bytes(), &self.options)?;
        let mut report = Report::default();
        let pack = |buffer: &mut [u8]| pack_all(threads, &[plan], buffer, &|_| Ok(()));
        let loss = match &self.options.cache {
            Some(root) => {
                let cache = Cache::new(root, threads, &[plan.source()], [plan].into_iter())?;
                cache
                    .dense_layer(plan)
                    .read_or(&mut buffer, &mut report, pack)?
            }
            None => pack(&mut buffer)?,
        };
        let matrix = plan.attach(Memory::Packed(Arc::new(buffer), 0..plan.bytes()));
        let matrix = matrix.measured(threads)?;
        let [outputs, inputs] = matrix.shape();
        let layer = format_args!("dense layer of {outputs} by {inputs}");
        report_odd_panels(layer, [&matrix].into_iter());
        Ok(Linear {
            layer: AnyLinear {
                matrix,
                options: self.options,
            },
            weight_error: plan.is_quantized().then(|| loss.relative()),
            cache: report,
        })
    }
}

/// One buffer, with an equal run of rows on the NUMA node of each part.
fn allocate(bytes: usize, options: &Resolved) -> Result<Buffer> {
    let Resolved { threads, parts, .. } = options;
    let buffer = Buffer::new(bytes)?;
    let edge = |part: usize| buffer.len() * part / parts;
    for part in 0..*parts {
        if let Some(node) = threads.machine().node_of_part(part, *parts) {
            buffer.prefer_node(edge(part)..edge(part + 1), node.id);
        }
    }
    Ok(buffer)
}

/// A dense layer, `y = x·Wᵀ + bias`, in any format and within the error budget of its options. Any
/// number of threads may share it. [`LinearConfig`] builds one.
pub struct Linear {
    layer: AnyLinear<'static>,
    weight_error: Option<f64>,
    cache: Report,
}

impl Linear {
    /// Overwrites `output`, `[T, out_features]`, with the result for `input`, `[T, in_features]`.
    ///
    /// On one instruction set, the same call gives the same bits with any number of threads.
    pub fn forward<I: Float, O: Float>(
        &self,
        workspace: &mut Workspace,
        input: &[I],
        output: &mut [O],
    ) -> Result<()> {
        (self.layer).forward(
            workspace,
            FloatSlice::new(input),
            FloatSliceMut::new(output),
        )
    }

    /// The layer with all that a [host](crate::host) can do with it.
    pub fn as_host(&self) -> &AnyLinear<'static> {
        &self.layer
    }

    /// Values in a token of the input.
    pub fn in_features(&self) -> usize {
        self.layer.matrix.form.inputs
    }

    /// Values in a token of the output.
    pub fn out_features(&self) -> usize {
        self.layer.matrix.form.outputs
    }

    /// The instruction set that runs.
    pub fn isa(&self) -> Isa {
        self.layer.options.isa
    }

    /// The threads that run.
    pub fn threads(&self) -> &Threads {
        &self.layer.options.threads
    }

    /// Bytes of packed weights.
    pub fn weight_bytes(&self) -> usize {
        self.layer.matrix.bytes().len()
    }

    /// Bytes of [`Workspace`] that a batch of `tokens` needs.
    pub fn scratch_bytes(&self, tokens: usize) -> usize {
        self.layer.scratch_size(tokens).bytes()
    }

    /// If the weights were quantized at load, the relative L2 error that this caused in them.
    pub fn weight_error(&self) -> Option<f64> {
        self.weight_error
    }

    /// See [`Experts::cache_notes`](super::Experts::cache_notes).
    pub fn cache_notes(&self) -> &[String] {
        &self.cache.notes
    }

    /// The reason why the cache's file could not be saved.
    pub fn cache_failure(&self) -> Option<&Error> {
        self.cache.failure.as_ref()
    }
}

impl std::fmt::Debug for CheckedLinear<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CheckedLinear")
            .field("weight_bytes", &self.weight_bytes())
            .finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Linear {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Linear")
            .field("in_features", &self.in_features())
            .field("out_features", &self.out_features())
            .finish_non_exhaustive()
    }
}
