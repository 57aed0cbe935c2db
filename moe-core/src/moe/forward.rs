//! The forward pass of every backend: it checks a batch, and runs it a chunk at a time. A chunk
//! takes one pass, and more for those of its tokens that were rounded too much.

use super::expert::{Expert, Slice};
use super::layout::LayerLayout;
use super::phases::{Pass, Phases};
use super::schedule::{Job, PassTokens, Schedule};
use super::scratch::Scratch;
use super::{Batch, Plan, Rotation};
use crate::base::{Error, FloatSlice, FloatSliceMut, Result, even_runs, limits, within};
use crate::matmul::{
    Estimate, Matrix, Position, Review, ScratchSize, SecondPasses, Tier, Workspace, find_gains,
    report_odd_panels, require_ids, survey_all,
};
use crate::simd::{Isa, Method, Target};
use crate::sys::{Crew, Threads, take};
use std::sync::Arc;

/// Experts whose matrices may lie in borrowed memory. [`Experts`](super::Experts) owns its own.
pub struct ExpertSet<'m> {
    pub(super) plan: Plan,
    pub(super) layout: LayerLayout,
    pub(super) experts: Arc<[Expert<Matrix<'m>>]>,
    pub(super) rotation: Option<Rotation>,
    second_passes: SecondPasses,
}

impl<'m> ExpertSet<'m> {
    /// Packed experts are surveyed at once. Those in place are left unread until their first use.
    pub(super) fn new(
        plan: Plan,
        layout: LayerLayout,
        experts: Vec<Expert<Matrix<'m>>>,
    ) -> Result<Self> {
        if !layout.is_in_place {
            survey(&plan.options.threads, experts.iter().flatten(), None)?;
            let matrices = experts.iter().flatten().flat_map(Slice::matrices);
            report_odd_panels(format_args!("layer {}", plan.config.layer), matrices);
        }
        Ok(Self {
            plan,
            layout,
            experts: experts.into(),
            rotation: None,
            second_passes: SecondPasses::default(),
        })
    }

    /// Puts a rotation before down. The experts must be in place, and not have run yet.
    pub fn rotated(self, rotation: Rotation) -> Self {
        let width = self.plan.config.width;
        assert!(self.layout.is_in_place && !self.layout.has_shared);
        assert!(rotation.size.is_power_of_two() && width.is_multiple_of(rotation.size));
        assert!(
            rotation
                .signs
                .as_ref()
                .is_none_or(|signs| signs.len() == width)
        );
        Self {
            rotation: Some(rotation),
            ..self
        }
    }

    /// The same experts, for calls with another number of ids for each token.
    pub fn with_top_k(&self, top_k: usize) -> Result<Self> {
        within("experts per token", top_k, limits::TOP_K)?;
        let (mut plan, mut layout) = (self.plan.clone(), self.layout.clone());
        (plan.config.top_k, layout.top_k) = (top_k, top_k);
        layout.activation_bytes = layout.most_activation_bytes();
        Ok(Self {
            plan,
            layout,
            experts: self.experts.clone(),
            rotation: self.rotation.clone(),
            second_passes: SecondPasses::default(),
        })
    }

    /// Values in a token.
    pub fn hidden_size(&self) -> usize {
        self.layout.hidden
    }

    /// Ids for each token.
    pub fn top_k(&self) -> usize {
        self.layout.top_k
    }

    /// Reads the experts in place that a pass is the first to need the gains or the profiles of.
    fn prepare(&self, jobs: &[Job], tier: Tier) -> Result<()> {
        let threads = &self.plan.options.threads;
        let mut unsurveyed = Vec::new();
        let mut without_gains = Vec::new();
        for of_expert in jobs.chunk_by(|a, b| a.expert == b.expert) {
            let job = &of_expert[0];
            for slice in &self.experts[job.expert] {
                let kernels = slice.map(|matrix| matrix.multiplier(tier, job.expert_tokens));
                // Down's profile is the last to be set.
                if slice.down.profile.get().is_none()
                    && kernels.matrices().any(|it| it.is_estimated())
                {
                    unsurveyed.push(slice);
                } else {
                    let lacking = kernels.matrices().filter(|it| it.lacks_gains());
                    without_gains.extend(lacking.map(|it| it.matrix));
                }
            }
        }
        if unsurveyed.is_empty() && without_gains.is_empty() {
            return Ok(());
        }
        survey(threads, unsurveyed.into_iter(), self.rotation.as_ref())?;
        find_gains(threads, &without_gains)
    }

    /// The instruction set that runs.
    pub fn isa(&self) -> Isa {
        self.plan.isa()
    }

    /// The threads that run.
    pub fn threads(&self) -> &Threads {
        &self.plan.options.threads
    }

    /// The bytes of each matrix, packed or in place.
    pub fn weights(&self) -> impl Iterator<Item = &[u8]> {
        let matrices = self.experts.iter().flatten().flat_map(Slice::matrices);
        matrices.map(Matrix::bytes)
    }

    /// Their sum.
    pub fn weight_bytes(&self) -> usize {
        self.weights().map(<[u8]>::len).sum()
    }

    /// The scratch that a batch of `tokens` needs.
    pub fn scratch_size(&self, tokens: usize) -> ScratchSize {
        self.scratch(tokens).size()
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
        let estimates = take::<u8>(&mut memory, scratch.estimates);
        let estimates_per_token = self.layout.choices() * self.layout.parts;
        for chunk in even_runs(tokens, scratch.chunk.max(1)) {
            let values = chunk.start * self.layout.hidden..chunk.end * self.layout.hidden;
            let hidden = batch.hidden.slice(values.clone());
            let mut output = output.slice(values);
            let estimate_bytes = chunk.len() * estimates_per_token * size_of::<Estimate>();
            let estimates: &mut [Estimate] =
                bytemuck::cast_slice_mut(&mut estimates[..estimate_bytes]);
            let run_pass = |tier: Tier, pending: &mut [u8]| {
                let mut memory = &mut memory[..];
                let tokens = PassTokens {
                    tier,
                    first: chunk.start,
                    pending,
                };
                let (schedule, mut tables) =
                    Schedule::new(&self.layout, &batch, tokens, &scratch, &mut memory);
                if self.layout.is_in_place {
                    self.prepare(schedule.jobs, tier)?;
                }
                let pass = Pass {
                    tokens,
                    hidden,
                    output: output.slice(0..hidden.count()),
                    estimates,
                };
                let phases = Phases::new(self, schedule, pass, &scratch, memory);
                let is_estimated = phases.is_estimated();
                phases.run(&mut crew, &mut tables)?;
                if is_estimated {
                    self.review(&mut crew, hidden, output.as_slice(), estimates, pending)?;
                }
                Ok(is_estimated)
            };
            self.second_passes.until_done(
                format_args!("layer {}", self.plan.config.layer),
                self.plan.options.precision,
                Tier::ladder(self.layout.has_narrow_kernels, hidden.dtype),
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
        };
        let per_token = estimates.len() / pending.len();
        let hidden = self.layout.hidden;
        let values = |token: usize| {
            [input, output].map(|all| all.slice(token * hidden..(token + 1) * hidden))
        };
        review.run(crew, pending, values, |token, _| {
            let own = &estimates[token * per_token..][..per_token];
            Some(own.iter().fold(Estimate::default(), Estimate::plus))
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

/// Gives each matrix of some slices the profile for its place in its expert.
fn survey<'a>(
    threads: &Threads,
    slices: impl Iterator<Item = &'a Slice<Matrix<'a>>> + Clone,
    rotation: Option<&Rotation>,
) -> Result<()> {
    let mut matrices = Vec::new();
    for slice in slices.clone() {
        matrices.push((&slice.down, Position::Last));
        matrices.extend(slice.readers().map(|reader| (reader, Position::Inner)));
    }
    let mut profiles = survey_all(threads, &matrices)?.into_iter();
    for slice in slices {
        let mut of_down = profiles.next().expect("each matrix has one");
        if let Some(rotation) = rotation {
            of_down.mix_inputs(rotation.size);
        }
        for (reader, mut profile) in slice.readers().zip(&mut profiles) {
            profile.precede(&of_down);
            reader.profile.get_or_init(|| profile);
        }
        slice.down.profile.get_or_init(|| of_down);
    }
    Ok(())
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
