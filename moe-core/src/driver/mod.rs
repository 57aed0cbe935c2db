//! The forward pass of every backend: group by expert, encode, gate and up, down, sum.

pub(crate) mod blueprint;
mod rounds;
mod schedule;
pub(crate) mod scratch;
mod shared;
pub(crate) mod vector;

use crate::floats::FloatsMut;
use crate::kernel::even_runs;
use crate::memory::Buffer;
use crate::{Batch, Experts, Result, Workspace};
use blueprint::Blueprint;
use rounds::{ENCODED_TOKENS, Rounds};
use schedule::Schedule;
use scratch::Scratch;

/// Runs a checked batch, a chunk at a time.
pub(crate) fn forward(
    experts: &Experts,
    workspace: &mut Workspace,
    batch: Batch,
    tokens: usize,
    mut output: FloatsMut,
) -> Result<()> {
    let (blueprint, width) = (&experts.blueprint, experts.hidden_size());
    let scratch = Scratch::new(blueprint, tokens, experts.threads().count());
    workspace.scratch.grow(scratch.bytes())?;
    workspace.queues.resize_with(
        workspace.queues.len().max(scratch.workers),
        Default::default,
    );
    for chunk in even_runs(tokens, scratch.chunk.max(1)) {
        let mut memory = &mut workspace.scratch[..];
        let values = chunk.start * width..chunk.end * width;
        let schedule = Schedule::new(blueprint, &batch, chunk, &scratch, &mut memory);
        let hidden = batch.hidden.slice(values.clone());
        let output = output.slice(values);
        // Beside a GPU it is common for no expert to be left.
        if schedule.up_tasks() == 0 {
            output.bytes.fill(0);
            continue;
        }
        Rounds::new(experts, schedule, hidden, output, &scratch, memory)
            .run(&workspace.queues[..scratch.workers])?;
    }
    Ok(())
}

/// The tasks that encode, that run gate and up, and that run down, for the first chunk of a batch.
pub(crate) fn task_counts(
    blueprint: &Blueprint,
    ids: &[i32],
    workers: usize,
) -> Result<[usize; 3]> {
    let scratch = Scratch::new(blueprint, ids.len() / blueprint.plan.config.top_k, workers);
    let weights = vec![0.0; ids.len()];
    let mut memory = Buffer::new(scratch.tables.iter().sum())?;
    let schedule = Schedule::new(
        blueprint,
        &Batch::new::<f32>(&[], ids, &weights),
        0..scratch.chunk,
        &scratch,
        &mut &mut memory[..],
    );
    Ok([
        scratch.chunk.div_ceil(ENCODED_TOKENS),
        schedule.up_tasks(),
        schedule.down_tasks(),
    ])
}
