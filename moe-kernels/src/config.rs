//! What a model's `config.json` says of its MoE layers, read through its family's row.

use crate::family::{FAMILIES, Family, Setting, Shared, Sparse};
use moe_core::backend::Settings;
use moe_core::internal::limits;
use moe_core::{Activation, Error, Result};
use moe_router::{Rule, Scoring};

pub fn family(config: Settings) -> Result<Family> {
    let named = |name: &str| {
        FAMILIES.into_iter().find(|family| {
            family
                .types
                .iter()
                .any(|known| known.eq_ignore_ascii_case(name))
        })
    };
    let found = config
        .text("model_type")?
        .and_then(named)
        .or(config.top().text("model_type")?.and_then(named));
    found.ok_or_else(|| {
        let known: Vec<_> = FAMILIES
            .iter()
            .flat_map(|family| family.types)
            .copied()
            .collect();
        config.unexpected(
            "model_type",
            format_args!("a known family ({})", known.join(", ")),
        )
    })
}

pub fn activation(config: Settings, family: &Family) -> Result<Activation> {
    // The first names are transformers' own for the same functions.
    let name = match family
        .activation
        .or(config.text("hidden_act")?)
        .unwrap_or("silu")
        .to_ascii_lowercase()
        .as_str()
    {
        "swish" => "silu".into(),
        "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast" => "gelu_tanh".into(),
        name => name.to_owned(),
    };
    let number = |key, default: f32| {
        Ok::<_, Error>(config.number(key)?.map_or(default, |number| number as f32))
    };
    Ok(
        match name
            .parse()
            .map_err(|error: Error| config.blame(error.about("hidden_act")))?
        {
            Activation::ClampedSwiglu { limit } => Activation::ClampedSwiglu {
                limit: number("swiglu_limit", limit)?,
            },
            Activation::SwigluStep { limit } => Activation::SwigluStep {
                limit: number("swiglu_limit", limit)?,
            },
            Activation::SwigluOai { alpha, limit } => Activation::SwigluOai {
                alpha: number("swiglu_alpha", alpha)?,
                limit: number("swiglu_limit", limit)?,
            },
            other => other,
        },
    )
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
pub fn rule(config: Settings, family: &Family, rule: Rule) -> Result<Rule> {
    let renormalize = family
        .renormalize
        .resolve(|default| Ok(config.flag("norm_topk_prob")?.unwrap_or(default)))?;
    let scale = family
        .scale
        .resolve(|default| Ok(config.number("routed_scaling_factor")?.unwrap_or(default)))?;
    let count =
        |key, default| Ok::<_, Error>(config.count(key, limits::EXPERTS)?.unwrap_or(default));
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
        let method = config
            .text("topk_method")?
            .unwrap_or(methods[0])
            .to_ascii_lowercase();
        if config
            .text("scoring_func")?
            .is_some_and(|stated| !stated.eq_ignore_ascii_case(scoring))
        {
            return Err(config.unexpected("scoring_func", scoring));
        } else if !methods.contains(&method.as_str()) {
            return Err(config.unexpected("topk_method", methods.join(" or ")));
        } else if family.scoring == Scoring::Softmax && renormalize {
            return Err(config.unexpected(
                "norm_topk_prob",
                "false, as implementations of DeepSeek-V2 disagree on true",
            ));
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
    rule.clone()
        .build()
        .map(|_| rule)
        .map_err(|error| config.blame(error))
}

fn layer_type<'a>(config: Settings<'a>, layer: usize) -> Option<&'a str> {
    config.get("mlp_layer_types")?.get(layer)?.as_str()
}

/// Whether each layer has experts, with any multi-token-prediction layers at the end.
pub fn sparse(config: Settings, family: &Family, layers: usize) -> Result<Vec<bool>> {
    let count =
        |key, default| Ok::<_, Error>(config.count(key, limits::LAYERS)?.unwrap_or(default));
    let (first, period, phase) = match family.sparse {
        Sparse::All => (0, 1, 0),
        Sparse::After(default) => (
            count("first_k_dense_replace", default)?,
            count("moe_layer_freq", 1)?,
            0,
        ),
        Sparse::Every(key) => (0, count(key, 1)?, 1),
    };
    let listed = config.counts("moe_layers", limits::LAYERS)?;
    let dense = config
        .counts("mlp_only_layers", limits::LAYERS)?
        .unwrap_or_default();
    let is_sparse = |layer: usize| match (layer_type(config, layer), &listed) {
        (Some(kind), _) => kind != "dense",
        (None, Some(listed)) => listed.contains(&layer),
        (None, None) => {
            layer >= first && (layer + phase).is_multiple_of(period) && !dense.contains(&layer)
        }
    };
    Ok((0..layers + count("num_nextn_predict_layers", 0)?)
        .map(is_sparse)
        .collect())
}

/// The layers that route by token id.
pub fn hash_layers(config: Settings, family: &Family, layers: usize) -> Result<Vec<usize>> {
    let first = match family.hash_layers {
        0 => 0,
        default => config
            .count("num_hash_layers", limits::LAYERS)?
            .unwrap_or(default),
    };
    Ok((0..layers)
        .filter(|&layer| layer_type(config, layer).map_or(layer < first, |kind| kind == "hash_moe"))
        .collect())
}

/// The width of the shared expert, or 0, given that of a routed one.
pub fn shared_width(config: Settings, family: &Family, width: usize) -> Result<usize> {
    match family.shared {
        Shared::None => Ok(0),
        Shared::Count(default) => Ok(width
            * config
                .count("n_shared_experts", limits::WIDTH / width)?
                .unwrap_or(default)),
        Shared::Gated(key) | Shared::Width(key) => config
            .count(key, limits::WIDTH)?
            .ok_or_else(|| config.unexpected(key, "a width")),
    }
}
