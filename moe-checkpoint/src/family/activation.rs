//! The activations that a config describes.

use super::{ConfigReader, Function};
use crate::files::Settings;
use moe_core::{Activation, Error, Result};

/// The keys under which a config of an unknown family may name its activation.
const ACTIVATION_KEYS: [&str; 3] = ["hidden_act", "hidden_activation", "mlp_hidden_act"];

/// What a config says that a layer's routed experts compute.
#[derive(Clone)]
pub enum ExpertFunction {
    /// The function of a known family.
    Known {
        /// The activation between gate and up, and down.
        activation: Activation,
        /// Whether routing weights multiply the experts' input.
        weighs_input: bool,
    },
    /// The activation that a config of an unknown family names, or why that cannot be used.
    Named(Result<Activation>),
    /// The settings say nothing. The error says what is missing.
    Unstated(Error),
}

impl ExpertFunction {
    pub(crate) fn of_unknown_family(config: Settings) -> Self {
        match ACTIVATION_KEYS.iter().find(|key| config.get(key).is_some()) {
            Some(key) => Self::Named(without_parameters(config, key)),
            None => {
                let expected = "an activation or swiglu arguments, as the family is not known";
                Self::Unstated(config.unexpected(ACTIVATION_KEYS[0], expected))
            }
        }
    }
}

/// The activation under `key`. Families that call theirs `silu` beside a limit mean at least three
/// different functions by that.
fn without_parameters(config: Settings, key: &str) -> Result<Activation> {
    let activation = named_activation(config, key, "")?;
    let is_set = |key: &&str| {
        config
            .get(key)
            .is_some_and(|value| value.as_f64() != Some(0.0))
    };
    let limits = ["swiglu_limit", "swiglu_limits", "swiglu_alpha"];
    match limits.into_iter().find(is_set) {
        Some(key) if activation == Activation::Silu => {
            let expected = "swiglu arguments that say how it applies, as the family is not known";
            Err(config.unexpected(key, expected))
        }
        _ => Ok(activation),
    }
}

/// The activation that is named under `key`, or else `default`, with the config's parameters.
fn named_activation(config: Settings, key: &str, default: &str) -> Result<Activation> {
    let name = config.text(key)?.unwrap_or(default);
    with_parameters(
        config,
        parse(name).map_err(|it| config.blame(it.about(key)))?,
    )
}

fn parse(name: &str) -> Result<Activation> {
    // The first names are transformers' own for the same functions.
    match name.to_ascii_lowercase().as_str() {
        "swish" => Ok(Activation::Silu),
        "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast" => Ok(Activation::GeluTanh),
        "relu2" => Ok(Activation::Relu2NoMul),
        "relu" => Ok(Activation::ReluNoMul),
        name => name.parse(),
    }
}

fn with_parameters(config: Settings, mut activation: Activation) -> Result<Activation> {
    let set = |key: &str, parameter: &mut f32| {
        *parameter = config.number(key)?.map_or(*parameter, |it| it as f32);
        Ok::<_, Error>(())
    };
    match &mut activation {
        Activation::ClampedSwiglu { limit } | Activation::SwigluStep { limit } => {
            set("swiglu_limit", limit)?;
        }
        Activation::SwigluOai { alpha, limit } => {
            set("swiglu_alpha", alpha)?;
            set("swiglu_limit", limit)?;
        }
        Activation::Situ { beta, linear_beta } => {
            set("activation_situ_beta", beta)?;
            set("activation_situ_linear_beta", linear_beta)?;
        }
        _ => {}
    }
    Ok(activation)
}

impl ConfigReader<'_> {
    /// The activation of a layer's routed experts, and that of its shared one.
    pub(super) fn read_activations(self, layer: usize) -> Result<[Activation; 2]> {
        let config = self.config;
        let usual = || named_activation(config, "hidden_act", "silu");
        let always = |name| with_parameters(config, parse(name)?);
        Ok(match self.family.function {
            Function::Named(key, default) => [named_activation(config, key, default)?; 2],
            Function::Always(name) => [always(name)?; 2],
            Function::ClampedIfRouted => [always("clamped_swiglu")?, usual()?],
            Function::LimitByLayer([routed, shared]) => {
                if usual()? != Activation::Silu {
                    return Err(config.unexpected("hidden_act", "silu"));
                }
                [self.stepped(routed, layer)?, self.stepped(shared, layer)?]
            }
            Function::Kimi if matches!(usual()?, Activation::Situ { .. }) => {
                let unstated = Activation::Situ {
                    beta: 1.0,
                    linear_beta: f32::INFINITY,
                };
                [with_parameters(config, unstated)?; 2]
            }
            Function::Kimi => [usual()?; 2],
        })
    }

    /// SiLU with the limit that is listed for a layer under `key`.
    fn stepped(self, key: &str, layer: usize) -> Result<Activation> {
        let Some(listed) = self.config.get(key) else {
            return Ok(Activation::Silu);
        };
        let unexpected = || self.config.unexpected(key, "a limit for each layer");
        let limits = listed.as_array().ok_or_else(unexpected)?;
        let limit = match limits.get(layer) {
            // A list need not reach the multi-token-prediction layers.
            None if limits.is_empty() || layer >= self.layer_count()? => 0.0,
            Some(limit) if limit.is_null() => 0.0,
            limit => limit.and_then(|it| it.as_f64()).ok_or_else(unexpected)? as f32,
        };
        Ok(match limit {
            0.0 => Activation::Silu,
            _ => Activation::SwigluStep { limit },
        })
    }
}
