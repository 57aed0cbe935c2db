//! Finds the tensors of one layer's MoE block, under any of the names that checkpoints use.

use crate::family::{Family, LayerFacts, Shared};
use crate::gguf::tensors::{self as gguf, Tensors};
use crate::inventory::Place;
use crate::mlps::{Arrangement, Finder, OF_THE_ROUTER};
use moe_core::backend::Role;
use moe_core::internal::Prefix;
use moe_core::{Checkpoint, Mlp, Projection, Result, Tensor, Weights};
use std::cell::RefCell;
use std::collections::BTreeSet;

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
    /// The names within the block of the tensors that have been given out, apart from the experts'.
    pub used: RefCell<BTreeSet<String>>,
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
        let name = self.own(name);
        self.used.borrow_mut().insert(name.into());
        self.checkpoint.tensor(&self.place.block.join(name))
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
        self.use_projection(name, true)
    }

    /// The same where a bias has no part, so that any is still unused.
    pub fn unbiased_projection(&self, name: &str) -> Result<Projection<'static>> {
        Ok(self.use_projection(name, false)?.without_bias())
    }

    fn use_projection(&self, name: &str, with_bias: bool) -> Result<Projection<'static>> {
        let name = self.own(name);
        let suffixes = self
            .checkpoint
            .suffixes()
            .iter()
            .filter(|(_, role)| with_bias || *role != Role::Bias);
        self.used
            .borrow_mut()
            .extend(suffixes.map(|(suffix, _)| format!("{name}{suffix}")));
        self.checkpoint.projection(&self.place.block.join(name))
    }

    /// The router's weight, with any bias on the logits.
    pub fn router(&self) -> Result<Projection<'static>> {
        if let Some(tensors) = self.in_gguf() {
            let bias = self.family.biased || tensors.contains(gguf::ROUTER_BIAS);
            let weight = Projection::new(self.tensor(gguf::ROUTER)?);
            return Ok(if bias {
                weight.bias(self.tensor(gguf::ROUTER_BIAS)?)
            } else {
                weight
            });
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
        // DeepSeek-V4's selection bias has the name that one on the logits would have.
        let weight = self.unbiased_projection(name)?;
        Ok(match self.family.biased {
            true => weight.bias(self.tensor("router.bias")?),
            false => weight,
        })
    }

    pub fn selection_bias(&self) -> Result<Vec<f32>> {
        let block = &self.place.block;
        let tensor = match self.checkpoint.one_of(block, &SELECTION_BIASES)? {
            Some((suffix, _)) => self.tensor(&suffix[1..])?,
            None if let Some(tensors) = self.in_gguf() => self.tensor(
                tensors
                    .selection_bias_name()
                    .unwrap_or(gguf::SELECTION_BIASES[0]),
            )?,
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

    fn shared_module(&self) -> Option<Prefix> {
        let within = SHARED_WITHIN.map(|name| self.place.block.join(name));
        let beside = SHARED_BESIDE.map(|name| self.place.layer.join(name));
        let finder = self.finder();
        within
            .into_iter()
            .chain(beside)
            .find(|it| finder.has_mlp(it))
    }

    /// Refuses the layer if its block has a tensor that has not been given out, since that could change the
    /// result. Those of the experts are checked as each expert is found.
    pub fn require_all_used(&self) -> Result<()> {
        let start = format!("{}.", &*self.place.block);
        let shared = self.shared_module().map(|module| format!("{}.", &*module));
        let used = self.used.borrow();
        for name in self.checkpoint.names_under(&start) {
            let within = &name[start.len()..];
            let is_shared = shared
                .as_ref()
                .is_some_and(|shared| name.starts_with(shared));
            if self.is_around_experts(name, within)
                && !is_shared
                && !used.contains(within)
                && !self.is_idle(within)?
            {
                return Err(self.checkpoint.not_understood(name));
            }
        }
        Ok(())
    }

    /// Whether a tensor under the block's prefix belongs to the block, but not to its routed experts.
    fn is_around_experts(&self, name: &str, within: &str) -> bool {
        let Place {
            layer,
            block,
            experts,
        } = self.place;
        if self.checkpoint.is_gguf() {
            return gguf::is_around_experts(within);
        }
        match name.strip_prefix(&format!("{}.", &**experts)) {
            // These experts are stacked right in the block.
            Some(_) if experts == block => !self.finder().is_of_stacked(block, within),
            Some(rest) => rest == OF_THE_ROUTER,
            // Gemma-4 has its router and experts right in the layer, beside attention.
            None => block != layer || within.starts_with("router."),
        }
    }

    /// Whether a tensor that has not been given out cannot change the result.
    fn is_idle(&self, within: &str) -> Result<bool> {
        if !(within.ends_with("bias") || gguf::SELECTION_BIASES.contains(&within)) {
            return Ok(false);
        }
        // A selection bias only chooses the experts, which in these layers a table does.
        let chooses = SELECTION_BIASES.iter().any(|suffix| suffix[1..] == *within)
            || gguf::SELECTION_BIASES.contains(&within)
            || within == "gate.bias";
        if chooses && self.facts.routes_by_token_id {
            return Ok(true);
        }
        // Training code keeps a bias of zeros where the config turns it off.
        let bias = self.checkpoint.tensor(&self.place.block.join(within))?;
        Ok(bias.dtype().is_float() && bias.to_finite()?.iter().all(|&value| value == 0.0))
    }

    pub fn shared(&self) -> Result<Option<Mlp<'static>>> {
        if let Some(tensors) = self.in_gguf() {
            let shared = || tensors.shared(self.facts.activations[1].is_gated());
            return (self.facts.shared_width > 0).then(shared).transpose();
        }
        let finder = self.finder();
        let within = SHARED_WITHIN.map(|name| self.place.block.join(name));
        let found = self.shared_module();
        let usual: &Prefix = match self.family.shared {
            Shared::Count(_) => &within[0],
            _ => &within[1],
        };
        match (self.facts.shared_width, found) {
            (0, None) => Ok(None),
            (0, Some(module)) => Err(self.checkpoint.blame(format_args!(
                "the config gives no shared expert, but {} is there",
                &*module
            ))),
            (_, found) => finder
                .single(found.as_ref().unwrap_or(usual), usual)
                .map(Some),
        }
    }
}
