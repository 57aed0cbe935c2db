//! What a checkpoint's settings say of one MoE layer, whichever container they come from.

use super::Family;
use moe_core::{Activation, Result, Scoring};
use std::ops::Range;

/// Reads the settings of a known family: a config, or the keys of GGUF.
pub trait LayerReader {
    fn family(&self) -> Result<&'static Family>;

    /// What GGUF calls the family.
    fn architecture(&self) -> Option<&'static str> {
        None
    }

    /// Whether each layer has experts.
    fn sparse_layers(&self) -> Result<Vec<bool>>;

    fn expert_count(&self, layer: usize) -> Result<usize>;

    /// The activation of the routed experts, and that of the shared one.
    fn activations(&self, layer: usize) -> Result<[Activation; 2]>;

    fn settings(&self, layer: usize) -> Result<LayerSettings>;
}

/// The sizes and the function of one MoE layer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerSettings {
    /// Routed experts.
    pub experts: usize,
    /// Experts for each token.
    pub top_k: usize,
    /// Values in a token.
    pub hidden: usize,
    /// Values in a token of the routed experts, if those lie between two projections.
    pub latent: Option<usize>,
    /// The width of a routed expert.
    pub width: usize,
    /// The width of the shared expert, or 0 if there is none.
    pub shared_width: usize,
    /// Whether the shared expert is weighted by the sigmoid of a product.
    pub has_shared_gate: bool,
    /// The activation of the routed experts, and that of the shared one.
    pub activations: [Activation; 2],
    /// The epsilon of the layer's RMS norm, if it has one. That is a norm of the experts' sum if the layer has a
    /// latent size, and otherwise of its input.
    pub norm_epsilon: Option<f64>,
    /// How experts are chosen and weighted.
    pub router: RouterSettings,
}

/// The routing rule, as far as settings give it. The methods of `moe_router::Rule` define the fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RouterSettings {
    /// What turns a logit into a score.
    pub scoring: Scoring,
    /// The groups of experts, and how many of them are kept.
    pub groups: (usize, usize),
    /// Whether a group scores the sum of its best two experts even without a bias.
    pub sums_best_two: bool,
    /// Whether the weights are divided by their sum.
    pub renormalize: bool,
    /// What is added to that sum.
    pub epsilon: f32,
    /// The least that the weights are divided by.
    pub least_divisor: f32,
    /// What all weights are multiplied by.
    pub scale: f32,
    /// The jitter of [`Scoring::SparseMixer`], if one is stated.
    pub jitter: Option<f32>,
    /// Whether a bias is added to the scores for choosing.
    pub has_selection_bias: bool,
    /// Whether each expert's weight has a scale of its own.
    pub has_expert_scales: bool,
    /// Whether a table gives the experts of each token id.
    pub routes_by_token_id: bool,
    /// The token ids that get the selection bias for images, where the layer has one.
    pub image_ids: Range<i64>,
}

/// The sizes of one layer's routed experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Routed experts.
    pub experts: usize,
    /// Experts for each token.
    pub top_k: usize,
    /// The values that an expert takes and gives: the hidden size, or any latent size.
    pub hidden: usize,
    /// The width of an expert.
    pub width: usize,
    /// Whether an expert has a gate.
    pub is_gated: bool,
}

impl Shape {
    /// Weights in one expert.
    pub fn expert_weights(self) -> usize {
        (2 + usize::from(self.is_gated)) * self.hidden * self.width
    }
}

impl LayerSettings {
    /// The sizes of the routed experts.
    pub fn shape(&self) -> Shape {
        Shape {
            experts: self.experts,
            top_k: self.top_k,
            hidden: self.latent.unwrap_or(self.hidden),
            width: self.width,
            is_gated: self.activations[0].is_gated(),
        }
    }
}
