//! The prefix of the names of a layer's tensors.

use super::Checkpoint;
use crate::base::Result;
use std::collections::BTreeSet;

/// The start of the names of one layer's tensors, such as `model.layers.3`, or of something within
/// it.
#[derive(Clone, Debug)]
pub struct Prefix(String);

impl Prefix {
    /// Finds what comes before `block` in the tensors of `layer`, whatever the model is wrapped in.
    pub fn find(checkpoint: &Checkpoint, layer: usize, block: &str) -> Result<Self> {
        let own = format!("layers.{layer}");
        let marker = format!("layers.{layer}.{block}.");
        let starts = checkpoint
            .names()
            .filter(|name| name.contains(&marker))
            .filter_map(|name| name.split(&marker).next());
        // Draft heads and vision or audio towers number their layers from zero too.
        let other_stack = |start: &str| {
            ["mtp", "vision", "visual", "audio"]
                .iter()
                .any(|word| start.contains(word))
        };
        let starts: BTreeSet<_> = starts
            .filter(|start| (start.is_empty() || start.ends_with('.')) && !other_stack(start))
            .collect();
        match Vec::from_iter(starts)[..] {
            [start] => Ok(Self(format!("{start}{own}"))),
            [] => Err(checkpoint.blame(format_args!("no tensor is named *{marker}*"))),
            [first, second, ..] => Err(checkpoint.blame(format_args!(
                "layer {layer} is under both `{first}` and `{second}`"
            ))),
        }
    }

    /// This prefix followed by one more name.
    pub fn join(&self, name: impl std::fmt::Display) -> Self {
        Self(format!("{}.{name}", self.0))
    }
}

impl std::ops::Deref for Prefix {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}
