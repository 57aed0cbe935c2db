//! What a model's `config.json` says of one of its MoE layers, read through its family's row.

use super::{Family, LayerReader, LayerSettings, RouterSettings, Setting, Shared, Wrapper};
use crate::files::Settings;
use crate::files::limits;
use moe_core::{Activation, Result, Scoring};
use std::ops::Range;

/// The token ids from the first that stand for parts of an image.
const IMAGE_IDS: i64 = 5;

/// A config with its family.
#[derive(Clone, Copy)]
pub struct ConfigReader<'a> {
    pub config: Settings<'a>,
    pub family: &'static Family,
}

impl<T: Copy> Setting<T> {
    fn resolve(self, stated: impl FnOnce() -> Result<Option<T>>) -> Result<T> {
        match self {
            Self::Always(value) => Ok(value),
            Self::Default(value) => Ok(stated()?.unwrap_or(value)),
        }
    }
}

impl Family {
    /// The token ids of images, given what a config states as the first.
    pub fn image_ids(&self, stated: impl FnOnce() -> Result<Option<usize>>) -> Result<Range<i64>> {
        let first = self.first_image_id.resolve(stated)? as i64;
        Ok(first..first + IMAGE_IDS)
    }
}

impl LayerReader for ConfigReader<'_> {
    fn family(&self) -> Result<&'static Family> {
        Ok(self.family)
    }

    fn sparse_layers(&self) -> Result<Vec<bool>> {
        self.read_sparse_layers()
    }

    fn activations(&self, layer: usize) -> Result<[Activation; 2]> {
        self.read_activations(layer)
    }

    fn expert_count(&self, layer: usize) -> Result<usize> {
        const KEYS: [&str; 3] = ["num_experts", "n_routed_experts", "num_local_experts"];
        let usual = self.size(&KEYS, layer, limits::EXPERTS)?;
        let own = self.draft_count("dspark_n_routed_experts", layer, limits::EXPERTS)?;
        Ok(own.unwrap_or(usual))
    }

    fn settings(&self, layer: usize) -> Result<LayerSettings> {
        let family = self.family;
        self.require_fixed_keys()?;
        let experts = self.expert_count(layer)?;
        let most = experts.min(limits::TOP_K);
        let top_k = match self.draft_count("dspark_num_experts_per_tok", layer, most)? {
            Some(own) => own,
            None => self.size(&["num_experts_per_tok"], layer, most)?,
        };
        let hidden = self.config.size(&["hidden_size"], limits::WIDTH)?;
        let width = self.size(&[family.width], layer, limits::WIDTH)?;
        let latent = match family.wrapper {
            Wrapper::Latent(key, _) if self.config.get(key).is_some() => {
                Some(self.config.size(&[key], limits::WIDTH)?)
            }
            _ => None,
        };
        Ok(LayerSettings {
            experts,
            top_k,
            hidden,
            latent,
            width,
            shared_width: self.shared_width(width)?,
            has_shared_gate: matches!(family.shared, Shared::Gated(_)),
            activations: self.activations(layer)?,
            norm_epsilon: self.norm_epsilon(latent.is_some())?,
            router: self.router(layer)?,
        })
    }
}

impl ConfigReader<'_> {
    /// The name under which this config has a usual key.
    pub(super) fn key(self, usual: &'static str) -> &'static str {
        let mut own = self.family.renamed.iter().filter(|names| names.0 == usual);
        let own = own.find(|names| self.config.get(names.1).is_some());
        own.map_or(usual, |names| names.1)
    }

    pub(super) fn count(self, key: &'static str, limit: usize) -> Result<Option<usize>> {
        self.config.count(self.key(key), limit)
    }

    fn flag(self, key: &'static str) -> Result<Option<bool>> {
        self.config.flag(self.key(key))
    }

    pub(super) fn number(self, key: &'static str) -> Result<Option<f64>> {
        self.config.number(self.key(key))
    }

    /// A size under the first of `keys` that is there. Hunyuan lists one for each layer.
    fn size(self, keys: &[&'static str], layer: usize, limit: usize) -> Result<usize> {
        let keys: Vec<_> = keys.iter().map(|key| self.key(key)).collect();
        let key = keys.iter().find(|key| self.config.get(key).is_some());
        let Some(key) = key.filter(|key| self.config.get(key).is_some_and(|it| it.is_array()))
        else {
            return self.config.size(&keys, limit);
        };
        let sizes = self.config.counts(key, limit)?.unwrap_or_default();
        let size = sizes.get(layer).copied().filter(|&size| size > 0);
        let expected = format!("a size for layer {layer}");
        size.ok_or_else(|| self.config.unexpected(key, expected))
    }

    /// What DeepSeek-V4.1's multi-token-prediction layers have in place of a usual count.
    fn draft_count(self, key: &'static str, layer: usize, limit: usize) -> Result<Option<usize>> {
        let stated = self.count(key, limit)?.filter(|&count| count > 0);
        let layers = self.layer_count()?;
        Ok(stated.filter(|_| layer >= layers))
    }

    fn require_fixed_keys(self) -> Result<()> {
        for &(key, value) in self.family.fixed {
            let is_met = match value.parse::<bool>() {
                Ok(flag) => self.config.flag(key)?.is_none_or(|stated| stated == flag),
                _ if let Ok(number) = value.parse::<f64>() => {
                    self.config.number(key)?.is_none_or(|it| it == number)
                }
                _ => ["", value].contains(&self.config.lower_case(key)?.as_str()),
            };
            if !is_met {
                let expected = format!("{value}, as implementations disagree on anything else");
                return Err(self.config.unexpected(key, expected));
            }
        }
        Ok(())
    }

    fn shared_width(self, width: usize) -> Result<usize> {
        match self.family.shared {
            Shared::None => Ok(0),
            Shared::Count(default) => {
                let count = self.count("n_shared_experts", limits::WIDTH / width)?;
                Ok(width * count.unwrap_or(default))
            }
            Shared::Gated(key) | Shared::Width(key) => {
                let width = self.count(key, limits::WIDTH)?;
                width.ok_or_else(|| self.config.unexpected(key, "a width"))
            }
        }
    }

    fn norm_epsilon(self, is_latent: bool) -> Result<Option<f64>> {
        let has_latent_norm = is_latent && self.flag("latent_moe_use_norm")? == Some(true);
        if !has_latent_norm && self.family.wrapper != Wrapper::Norms {
            return Ok(None);
        }
        match self.number("rms_norm_eps")?.unwrap_or(1e-6) {
            epsilon @ 0.0.. => Ok(Some(epsilon)),
            _ => Err(self.config.unexpected("rms_norm_eps", "a number from 0")),
        }
    }

    fn routes_by_token_id(self, layer: usize) -> Result<bool> {
        let default = self.family.hash_layers;
        if default == 0 || layer >= self.layer_count()? {
            return Ok(false);
        }
        let first = self.count("num_hash_layers", limits::LAYERS)?;
        let by_count = layer < first.unwrap_or(default);
        Ok(self
            .layer_type(layer)
            .map_or(by_count, |it| it == "hash_moe"))
    }

    fn router(self, layer: usize) -> Result<RouterSettings> {
        let family = self.family;
        let least_divisor = || self.number("moe_norm_min");
        let scale = || self.number("routed_scaling_factor");
        let selection_bias = || self.flag("use_expert_bias");
        Ok(RouterSettings {
            scoring: family.scoring,
            groups: self.groups()?,
            sums_best_two: family.sums_best_two,
            renormalize: family.renormalize.resolve(|| self.flag("norm_topk_prob"))?,
            epsilon: family.epsilon,
            least_divisor: family.least_divisor.resolve(least_divisor)? as f32,
            scale: family.scale.resolve(scale)? as f32,
            jitter: match family.scoring {
                Scoring::SparseMixer => self.number("router_jitter_noise")?.map(|it| it as f32),
                _ => None,
            },
            has_selection_bias: family.selection_bias.resolve(selection_bias)?,
            has_expert_scales: family.wrapper == Wrapper::Norms,
            routes_by_token_id: self.routes_by_token_id(layer)?,
            image_ids: family.image_ids(|| self.count("image_token_id", u32::MAX as usize))?,
        })
    }

    /// Groups, and how many are kept.
    fn groups(self) -> Result<(usize, usize)> {
        let (all, kept) = match self.family.groups {
            Setting::Always(groups) => return Ok(groups),
            Setting::Default(groups) => groups,
        };
        let all = self.count("n_group", limits::EXPERTS)?.unwrap_or(all);
        let kept = self
            .count("topk_group", limits::EXPERTS)?
            .unwrap_or(kept.min(all));
        // Two families have a switch for their groups.
        let is_grouped = match self.family.types[0] {
            "deepseek_v2" => match self.config.lower_case("topk_method")?.as_str() {
                "" | "greedy" => false,
                "group_limited_greedy" => true,
                _ => {
                    let expected = "greedy or group_limited_greedy";
                    return Err(self.config.unexpected("topk_method", expected));
                }
            },
            "kimi_k3" => self.flag("use_grouped_topk")? != Some(false),
            _ => true,
        };
        Ok(if is_grouped { (all, kept) } else { (1, 1) })
    }
}
