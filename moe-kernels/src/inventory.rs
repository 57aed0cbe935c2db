//! Where a checkpoint keeps each layer's experts, as the names of its tensors show. It needs no
//! family.

use crate::AnyFormat;
use crate::gguf::tensors as gguf;
use moe_core::internal::Prefix;
use moe_core::{Backend, Checkpoint, Error, Result};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// Stacks with one of these in their name are not the language model's, and number their layers
/// from zero too.
const TOWERS: [&str; 4] = ["vision", "visual", "audio", "talker"];

/// The modules around one layer's experts.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub layer: Prefix,
    /// What holds the router and the experts. It may be the layer itself.
    pub block: Prefix,
    /// What holds the routed experts. It may be the block itself.
    pub experts: Prefix,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stack {
    Main,
    /// Multi-token-prediction layers that are numbered from zero.
    Draft,
}

/// A checkpoint with the places of its experts.
pub struct Inventory {
    checkpoint: Checkpoint,
    places: BTreeMap<(Stack, usize), BTreeSet<Place>>,
}

impl Inventory {
    /// Opens what [`Checkpoint::open`] does.
    pub fn open(folder: &Path) -> Result<Self> {
        Checkpoint::open_with(folder, &AnyFormat::new().conventions()).map(Self::of)
    }

    pub(crate) fn of(checkpoint: Checkpoint) -> Self {
        let mut places = BTreeMap::<_, BTreeSet<_>>::new();
        let place_of = if checkpoint.is_gguf() {
            place_in_gguf
        } else {
            place_of
        };
        let mut last = String::from(".");
        for name in checkpoint.names() {
            // Names are sorted, so those of one layer's experts come together.
            if !name.starts_with(&last)
                && let Some((key, place)) = place_of(name)
            {
                last = format!("{}.", &*place.experts);
                places.entry(key).or_default().insert(place);
            }
        }
        Self { checkpoint, places }
    }

    /// The tensors.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// The multi-token-prediction layers with experts, numbered on from the model's own `layers`.
    pub(crate) fn mtp_layers(&self, layers: usize) -> Vec<usize> {
        let indices = self.places.keys().map(|&(stack, index)| match stack {
            Stack::Main => index,
            Stack::Draft => layers + index,
        });
        Vec::from_iter(BTreeSet::from_iter(indices.filter(|&it| it >= layers)))
    }

    /// As [`Self::place`], given whether each of the model's own layers has experts.
    pub(crate) fn place_in(&self, sparse: &[bool], layer: usize) -> Result<&Place> {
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
        self.place(layer, Some(layers))
    }

    /// The place of a layer's experts. See [`Self::mtp_layers`].
    pub(crate) fn place(&self, layer: usize, layers: Option<usize>) -> Result<&Place> {
        let as_draft = || {
            self.places
                .get(&(Stack::Draft, layer.checked_sub(layers?)?))
        };
        let found = self.places.get(&(Stack::Main, layer)).or_else(as_draft);
        let mut found = found.into_iter().flatten();
        match (found.next(), found.next()) {
            (Some(place), None) => Ok(place),
            (Some(first), Some(second)) => Err(self.checkpoint.blame(format_args!(
                "layer {layer} is under both `{}` and `{}`",
                &*first.experts, &*second.experts
            ))),
            (None, _) if self.checkpoint.is_gguf() => {
                let message = format!("no tensor is named like blk.{layer}.ffn_*_exps.*");
                Err(self.checkpoint.blame(message))
            }
            (None, _) => {
                let message = format!("no tensor is named like *layers.{layer}.*experts.*");
                Err(self.checkpoint.blame(message))
            }
        }
    }
}

/// Whether a tensor is in a stack beside the language model's.
pub(crate) fn is_of_a_tower(name: &str) -> bool {
    TOWERS.iter().any(|tower| name.contains(tower))
}

/// As [`place_of`]. GGUF has no modules within a layer.
fn place_in_gguf(name: &str) -> Option<((Stack, usize), Place)> {
    let index = gguf::layer_of(name)?;
    let layer = gguf::prefix(index);
    let place = Place {
        block: layer.clone(),
        experts: layer.clone(),
        layer,
    };
    Some(((Stack::Main, index), place))
}

/// The layer and place of a tensor, if it is one of the routed experts'.
fn place_of(name: &str) -> Option<((Stack, usize), Place)> {
    let words: Vec<&str> = name.split('.').collect();
    let number = |(at, word): (usize, &&str)| Some((at, usize::from(word.parse::<u16>().ok()?)));
    let (at, index) = words.iter().enumerate().find_map(number)?;
    if words[..at].iter().any(|word| is_of_a_tower(word)) {
        return None;
    }
    let within = &words[at + 1..];
    // How many words within the layer name the block, and the experts.
    let (block, experts) = match within {
        _ if let Some(block) = within.iter().position(|&word| word == "experts") => {
            (block, block + 1)
        }
        // Granite and Step stack their experts right in the block.
        ["shared_mlp", ..] => return None,
        [_, "input_linear" | "output_linear", ..] => (1, 1),
        ["moe", "gate_proj" | "up_proj" | "down_proj", ..] => (1, 1),
        _ => return None,
    };
    let prefix = |count: usize| Prefix::new(&words[..at + 1 + count].join("."));
    let place = Place {
        layer: prefix(block.saturating_sub(1)),
        block: prefix(block),
        experts: prefix(experts),
    };
    let stack = if words[..at].iter().any(|word| word.contains("mtp")) {
        Stack::Draft
    } else {
        Stack::Main
    };
    Some(((stack, index), place))
}
