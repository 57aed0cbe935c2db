//! Model families: the kinds of thing in which they differ, a row of those for each, and what a
//! config says through its row.

mod activation;
pub mod architectures;
mod config;
mod layer;
mod rows;
mod sparse;

pub use activation::ExpertFunction;
pub use config::ConfigReader;
pub use layer::{LayerReader, LayerSettings, RouterSettings, Shape};

use crate::files::Settings;
use moe_core::Scoring;
use moe_core::{Error, Result};
use rows::FAMILIES;

/// A setting of the routing rule.
#[derive(Clone, Copy)]
pub enum Setting<T> {
    /// The family's code does this whatever the config says.
    Always(T),
    /// The config decides, and this is the default.
    Default(T),
}

/// Which layers have experts, unless the config lists them.
#[derive(Clone, Copy)]
pub enum Sparse {
    All,
    /// From `first_k_dense_replace`, whose default this is.
    After(usize),
    /// The layers whose number, counted from 1, is a multiple of this key.
    Every(&'static str),
    /// As `Every`, from `moe_layer_start_index` to `moe_layer_end_index`.
    EveryBetween(&'static str),
    /// The layers whose index is `expert_layer_offset`, modulo `expert_layer_period`.
    Periodic,
    /// By the kind of each layer, of which experts are one.
    Pattern,
}

/// How the width of the shared expert is given.
#[derive(Clone, Copy)]
pub enum Shared {
    None,
    /// As `n_shared_experts` routed widths, with this default.
    Count(usize),
    /// By this key, with a sigmoid gate.
    Gated(&'static str),
    /// By this key.
    Width(&'static str),
}

/// How the tensors that hold all experts are laid out.
#[derive(Clone, Copy, PartialEq)]
pub enum Fused {
    /// `[E, 2I, H]` in halves.
    Rows,
    /// `[E, H, 2I]` in halves.
    Columns,
    /// Either of those, as the shapes show.
    RowsOrColumns,
    /// `[E, H, 2I]`, interleaved.
    Interleaved,
}

/// Where the activation comes from.
#[derive(Clone, Copy)]
pub enum Function {
    /// The config names it under this key, or else it has this name.
    Named(&'static str, &'static str),
    /// The family's activation always has this name.
    Always(&'static str),
    /// `clamped_swiglu` in the routed experts, and `hidden_act` in the shared one.
    ClampedIfRouted,
    /// `swiglustep` with a limit for each layer, under these keys for the routed experts and for the
    /// shared one. A limit of 0 is none.
    LimitByLayer([&'static str; 2]),
    /// `hidden_act`, with Kimi's keys and defaults for `situ`.
    Kimi,
}

/// What lies between a layer's input or output and its routed experts.
#[derive(Clone, Copy, PartialEq)]
pub enum Wrapper {
    Nothing,
    /// Router and experts each have their own RMS norm of the input.
    Norms,
    /// If the config has this key, the experts work in that width, between these two projections.
    Latent(&'static str, [&'static str; 2]),
}

#[derive(Clone, Copy)]
pub struct Family {
    /// Values of `model_type`; the first names the family.
    pub types: &'static [&'static str],
    /// Usual keys, each with a name of the family's own that is tried first.
    pub renamed: &'static [(&'static str, &'static str)],
    /// Keys on whose other values implementations disagree, with the one value that they may have.
    pub fixed: &'static [(&'static str, &'static str)],
    pub width: &'static str,
    pub sparse: Sparse,
    pub shared: Shared,
    pub fused: Fused,
    pub function: Function,
    pub wrapper: Wrapper,
    pub scoring: Scoring,
    pub selection_bias: Setting<bool>,
    pub renormalize: Setting<bool>,
    pub epsilon: f32,
    pub least_divisor: Setting<f64>,
    pub scale: Setting<f64>,
    /// Groups, and how many are kept.
    pub groups: Setting<(usize, usize)>,
    pub sums_best_two: bool,
    pub weight_on_input: bool,
    /// Whether the router and the experts must have biases.
    pub biased: bool,
    /// The default number of first layers that route by token id.
    pub hash_layers: usize,
    /// Where a layer has a selection bias for images, the first of the token ids that get it.
    pub first_image_id: Setting<usize>,
}

impl Family {
    /// The family that has this `model_type`.
    pub fn named(name: &str) -> Option<&'static Self> {
        let is_it = |known: &&str| known.eq_ignore_ascii_case(name);
        FAMILIES.iter().find(|row| row.types.iter().any(is_it))
    }

    /// The family of a config, if it is known. A wrapper's type comes before its language model's.
    pub fn find(config: Settings) -> Result<Option<&'static Self>> {
        let outer = config.top().text("model_type")?.and_then(Self::named);
        Ok(outer.or(config.text("model_type")?.and_then(Self::named)))
    }

    /// The error for a config of no known family. It lists the known ones.
    pub fn unknown(config: Settings) -> Error {
        let known: Vec<_> = FAMILIES.iter().map(|family| family.types[0]).collect();
        let expected = format!("a known family ({})", known.join(", "));
        config.unexpected("model_type", expected)
    }
}
