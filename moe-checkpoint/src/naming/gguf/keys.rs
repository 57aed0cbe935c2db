//! Models in GGUF: what their keys say of a layer, read as llama.cpp reads them.

use super::tensors::{self, SELECTION_BIASES, Tensors};
use crate::checkpoint::Checkpoint;
use crate::family::architectures::{ARCHITECTURES, Architecture, Function, Weighing};
use crate::family::{Family, LayerReader, LayerSettings, RouterSettings, Shared, Wrapper};
use crate::files::{Settings, limits};
use moe_core::{Activation, Error, Result, Scoring};

pub const ARCHITECTURE: &str = "general.architecture";
const GATING: &str = "expert_gating_func";
/// llama.cpp renormalizes by no less than the least normal f16.
const LEAST_DIVISOR: f32 = 1.0 / (1 << 14) as f32;
/// llama.cpp takes a smaller limit of the activation for none.
const LEAST_LIMIT: f64 = 1e-6;

/// A GGUF checkpoint of a known architecture.
#[derive(Clone, Copy)]
pub struct KeyReader<'a> {
    checkpoint: &'a Checkpoint,
    keys: Settings<'a>,
    row: &'static Architecture,
}

pub fn unknown_architecture(keys: Settings) -> Error {
    let known = Vec::from_iter(ARCHITECTURES.iter().map(|row| row.name));
    let expected = format!("a known architecture with experts ({})", known.join(", "));
    keys.unexpected(ARCHITECTURE, expected)
}

impl LayerReader for KeyReader<'_> {
    fn architecture(&self) -> Option<&'static str> {
        Some(self.row.name)
    }

    fn family(&self) -> Result<&'static Family> {
        // One architecture has both DeepSeek-V2 and its successors.
        let is_v2 = self.row.name == "deepseek2" && self.scoring()?.0 == Scoring::Softmax;
        let name = if is_v2 {
            "deepseek_v2"
        } else {
            self.row.family
        };
        Ok(Family::named(name).expect("each architecture names a family"))
    }

    fn sparse_layers(&self) -> Result<Vec<bool>> {
        let is_sparse = |layer| Tensors::new(self.checkpoint, layer).has_experts();
        let sparse = Vec::from_iter((0..self.layer_count()?).map(is_sparse));
        if !sparse.contains(&true) {
            return Err(self
                .checkpoint
                .blame("the model is dense: no layer has experts"));
        }
        Ok(sparse)
    }

    fn expert_count(&self, _: usize) -> Result<usize> {
        self.size("expert_count", limits::EXPERTS)
    }

    fn settings(&self, layer: usize) -> Result<LayerSettings> {
        let family = self.family()?;
        let tensors = Tensors::new(self.checkpoint, layer);
        let experts = self.expert_count(layer)?;
        let top_k = self.top_k(layer, experts.min(limits::TOP_K))?;
        let shared_width = tensors.shared_width(self.states_shared_expert(layer)?)?;
        let is_gated = matches!(family.shared, Shared::Gated(_));
        Ok(LayerSettings {
            experts,
            top_k,
            hidden: self.size("embedding_length", limits::WIDTH)?,
            latent: match family.wrapper {
                Wrapper::Latent(..) => tensors.latent_size()?,
                _ => None,
            },
            width: tensors.width()?,
            shared_width,
            has_shared_gate: is_gated || tensors.contains(tensors::SHARED_GATE),
            activations: self.activations(layer)?,
            norm_epsilon: (family.wrapper == Wrapper::Norms)
                .then(|| self.norm_epsilon())
                .transpose()?,
            router: self.router(layer, family)?,
        })
    }

    fn activations(&self, layer: usize) -> Result<[Activation; 2]> {
        let limited = match self.row.function {
            Function::Always(activation) => return Ok([activation; 2]),
            Function::Limited(limited) => limited,
        };
        let of_routed = self.of_layer("swiglu_clamp_exp", layer)?;
        let mut of_shared = self.of_layer("swiglu_clamp_shexp", layer)?;
        if self.row.name == "deepseek4" {
            of_shared = of_shared.or(of_routed);
        }
        Ok([of_routed, of_shared].map(|limit| match limit {
            Some(limit) if limit > LEAST_LIMIT => limited(limit as f32),
            _ => Activation::Silu,
        }))
    }
}

impl<'a> KeyReader<'a> {
    /// `None` if the architecture is not known.
    pub fn find(checkpoint: &'a Checkpoint) -> Result<Option<Self>> {
        let keys = checkpoint.settings();
        let name = keys.text(ARCHITECTURE)?;
        let row = ARCHITECTURES.iter().find(|row| Some(row.name) == name);
        Ok(row.map(|row| Self {
            checkpoint,
            keys,
            row,
        }))
    }

    fn key(self, name: &str) -> String {
        format!("{}.{name}", self.row.name)
    }

    fn count(self, name: &str, limit: usize) -> Result<Option<usize>> {
        self.keys.count(&self.key(name), limit)
    }

    fn size(self, name: &str, limit: usize) -> Result<usize> {
        self.keys.size(&[&self.key(name)], limit)
    }

    /// The number under a key that may have a list, with one for each layer.
    fn of_layer(self, name: &str, layer: usize) -> Result<Option<f64>> {
        let key = self.key(name);
        let Some(listed) = self.keys.get(&key).and_then(|value| value.as_array()) else {
            return self.keys.number(&key);
        };
        let found = listed.get(layer).and_then(|value| value.as_f64());
        let missing = || {
            self.keys
                .unexpected(&key, format_args!("a number for layer {layer}"))
        };
        found.map(Some).ok_or_else(missing)
    }

    /// The number of layers, without any for multi-token prediction.
    fn layer_count(self) -> Result<usize> {
        let all = self.size("block_count", limits::LAYERS)?;
        let main = all - self.count("nextn_predict_layers", all - 1)?.unwrap_or(0);
        // Some files of DeepSeek-V4 state such layers without holding any, and llama.cpp then disregards the key.
        let is_held = Tensors::new(self.checkpoint, main).contains("nextn.eh_proj.weight");
        Ok(if self.row.name == "deepseek4" && !is_held {
            all
        } else {
            main
        })
    }

    fn top_k(self, layer: usize, most: usize) -> Result<usize> {
        const KEY: &str = "expert_used_count";
        match self.of_layer(KEY, layer)? {
            Some(count) if count.fract() == 0.0 && (1.0..=most as f64).contains(&count) => {
                Ok(count as usize)
            }
            _ => Err(self.keys.unexpected(
                &self.key(KEY),
                format_args!("1 to {most} for layer {layer}"),
            )),
        }
    }

    fn states_shared_expert(self, layer: usize) -> Result<bool> {
        let count = self.of_layer("expert_shared_count", layer)?;
        let width = self.of_layer("expert_shared_feed_forward_length", layer)?;
        Ok(count.or(width).is_some_and(|stated| stated > 0.0))
    }

    fn norm_epsilon(self) -> Result<f64> {
        let key = self.key("attention.layer_norm_rms_epsilon");
        let epsilon = self.keys.number(&key)?.filter(|&epsilon| epsilon >= 0.0);
        epsilon.ok_or_else(|| self.keys.unexpected(&key, "a number from 0"))
    }

    /// The scoring, and whether it is a softmax over just the chosen experts.
    fn scoring(self) -> Result<(Scoring, bool)> {
        let stated = if self.row.reads_scoring {
            self.count(GATING, 4)?
        } else {
            None
        };
        Ok(match stated {
            Some(1) => (Scoring::Softmax, false),
            Some(2) => (Scoring::Sigmoid, false),
            Some(3) => (Scoring::Softmax, true),
            Some(4) => (Scoring::SqrtSoftplus, false),
            _ if self.is_glm_flash()? => (Scoring::Sigmoid, false),
            _ => (self.row.scoring, false),
        })
    }

    /// The first files of GLM-4.7-Flash left their scoring out.
    fn is_glm_flash(self) -> Result<bool> {
        const VOCABULARY: usize = 154_880;
        if self.row.name != "deepseek2" || !matches!(self.layer_count()?, 47 | 48) {
            return Ok(false);
        }
        let stated = self.count("vocab_size", usize::MAX)?;
        let listed = self
            .keys
            .object("tokenizer.ggml.tokens")
            .count("length", usize::MAX)?;
        Ok(stated.or(listed) == Some(VOCABULARY))
    }

    fn router(self, layer: usize, family: &Family) -> Result<RouterSettings> {
        let tensors = Tensors::new(self.checkpoint, layer);
        let has_selection_bias = SELECTION_BIASES.iter().any(|name| tensors.contains(name));
        let (scoring, is_over_chosen) = self.scoring()?;
        let groups = self
            .count("expert_group_count", limits::EXPERTS)?
            .unwrap_or(1)
            .max(1);
        let kept = match groups {
            1 => 1,
            _ => self.size("expert_group_used_count", groups)?,
        };
        // llama.cpp would apply groups and a bias to the logits, where our router applies them to scores.
        if is_over_chosen && (has_selection_bias || groups > 1) {
            let expected = "another function than 3, beside groups or a selection bias";
            return Err(self.keys.unexpected(&self.key(GATING), expected));
        }
        let (renormalize, scale) = match self.row.weighing {
            Weighing::AsScored => (false, None),
            Weighing::Renormalized => (true, None),
            Weighing::ByKeys => (
                self.keys
                    .flag(&self.key("expert_weights_norm"))?
                    .unwrap_or(false),
                self.keys.number(&self.key("expert_weights_scale"))?,
            ),
        };
        Ok(RouterSettings {
            scoring,
            groups: (groups, kept),
            sums_best_two: true,
            renormalize: renormalize || is_over_chosen,
            epsilon: 0.0,
            least_divisor: LEAST_DIVISOR,
            scale: scale.filter(|&scale| scale != 0.0).unwrap_or(1.0) as f32,
            jitter: None,
            has_selection_bias: has_selection_bias || self.row.needs_selection_bias,
            has_expert_scales: family.wrapper == Wrapper::Norms
                && tensors.contains(tensors::DOWN_SCALES),
            routes_by_token_id: layer
                < self.count("hash_layer_count", limits::LAYERS)?.unwrap_or(0),
            image_ids: family.image_ids(|| Ok(None))?,
        })
    }
}
