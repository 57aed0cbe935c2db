//! A model's config, read through its family's row.

use crate::LayerBuilder;
use crate::family::{FAMILIES, Family, Setting, Shared, Sparse};
use moe_core::internal::{Settings, limits};
use moe_core::{Activation, Checkpoint, Error, Result};
use moe_router::{Rule, Scoring};
use std::path::Path;

/// A checkpoint of a known family. Opening it reads no weights.
pub struct Model {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) family: Family,
    pub(crate) activation: Activation,
    pub(crate) rule: Rule,
    pub(crate) shared_width: usize,
    pub(crate) hash_layers: Vec<usize>,
    /// Whether each layer has experts, with any multi-token-prediction layers at the end.
    sparse: Vec<bool>,
    layers: usize,
    experts: usize,
    top_k: usize,
    hidden: usize,
    width: usize,
}

impl Model {
    /// Opens a model's folder.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let checkpoint = Checkpoint::open(folder)?;
        let config = checkpoint.settings();
        let family = family(config)?;
        let layers = config.size(&["num_hidden_layers"], limits::LAYERS)?;
        let experts = config.size(&["num_experts", "n_routed_experts", "num_local_experts"], limits::EXPERTS)?;
        let top_k = config.size(&["num_experts_per_tok"], experts.min(limits::TOP_K))?;
        let hidden = config.size(&["hidden_size"], limits::WIDTH)?;
        let width = config.size(&[family.width], limits::WIDTH)?;
        let shared_width = match family.shared {
            Shared::None => 0,
            Shared::Count(default) => {
                width * config.count("n_shared_experts", limits::WIDTH / width)?.unwrap_or(default)
            }
            Shared::Gated(key) | Shared::Width(key) => {
                config.count(key, limits::WIDTH)?.ok_or_else(|| config.unexpected(key, "a width"))?
            }
        };
        let hashed = if family.hash_layers > 0 {
            config.count("num_hash_layers", limits::LAYERS)?.unwrap_or(family.hash_layers)
        } else {
            0
        };
        let is_hashed = |layer: &usize| layer_type(config, *layer).map_or(*layer < hashed, |kind| kind == "hash_moe");
        Ok(Self {
            activation: activation(config, &family)?,
            rule: rule(config, &family, Rule::new(experts, top_k))?,
            hash_layers: (0..layers).filter(is_hashed).collect(),
            sparse: sparse(config, &family, layers)?,
            checkpoint,
            family,
            shared_width,
            layers,
            experts,
            top_k,
            hidden,
            width,
        })
    }

    /// The family's name, such as `deepseek_v3`.
    pub fn family(&self) -> &'static str {
        self.family.types[0]
    }

    /// The number of layers, dense ones included.
    pub fn layer_count(&self) -> usize {
        self.layers
    }

    /// The layers that have experts.
    pub fn moe_layers(&self) -> Vec<usize> {
        (0..self.layers).filter(|&layer| self.sparse[layer]).collect()
    }

    /// Routed experts in a layer.
    pub fn expert_count(&self) -> usize {
        self.experts
    }

    /// Experts for each token.
    pub fn top_k(&self) -> usize {
        self.top_k
    }

    /// Values in a token.
    pub fn hidden_size(&self) -> usize {
        self.hidden
    }

    /// The width of a routed expert.
    pub fn expert_width(&self) -> usize {
        self.width
    }

    /// The width of the shared expert, or 0.
    pub fn shared_width(&self) -> usize {
        self.shared_width
    }

    /// The experts' activation.
    pub fn activation(&self) -> Activation {
        self.activation
    }

    /// The checkpoint's tensors.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// Starts to load a layer, counted from 0.
    pub fn layer(&self, index: usize) -> LayerBuilder<'_> {
        LayerBuilder::new(self, index)
    }

    pub(crate) fn require_experts(&self, layer: usize) -> Result<()> {
        match self.sparse.get(layer) {
            Some(true) => Ok(()),
            Some(false) => Err(self.checkpoint.blame(format_args!("layer {layer} is dense: it has no experts"))),
            None => {
                Err(self.checkpoint.blame(Error::mismatch("layer", format_args!("0 to {}", self.layers - 1), layer)))
            }
        }
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Model")
            .field("family", &self.family())
            .field("checkpoint", &self.checkpoint)
            .finish_non_exhaustive()
    }
}

fn family(config: Settings) -> Result<Family> {
    let named = |name: &str| {
        FAMILIES.into_iter().find(|family| family.types.iter().any(|known| known.eq_ignore_ascii_case(name)))
    };
    let found = config.text("model_type")?.and_then(named).or(config.top().text("model_type")?.and_then(named));
    found.ok_or_else(|| {
        let known: Vec<_> = FAMILIES.iter().flat_map(|family| family.types).copied().collect();
        config.unexpected("model_type", format_args!("a known family ({})", known.join(", ")))
    })
}

fn activation(config: Settings, family: &Family) -> Result<Activation> {
    // The first names are transformers' own for the same functions.
    let name = match family.activation.or(config.text("hidden_act")?).unwrap_or("silu").to_ascii_lowercase().as_str() {
        "swish" => "silu".into(),
        "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast" => "gelu_tanh".into(),
        name => name.to_owned(),
    };
    let number = |key, default: f32| Ok::<_, Error>(config.number(key)?.map_or(default, |number| number as f32));
    Ok(match name.parse().map_err(|error: Error| config.blame(error.about("hidden_act")))? {
        Activation::ClampedSwiglu { limit } => Activation::ClampedSwiglu { limit: number("swiglu_limit", limit)? },
        Activation::SwigluStep { limit } => Activation::SwigluStep { limit: number("swiglu_limit", limit)? },
        Activation::SwigluOai { alpha, limit } => {
            Activation::SwigluOai { alpha: number("swiglu_alpha", alpha)?, limit: number("swiglu_limit", limit)? }
        }
        other => other,
    })
}

impl<T> Setting<T> {
    fn resolve(self, read: impl FnOnce(T) -> Result<T>) -> Result<T> {
        match self {
            Self::Always(value) => Ok(value),
            Self::Default(value) => read(value),
        }
    }
}

/// The routing rule, short of its bias.
fn rule(config: Settings, family: &Family, rule: Rule) -> Result<Rule> {
    let renormalize = family.renormalize.resolve(|default| Ok(config.flag("norm_topk_prob")?.unwrap_or(default)))?;
    let scale = family.scale.resolve(|default| Ok(config.number("routed_scaling_factor")?.unwrap_or(default)))?;
    let count = |key, default| Ok::<_, Error>(config.count(key, limits::EXPERTS)?.unwrap_or(default));
    let mut groups = family.groups.resolve(|(all, kept)| {
        let all = count("n_group", all)?;
        Ok((all, count("topk_group", kept.min(all))?))
    })?;
    // DeepSeek's own code and transformers disagree on any other values of these keys.
    if family.types[0].starts_with("deepseek") {
        let (scoring, methods): (_, &[&str]) = match family.scoring {
            Scoring::Softmax => ("softmax", &["greedy", "group_limited_greedy"]),
            Scoring::Sigmoid => ("sigmoid", &["noaux_tc"]),
            _ => ("sqrtsoftplus", &["noaux_tc"]),
        };
        let method = config.text("topk_method")?.unwrap_or(methods[0]).to_ascii_lowercase();
        if config.text("scoring_func")?.is_some_and(|stated| !stated.eq_ignore_ascii_case(scoring)) {
            return Err(config.unexpected("scoring_func", scoring));
        } else if !methods.contains(&method.as_str()) {
            return Err(config.unexpected("topk_method", methods.join(" or ")));
        } else if family.scoring == Scoring::Softmax && renormalize {
            return Err(
                config.unexpected("norm_topk_prob", "false, as implementations of DeepSeek-V2 disagree on true")
            );
        } else if method == "greedy" {
            groups = (1, 1);
        }
    }
    let rule = rule
        .scoring(family.scoring)
        .groups(groups.0, groups.1)
        .renormalize(renormalize)
        .epsilon(family.epsilon)
        .scale(scale as f32);
    rule.clone().build().map(|_| rule).map_err(|error| config.blame(error))
}

fn layer_type<'a>(config: Settings<'a>, layer: usize) -> Option<&'a str> {
    config.get("mlp_layer_types")?.get(layer)?.as_str()
}

fn sparse(config: Settings, family: &Family, layers: usize) -> Result<Vec<bool>> {
    let count = |key, default| Ok::<_, Error>(config.count(key, limits::LAYERS)?.unwrap_or(default));
    let (first, period, phase) = match family.sparse {
        Sparse::All => (0, 1, 0),
        Sparse::After(default) => (count("first_k_dense_replace", default)?, count("moe_layer_freq", 1)?, 0),
        Sparse::Every(key) => (0, count(key, 1)?, 1),
    };
    let listed = config.counts("moe_layers", limits::LAYERS)?;
    let dense = config.counts("mlp_only_layers", limits::LAYERS)?.unwrap_or_default();
    let is_sparse = |layer: usize| match (layer_type(config, layer), &listed) {
        (Some(kind), _) => kind != "dense",
        (None, Some(listed)) => listed.contains(&layer),
        (None, None) => layer >= first && (layer + phase).is_multiple_of(period) && !dense.contains(&layer),
    };
    Ok((0..layers + count("num_nextn_predict_layers", 0)?).map(is_sparse).collect())
}
