//! The scoring functions of routers, which checkpoints name and `moe-router` computes.

/// What turns a logit into a score.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scoring {
    /// The softmax over all experts. Renormalized, this is also the softmax over the chosen ones.
    #[default]
    Softmax,
    /// The logistic function.
    Sigmoid,
    /// `sqrt(ln(1 + e^logit))`.
    SqrtSoftplus,
    /// Phi-3.5-MoE's. The highest logits are chosen in turn. Each scores its softmax among the
    /// experts that are not yet chosen and lie within the jitter of it.
    SparseMixer,
}
