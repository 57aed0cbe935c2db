//! A layer of experts, packed or in place, and a call on it.

use super::driver::{Driver, Pass};
use super::expert::{Expert, Slice};
use super::layout::LayerLayout;
use super::phases::{Buffers, Phases};
use super::schedule::{Job, PassTokens, Schedule};
use super::scratch::Scratch;
use super::{Batch, Plan, Rotation, require_count, require_ids, tokens_in};
use crate::base::{Error, FloatSlice, FloatSliceMut, Result, limits, within};
use crate::matmul::{
    Estimate, Matrix, Position, Review, ScratchSize, SecondPasses, Tier, Workspace,
    find_row_scales, measure_all, report_odd_panels,
};
use crate::simd::{Isa, Method, Target};
use crate::sys::{Team, Threads, take};
use std::sync::Arc;

/// The experts of one layer, packed or in place, as a host sees them. [`Experts::as_host`](super::Experts::as_host)
/// and [`InPlaceExperts::into_host`](super::InPlaceExperts::into_host) give them.
pub struct ExpertSet<'m> {
    pub(super) plan: Plan,
    pub(super) layout: LayerLayout,
    pub(super) experts: Arc<[Expert<Matrix<'m>>]>,
    pub(super) rotation: Option<Rotation>,
    second_passes: SecondPasses,
}

impl<'m> ExpertSet<'m> {
    /// Packed experts are measured at once. Those in place are left unread until their first use.
    pub(super) fn new(
        plan: Plan,
        layout: LayerLayout,
        experts: Vec<Expert<Matrix<'m>>>,
    ) -> Result<Self> {
        if !layout.is_in_place {
            measure(&plan.options.threads, experts.iter().flatten(), None)?;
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

    /// Puts a rotation before down. The experts must be in place, have no shared one, and not have run yet.
    pub fn rotated(self, rotation: Rotation) -> Result<Self> {
        let width = self.plan.config.width;
        let has_run = self
            .experts
            .iter()
            .flatten()
            .any(|it| it.down.stats.get().is_some());
        if !self.layout.is_in_place || self.layout.has_shared || has_run {
            return Err(Error::unsupported(
                "only new routed experts in place can be rotated",
            ));
        } else if !(rotation.size.is_power_of_two() && width.is_multiple_of(rotation.size)) {
            let expected = format!("a power of two that divides {width}");
            return Err(Error::mismatch(
                "size of a rotation",
                expected,
                rotation.size,
            ));
        }
        let signs = rotation.signs.as_ref().map_or(width, Vec::len);
        require_count("signs of a rotation", width, signs)?;
        let rotation = Some(rotation);
        Ok(Self { rotation, ..self })
    }

    /// These experts again, for calls with another number of ids for each token.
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

    /// The width of a routed expert.
    pub fn width(&self) -> usize {
        self.plan.config.width
    }

    /// Ids for each token.
    pub fn top_k(&self) -> usize {
        self.layout.top_k
    }

    /// Valid ids are below this.
    pub fn id_count(&self) -> usize {
        self.layout.slots.len()
    }

    /// Whether an id runs an expert, rather than being mapped to nothing.
    pub fn is_loaded(&self, id: usize) -> bool {
        self.layout.slots.get(id).is_some_and(Option::is_some)
    }

    /// Measures the row scales and the statistics of any experts in place for which this pass is the first to need
    /// them.
    fn prepare(&self, jobs: &[Job], tier: Tier) -> Result<()> {
        let threads = &self.plan.options.threads;
        let mut unmeasured = Vec::new();
        let mut without_row_scales = Vec::new();
        for of_expert in jobs.chunk_by(|a, b| a.expert == b.expert) {
            let job = &of_expert[0];
            for slice in &self.experts[job.expert] {
                let kernels = slice.map(|matrix| matrix.multiplier(tier, job.expert_tokens));
                // Down's statistics are the last to be set.
                if slice.down.stats.get().is_none()
                    && kernels.matrices().any(|it| it.is_estimated())
                {
                    unmeasured.push(slice);
                } else {
                    let lacking = kernels.matrices().filter(|it| it.lacks_row_scales());
                    without_row_scales.extend(lacking.map(|it| it.matrix));
                }
            }
        }
        if unmeasured.is_empty() && without_row_scales.is_empty() {
            return Ok(());
        }
        measure(threads, unmeasured.into_iter(), self.rotation.as_ref())?;
        find_row_scales(threads, &without_row_scales)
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

    /// The bytes of all matrices together.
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

    /// As [`Experts::forward`](super::Experts::forward), for an output whose type is known only at run time.
    pub fn forward(
        &self,
        workspace: &mut Workspace,
        batch: Batch,
        mut output: FloatSliceMut,
    ) -> Result<()> {
        let tokens = tokens_in(self.layout.hidden, batch.hidden.count(), output.count())?;
        self.check_routing(&batch, tokens)?;
        let scratch = self.scratch(tokens);
        let driver = Driver {
            name: &format_args!("layer {}", self.plan.config.layer),
            threads: self.threads(),
            precision: self.plan.options.precision,
            tiers: Tier::ladder(self.layout.has_narrow_kernels, batch.hidden.dtype),
            scratch: &scratch,
            second_passes: &self.second_passes,
        };
        driver.run(workspace, tokens, |pass| {
            let values = pass.chunk.start * self.layout.hidden..pass.chunk.end * self.layout.hidden;
            self.run_pass(pass, &batch, &scratch, output.slice(values))
        })
    }

    /// Runs the pending tokens of a chunk, whose `output` this is. If any error is estimated it reviews them,
    /// and says so.
    fn run_pass(
        &self,
        pass: Pass,
        batch: &Batch,
        scratch: &Scratch,
        mut output: FloatSliceMut,
    ) -> Result<bool> {
        let Pass {
            chunk,
            tier,
            pending,
            mut memory,
            team,
        } = pass;
        let layout = &self.layout;
        let hidden = batch
            .hidden
            .slice(chunk.start * layout.hidden..chunk.end * layout.hidden);
        let estimate_bytes = chunk.len() * layout.choices() * layout.parts * size_of::<Estimate>();
        let estimates = take(
            &mut take::<u8>(&mut memory, scratch.estimates),
            estimate_bytes,
        );
        let tokens = PassTokens {
            tier,
            first: chunk.start,
            pending,
        };
        let (schedule, mut tables) = Schedule::new(layout, batch, tokens, scratch, &mut memory);
        if layout.is_in_place {
            self.prepare(schedule.jobs.list(), tier)?;
        }
        let buffers = Buffers {
            tokens,
            hidden,
            output: output.slice(0..hidden.count()),
            estimates,
        };
        let phases = Phases::new(self, schedule, buffers, scratch, memory);
        let is_estimated = phases.is_estimated();
        phases.run(team, &mut tables)?;
        if is_estimated {
            self.review(team, hidden, output.as_slice(), estimates, pending)?;
        }
        Ok(is_estimated)
    }

    /// Leaves `pending` only the tokens whose `estimates`, summed, may exceed the budget.
    fn review(
        &self,
        team: &mut Team,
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
        review.run(team, pending, values, |token, _| {
            let own = &estimates[token * per_token..][..per_token];
            Some(own.iter().fold(Estimate::default(), Estimate::plus))
        })
    }

    pub(super) fn scratch(&self, tokens: usize) -> Scratch {
        Scratch::of_experts(&self.layout, tokens, self.plan.options.threads.count())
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

/// Measures the statistics of each matrix of some slices.
fn measure<'a>(
    threads: &Threads,
    slices: impl Iterator<Item = &'a Slice<Matrix<'a>>> + Clone,
    rotation: Option<&Rotation>,
) -> Result<()> {
    let mut matrices = Vec::new();
    for slice in slices.clone() {
        matrices.push((&slice.down, Position::Last));
        matrices.extend(slice.gate_and_up().map(|matrix| (matrix, Position::Inner)));
    }
    let mut all_stats = measure_all(threads, &matrices)?.into_iter();
    for slice in slices {
        let mut of_down = all_stats.next().expect("each matrix has one");
        if let Some(rotation) = rotation {
            of_down.mix_inputs(rotation.size);
        }
        for (matrix, mut stats) in slice.gate_and_up().zip(&mut all_stats) {
            stats.precede(&of_down);
            matrix.stats.get_or_init(|| stats);
        }
        slice.down.stats.get_or_init(|| of_down);
    }
    Ok(())
}
