//! The names in safetensors, which follow each family's PyTorch modules.

mod mlps;

pub use mlps::{Arrangement, Finder};

use super::{MoeModule, Naming, Parameter, Prefixes, RoutedExperts, Stack};
use crate::checkpoint::Checkpoint;
use crate::family::{ConfigReader, ExpertFunction, Family, LayerReader, Shared, Wrapper};
use mlps::OF_THE_ROUTER;
use moe_core::host::Prefix;
use moe_core::{Error, Mlp, Projection, Result, Weights};

/// The router's projection, within the MoE module.
const ROUTERS: [&str; 6] = [
    "gate",
    "router",
    "router.layer",
    "router.gate",
    "router.proj",
    "gate.wg",
];
const SELECTION_BIASES: [&str; 7] = [
    ".gate.e_score_correction_bias",
    ".e_score_correction_bias",
    ".gate.expert_bias",
    ".expert_bias",
    ".router_bias",
    ".gate.moe_statics.e_score_correction_bias",
    ".moe_statics.e_score_correction_bias",
];
/// The shared expert, within the MoE module or beside it.
const SHARED_WITHIN: [&str; 3] = ["shared_experts", "shared_expert", "shared_mlp"];
const SHARED_BESIDE: [&str; 2] = ["shared_mlp", "share_expert"];
/// Stacks with one of these words in their name are not the language model's, and number their layers
/// from zero too.
const TOWERS: [&str; 4] = ["vision", "visual", "audio", "talker"];
/// Keys by which configs count their experts, whatever the family.
const EXPERT_KEYS: [&str; 6] = [
    "num_experts",
    "n_routed_experts",
    "num_local_experts",
    "moe_num_experts",
    "num_moe_experts",
    "ffn_config",
];

/// Whether a tensor is in a stack beside the language model's.
pub fn is_of_a_tower(name: &str) -> bool {
    TOWERS.iter().any(|tower| name.contains(tower))
}

fn finder_in<'a>(module: &MoeModule<'a>) -> Finder<'a> {
    Finder::new(
        module.checkpoint,
        Some(module.family),
        module.settings.shape().is_gated,
    )
}

/// The module that holds the shared expert's tensors, if any does.
fn shared_module(module: &MoeModule) -> Option<Prefix> {
    let finder = finder_in(module);
    let within = SHARED_WITHIN.map(|name| module.prefixes.moe.join(name));
    let beside = Safetensors.modules_beside(module.prefixes);
    within
        .into_iter()
        .chain(beside)
        .find(|it| finder.has_mlp(it))
}

pub struct Safetensors;

impl Naming for Safetensors {
    fn reader<'a>(&self, checkpoint: &'a Checkpoint) -> Result<Option<Box<dyn LayerReader + 'a>>> {
        let config = checkpoint.settings();
        Ok(Family::find(config)?.map(|family| Box::new(ConfigReader { config, family }) as _))
    }

    fn unknown_family(&self, checkpoint: &Checkpoint) -> Error {
        Family::unknown(checkpoint.settings())
    }

    fn unknown_function(&self, checkpoint: &Checkpoint) -> ExpertFunction {
        ExpertFunction::of_unknown_family(checkpoint.settings())
    }

    fn dense_kind<'a>(&self, checkpoint: &'a Checkpoint) -> Result<Option<&'a str>> {
        let config = checkpoint.settings();
        let counts = |key: &&str| config.get(key).is_some_and(|count| count != 0);
        Ok(config
            .text("model_type")?
            .filter(|_| !EXPERT_KEYS.iter().any(counts)))
    }

    fn locate(&self, name: &str) -> Option<((Stack, usize), Prefixes)> {
        let words: Vec<&str> = name.split('.').collect();
        let number =
            |(at, word): (usize, &&str)| Some((at, usize::from(word.parse::<u16>().ok()?)));
        let (at, index) = words.iter().enumerate().find_map(number)?;
        if words[..at].iter().any(|word| is_of_a_tower(word)) {
            return None;
        }
        let within = &words[at + 1..];
        // How many words within the layer name the MoE module, and the experts.
        let (moe, experts) = match within {
            _ if let Some(moe) = within.iter().position(|&word| word == "experts") => {
                (moe, moe + 1)
            }
            // Granite and Step stack their experts right in the MoE module.
            ["shared_mlp", ..] => return None,
            [_, "input_linear" | "output_linear", ..] => (1, 1),
            ["moe", "gate_proj" | "up_proj" | "down_proj", ..] => (1, 1),
            _ => return None,
        };
        let prefix = |count: usize| Prefix::new(&words[..at + 1 + count].join("."));
        let prefixes = Prefixes {
            layer: prefix(moe.saturating_sub(1)),
            moe: prefix(moe),
            experts: prefix(experts),
        };
        let stack = if words[..at].iter().any(|word| word.contains("mtp")) {
            Stack::Draft
        } else {
            Stack::Main
        };
        Some(((stack, index), prefixes))
    }

    fn pattern(&self, layer: usize) -> String {
        format!("*layers.{layer}.*experts.*")
    }

    fn expert_count(
        &self,
        checkpoint: &Checkpoint,
        module: &Prefix,
        is_gated: bool,
    ) -> Result<usize> {
        Finder::new(checkpoint, None, is_gated).count(module)
    }

    fn routed<'a>(
        &self,
        checkpoint: &'a Checkpoint,
        experts: RoutedExperts,
    ) -> Result<Weights<'a>> {
        let finder = Finder::new(checkpoint, experts.family, experts.is_gated);
        finder.routed(experts.module, experts.count, experts.sizes)
    }

    fn shared(&self, module: &MoeModule) -> Result<Option<Mlp<'static>>> {
        let usual = &module.prefixes.moe.join(match module.family.shared {
            Shared::Count(_) => SHARED_WITHIN[0],
            _ => SHARED_WITHIN[1],
        });
        match (module.settings.shared_width, shared_module(module)) {
            (0, None) => Ok(None),
            (0, Some(found)) => Err(module.checkpoint.blame(format_args!(
                "the config gives no shared expert, but {} is there",
                &*found
            ))),
            (_, found) => finder_in(module)
                .single(found.as_ref().unwrap_or(usual), usual)
                .map(Some),
        }
    }

    fn router(&self, module: &MoeModule) -> Result<Projection<'static>> {
        let moe = &module.prefixes.moe;
        let is_there = |name: &&str| module.checkpoint.has_projection(&moe.join(name));
        let name = match Vec::from_iter(ROUTERS.into_iter().filter(is_there))[..] {
            [name] => name,
            [] => {
                let names = ROUTERS.map(|name| format!(".{name}.weight")).join(" or ");
                let message = format!("tensor {}{names} is missing", &**moe);
                return Err(module.checkpoint.blame(message));
            }
            [first, second, ..] => {
                let [first, second] = [first, second].map(|name| moe.join(name));
                let message = format!("expected one of {} and {}, found both", &*first, &*second);
                return Err(module.checkpoint.blame(message));
            }
        };
        // DeepSeek-V4's selection bias has the name that one on the logits would have.
        let weight = module.use_projection(name, false)?;
        Ok(match module.family.biased {
            true => weight.bias(module.use_tensor("router.bias")?),
            false => weight,
        })
    }

    fn selection_bias(&self, module: &MoeModule) -> Result<&'static str> {
        let moe = &module.prefixes.moe;
        match module.checkpoint.one_of(moe, &SELECTION_BIASES)? {
            Some((suffix, _)) => Ok(&suffix[1..]),
            None if module.has_tensor("gate.bias") => Ok("gate.bias"),
            None => {
                let names = SELECTION_BIASES.join(" or ");
                let message = format!("tensor {}{names} or .gate.bias is missing", &**moe);
                Err(module.checkpoint.blame(message))
            }
        }
    }

    fn is_selection_bias(&self, name: &str) -> bool {
        name == "gate.bias" || SELECTION_BIASES.iter().any(|suffix| suffix[1..] == *name)
    }

    fn parameter(&self, parameter: Parameter, family: &Family) -> &'static str {
        let [latent_down, latent_up] = match family.wrapper {
            Wrapper::Latent(_, names) => names,
            _ => ["fc1_latent_proj", "fc2_latent_proj"],
        };
        match parameter {
            Parameter::RouterInputScales => "router.scale",
            Parameter::ExpertScales => "router.per_expert_scale",
            Parameter::ImageBias => "gate.bias_vl",
            Parameter::HashTable => "gate.tid2eid",
            Parameter::SharedGate => "shared_expert_gate",
            Parameter::InputNorm => "pre_feedforward_layernorm_2.weight",
            Parameter::LatentDown => latent_down,
            Parameter::LatentNorm => "routed_expert_norm.weight",
            Parameter::LatentUp => latent_up,
        }
    }

    fn is_routed(&self, prefixes: &Prefixes, name: &str) -> bool {
        // Where the experts have no module of their own, they share one with the router.
        prefixes.experts != prefixes.moe || name.contains("_linear") || name.contains("_proj")
    }

    fn is_around_experts(&self, module: &MoeModule, name: &str) -> bool {
        let Prefixes {
            layer,
            moe,
            experts,
        } = module.prefixes;
        let whole = moe.join(name);
        let is_around = match whole.within(experts) {
            // These experts are stacked right in the MoE module.
            Some(_) if experts == moe => !finder_in(module).is_of_stacked(moe, name),
            Some(rest) => rest == OF_THE_ROUTER,
            // Gemma-4 has its router and experts right in the layer, beside attention.
            None => moe != layer || name.starts_with("router."),
        };
        is_around && shared_module(module).is_none_or(|shared| whole.within(&shared).is_none())
    }

    fn modules_beside(&self, prefixes: &Prefixes) -> Vec<Prefix> {
        SHARED_BESIDE.map(|name| prefixes.layer.join(name)).into()
    }
}
