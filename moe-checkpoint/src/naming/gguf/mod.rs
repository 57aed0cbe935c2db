//! The names in GGUF, which llama.cpp gives to all architectures alike. A layer has no modules within it.

mod keys;
mod tensors;

use super::{MoeModule, Naming, Parameter, Prefixes, RoutedExperts, Stack};
use crate::checkpoint::Checkpoint;
use crate::family::{ExpertFunction, Family, LayerReader};
use keys::{ARCHITECTURE, KeyReader};
use moe_core::host::Prefix;
use moe_core::{Error, Mlp, Projection, Result, Weights};
use tensors::{DOWN_SCALES, ROUTED, ROUTER, SELECTION_BIASES, SHARED, Tensors, is_of};

const ROUTER_BIAS: &str = "ffn_gate_inp.bias";
/// The norms and any dense MLP, which lie beside the MoE module.
const BESIDE: [&str; 5] = [
    "ffn_norm",
    "ffn_post_norm",
    "ffn_gate",
    "ffn_up",
    "ffn_down",
];

pub struct Gguf;

impl Naming for Gguf {
    fn reader<'a>(&self, checkpoint: &'a Checkpoint) -> Result<Option<Box<dyn LayerReader + 'a>>> {
        Ok(KeyReader::find(checkpoint)?.map(|reader| Box::new(reader) as _))
    }

    fn unknown_family(&self, checkpoint: &Checkpoint) -> Error {
        keys::unknown_architecture(checkpoint.settings())
    }

    /// GGUF has no key for the activation.
    fn unknown_function(&self, checkpoint: &Checkpoint) -> ExpertFunction {
        ExpertFunction::Unstated(self.unknown_family(checkpoint))
    }

    fn dense_kind<'a>(&self, checkpoint: &'a Checkpoint) -> Result<Option<&'a str>> {
        let has_experts = checkpoint.names().any(|name| name.contains("_exp"));
        Ok(checkpoint
            .settings()
            .text(ARCHITECTURE)?
            .filter(|_| !has_experts))
    }

    fn locate(&self, tensor: &str) -> Option<((Stack, usize), Prefixes)> {
        let (index, within) = tensor.strip_prefix("blk.")?.split_once('.')?;
        let index = index.parse::<u16>().ok()?.into();
        let layer = (within == ROUTER || is_of(within, ROUTED)).then(|| tensors::prefix(index))?;
        let (moe, experts) = (layer.clone(), layer.clone());
        Some((
            (Stack::Main, index),
            Prefixes {
                layer,
                moe,
                experts,
            },
        ))
    }

    fn pattern(&self, layer: usize) -> String {
        format!("blk.{layer}.ffn_*_exps.*")
    }

    fn expert_count(&self, checkpoint: &Checkpoint, module: &Prefix, _: bool) -> Result<usize> {
        Tensors::under(checkpoint, module).expert_count()
    }

    fn routed<'a>(
        &self,
        checkpoint: &'a Checkpoint,
        experts: RoutedExperts,
    ) -> Result<Weights<'a>> {
        let tensors = Tensors::under(checkpoint, experts.module);
        tensors
            .mlp(ROUTED, experts.family, experts.is_gated)
            .map(Weights::stacked)
    }

    fn shared(&self, module: &MoeModule) -> Result<Option<Mlp<'static>>> {
        let tensors = Tensors::under(module.checkpoint, &module.prefixes.layer);
        let shared = || tensors.mlp(SHARED, None, module.settings.activations[1].is_gated());
        (module.settings.shared_width > 0).then(shared).transpose()
    }

    fn router(&self, module: &MoeModule) -> Result<Projection<'static>> {
        let weight = Projection::new(module.use_tensor(ROUTER)?);
        Ok(
            match module.family.biased || module.has_tensor(ROUTER_BIAS) {
                true => weight.bias(module.use_tensor(ROUTER_BIAS)?),
                false => weight,
            },
        )
    }

    fn selection_bias(&self, module: &MoeModule) -> Result<&'static str> {
        let found = SELECTION_BIASES
            .into_iter()
            .find(|name| module.has_tensor(name));
        Ok(found.unwrap_or(SELECTION_BIASES[0]))
    }

    fn is_selection_bias(&self, name: &str) -> bool {
        SELECTION_BIASES.contains(&name)
    }

    fn parameter(&self, parameter: Parameter, _: &Family) -> &'static str {
        match parameter {
            Parameter::RouterInputScales => "ffn_gate_inp.scale",
            Parameter::ExpertScales => DOWN_SCALES,
            Parameter::ImageBias => "exp_probs_b_vl.bias",
            Parameter::HashTable => "ffn_gate_tid2eid.weight",
            Parameter::SharedGate => "ffn_gate_inp_shexp",
            Parameter::InputNorm => "pre_ffw_norm_2.weight",
            Parameter::LatentDown => "ffn_latent_down",
            Parameter::LatentNorm => "routed_expert_norm.weight",
            Parameter::LatentUp => "ffn_latent_up",
        }
    }

    fn is_routed(&self, _: &Prefixes, name: &str) -> bool {
        is_of(name, ROUTED)
    }

    fn is_around_experts(&self, _: &MoeModule, name: &str) -> bool {
        let stem = name.split('.').next().unwrap_or(name);
        // Hyper-connections (`_hc`) lie around the MoE module.
        ["ffn_", "exp_", "moe_"]
            .iter()
            .any(|start| stem.starts_with(start))
            && !BESIDE.contains(&stem)
            && !stem.contains("_hc")
            && !is_of(name, ROUTED)
            && !is_of(name, SHARED)
    }

    fn modules_beside(&self, _: &Prefixes) -> Vec<Prefix> {
        Vec::new()
    }
}
