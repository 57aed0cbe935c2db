//! What each container calls the tensors and the settings of a MoE layer. [`Naming`] is all that differs
//! between safetensors and GGUF, once their headers have been read.

mod gguf;
mod module;
mod safetensors;

pub use module::{MoeModule, Parameter};
pub use safetensors::{Arrangement, Finder, is_of_a_tower};

use crate::checkpoint::Checkpoint;
use crate::family::{ExpertFunction, Family, LayerReader};
use moe_core::backend::Role;
use moe_core::host::Prefix;
use moe_core::{Error, Mlp, Projection, Result, Weights};

/// The modules around one layer's experts.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefixes {
    pub layer: Prefix,
    /// The module that holds the router and the experts. It may be the layer itself.
    pub moe: Prefix,
    /// The module that holds the routed experts. It may be `moe` itself.
    pub experts: Prefix,
}

/// A run of layers that are numbered from zero.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stack {
    Main,
    /// The layers for multi-token prediction.
    Draft,
}

/// The routed experts of one layer, as they are to be looked for.
pub struct RoutedExperts<'p> {
    pub module: &'p Prefix,
    pub family: Option<&'static Family>,
    pub is_gated: bool,
    pub count: usize,
    /// The hidden size and the width.
    pub sizes: [usize; 2],
}

pub trait Naming: Sync {
    /// The reader of the checkpoint's settings, if its family is known.
    fn reader<'a>(&self, checkpoint: &'a Checkpoint) -> Result<Option<Box<dyn LayerReader + 'a>>>;

    /// The error for a checkpoint that has no reader.
    fn unknown_family(&self, checkpoint: &Checkpoint) -> Error;

    /// What the settings of an unknown family say that its experts compute.
    fn unknown_function(&self, checkpoint: &Checkpoint) -> ExpertFunction;

    /// The kind of model, if it clearly has no experts.
    fn dense_kind<'a>(&self, checkpoint: &'a Checkpoint) -> Result<Option<&'a str>>;

    /// The layer of a tensor and the modules around it, if the tensor shows that its layer has experts.
    fn locate(&self, tensor: &str) -> Option<((Stack, usize), Prefixes)>;

    /// A pattern of the names that [`Self::locate`] finds in a layer, for errors.
    fn pattern(&self, layer: usize) -> String;

    /// How many routed experts are under `module`, by their tensors alone.
    fn expert_count(
        &self,
        checkpoint: &Checkpoint,
        module: &Prefix,
        is_gated: bool,
    ) -> Result<usize>;

    fn routed<'a>(&self, checkpoint: &'a Checkpoint, experts: RoutedExperts)
    -> Result<Weights<'a>>;

    fn shared(&self, module: &MoeModule) -> Result<Option<Mlp<'static>>>;

    /// The router's weight, with any bias on the logits.
    fn router(&self, module: &MoeModule) -> Result<Projection<'static>>;

    /// The name of the selection bias within the module.
    fn selection_bias(&self, module: &MoeModule) -> Result<&'static str>;

    /// Whether a selection bias may have this name within its module.
    fn is_selection_bias(&self, name: &str) -> bool;

    /// The name of a parameter within its module.
    fn parameter(&self, parameter: Parameter, family: &Family) -> &'static str;

    /// Whether a name within the experts' module is that of a routed expert's tensor.
    fn is_routed(&self, prefixes: &Prefixes, name: &str) -> bool;

    /// Whether a name within the MoE module is that of one of its own tensors, and of no expert's.
    fn is_around_experts(&self, module: &MoeModule, name: &str) -> bool;

    /// The modules outside the MoE module that may hold its shared expert.
    fn modules_beside(&self, prefixes: &Prefixes) -> Vec<Prefix>;
}

/// This is the one place that tells the containers apart.
pub fn of(checkpoint: &Checkpoint) -> &'static dyn Naming {
    match checkpoint.is_gguf() {
        true => &gguf::Gguf,
        false => &safetensors::Safetensors,
    }
}

/// Where nobody has said, a tensor of gate and up is in halves, as kt-kernel reads it. Only gpt-oss and its kin
/// interleave them, and those have biases.
fn require_halves(checkpoint: &Checkpoint, both: &Projection) -> Result<()> {
    match both.tensor(Role::Bias) {
        None => Ok(()),
        Some(bias) => Err(checkpoint.blame(format_args!(
            "{}: gate and up may be in halves or interleaved, and nothing in the checkpoint tells which",
            bias.name()
        ))),
    }
}
