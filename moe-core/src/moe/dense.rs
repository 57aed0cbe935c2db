//! A dense layer, packed or in place, and the calls on one or several such layers.

use super::driver::Driver;
use super::options::Resolved;
use super::phases::{DenseCall, Output};
use super::require_ids;
use super::scratch::Scratch;
use crate::base::{Error, FloatSlice, FloatSliceMut, Result};
use crate::matmul::{Matrix, MatrixForm, QuantizedScales, ScratchSize, Tier, Workspace};
use crate::sys::{DisjointBytes, Threads};

/// How a layer's options bear on a dense call.
#[derive(Clone, Copy)]
pub(super) struct DenseOptions<'a> {
    pub threads: &'a Threads,
    /// Equal runs of rows lie on this many different NUMA nodes.
    pub parts: usize,
    pub scratch_budget: usize,
    /// Whether every product is in f32, which needs no estimate of its error.
    pub is_exact: bool,
}

/// Tokens, with the matrices that each goes through.
#[derive(Clone, Copy)]
pub struct Routed<'a> {
    /// `[T, inputs]`.
    pub input: FloatSlice<'a>,
    /// `[T, k]`. Each is the index of a matrix, or -1 for a row of zeros.
    pub ids: &'a [i32],
}

/// A dense layer, packed or in place, as a host sees it. [`Linear::as_host`](super::Linear::as_host) and
/// [`InPlaceLinear::into_host`](super::InPlaceLinear::into_host) give one.
pub struct AnyLinear<'m> {
    pub(super) matrix: Matrix<'m>,
    pub(super) options: Resolved,
}

impl AnyLinear<'_> {
    /// As [`Linear::forward`](super::Linear::forward), for floats whose type is known only at run time.
    pub fn forward(
        &self,
        workspace: &mut Workspace,
        input: FloatSlice,
        output: FloatSliceMut,
    ) -> Result<()> {
        let matrices = &[&self.matrix];
        let tokens = tokens_in(matrices, input)?;
        let outputs = &[checked_output(&self.matrix, tokens, output)?];
        let call = DenseCall {
            matrices,
            ids: None,
            per_token: 1,
            input,
            outputs,
        };
        self.options.dense().run(workspace, &call, tokens)
    }

    /// Runs several layers on one input, such as q, k and v, with the options of the first. They share the
    /// input's encoding and their barriers, and each output is held to the budget by itself.
    pub fn forward_each(
        workspace: &mut Workspace,
        input: FloatSlice,
        products: Vec<(&Self, FloatSliceMut)>,
    ) -> Result<()> {
        let matrices = &Vec::from_iter(products.iter().map(|&(layer, _)| &layer.matrix));
        let tokens = tokens_in(matrices, input)?;
        let options = products[0].0.options.dense();
        let outputs =
            (products.into_iter()).map(|(layer, it)| checked_output(&layer.matrix, tokens, it));
        let outputs = &outputs.collect::<Result<Vec<_>>>()?;
        let call = DenseCall {
            matrices,
            ids: None,
            per_token: matrices.len(),
            input,
            outputs,
        };
        options.run(workspace, &call, tokens)
    }

    /// Overwrites `output`, `[T, k, outputs]`, with each token's products with the `layers` that its ids name, as
    /// ggml's `mul_mat_id` does. The layers must all have one shape, and run with the options of the first.
    pub fn forward_by_ids(
        workspace: &mut Workspace,
        layers: &[Self],
        routed: Routed,
        output: FloatSliceMut,
    ) -> Result<()> {
        let first = layers.first().ok_or_else(no_matrices)?;
        let matrices = Vec::from_iter(layers.iter().map(|layer| &layer.matrix));
        (first.options.dense()).run_by_ids(workspace, &matrices, routed, output)
    }

    /// Whether one call can take both layers, because they read the same inputs in the same order.
    pub fn reads_like(&self, other: &Self) -> bool {
        self.matrix.form.reads_like(&other.matrix.form)
    }

    /// Overwrites `output`, `[rows, in_features]`, with the weights of these outputs.
    pub fn decode_rows(&self, rows: &[usize], output: FloatSliceMut) -> Result<()> {
        self.matrix.decode_rows(&self.options.threads, rows, output)
    }

    /// `None` unless the weights were quantized at load, in groups of neighbouring inputs.
    pub fn quantized_scales(&self) -> Option<QuantizedScales> {
        self.matrix.quantized_scales()
    }

    /// The scratch that a batch of `tokens` needs.
    pub fn scratch_size(&self, tokens: usize) -> ScratchSize {
        self.options.dense().scratch_size(&self.matrix.form, tokens)
    }

    /// The tokens so far that have needed a second pass to keep the budget.
    pub fn second_passes(&self) -> u64 {
        self.matrix.second_passes.count()
    }
}

impl MatrixForm {
    /// Whether one encoding of a token can serve both matrices.
    fn reads_like(&self, other: &Self) -> bool {
        let form = |it: &Self| {
            (
                it.inputs,
                it.layout.k_tiles,
                it.isa(),
                it.residuals(),
                it.kernels.precision(),
            )
        };
        self.order.is_none() && other.order.is_none() && form(self) == form(other)
    }
}

impl DenseOptions<'_> {
    /// The scratch for one matrix and a batch of `tokens`.
    pub fn scratch_size(self, form: &MatrixForm, tokens: usize) -> ScratchSize {
        Scratch::of_dense([form].into_iter(), (1, false), self, tokens).size()
    }

    pub fn run_by_ids(
        self,
        workspace: &mut Workspace,
        matrices: &[&Matrix],
        Routed { input, ids }: Routed,
        output: FloatSliceMut,
    ) -> Result<()> {
        let tokens = tokens_in(matrices, input)?;
        let shape = matrices[0].shape();
        if let Some(other) = matrices.iter().find(|matrix| matrix.shape() != shape) {
            let [expected, found] = [shape, other.shape()].map(|shape| format!("{shape:?}"));
            return Err(Error::mismatch("the shape of each matrix", expected, found));
        }
        if !ids.len().is_multiple_of(tokens) {
            let expected = format!("as many for each of {tokens} tokens");
            return Err(Error::mismatch("expert ids", expected, ids.len()));
        }
        require_ids(ids, matrices.len())?;
        let outputs = &[checked_output(matrices[0], ids.len(), output)?];
        let per_token = ids.len() / tokens.max(1);
        let call = DenseCall {
            matrices,
            ids: Some(ids),
            per_token,
            input,
            outputs,
        };
        self.run(workspace, &call, tokens.min(ids.len()))
    }

    fn run(self, workspace: &mut Workspace, call: &DenseCall, tokens: usize) -> Result<()> {
        let mut forms = call.matrices.iter().map(|matrix| &matrix.form);
        let scratch = Scratch::of_dense(
            forms.clone(),
            (call.per_token, call.ids.is_some()),
            self,
            tokens,
        );
        let first = call.matrices[0];
        let driver = Driver {
            name: &format_args!(
                "dense layer of {} by {}",
                first.form.outputs, first.form.inputs
            ),
            threads: self.threads,
            precision: first.form.kernels.precision(),
            tiers: match self.is_exact {
                true => &[Tier::Exact],
                false => Tier::ladder(
                    forms.any(|it| it.kernels.has_narrow_kernels()),
                    call.input.dtype,
                ),
            },
            scratch: &scratch,
            second_passes: &first.second_passes,
        };
        driver.run(workspace, tokens, |pass| {
            call.run(pass, &scratch, self.parts, self.threads)
        })
    }
}

fn no_matrices() -> Error {
    Error::mismatch("matrices", "at least one", 0)
}

/// The tokens in an input that all of `matrices` can read in the same encodings.
fn tokens_in(matrices: &[&Matrix], input: FloatSlice) -> Result<usize> {
    let (first, others) = matrices.split_first().ok_or_else(no_matrices)?;
    let inputs = first.form.inputs;
    if !others
        .iter()
        .all(|other| first.form.reads_like(&other.form))
    {
        return Err(Error::invalid(
            "matrices that share an input must read the same columns, in their own order, with the same options",
        ));
    }
    if !input.count().is_multiple_of(inputs) {
        let expected = format!("a multiple of {inputs} values");
        return Err(Error::mismatch("input", expected, input.count()));
    }
    Ok(input.count() / inputs)
}

fn checked_output<'a>(
    matrix: &Matrix,
    tokens: usize,
    output: FloatSliceMut<'a>,
) -> Result<Output<'a>> {
    let outputs = matrix.form.outputs;
    if Some(output.count()) != tokens.checked_mul(outputs) {
        let expected = format!("{outputs} values for each of {tokens} tokens");
        return Err(Error::mismatch("output", expected, output.count()));
    }
    Ok(Output {
        dtype: output.dtype,
        bytes: DisjointBytes::new(output.bytes),
    })
}
