//! Routed experts alone, for a host that has its own router. Their family need not be known.

use crate::description::Description;
use crate::family::named_activation;
use crate::gguf::tensors::Tensors;
use crate::inventory::Inventory;
use crate::mlps::{Arrangement, Finder};
use moe_core::backend::Settings;
use moe_core::internal::{CONFIG, Prefix, limits};
use moe_core::{Activation, Checkpoint, Result, Weights};
use std::path::Path;

/// The keys under which a config of an unknown family may name its activation.
const ACTIVATION_KEYS: [&str; 3] = ["hidden_act", "hidden_activation", "mlp_hidden_act"];

/// What a config says that a layer's routed experts compute.
#[derive(Clone)]
pub enum ExpertFunction {
    /// That of a known family.
    Known {
        /// Between the first products and the second.
        activation: Activation,
        /// Whether routing weights multiply the experts' input.
        weighs_input: bool,
    },
    /// The activation that a config of an unknown family names, or why that cannot be used.
    Named(Result<Activation>),
    /// Nothing. The error says what is missing.
    Unstated(moe_core::Error),
}

impl ExpertFunction {
    /// Reads a checkpoint's config.
    pub fn of(checkpoint: &Checkpoint, layer: usize) -> Result<Self> {
        if let Some(description) = Description::find(checkpoint)? {
            return Ok(Self::Known {
                activation: description.activations(layer)?[0],
                weighs_input: description.family()?.weight_on_input,
            });
        }
        // GGUF has no key for the activation.
        if let (true, Err(unknown)) = (checkpoint.is_gguf(), Description::of(checkpoint)) {
            return Ok(Self::Unstated(unknown));
        }
        let config = checkpoint.settings();
        Ok(
            match ACTIVATION_KEYS.iter().find(|key| config.get(key).is_some()) {
                Some(key) => Self::Named(without_parameters(config, key)),
                None => {
                    let expected = "an activation or swiglu arguments, as the family is not known";
                    Self::Unstated(config.unexpected(ACTIVATION_KEYS[0], expected))
                }
            },
        )
    }

    /// Reads just the config in `folder`, if it has one.
    pub fn in_folder(folder: &Path, layer: usize) -> Result<Option<Self>> {
        if !folder.join(CONFIG).is_file() {
            return Ok(None);
        }
        Self::of(&Checkpoint::open_config(folder, &[])?, layer).map(Some)
    }
}

/// The activation under `key`. Families that call theirs `silu` beside a limit mean at least three
/// different functions by that.
fn without_parameters(config: Settings, key: &str) -> Result<Activation> {
    let activation = named_activation(config, key, "")?;
    let is_set = |key: &&str| {
        config
            .get(key)
            .is_some_and(|value| value.as_f64() != Some(0.0))
    };
    let limits = ["swiglu_limit", "swiglu_limits", "swiglu_alpha"];
    match limits.into_iter().find(is_set) {
        Some(key) if activation == Activation::Silu => {
            let expected = "swiglu arguments that say how it applies, as the family is not known";
            Err(config.unexpected(key, expected))
        }
        _ => Ok(activation),
    }
}

impl Inventory {
    /// The routed experts of a layer, each `[hidden, width]` in size, and their number.
    pub fn experts_of_layer(
        &self,
        layer: usize,
        sizes: [usize; 2],
        is_gated: bool,
    ) -> Result<(Weights<'_>, usize)> {
        let checkpoint = self.checkpoint();
        let config = checkpoint.settings();
        let Some(description) = Description::find(checkpoint)? else {
            if checkpoint.is_gguf() {
                let tensors = Tensors::under(checkpoint, &self.place(layer, None)?.experts);
                return Ok((tensors.routed(None, is_gated)?, tensors.expert_count()?));
            }
            let layers = config.count("num_hidden_layers", limits::LAYERS)?;
            let module = &self.place(layer, layers)?.experts;
            let finder = Finder {
                checkpoint,
                arrangement: Arrangement {
                    is_gated,
                    ..Arrangement::default()
                },
            };
            let count = finder.count(module)?;
            return Ok((finder.routed(module, count, sizes)?, count));
        };
        let family = description.family()?;
        let module = &self.place_in(&description.sparse_layers()?, layer)?.experts;
        let count = description.expert_count(layer)?;
        if checkpoint.is_gguf() {
            return Ok((
                Tensors::under(checkpoint, module).routed(Some(family), is_gated)?,
                count,
            ));
        }
        let arrangement = Arrangement::of(family, is_gated);
        Ok((
            self.experts_under(module, arrangement, count, sizes)?,
            count,
        ))
    }

    /// The `count` routed experts under a module, where the host knows which that is.
    pub fn experts_under(
        &self,
        module: &str,
        arrangement: Arrangement,
        count: usize,
        sizes: [usize; 2],
    ) -> Result<Weights<'_>> {
        let finder = Finder {
            checkpoint: self.checkpoint(),
            arrangement,
        };
        finder.routed(&Prefix::new(module), count, sizes)
    }
}
