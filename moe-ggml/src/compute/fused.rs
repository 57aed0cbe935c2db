//! Running a block of experts as one call.

use super::Runner;
use super::block::Block;
use super::operand::{Operand, fill_rows, overwrite, room};
use super::pattern::Projection;
use super::product::{Routing, rows_apart};
use crate::plugin::Plugin;
use crate::weights::BlockKey;
use moe_kernels::internal::{Assembly, ExpertSet, FloatSliceMut, Place};
use moe_kernels::{Batch, Config, Result};

impl<'g> Block<'g> {
    fn projections(&self) -> [(Place, Option<&Projection<'g>>); 3] {
        [
            (Place::Gate, self.gate.as_ref()),
            (Place::Up, Some(&self.up)),
            (Place::Down, Some(&self.down)),
        ]
    }

    /// Ids for each row of the output.
    fn top_k(&self) -> usize {
        self.routing_weights.map_or(1, |it| it.shape()[1])
    }

    fn key(&self) -> BlockKey {
        BlockKey {
            rows: self.projections().map(|(_, it)| it.map(Projection::key)),
            activation: self.activation,
        }
    }

    fn assemble(&self, plugin: &Plugin) -> Result<ExpertSet<'static>> {
        let down = &self.down.weight;
        let form = down.form;
        // The number is for warnings, from a name such as `blk.7.ffn_down_exps.weight`.
        let layer = down.name.split('.').find_map(|word| word.parse().ok());
        let config = Config::new(form.matrices, self.top_k(), form.outputs, form.inputs)
            .activation(self.activation)
            .layer(layer.unwrap_or(0))
            .options(plugin.options());
        let mut assembly = Assembly::new(&config.plan()?)?;
        for (place, projection) in self.projections() {
            let Some(Projection {
                weight, rows, bias, ..
            }) = projection
            else {
                continue;
            };
            let bias = bias.map(Operand::new).transpose()?.map(Operand::to_vec);
            assembly.insert_stack(place, &weight.stack, rows.clone(), bias.as_deref())?;
        }
        assembly.finish()
    }
}

impl Runner {
    /// Runs a block, and says whether it did. If our experts cannot take its sizes or parameters,
    /// its nodes are left to run alone.
    pub(super) fn try_block(&mut self, block: &Block) -> Result<bool> {
        let down = &block.down.weight;
        match down.experts(block.key(), block.top_k(), || block.assemble(self.plugin)) {
            Ok(experts) => self.run_block(block, &experts).map(|()| true),
            Err(why) => {
                log::warn!("the block of {} is not fused: {why}", down.name);
                Ok(false)
            }
        }
    }

    fn run_block(&mut self, block: &Block, experts: &ExpertSet) -> Result<()> {
        let threads = &self.plugin.threads;
        let workspace = &mut self.workspace;
        let Projection { input, ids, .. } = block.up;
        let form = block.up.weight.form;
        // The ids and weights are copied, since the output may take their memory.
        let routing = Routing::new(input, ids, form.matrices)?;
        let pairs = routing.ids.len();
        let weights = match block.routing_weights {
            Some(weights) => Operand::new(weights)?.to_vec(),
            None => vec![1.0; pairs],
        };
        let hidden = match block.routing_weights {
            Some(_) => rows_apart(threads, workspace, &mut self.inputs, input, block.output)?,
            // Each pair is then a token of its own, with one expert.
            None => {
                let rows = Operand::new(input)?;
                let copy = room(&mut self.inputs, pairs * form.inputs)?;
                fill_rows(threads, workspace, copy, form.inputs, |pair, to| {
                    rows.copy_row(routing.row_of(pair), to)
                })?;
                copy
            }
        };
        let batch = Batch::new(hidden, &routing.ids, &weights);
        overwrite(block.output, |output| {
            experts.forward(workspace, batch, FloatSliceMut::new(output))
        })
    }
}
