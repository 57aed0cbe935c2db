//! Top-k and grouped top-k routing: from each token's logits to its experts and their weights.
//!
//! ```
//! use moe_router::{Rule, Scoring};
//!
//! // DeepSeek-V3's rule, on 8 experts in 4 groups of which 2 are kept.
//! let rule = Rule::new(8, 2).scoring(Scoring::Sigmoid).bias(&[0.0; 8]).groups(4, 2).renormalize(true).scale(2.5);
//! let (mut ids, mut weights) = ([0; 2], [0.0; 2]);
//! rule.build()?.route(&[3f32, -3.0, 1.0, 0.5, 0.0, 0.25, -1.0, 2.0], &mut ids, &mut weights)?;
//! assert_eq!(ids, [7, 2]);
//! assert!((weights[0] - 1.366123).abs() < 1e-5);
//! # Ok::<(), moe_router::Error>(())
//! ```

mod select;
mod token;
mod weights;

pub use moe_core::{Error, ErrorKind, Float, Isa, Result, Scoring, bf16, f16};

use moe_core::backend::LANES;
use moe_core::host::{FloatSlice, limits, with_default_float_mode, within};

/// How experts are chosen and weighted.
#[derive(Clone, Debug)]
pub struct Rule {
    experts: usize,
    top_k: usize,
    scoring: Scoring,
    bias: Option<Vec<f32>>,
    groups: usize,
    kept: usize,
    renormalize: bool,
    epsilon: f32,
    least_divisor: f32,
    jitter: f32,
    sums_best_two: bool,
    scale: f32,
    expert_scales: Option<Vec<f32>>,
    isa: Isa,
}

impl Rule {
    /// Takes the `top_k` of `experts` with the highest softmax scores, which are also their
    /// weights.
    pub fn new(experts: usize, top_k: usize) -> Self {
        let (scoring, isa) = Default::default();
        Self {
            experts,
            top_k,
            scoring,
            bias: None,
            groups: 1,
            kept: 1,
            renormalize: false,
            epsilon: 1e-20,
            least_divisor: 0.0,
            jitter: 0.01,
            sums_best_two: false,
            scale: 1.0,
            expert_scales: None,
            isa,
        }
    }

    /// Sets the scoring function.
    pub fn scoring(self, scoring: Scoring) -> Self {
        Self { scoring, ..self }
    }

    /// Adds a bias to each expert's score when choosing, but not when weighting.
    pub fn bias(self, bias: &[f32]) -> Self {
        Self {
            bias: Some(bias.to_vec()),
            ..self
        }
    }

    /// Cuts the experts into `groups` runs, and chooses only from the best `kept` of them.
    ///
    /// With a bias, a group scores the sum of its best two experts; without, or if it has only one,
    /// its best.
    pub fn groups(self, groups: usize, kept: usize) -> Self {
        Self {
            groups,
            kept,
            ..self
        }
    }

    /// Scores a group by the sum of its best two experts even without a bias, as Mistral-4 does.
    pub fn sum_best_two(self, sums_best_two: bool) -> Self {
        Self {
            sums_best_two,
            ..self
        }
    }

    /// For [`Scoring::SparseMixer`]: a logit `l` counts beside the chosen `m` unless
    /// `(m - l) / max(|l|, m)` is over twice this. The default is 0.01.
    pub fn jitter(self, jitter: f32) -> Self {
        Self { jitter, ..self }
    }

    /// Divides the weights by their sum plus 1e-20.
    pub fn renormalize(self, renormalize: bool) -> Self {
        Self {
            renormalize,
            ..self
        }
    }

    /// Replaces the 1e-20 of renormalizing, to follow a family's own code. If the divisor is zero,
    /// so are the weights.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// Renormalizes by no less than this, as ERNIE-4.5 does.
    pub fn least_divisor(self, least_divisor: f32) -> Self {
        Self {
            least_divisor,
            ..self
        }
    }

    /// Multiplies each expert's weight by a scale of its own after renormalizing, as Gemma-4 does.
    pub fn expert_scales(self, scales: &[f32]) -> Self {
        Self {
            expert_scales: Some(scales.to_vec()),
            ..self
        }
    }

    /// Multiplies the weights, last of all.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Forces an instruction set.
    pub fn isa(self, isa: Isa) -> Self {
        Self { isa, ..self }
    }

    /// Checks the rule.
    pub fn build(mut self) -> Result<Router> {
        let experts = within("number of experts", self.experts, limits::EXPERTS)?;
        let groups = self.groups;
        if groups == 0 || !experts.is_multiple_of(groups) {
            return Err(Error::mismatch(
                "number of groups",
                format_args!("a divisor of {experts} experts"),
                groups,
            ));
        }
        let candidates = within("kept groups", self.kept, groups)? * (experts / groups);
        within(
            "experts per token",
            self.top_k,
            candidates.min(limits::TOP_K),
        )?;
        if self.scoring == Scoring::SparseMixer && (self.bias.is_some() || self.kept < groups) {
            return Err(Error::mismatch("sparsemixer", "no bias or groups", "some"));
        }
        for (name, values) in [
            ("selection bias", &self.bias),
            ("expert scales", &self.expert_scales),
        ] {
            let Some(values) = values else { continue };
            if values.len() != experts {
                let expected = format!("{experts} values");
                return Err(Error::mismatch(name, expected, values.len()));
            }
            values.iter().try_for_each(|&it| require_finite(name, it))?;
        }
        require_finite("scale", self.scale)?;
        require_finite("epsilon", self.epsilon)?;
        require_finite("least divisor", self.least_divisor)?;
        if !(0.0..f32::INFINITY).contains(&self.jitter) {
            return Err(Error::mismatch(
                "jitter",
                "a finite value from 0",
                self.jitter,
            ));
        }
        // A bias of zeros changes only how groups are scored.
        if self.sums_best_two && self.kept < groups {
            self.bias.get_or_insert_default();
        }
        if let Some(bias) = &mut self.bias {
            bias.resize(experts.next_multiple_of(LANES), 0.0);
        }
        Ok(Router(Self {
            isa: self.isa.resolve()?,
            ..self
        }))
    }
}

fn require_finite(name: &str, value: f32) -> Result<()> {
    match value.is_finite() {
        true => Ok(()),
        false => Err(Error::mismatch(name, "a finite value", value)),
    }
}

/// A checked [`Rule`]. It works in f32 whatever the logits' type.
#[derive(Clone, Debug)]
pub struct Router(Rule);

impl Router {
    /// Fills `ids` and `weights`, `[T, k]`, from `logits`, `[T, E]`.
    ///
    /// A token's ids are distinct and best first. Ties go to the lowest id, and NaN ranks below
    /// every number.
    pub fn route<T: Float>(
        &self,
        logits: &[T],
        ids: &mut [i32],
        weights: &mut [f32],
    ) -> Result<()> {
        self.route_erased(FloatSlice::new(logits), ids, weights)
    }

    /// As [`Self::route`], for a host that knows the type of its logits only at run time.
    pub fn route_erased(
        &self,
        logits: FloatSlice,
        ids: &mut [i32],
        weights: &mut [f32],
    ) -> Result<()> {
        self.run(logits, token::Ids::Chosen(ids), weights)
    }

    /// Fills `weights` for ids that were chosen elsewhere, as in DeepSeek-V4's hash layers.
    pub fn weigh<T: Float>(&self, logits: &[T], ids: &[i32], weights: &mut [f32]) -> Result<()> {
        match ids
            .iter()
            .find(|&&id| !(0..self.0.experts as i32).contains(&id))
        {
            Some(id) => Err(Error::mismatch(
                "expert ids",
                format_args!("0 to {}", self.0.experts - 1),
                id,
            )),
            None => self.run(FloatSlice::new(logits), token::Ids::Given(ids), weights),
        }
    }

    fn run(&self, logits: FloatSlice, ids: token::Ids, weights: &mut [f32]) -> Result<()> {
        let (experts, count) = (self.0.experts, logits.count());
        if !count.is_multiple_of(experts) {
            return Err(Error::mismatch(
                "logits",
                format_args!("a multiple of {experts} values"),
                count,
            ));
        }
        let pairs = count / experts * self.0.top_k;
        if let Some((name, found)) = [("ids", ids.all().len()), ("weights", weights.len())]
            .into_iter()
            .find(|(_, len)| *len != pairs)
        {
            return Err(Error::mismatch(name, format_args!("{pairs} values"), found));
        }
        with_default_float_mode(|| token::route(&self.0, logits, ids, weights));
        Ok(())
    }
}
