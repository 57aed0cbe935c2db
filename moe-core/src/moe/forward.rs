//! The forward pass of every backend: it checks a batch, and runs it a chunk at a time.

use super::expert::Expert;
use super::layout::LayerLayout;
use super::phases::Phases;
use super::schedule::Schedule;
use super::scratch::Scratch;
use super::{Batch, Plan};
use crate::base::{Error, FloatSliceMut, Result, even_runs};
use crate::matmul::{PackedMatrix, TOKENS_PER_ENCODING_TASK, Workspace};
use crate::sys::Buffer;

/// Experts whose packed matrices may lie in borrowed memory. [`Experts`](super::Experts) owns its
/// own.
pub struct ExpertSet<'m> {
    pub(super) plan: Plan,
    pub(super) layout: LayerLayout,
    pub(super) experts: Vec<Expert<PackedMatrix<'m>>>,
}

impl<'m> ExpertSet<'m> {
    /// See [`Experts::forward`](super::Experts::forward).
    pub fn forward(
        &self,
        workspace: &mut Workspace,
        batch: Batch,
        mut output: FloatSliceMut,
    ) -> Result<()> {
        let tokens = self.tokens_in(batch.hidden.count(), output.count())?;
        self.check_routing(&batch, tokens)?;
        let scratch = self.scratch(tokens);
        let (memory, queues) = workspace.lend(scratch.bytes(), scratch.workers)?;
        for chunk in even_runs(tokens, scratch.chunk.max(1)) {
            let mut memory = &mut memory[..];
            let values = chunk.start * self.layout.hidden..chunk.end * self.layout.hidden;
            let schedule = Schedule::new(&self.layout, &batch, chunk, &scratch, &mut memory);
            let hidden = batch.hidden.slice(values.clone());
            let output = output.slice(values);
            // Beside a GPU it is common for no expert to be left.
            if schedule.jobs.is_empty() {
                output.bytes.fill(0);
                continue;
            }
            Phases::new(self, schedule, hidden, output, &scratch, memory).run(queues)?;
        }
        Ok(())
    }

    pub(super) fn scratch(&self, tokens: usize) -> Scratch {
        Scratch::new(&self.layout, tokens, self.plan.options.threads.count())
    }

    /// The number of tokens in hidden states and an output of these lengths.
    pub fn tokens_in(&self, hidden: usize, output: usize) -> Result<usize> {
        let width = self.layout.hidden;
        if !hidden.is_multiple_of(width) {
            let expected = format!("a multiple of {width} values");
            return Err(Error::mismatch("hidden states", expected, hidden));
        }
        require_count("output", hidden, output)?;
        Ok(hidden / width)
    }

    fn check_routing(&self, batch: &Batch, tokens: usize) -> Result<()> {
        let ids = self.layout.slots.len();
        let pairs = tokens * self.layout.top_k;
        require_count("expert ids", pairs, batch.ids.len())?;
        require_count("routing weights", pairs, batch.weights.len())?;
        if let Some(mask) = batch.mask {
            require_count("expert mask", ids, mask.len())?;
        }
        if let Some(weights) = batch.shared_weights {
            let expected = if self.layout.has_shared { tokens } else { 0 };
            require_count("shared weights", expected, weights.len())?;
        }
        match batch
            .ids
            .iter()
            .find(|&&id| !(-1..ids as i32).contains(&id))
        {
            Some(id) => Err(Error::mismatch(
                "expert ids",
                format_args!("-1 to {}", ids - 1),
                id,
            )),
            None => Ok(()),
        }
    }

    /// The tasks in each phase of the first chunk of a call with these ids, on this many threads.
    pub fn task_counts(&self, ids: &[i32], workers: usize) -> Result<[usize; 3]> {
        let scratch = Scratch::new(&self.layout, ids.len() / self.layout.top_k, workers);
        let weights = vec![0.0; ids.len()];
        let batch = Batch::new::<f32>(&[], ids, &weights);
        let mut memory = Buffer::new(scratch.tables.bytes())?;
        let schedule = Schedule::new(
            &self.layout,
            &batch,
            0..scratch.chunk,
            &scratch,
            &mut &mut memory[..],
        );
        let encoding_tasks = scratch.chunk.div_ceil(TOKENS_PER_ENCODING_TASK);
        Ok([encoding_tasks, schedule.up_tasks(), schedule.down_tasks()])
    }
}

fn require_count(what: &str, expected: usize, found: usize) -> Result<()> {
    if found != expected {
        return Err(Error::mismatch(
            what,
            format_args!("{expected} values"),
            found,
        ));
    }
    Ok(())
}
