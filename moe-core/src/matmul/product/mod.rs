//! Some matrices times any number of tokens, on all threads.
//!
//! A *pair* is a token with one of the matrices that it goes through: the only one, each of several, or
//! those that its ids name. A batch is cut into chunks. Each is encoded in one phase, and multiplied in the
//! next, where a task is a block of one matrix's pairs by a run of its strips. The kernels follow from the
//! chunk alone, so the bits are the same on any number of threads. Pairs that fail their review go round
//! again.

mod blocks;
mod pairs;
mod pass;
mod phases;
mod scratch;

use super::{DEFAULT_SCRATCH_BUDGET, Matrix, MatrixForm, ScratchSize, Tier, Workspace};
use crate::base::{Error, FloatSlice, FloatSliceMut, Result, even_runs};
use crate::sys::{DisjointBytes, Threads, take};
use pairs::Pairs;
use scratch::Scratch;

/// How a layer's options bear on its products.
#[derive(Clone, Copy)]
pub(crate) struct ProductOptions {
    /// Equal runs of rows lie on this many different NUMA nodes.
    pub parts: usize,
    pub scratch_budget: usize,
    /// Whether every product is in f32, which needs no estimate of its error.
    pub is_exact: bool,
}

impl Default for ProductOptions {
    fn default() -> Self {
        Self {
            parts: 1,
            scratch_budget: DEFAULT_SCRATCH_BUDGET,
            is_exact: false,
        }
    }
}

impl MatrixForm {
    /// Whether one encoding of a token can serve both matrices.
    pub(crate) fn reads_like(&self, other: &Self) -> bool {
        let columns = |form: &Self| (form.inputs, form.layout.steps);
        self.order.is_none() && other.order.is_none() && columns(self) == columns(other)
    }

    /// The scratch that a product with `tokens` needs on this many threads.
    pub(crate) fn scratch_size(
        &self,
        options: ProductOptions,
        tokens: usize,
        workers: usize,
    ) -> ScratchSize {
        Scratch::new([self].into_iter(), 1, false, options, tokens, workers).size()
    }
}

impl Matrix<'_> {
    /// Overwrites `output`, `[T, outputs]`, with `input`, `[T, inputs]`, times the matrix, plus any
    /// bias.
    pub fn multiply(
        &self,
        threads: &Threads,
        workspace: &mut Workspace,
        input: FloatSlice,
        output: FloatSliceMut,
    ) -> Result<()> {
        self.multiply_with(ProductOptions::default(), threads, workspace, input, output)
    }

    pub(crate) fn multiply_with(
        &self,
        options: ProductOptions,
        threads: &Threads,
        workspace: &mut Workspace,
        input: FloatSlice,
        output: FloatSliceMut,
    ) -> Result<()> {
        let tokens = tokens_in(&[self], input)?;
        let pairs = Pairs {
            matrices: &[self],
            ids: None,
            per_token: 1,
            tokens: 0..tokens,
            input,
            outputs: &[checked_output(self, tokens, output)?],
        };
        multiply(&pairs, options, threads, workspace)
    }
}

/// [`Matrix::multiply`] for several matrices with one input, such as q, k and v. They share its encoding
/// and their barriers, and each output is held to the budget by itself.
pub fn multiply_each(
    threads: &Threads,
    workspace: &mut Workspace,
    input: FloatSlice,
    products: Vec<(&Matrix, FloatSliceMut)>,
) -> Result<()> {
    multiply_each_with(
        ProductOptions::default(),
        threads,
        workspace,
        input,
        products,
    )
}

pub(crate) fn multiply_each_with(
    options: ProductOptions,
    threads: &Threads,
    workspace: &mut Workspace,
    input: FloatSlice,
    products: Vec<(&Matrix, FloatSliceMut)>,
) -> Result<()> {
    let matrices = Vec::from_iter(products.iter().map(|(matrix, _)| *matrix));
    let tokens = tokens_in(&matrices, input)?;
    let outputs = (products.into_iter()).map(|(matrix, it)| checked_output(matrix, tokens, it));
    let pairs = Pairs {
        matrices: &matrices,
        ids: None,
        per_token: matrices.len(),
        tokens: 0..tokens,
        input,
        outputs: &outputs.collect::<Result<Vec<_>>>()?,
    };
    multiply(&pairs, options, threads, workspace)
}

/// Tokens, with the matrices that each goes through.
#[derive(Clone, Copy)]
pub struct Routed<'a> {
    /// `[T, inputs]`.
    pub input: FloatSlice<'a>,
    /// `[T, k]`. Each is the place of a matrix, or -1 for a row of zeros.
    pub ids: &'a [i32],
}

/// Overwrites `output`, `[T, k, outputs]`, with each token's products with the `matrices` that its ids
/// name. They must all have one shape.
pub fn multiply_by_ids(
    threads: &Threads,
    workspace: &mut Workspace,
    matrices: &[Matrix],
    routed: Routed,
    output: FloatSliceMut,
) -> Result<()> {
    let matrices = Vec::from_iter(matrices);
    multiply_by_ids_with(
        ProductOptions::default(),
        threads,
        workspace,
        &matrices,
        routed,
        output,
    )
}

pub(crate) fn multiply_by_ids_with(
    options: ProductOptions,
    threads: &Threads,
    workspace: &mut Workspace,
    matrices: &[&Matrix],
    routed: Routed,
    output: FloatSliceMut,
) -> Result<()> {
    let Routed { input, ids } = routed;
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
    let pairs = Pairs {
        matrices,
        ids: Some(ids),
        per_token: ids.len() / tokens.max(1),
        tokens: 0..tokens.min(ids.len()),
        input,
        outputs: &[checked_output(matrices[0], ids.len(), output)?],
    };
    multiply(&pairs, options, threads, workspace)
}

/// Refuses an id that is neither -1 nor that of one of so many `experts`.
pub fn require_ids(ids: &[i32], experts: usize) -> Result<()> {
    match ids.iter().find(|id| !(-1..experts as i32).contains(id)) {
        Some(id) => Err(Error::mismatch(
            "expert ids",
            format_args!("-1 to {}", experts - 1),
            id,
        )),
        None => Ok(()),
    }
}

/// The tokens in an input that all of `matrices` can read in the same encodings.
fn tokens_in(matrices: &[&Matrix], input: FloatSlice) -> Result<usize> {
    let (first, others) = matrices
        .split_first()
        .ok_or_else(|| Error::mismatch("matrices", "at least one", 0))?;
    let inputs = first.form.inputs;
    if !others
        .iter()
        .all(|other| first.form.reads_like(&other.form))
    {
        return Err(Error::invalid(
            "matrices that share an input must read the same columns, in their own order",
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
) -> Result<pairs::Output<'a>> {
    let outputs = matrix.form.outputs;
    if Some(output.count()) != tokens.checked_mul(outputs) {
        let expected = format!("{outputs} values for each of {tokens} tokens");
        return Err(Error::mismatch("output", expected, output.count()));
    }
    Ok(pairs::Output {
        dtype: output.dtype,
        bytes: DisjointBytes::new(output.bytes),
    })
}

fn multiply(
    all: &Pairs,
    options: ProductOptions,
    threads: &Threads,
    workspace: &mut Workspace,
) -> Result<()> {
    let forms = all.matrices.iter().map(|matrix| &matrix.form);
    let is_routed = all.ids.is_some();
    let (tokens, workers) = (all.tokens.len(), threads.count());
    let scratch = Scratch::new(
        forms.clone(),
        all.per_token,
        is_routed,
        options,
        tokens,
        workers,
    );
    if scratch.chunk == 0 {
        return Ok(());
    }
    let (mut memory, mut crew) = workspace.lend(threads, scratch.size())?;
    let flags = take::<u8>(&mut memory, scratch.flag_bytes());
    let has_narrow_kernels = forms.clone().any(|form| form.kernels.has_narrow_kernels());
    let tiers = match options.is_exact {
        true => &[Tier::Exact],
        false => Tier::ladder(has_narrow_kernels, all.input.dtype),
    };
    let first = all.matrices[0];
    let [outputs, inputs] = first.shape();
    for tokens in even_runs(tokens, scratch.chunk) {
        let pairs = &Pairs {
            tokens,
            ..all.clone()
        };
        first.second_passes.until_done(
            format_args!("dense layer of {outputs} by {inputs}"),
            first.form.kernels.precision(),
            tiers,
            &mut flags[..pairs.count()],
            |tier, pending| pass::run(pairs, tier, pending, &scratch, memory, threads, &mut crew),
        )?;
    }
    Ok(())
}
