//! Lone products: MUL_MAT and MUL_MAT_ID.

use super::Runner;
use super::operand::{Operand, fill_rows, overwrite, room};
use crate::host::Node;
use crate::weights::{Form, Weight};
use moe_kernels::internal::{FloatSlice, FloatSliceMut};
use moe_kernels::{Error, Result, Threads, Workspace};

/// The experts that tokens go to. A *pair* is one token with one of its experts.
pub struct Routing {
    /// For each pair, token by token.
    pub ids: Vec<i32>,
    pub top_k: usize,
    /// A token's pairs read these rows of the input in turn. It is 1 if they share one.
    rows_per_token: usize,
}

impl Routing {
    pub fn new(input: Node, ids: Node, experts: usize) -> Result<Self> {
        let values: Vec<i32> = Operand::new(ids)?.to_vec();
        if let Some(id) = values.iter().find(|id| !(0..experts as i32).contains(id)) {
            let expected = format!("0 to {}", experts - 1);
            return Err(Error::mismatch("expert ids", expected, id));
        }
        Ok(Self {
            ids: values,
            top_k: ids.shape()[0],
            rows_per_token: input.shape()[1],
        })
    }

    pub fn row_of(&self, pair: usize) -> usize {
        let (token, choice) = (pair / self.top_k, pair % self.top_k);
        token * self.rows_per_token + choice % self.rows_per_token
    }
}

/// All rows of `input`, in order and apart from `output`. They are copied to `buffer` if need be.
pub fn rows_apart<'a>(
    threads: &Threads,
    workspace: &mut Workspace,
    buffer: &'a mut Vec<f32>,
    input: Node<'a>,
    output: Node,
) -> Result<&'a [f32]> {
    let rows = Operand::new(input)?;
    // ggml reuses the memory of a tensor after the last node that reads it.
    if let Some(values) = rows.contiguous().filter(|_| !input.overlaps(output)) {
        return Ok(values);
    }
    let width = input.shape()[0];
    let copy = room(buffer, rows.row_count() * width)?;
    fill_rows(threads, workspace, copy, width, |row, to| {
        rows.copy_row(row, to)
    })?;
    Ok(copy)
}

impl Runner {
    pub(super) fn multiply(&mut self, node: Node, weight: &Weight) -> Result<()> {
        let threads = &self.plugin.threads;
        let workspace = &mut self.workspace;
        let [_, input] = node.operands().expect("a packed weight's product has them");
        let matrix = &weight.products(threads)?[0];
        let input = FloatSlice::new(rows_apart(
            threads,
            workspace,
            &mut self.inputs,
            input,
            node,
        )?);
        overwrite(node, |output| {
            matrix.multiply(threads, workspace, input, FloatSliceMut::new(output))
        })
    }

    /// Sorts the pairs by expert, multiplies each expert's, and puts the products back in order.
    pub(super) fn multiply_by_ids(&mut self, node: Node, weight: &Weight) -> Result<()> {
        let threads = &self.plugin.threads;
        let workspace = &mut self.workspace;
        let Form {
            inputs, outputs, ..
        } = weight.form;
        let [_, input, ids] = node.operands().expect("a packed weight's product has them");
        let matrices = weight.products(threads)?;
        let routing = Routing::new(input, ids, matrices.len())?;
        let mut pairs = Vec::from_iter(0..routing.ids.len());
        pairs.sort_by_key(|&pair| routing.ids[pair]);

        let rows = Operand::new(input)?;
        let sorted_inputs = room(&mut self.inputs, pairs.len() * inputs)?;
        fill_rows(threads, workspace, sorted_inputs, inputs, |place, to| {
            rows.copy_row(routing.row_of(pairs[place]), to)
        })?;

        let sorted_outputs = room(&mut self.outputs, pairs.len() * outputs)?;
        let mut first = 0;
        for of_expert in pairs.chunk_by(|&a, &b| routing.ids[a] == routing.ids[b]) {
            let end = first + of_expert.len();
            let input = FloatSlice::new(&sorted_inputs[first * inputs..end * inputs]);
            let output = FloatSliceMut::new(&mut sorted_outputs[first * outputs..end * outputs]);
            let matrix = &matrices[routing.ids[of_expert[0]] as usize];
            matrix.multiply(threads, workspace, input, output)?;
            first = end;
        }

        let mut places = vec![0; pairs.len()];
        for (place, &pair) in pairs.iter().enumerate() {
            places[pair] = place;
        }
        overwrite(node, |output| {
            fill_rows(threads, workspace, output, outputs, |pair, to| {
                to.copy_from_slice(&sorted_outputs[places[pair] * outputs..][..outputs])
            })
        })
    }
}
