//! Running a block of experts as one call.

use super::Scratch;
use super::operand::{copy_of, fill_rows, operands, resized};
use crate::matching::FusedGraph;
use moe_core::host::{ExpertSet, FloatSliceMut};
use moe_core::{Batch, Result};

/// Whether a block's scales and biases are looked up for the same experts as its products, wherever those have one.
pub(super) fn tables_follow_ids(block: &FusedGraph) -> Result<bool> {
    for &others in block
        .projections()
        .iter()
        .flatten()
        .flat_map(|it| &it.table_ids)
    {
        let (ids, others) = (copy_of::<i32>(block.up.ids)?, copy_of::<i32>(others)?);
        if ids
            .iter()
            .zip(others)
            .any(|(&id, other)| id != -1 && id != other)
        {
            return Ok(false);
        }
    }
    Ok(true)
}

impl Scratch {
    pub(super) fn run_block(&mut self, block: &FusedGraph, experts: &ExpertSet) -> Result<()> {
        let workspace = &mut self.workspace;
        let input = block.up.input;
        let [hidden, rows_per_token, ..] = input.shape();
        let top_k = block.up.ids.shape()[0];
        // The ids and weights are copied, since the output may take their memory.
        let ids: Vec<i32> = copy_of(block.up.ids)?;
        let mut weights = vec![1.0; ids.len()];
        for &factors in block.sum.iter().flat_map(|sum| &sum.factors) {
            let factors = copy_of::<f32>(factors)?;
            weights
                .iter_mut()
                .zip(factors)
                .for_each(|(weight, factor)| *weight *= factor);
        }

        let norm = match block.sum.as_ref().and_then(|sum| sum.norm) {
            Some((gains, epsilon)) => Some((copy_of(gains)?, epsilon)),
            None => None,
        };

        // Unless they are simply summed, each of a token's experts makes a token of its own.
        let times = match block.ids_per_row() * rows_per_token == top_k {
            true => 1,
            false => top_k,
        };
        let (states, mut outputs) =
            operands(workspace, &mut self.inputs, (input, times), &[block.output])?;
        let output = outputs.remove(0);
        let Some((gains, epsilon)) = norm else {
            let output = FloatSliceMut::new(output);
            return experts.forward(workspace, Batch::new(states, &ids, &weights), output);
        };

        let rows = resized(&mut self.outputs, ids.len() * hidden)?;
        let ones = vec![1.0; ids.len()];
        experts.forward(
            workspace,
            Batch::new(states, &ids, &ones),
            FloatSliceMut::new(rows),
        )?;
        fill_rows(workspace, output, hidden, |token, sum| {
            sum.fill(0.0);
            for pair in token * top_k..(token + 1) * top_k {
                add_normed(
                    sum,
                    &rows[pair * hidden..][..hidden],
                    &gains,
                    epsilon,
                    weights[pair],
                );
            }
        })
    }
}

/// Adds `weight · rms_norm(gains · row)` to `sum`.
fn add_normed(sum: &mut [f32], row: &[f32], gains: &[f32], epsilon: f32, weight: f32) {
    // Sums that do not wait on each other become vectors.
    let mut squares = [0.0_f64; 8];
    for (row, gains) in row.chunks(8).zip(gains.chunks(8)) {
        for (square, (value, gain)) in squares.iter_mut().zip(row.iter().zip(gains)) {
            *square += f64::from(value * gain).powi(2);
        }
    }
    let mean = (squares.iter().sum::<f64>() / row.len() as f64) as f32;
    let factor = weight / (mean + epsilon).sqrt();
    for (sum, (value, gain)) in sum.iter_mut().zip(row.iter().zip(gains)) {
        *sum += value * gain * factor;
    }
}
