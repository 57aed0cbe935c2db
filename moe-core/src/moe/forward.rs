//! The forward pass of every backend: it checks a batch, and runs it a chunk at a time. A chunk
//! takes one pass, and more for those of its tokens that were rounded too much.

use super::expert::{Expert, Slice};
use super::layout::LayerLayout;
use super::phases::{Pass, Phases};
use super::schedule::{PassTokens, Schedule};
use super::scratch::Scratch;
use super::{Batch, Plan};
use crate::base::{Error, FloatSlice, FloatSliceMut, Result, even_runs, limits, within};
use crate::matmul::{
    Estimate, PackedMatrix, Position, Review, SecondPasses, Tier, Workspace, report_odd_panels,
    survey_all,
};
use crate::simd::{Method, Target};
use crate::sys::{Crew, take};
use std::sync::Arc;

/// Experts whose packed matrices may lie in borrowed memory. [`Experts`](super::Experts) owns its
/// own.
pub struct ExpertSet<'m> {
    pub(super) plan: Plan,
    pub(super) layout: LayerLayout,
    pub(super) experts: Arc<[Expert<PackedMatrix<'m>>]>,
    second_passes: SecondPasses,
}

impl<'m> ExpertSet<'m> {
    /// Surveys each matrix for its place in its expert.
    pub(super) fn new(
        plan: Plan,
        layout: LayerLayout,
        mut experts: Vec<Expert<PackedMatrix<'m>>>,
    ) -> Result<Self> {
        let mut matrices = Vec::new();
        for Slice { gate, up, down } in experts.iter_mut().flatten() {
            matrices.extend(gate.as_mut().map(|gate| (gate, Position::Inner)));
            matrices.extend([(up, Position::Inner), (down, Position::Last)]);
        }
        survey_all(&plan.options.threads, &mut matrices)?;
        for Slice { gate, up, down } in experts.iter_mut().flatten() {
            gate.iter_mut().for_each(|gate| gate.precede(down));
            up.precede(down);
        }
        let matrices = experts.iter().flatten().flat_map(Slice::matrices);
        report_odd_panels(format_args!("layer {}", plan.config.layer), matrices);
        Ok(Self {
            plan,
            layout,
            experts: experts.into(),
            second_passes: SecondPasses::default(),
        })
    }

    /// The same experts, for batches with another number of ids a token. No weight is read.
    pub fn with_top_k(&self, top_k: usize) -> Result<Self> {
        let mut plan = self.plan.clone();
        plan.config.top_k = within("experts per token", top_k, limits::TOP_K)?;
        let LayerLayout {
            parts, has_shared, ..
        } = self.layout;
        Ok(Self {
            layout: LayerLayout::new(&plan, parts, &self.experts, has_shared),
            plan,
            experts: self.experts.clone(),
            second_passes: SecondPasses::default(),
        })
    }

    /// The tokens so far that have needed a second pass to keep the budget.
    pub fn second_passes(&self) -> u64 {
        self.second_passes.count()
    }

    /// The kernels of the first expert's up, each with the token count from which it runs.
    pub fn switches(&self) -> Vec<(usize, Method, Target)> {
        let first = self.experts.iter().flatten().next();
        first.map_or(Vec::new(), |slice| slice.up.form.kernels.switches())
    }

    /// See [`Experts::forward`](super::Experts::forward).
    pub fn forward(
        &self,
        workspace: &mut Workspace,
        batch: Batch,
        mut output: FloatSliceMut,
    ) -> Result<()> {
        let tokens = tokens_in(self.layout.hidden, batch.hidden.count(), output.count())?;
        self.check_routing(&batch, tokens)?;
        let scratch = self.scratch(tokens);
        let (mut memory, mut crew) = workspace.lend(&self.plan.options.threads, scratch.size())?;
        let pending = take::<u8>(&mut memory, scratch.pending);
        let estimates = take::<Estimate>(&mut memory, scratch.estimates);
        let estimates_per_token = self.layout.choices() * self.layout.parts;
        for chunk in even_runs(tokens, scratch.chunk.max(1)) {
            let values = chunk.start * self.layout.hidden..chunk.end * self.layout.hidden;
            let hidden = batch.hidden.slice(values.clone());
            let mut output = output.slice(values);
            let estimates = &mut estimates[..chunk.len() * estimates_per_token];
            let run_pass = |tier: Tier, pending: &mut [u8]| {
                let mut memory = &mut memory[..];
                let tokens = PassTokens {
                    tier,
                    first: chunk.start,
                    pending,
                };
                let (schedule, mut tables) =
                    Schedule::new(&self.layout, &batch, tokens, &scratch, &mut memory);
                let pass = Pass {
                    tokens,
                    hidden,
                    output: output.slice(0..hidden.count()),
                    estimates,
                };
                let phases = Phases::new(self, schedule, pass, &scratch, memory);
                let rounds = phases.rounds();
                phases.run(&mut crew, &mut tables)?;
                if rounds {
                    self.review(&mut crew, hidden, output.as_slice(), estimates, pending)?;
                }
                Ok(rounds)
            };
            self.second_passes.until_done(
                format_args!("layer {}", self.plan.config.layer),
                Tier::ladder(self.layout.has_narrow_kernels),
                &mut pending[..chunk.len()],
                run_pass,
            )?;
        }
        Ok(())
    }

    /// Leaves `pending` only the tokens whose `estimates`, summed, may exceed the budget.
    fn review(
        &self,
        crew: &mut Crew,
        input: FloatSlice,
        output: FloatSlice,
        estimates: &[Estimate],
        pending: &mut [u8],
    ) -> Result<()> {
        let options = &self.plan.options;
        let review = Review {
            isa: options.isa,
            precision: options.precision,
            input,
            output,
        };
        let per_token = estimates.len() / pending.len();
        review.run(crew, pending, |token, _| {
            let own = &estimates[token * per_token..][..per_token];
            own.iter().fold(Estimate::default(), Estimate::plus)
        })
    }

    pub(super) fn scratch(&self, tokens: usize) -> Scratch {
        Scratch::new(&self.layout, tokens, self.plan.options.threads.count())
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
        require_ids(batch.ids, ids)
    }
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

/// The number of tokens of `width` in hidden states and an output of these lengths.
pub fn tokens_in(width: usize, hidden: usize, output: usize) -> Result<usize> {
    if !hidden.is_multiple_of(width) {
        let expected = format!("a multiple of {width} values");
        return Err(Error::mismatch("hidden states", expected, hidden));
    }
    require_count("output", hidden, output)?;
    Ok(hidden / width)
}

/// Refuses a slice that has not the `expected` number of values.
pub fn require_count(what: &str, expected: usize, found: usize) -> Result<()> {
    if found != expected {
        return Err(Error::mismatch(
            what,
            format_args!("{expected} values"),
            found,
        ));
    }
    Ok(())
}
