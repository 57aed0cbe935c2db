//! The experts' tensors of one layer in GGUF, and the sizes that their shapes give.

use crate::checkpoint::Checkpoint;
use crate::family::{Family, Fused, Wrapper};
use crate::files::limits;
use crate::naming::require_halves;
use moe_core::backend::Role;
use moe_core::host::{Prefix, within};
use moe_core::{Error, Mlp, Result};

pub const ROUTER: &str = "ffn_gate_inp.weight";
/// Some converters leave the suffix out.
pub const SELECTION_BIASES: [&str; 2] = ["exp_probs_b.bias", "exp_probs_b"];
pub const SHARED_GATE: &str = "ffn_gate_inp_shexp.weight";
pub const DOWN_SCALES: &str = "ffn_down_exps.scale";
/// The ends of the names of the routed experts' projections, and of the shared one's.
pub const ROUTED: &str = "exps";
pub const SHARED: &str = "shexp";

/// Whether a name within a layer is that of a tensor of these experts.
pub fn is_of(name: &str, experts: &str) -> bool {
    let module = name.split('.').next().unwrap_or(name);
    module.rsplit('_').next() == Some(experts) && name != SHARED_GATE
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

    fn has_any(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        let start = format!("{}.", &*self.layer);
        let mut names = self.checkpoint.names_under(&start);
        names.any(|name| is_wanted(&name[start.len()..]))
    }

    pub fn has_experts(&self) -> bool {
        self.has_any(|name| name == ROUTER || is_of(name, ROUTED))
    }

    /// A dimension of a weight, counted from its last.
    fn size(&self, name: &str, from_last: usize) -> Result<usize> {
        let tensor = self.checkpoint.tensor(&self.layer.join(name))?;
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

    /// The width of a routed expert.
    pub fn width(&self) -> Result<usize> {
        self.size("ffn_down_exps.weight", 0)
    }

    /// The width of the shared expert, or 0. If the keys state such an expert, it must be there.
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

    /// `experts` is [`ROUTED`] or [`SHARED`]. `family` is `None` if the architecture is not known.
    pub fn mlp(
        &self,
        experts: &str,
        family: Option<&Family>,
        is_gated: bool,
    ) -> Result<Mlp<'static>> {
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
        if family.is_some_and(|it| it.wrapper == Wrapper::Norms) {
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
