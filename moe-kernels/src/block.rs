//! Finds the tensors of one layer's MoE block, under any of the names that checkpoints use.

use crate::family::{Family, LayerFacts, Shared};
use crate::gguf::tensors::{self as gguf, Tensors};
use crate::inventory::Place;
use crate::mlps::{Arrangement, Finder};
use moe_core::internal::Prefix;
use moe_core::{Checkpoint, Mlp, Projection, Result, Tensor, Weights};

/// The router's projection, within the block.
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
/// The shared expert, within the block or beside it.
const SHARED_WITHIN: [&str; 3] = ["shared_experts", "shared_expert", "shared_mlp"];
const SHARED_BESIDE: [&str; 2] = ["shared_mlp", "share_expert"];

pub(crate) struct Block<'a> {
    pub checkpoint: &'a Checkpoint,
    pub family: &'static Family,
    pub facts: LayerFacts,
    pub place: &'a Place,
}

impl<'a> Block<'a> {
    /// The start of the name of every tensor that the layer may need.
    pub fn prefixes(&self) -> Vec<String> {
        let beside = SHARED_BESIDE.map(|name| self.place.layer.join(name));
        let modules = beside.iter().chain([&self.place.block]);
        modules.map(|module| format!("{}.", &**module)).collect()
    }

    /// The block's tensors, if they are in GGUF.
    fn in_gguf(&self) -> Option<Tensors<'a>> {
        let tensors = || Tensors::under(self.checkpoint, &self.place.block);
        self.checkpoint.is_gguf().then(tensors)
    }

    /// What this checkpoint calls something that safetensors have under this name within a block.
    fn own<'n>(&self, name: &'n str) -> &'n str {
        match self.checkpoint.is_gguf() {
            true => gguf::renamed(name),
            false => name,
        }
    }

    /// The tensor of this name within the block.
    pub fn tensor(&self, name: &str) -> Result<Tensor<'static>> {
        self.checkpoint
            .tensor(&self.place.block.join(self.own(name)))
    }

    /// The `count` finite values of a tensor within the block.
    pub fn values(&self, name: &str, count: usize) -> Result<Vec<f32>> {
        self.tensor(name)?.expect_shape(&[count])?.to_finite()
    }

    pub fn contains(&self, name: &str) -> bool {
        self.checkpoint
            .contains(&self.place.block.join(self.own(name)))
    }

    /// The projection of this name within the block.
    pub fn projection(&self, name: &str) -> Result<Projection<'static>> {
        self.checkpoint
            .projection(&self.place.block.join(self.own(name)))
    }

    /// A projection that has no siblings, so that any other tensor under it is refused.
    pub fn lone_projection(&self, name: &str) -> Result<Projection<'static>> {
        let name = self.own(name);
        let start = format!("{name}.");
        let is_beside = |other: &str| !other.starts_with(&start);
        self.checkpoint
            .require_only(&self.place.block, &[name], &is_beside)?;
        self.projection(name)
    }

    /// The router's weight, with any bias on the logits.
    pub fn router(&self) -> Result<Projection<'static>> {
        if let Some(tensors) = self.in_gguf() {
            return tensors.router(self.family);
        }
        let block = &self.place.block;
        let is_there = |name: &&str| self.checkpoint.has_projection(&block.join(name));
        let name = match Vec::from_iter(ROUTERS.into_iter().filter(is_there))[..] {
            [name] => name,
            [] => {
                let names = ROUTERS.map(|name| format!(".{name}.weight")).join(" or ");
                let message = format!("tensor {}{names} is missing", &**block);
                return Err(self.checkpoint.blame(message));
            }
            [first, second, ..] => {
                let [first, second] = [first, second].map(|name| block.join(name));
                let message = format!("expected one of {} and {}, found both", &*first, &*second);
                return Err(self.checkpoint.blame(message));
            }
        };
        let weight = self.projection(name)?;
        Ok(match self.family.biased {
            true => weight.bias(self.tensor("router.bias")?),
            // DeepSeek-V4's selection bias has the name that one on the logits would have.
            false => weight.without_bias(),
        })
    }

    pub fn selection_bias(&self) -> Result<Vec<f32>> {
        let block = &self.place.block;
        let tensor = match self.checkpoint.one_of(block, &SELECTION_BIASES)? {
            Some((_, tensor)) => tensor,
            None if self.checkpoint.is_gguf() => self.tensor(gguf::SELECTION_BIAS)?,
            None if self.contains("gate.bias") => self.tensor("gate.bias")?,
            None => {
                let names = SELECTION_BIASES.join(" or ");
                let message = format!("tensor {}{names} or .gate.bias is missing", &**block);
                return Err(self.checkpoint.blame(message));
            }
        };
        tensor.expect_shape(&[self.facts.experts])?.to_finite()
    }

    fn finder(&self) -> Finder<'a> {
        Finder {
            checkpoint: self.checkpoint,
            arrangement: Arrangement::of(self.family, self.facts.activations[0].is_gated()),
        }
    }

    pub fn routed(&self) -> Result<Weights<'a>> {
        let facts = &self.facts;
        if let Some(tensors) = self.in_gguf() {
            return tensors.routed(Some(self.family), facts.activations[0].is_gated());
        }
        let sizes = [facts.latent.unwrap_or(facts.hidden), facts.width];
        self.finder()
            .routed(&self.place.experts, facts.experts, sizes)
    }

    pub fn shared(&self) -> Result<Option<Mlp<'static>>> {
        if let Some(tensors) = self.in_gguf() {
            let shared = || tensors.shared(self.facts.activations[1].is_gated());
            return (self.facts.shared_width > 0).then(shared).transpose();
        }
        let finder = self.finder();
        let within = SHARED_WITHIN.map(|name| self.place.block.join(name));
        let beside = SHARED_BESIDE.map(|name| self.place.layer.join(name));
        let found = within.iter().chain(&beside).find(|it| finder.has_mlp(it));
        let usual: &Prefix = match self.family.shared {
            Shared::Count(_) => &within[0],
            _ => &within[1],
        };
        match (self.facts.shared_width, found) {
            (0, None) => Ok(None),
            (0, Some(module)) => Err(self.checkpoint.blame(format_args!(
                "the config gives no shared expert, but {} is there",
                &**module
            ))),
            (_, found) => finder.single(found.unwrap_or(usual), usual).map(Some),
        }
    }
}
