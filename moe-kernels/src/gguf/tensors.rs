//! Finds the tensors of one layer's MoE block in GGUF, where all architectures name them alike.

use crate::family::{Family, Frame, Fused};
use crate::mlps::require_halves;
use moe_core::backend::Role;
use moe_core::internal::{Prefix, limits, within};
use moe_core::{Checkpoint, Error, Mlp, Result, Tensor, Weights};

pub const ROUTER: &str = "ffn_gate_inp.weight";
pub const ROUTER_BIAS: &str = "ffn_gate_inp.bias";
/// Some converters leave the suffix out.
pub const SELECTION_BIASES: [&str; 2] = ["exp_probs_b.bias", "exp_probs_b"];
pub const SHARED_GATE: &str = "ffn_gate_inp_shexp.weight";
pub const DOWN_SCALES: &str = "ffn_down_exps.scale";
/// The ends of the names of the routed experts' projections, and of the shared one's.
const ROUTED: &str = "exps";
const SHARED: &str = "shexp";

/// The names that the other tensors of a block have in safetensors, and in GGUF.
const RENAMED: [(&str, &str); 8] = [
    ("shared_expert_gate", "ffn_gate_inp_shexp"),
    ("gate.tid2eid", "ffn_gate_tid2eid.weight"),
    ("gate.bias_vl", "exp_probs_b_vl.bias"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("router.per_expert_scale", DOWN_SCALES),
    (
        "pre_feedforward_layernorm_2.weight",
        "pre_ffw_norm_2.weight",
    ),
    ("fc1_latent_proj", "ffn_latent_down"),
    ("fc2_latent_proj", "ffn_latent_up"),
];

/// The name in GGUF of what has this one within a block in safetensors.
pub fn renamed(usual: &str) -> &str {
    let found = RENAMED.iter().find(|names| names.0 == usual);
    found.map_or(usual, |names| names.1)
}

/// The layer of a tensor, if it is a router's or one of the routed experts'.
pub fn layer_of(name: &str) -> Option<usize> {
    let (layer, within) = name.strip_prefix("blk.")?.split_once('.')?;
    let layer = layer.parse::<u16>().ok()?.into();
    (within == ROUTER || is_of(within, ROUTED)).then_some(layer)
}

/// Whether a name within a layer is that of a tensor of the routed experts.
pub fn is_routed(name: &str) -> bool {
    is_of(name, ROUTED)
}

/// Whether a name within a layer is that of a tensor of these experts.
fn is_of(name: &str, experts: &str) -> bool {
    let module = name.split('.').next().unwrap_or(name);
    module.rsplit('_').next() == Some(experts) && name != SHARED_GATE
}

/// Whether a name within a layer is that of something in its MoE block which is not an expert's projection.
/// The norms and any dense MLP are beside the block, and hyper-connections are around it.
pub fn is_around_experts(name: &str) -> bool {
    const BESIDE: [&str; 5] = [
        "ffn_norm",
        "ffn_post_norm",
        "ffn_gate",
        "ffn_up",
        "ffn_down",
    ];
    let module = name.split('.').next().unwrap_or(name);
    let is_within = ["ffn_", "exp_", "moe_"]
        .iter()
        .any(|start| module.starts_with(start));
    is_within
        && !BESIDE.contains(&module)
        && !module.contains("_hc")
        && !is_of(name, ROUTED)
        && !is_of(name, SHARED)
}

pub fn prefix(layer: usize) -> Prefix {
    Prefix::new("blk").join(layer)
}

/// The tensors of one layer.
pub struct Tensors<'a> {
    checkpoint: &'a Checkpoint,
    layer: Prefix,
}

impl<'a> Tensors<'a> {
    pub fn new(checkpoint: &'a Checkpoint, layer: usize) -> Self {
        Self::under(checkpoint, &prefix(layer))
    }

    pub fn under(checkpoint: &'a Checkpoint, layer: &Prefix) -> Self {
        let layer = layer.clone();
        Self { checkpoint, layer }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.checkpoint.contains(&self.layer.join(name))
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor<'static>> {
        self.checkpoint.tensor(&self.layer.join(name))
    }

    fn has_any(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        let start = format!("{}.", &*self.layer);
        let mut names = self.checkpoint.names_under(&start);
        names.any(|name| is_wanted(&name[start.len()..]))
    }

    pub fn selection_bias_name(&self) -> Option<&'static str> {
        SELECTION_BIASES
            .into_iter()
            .find(|name| self.contains(name))
    }

    pub fn has_experts(&self) -> bool {
        self.has_any(|name| name == ROUTER || is_of(name, ROUTED))
    }

    /// A dimension of a weight, counted from its last.
    fn size(&self, name: &str, from_last: usize) -> Result<usize> {
        let tensor = self.tensor(name)?;
        let shape = tensor.shape_in_weights();
        let size = shape.iter().rev().nth(from_last).unwrap_or(&1);
        within(
            format_args!("{}: size", tensor.name()),
            *size,
            limits::WIDTH,
        )
    }

    pub fn expert_count(&self) -> Result<usize> {
        self.size("ffn_down_exps.weight", 2)
    }

    /// Of a routed expert.
    pub fn width(&self) -> Result<usize> {
        self.size("ffn_down_exps.weight", 0)
    }

    /// 0 without a shared expert. If the keys state one, it must be there.
    pub fn shared_width(&self, is_stated: bool) -> Result<usize> {
        match is_stated || self.has_any(|name| is_of(name, SHARED) || name == SHARED_GATE) {
            true => self.size("ffn_down_shexp.weight", 0),
            false => Ok(0),
        }
    }

    pub fn latent_size(&self) -> Result<Option<usize>> {
        let is_latent = self.has_any(|name| name.starts_with("ffn_latent_"));
        is_latent
            .then(|| self.size("ffn_latent_down.weight", 1))
            .transpose()
    }

    /// `family` is `None` if the architecture is not known.
    pub fn routed(&self, family: Option<&Family>, is_gated: bool) -> Result<Weights<'a>> {
        self.mlp(ROUTED, family, is_gated).map(Weights::stacked)
    }

    pub fn shared(&self, is_gated: bool) -> Result<Mlp<'static>> {
        self.mlp(SHARED, None, is_gated)
    }

    fn mlp(&self, experts: &str, family: Option<&Family>, is_gated: bool) -> Result<Mlp<'static>> {
        let name = |projection: &str| format!("ffn_{projection}_{experts}");
        let read = |projection: &str| {
            let name = self.layer.join(name(projection));
            let found = self.checkpoint.projection(&name)?;
            if family.is_some_and(|it| it.biased) && found.tensor(Role::Bias).is_none() {
                return Err(self
                    .checkpoint
                    .blame(format_args!("tensor {}.bias is missing", &*name)));
            }
            Ok::<_, Error>(found)
        };
        let mut down = read("down")?;
        // Gemma-4's scales of down are its router's, as they are in safetensors.
        if family.is_some_and(|it| it.frame == Frame::Norms) {
            down = down.without_global_scale();
        }
        let (mlp, used): (_, &[&str]) = if !is_gated {
            (Mlp::ungated(read("up")?, down), &["up", "down"])
        } else if self
            .checkpoint
            .has_projection(&self.layer.join(name("gate_up")))
        {
            let both = read("gate_up")?;
            // llama.cpp has only halves. Ollama's first files of gpt-oss, with an architecture of their own,
            // interleave them.
            if experts == ROUTED && family.is_none_or(|it| it.fused == Fused::Interleaved) {
                require_halves(self.checkpoint, &both)?;
            }
            (Mlp::halves(both, down), &["gate_up", "down"])
        } else {
            (
                Mlp::separate(read("gate")?, read("up")?, down),
                &["gate", "up", "down"],
            )
        };
        let used = Vec::from_iter(used.iter().map(|projection| name(projection)));
        let used = Vec::from_iter(used.iter().map(String::as_str));
        self.checkpoint
            .require_only(&self.layer, &used, &|name| !is_of(name, experts))?;
        Ok(mlp)
    }
}
