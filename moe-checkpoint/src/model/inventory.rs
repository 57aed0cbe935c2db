//! Where a checkpoint keeps each layer's experts, as the names of its tensors show. It needs no
//! family.

use crate::checkpoint::Checkpoint;
use crate::family::{ExpertFunction, LayerReader};
use crate::files::{CONFIG, limits};
use crate::naming::{self, Arrangement, Finder, Naming, Prefixes, RoutedExperts, Stack};
use moe_core::host::Prefix;
use moe_core::{Error, Result, Weights};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// A checkpoint, and where its routed experts are. It serves a host that has its own router, so the
/// model's family need not be known.
pub struct Inventory {
    checkpoint: Checkpoint,
    pub(crate) naming: &'static dyn Naming,
    layers: BTreeMap<(Stack, usize), BTreeSet<Prefixes>>,
}

impl Inventory {
    /// Opens what [`Checkpoint::open`] does.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        Checkpoint::open(folder).map(Self::of)
    }

    pub(crate) fn of(checkpoint: Checkpoint) -> Self {
        let naming = naming::of(&checkpoint);
        let mut layers = BTreeMap::<_, BTreeSet<_>>::new();
        let mut last = String::from(".");
        for name in checkpoint.names() {
            // Names are sorted, so those of one layer's experts come together.
            if !name.starts_with(&last)
                && let Some((layer, prefixes)) = naming.locate(name)
            {
                last = format!("{}.", &*prefixes.experts);
                layers.entry(layer).or_default().insert(prefixes);
            }
        }
        Self {
            checkpoint,
            naming,
            layers,
        }
    }

    /// The settings and tensors.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// What the settings say that a layer's routed experts compute.
    pub fn function(&self, layer: usize) -> Result<ExpertFunction> {
        Ok(match self.naming.reader(&self.checkpoint)? {
            Some(reader) => ExpertFunction::Known {
                activation: reader.activations(layer)?[0],
                weighs_input: reader.family()?.weight_on_input,
            },
            None => self.naming.unknown_function(&self.checkpoint),
        })
    }

    /// [`Self::function`] from just the config in `folder`, if it has one.
    pub fn function_in(folder: &Path, layer: usize) -> Result<Option<ExpertFunction>> {
        let read = || Self::of(Checkpoint::open_config(folder)?).function(layer);
        folder.join(CONFIG).is_file().then(read).transpose()
    }

    /// The routed experts of a layer, each `[hidden, width]` in size, and their number.
    pub fn experts_of_layer(
        &self,
        layer: usize,
        sizes: [usize; 2],
        is_gated: bool,
    ) -> Result<(Weights<'_>, usize)> {
        let checkpoint = &self.checkpoint;
        let (module, family, count) = match self.naming.reader(checkpoint)? {
            Some(reader) => {
                let module = &self
                    .prefixes_among(&reader.sparse_layers()?, layer)?
                    .experts;
                (module, Some(reader.family()?), reader.expert_count(layer)?)
            }
            None => {
                let layers = checkpoint
                    .settings()
                    .count("num_hidden_layers", limits::LAYERS)?;
                let module = &self.prefixes(layer, layers)?.experts;
                (
                    module,
                    None,
                    self.naming.expert_count(checkpoint, module, is_gated)?,
                )
            }
        };
        let experts = RoutedExperts {
            module,
            family,
            is_gated,
            count,
            sizes,
        };
        Ok((self.naming.routed(checkpoint, experts)?, count))
    }

    /// The `count` routed experts under a module of safetensors, where the host knows which module that is.
    pub fn experts_under(
        &self,
        module: &str,
        arrangement: Arrangement,
        count: usize,
        sizes: [usize; 2],
    ) -> Result<Weights<'_>> {
        let checkpoint = &self.checkpoint;
        Finder {
            checkpoint,
            arrangement,
        }
        .routed(&Prefix::new(module), count, sizes)
    }

    /// The reader of the settings. The error for an unknown family lists the known ones.
    pub(crate) fn reader(&self) -> Result<Box<dyn LayerReader + '_>> {
        let unknown = || self.naming.unknown_family(&self.checkpoint);
        self.naming.reader(&self.checkpoint)?.ok_or_else(unknown)
    }

    /// The multi-token-prediction layers with experts, numbered on from the model's own `layers`.
    pub(crate) fn mtp_layers(&self, layers: usize) -> Vec<usize> {
        let indices = self.layers.keys().map(|&(stack, index)| match stack {
            Stack::Main => index,
            Stack::Draft => layers + index,
        });
        Vec::from_iter(BTreeSet::from_iter(indices.filter(|&it| it >= layers)))
    }

    /// As [`Self::prefixes`], given whether each of the model's own layers has experts.
    pub(crate) fn prefixes_among(&self, sparse: &[bool], layer: usize) -> Result<&Prefixes> {
        let layers = sparse.len();
        if sparse.get(layer) == Some(&false) {
            let message = format!("layer {layer} is dense: it has no experts");
            return Err(self.checkpoint.blame(message));
        }
        let later = self.mtp_layers(layers);
        if layer >= layers && !later.contains(&layer) {
            let mut expected = format!("0 to {}", layers - 1);
            if !later.is_empty() {
                expected += &format!(", or {later:?} for multi-token prediction");
            }
            let error = Error::mismatch("layer", expected, layer);
            return Err(self.checkpoint.blame(error));
        }
        self.prefixes(layer, Some(layers))
    }

    /// The modules around a layer's experts. For `layers`, see [`Self::mtp_layers`].
    fn prefixes(&self, layer: usize, layers: Option<usize>) -> Result<&Prefixes> {
        let as_draft = || {
            self.layers
                .get(&(Stack::Draft, layer.checked_sub(layers?)?))
        };
        let found = self.layers.get(&(Stack::Main, layer)).or_else(as_draft);
        let mut found = found.into_iter().flatten();
        match (found.next(), found.next()) {
            (Some(only), None) => Ok(only),
            (Some(first), Some(second)) => Err(self.checkpoint.blame(format_args!(
                "layer {layer} is under both `{}` and `{}`",
                &*first.experts, &*second.experts
            ))),
            (None, _) => {
                let message = format!("no tensor is named like {}", self.naming.pattern(layer));
                Err(self.checkpoint.blame(message))
            }
        }
    }
}
