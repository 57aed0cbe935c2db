//! The tensors of one layer's MoE module, by what they are for.

use super::{Naming, Prefixes, RoutedExperts};
use crate::checkpoint::Checkpoint;
use crate::family::{Family, LayerSettings};
use moe_core::backend::Role;
use moe_core::{Config, Mlp, Projection, Result, Tensor, Weights};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;

/// What some families have in a MoE module, beside the router's weight and the experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Parameter {
    /// A factor for each input of the router, as in Gemma-4.
    RouterInputScales,
    /// A factor for each expert's routing weight.
    ExpertScales,
    /// DeepSeek's selection bias for the tokens of images.
    ImageBias,
    /// The experts of each token id.
    HashTable,
    /// The projection whose sigmoid weighs the shared expert.
    SharedGate,
    /// The weights of an RMS norm before the experts.
    InputNorm,
    /// The projection down to the latent size.
    LatentDown,
    /// The weights of an RMS norm of the experts' sum, in the latent size.
    LatentNorm,
    /// The projection back up to the hidden size.
    LatentUp,
}

/// The router and the experts of one layer, in a checkpoint of a known family.
/// [`Description::module`](crate::Description::module) gives one.
pub struct MoeModule<'a> {
    pub(crate) checkpoint: &'a Checkpoint,
    pub(crate) naming: &'static dyn Naming,
    pub(crate) family: &'static Family,
    pub(crate) layer: usize,
    pub(crate) settings: LayerSettings,
    pub(crate) prefixes: &'a Prefixes,
    /// The names within the module of the tensors that have been given out, apart from the experts'.
    pub(crate) used: RefCell<BTreeSet<String>>,
}

impl<'a> MoeModule<'a> {
    /// The layer's sizes and function.
    pub fn settings(&self) -> &LayerSettings {
        &self.settings
    }

    /// Whether routing weights multiply the experts' input rather than their output.
    pub fn weighs_input(&self) -> bool {
        self.family.weight_on_input
    }

    /// The config of the layer's experts, with default options.
    pub fn config(&self) -> Config {
        let shape = self.settings.shape();
        Config::new(shape.experts, shape.top_k, shape.hidden, shape.width)
            .activation(self.settings.activations[0])
            .shared_activation(self.settings.activations[1])
            .weight_on_input(self.weighs_input())
            .layer(self.layer)
    }

    /// The weights of the routed experts.
    pub fn routed(&self) -> Result<Weights<'a>> {
        let shape = self.settings.shape();
        let experts = RoutedExperts {
            module: &self.prefixes.experts,
            family: Some(self.family),
            is_gated: shape.is_gated,
            count: shape.experts,
            sizes: [shape.hidden, shape.width],
        };
        self.naming.routed(self.checkpoint, experts)
    }

    /// The weights of the shared expert, if there is one.
    pub fn shared(&self) -> Result<Option<Mlp<'static>>> {
        self.naming.shared(self)
    }

    /// The router's weight, with any bias on the logits.
    pub fn router(&self) -> Result<Projection<'static>> {
        self.naming.router(self)
    }

    /// What is added to each expert's score for choosing.
    pub fn selection_bias(&self) -> Result<Vec<f32>> {
        let bias = self.use_tensor(self.naming.selection_bias(self)?)?;
        bias.expect_shape(&[self.settings.experts])?.to_finite()
    }

    /// Whether the tensor of a parameter is there.
    pub fn contains(&self, parameter: Parameter) -> bool {
        self.has_tensor(self.naming.parameter(parameter, self.family))
    }

    /// The tensor of a parameter.
    pub fn tensor(&self, parameter: Parameter) -> Result<Tensor<'static>> {
        self.use_tensor(self.naming.parameter(parameter, self.family))
    }

    /// The `count` finite values of a parameter.
    pub fn values(&self, parameter: Parameter, count: usize) -> Result<Vec<f32>> {
        self.tensor(parameter)?.expect_shape(&[count])?.to_finite()
    }

    /// A parameter that is a projection, in any format.
    pub fn projection(&self, parameter: Parameter) -> Result<Projection<'static>> {
        let name = self.naming.parameter(parameter, self.family);
        self.use_projection(name, parameter != Parameter::SharedGate)
    }

    /// The files that hold the layer, relative to the model's folder.
    pub fn files(&self) -> BTreeSet<&'a Path> {
        let checkpoint = self.checkpoint;
        let mut files = BTreeSet::new();
        let beside = self.naming.modules_beside(self.prefixes);
        for module in beside.iter().chain([&self.prefixes.moe]) {
            let start = format!("{}.", &**module);
            files.extend(
                checkpoint
                    .names_under(&start)
                    .filter_map(|name| checkpoint.file_of(name)),
            );
        }
        files
    }

    /// Refuses the layer if its module has a tensor that has not been given out, since that could change the
    /// result. The experts' tensors are checked as each expert is found.
    pub fn require_all_used(&self) -> Result<()> {
        let start = format!("{}.", &*self.prefixes.moe);
        for name in self.checkpoint.names_under(&start) {
            let within = &name[start.len()..];
            if !self.used.borrow().contains(within)
                && self.naming.is_around_experts(self, within)
                && !self.is_idle(within)?
            {
                return Err(self.checkpoint.not_understood(name));
            }
        }
        Ok(())
    }

    /// Whether a tensor that has not been given out cannot change the result.
    fn is_idle(&self, name: &str) -> Result<bool> {
        let is_selection_bias = self.naming.is_selection_bias(name);
        // A selection bias only chooses the experts, which in these layers a table does.
        if is_selection_bias && self.settings.router.routes_by_token_id {
            return Ok(true);
        } else if !is_selection_bias && !name.ends_with("bias") {
            return Ok(false);
        }
        // Training code keeps a bias of zeros where the config turns it off.
        let bias = self.checkpoint.tensor(&self.prefixes.moe.join(name))?;
        Ok(bias.dtype().is_float() && bias.to_finite()?.iter().all(|&value| value == 0.0))
    }

    pub(super) fn has_tensor(&self, name: &str) -> bool {
        self.checkpoint.contains(&self.prefixes.moe.join(name))
    }

    pub(super) fn use_tensor(&self, name: &str) -> Result<Tensor<'static>> {
        self.used.borrow_mut().insert(name.into());
        self.checkpoint.tensor(&self.prefixes.moe.join(name))
    }

    /// Without `has_bias`, any bias is left out and stays unused.
    pub(super) fn use_projection(&self, name: &str, has_bias: bool) -> Result<Projection<'static>> {
        let suffixes = self.checkpoint.suffixes().iter();
        let suffixes = suffixes.filter(|(_, role)| has_bias || *role != Role::Bias);
        let names = suffixes.map(|(suffix, _)| format!("{name}{suffix}"));
        self.used.borrow_mut().extend(names);
        let projection = self.checkpoint.projection(&self.prefixes.moe.join(name))?;
        Ok(if has_bias {
            projection
        } else {
            projection.without_bias()
        })
    }
}
