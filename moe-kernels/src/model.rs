//! A released model, before any of its layers is loaded.

use crate::config::{activation, family, hash_layers, rule, shared_width, sparse};
use crate::family::Family;
use crate::{AnyFormat, LayerBuilder};
use moe_core::internal::{CONFIG, limits};
use moe_core::{Activation, Backend, Checkpoint, Error, Result};
use moe_router::Rule;
use std::path::Path;

/// A checkpoint of a known family. Opening it reads no weights.
pub struct Model {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) family: Family,
    pub(crate) activation: Activation,
    pub(crate) rule: Rule,
    pub(crate) shared_width: usize,
    pub(crate) hash_layers: Vec<usize>,
    /// Whether each layer has experts, with any multi-token-prediction layers at the end.
    sparse: Vec<bool>,
    layers: usize,
    experts: usize,
    top_k: usize,
    hidden: usize,
    width: usize,
}

impl Model {
    /// Opens a model's folder, or that of one of its files.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let checkpoint = Checkpoint::open_with(folder.as_ref(), &AnyFormat::new().conventions())?;
        let config = checkpoint.settings();
        let family = family(config)?;
        let layers = config.size(&["num_hidden_layers"], limits::LAYERS)?;
        let experts = config.size(
            &["num_experts", "n_routed_experts", "num_local_experts"],
            limits::EXPERTS,
        )?;
        let top_k = config.size(&["num_experts_per_tok"], experts.min(limits::TOP_K))?;
        let hidden = config.size(&["hidden_size"], limits::WIDTH)?;
        let width = config.size(&[family.width], limits::WIDTH)?;
        Ok(Self {
            activation: activation(config, &family)?,
            rule: rule(config, &family, Rule::new(experts, top_k))?,
            hash_layers: hash_layers(config, &family, layers)?,
            shared_width: shared_width(config, &family, width)?,
            sparse: sparse(config, &family, layers)?,
            checkpoint,
            family,
            layers,
            experts,
            top_k,
            hidden,
            width,
        })
    }

    /// The family's name, such as `deepseek_v3`.
    pub fn family(&self) -> &'static str {
        self.family.types[0]
    }

    /// The number of layers, dense ones included.
    pub fn layer_count(&self) -> usize {
        self.layers
    }

    /// The layers that have experts.
    pub fn moe_layers(&self) -> Vec<usize> {
        (0..self.layers)
            .filter(|&layer| self.sparse[layer])
            .collect()
    }

    /// Routed experts in a layer.
    pub fn expert_count(&self) -> usize {
        self.experts
    }

    /// Experts for each token.
    pub fn top_k(&self) -> usize {
        self.top_k
    }

    /// Values in a token.
    pub fn hidden_size(&self) -> usize {
        self.hidden
    }

    /// The width of a routed expert.
    pub fn expert_width(&self) -> usize {
        self.width
    }

    /// The width of the shared expert, or 0.
    pub fn shared_width(&self) -> usize {
        self.shared_width
    }

    /// The experts' activation.
    pub fn activation(&self) -> Activation {
        self.activation
    }

    /// The experts' activation, and whether they weigh their input, by just the config in `folder`.
    /// It is `None` without a config of a known family.
    #[doc(hidden)]
    pub fn expert_function(folder: &Path) -> Result<Option<(Activation, bool)>> {
        if !folder.join(CONFIG).is_file() {
            return Ok(None);
        }
        let checkpoint = Checkpoint::open_config(folder, &[])?;
        let config = checkpoint.settings();
        let Ok(family) = family(config) else {
            return Ok(None);
        };
        Ok(Some((activation(config, &family)?, family.weight_on_input)))
    }

    /// Whether routing weights multiply the experts' input.
    #[doc(hidden)]
    pub fn weighs_input(&self) -> bool {
        self.family.weight_on_input
    }

    /// The checkpoint's tensors.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// Starts to load a layer, counted from 0.
    pub fn layer(&self, index: usize) -> LayerBuilder<'_> {
        LayerBuilder::new(self, index)
    }

    pub(crate) fn require_experts(&self, layer: usize) -> Result<()> {
        match self.sparse.get(layer) {
            Some(true) => Ok(()),
            Some(false) => Err(self
                .checkpoint
                .blame(format_args!("layer {layer} is dense: it has no experts"))),
            None => Err(self.checkpoint.blame(Error::mismatch(
                "layer",
                format_args!("0 to {}", self.layers - 1),
                layer,
            ))),
        }
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Model")
            .field("family", &self.family())
            .field("checkpoint", &self.checkpoint)
            .finish_non_exhaustive()
    }
}
