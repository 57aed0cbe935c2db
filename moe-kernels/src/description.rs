//! What a checkpoint says of its layers, whether in a config or in the keys of GGUF.

use crate::family::{self, Family, LayerFacts};
use crate::gguf;
use moe_core::{Activation, Checkpoint, Result};

/// A checkpoint of a known family or architecture.
#[derive(Clone, Copy)]
pub enum Description<'a> {
    Config(family::Reader<'a>),
    Gguf(gguf::Reader<'a>),
}

impl<'a> Description<'a> {
    /// The error for an unknown model lists the known ones.
    pub fn of(checkpoint: &'a Checkpoint) -> Result<Self> {
        if checkpoint.is_gguf() {
            return gguf::Reader::new(checkpoint).map(Self::Gguf);
        }
        let config = checkpoint.settings();
        Family::of(config).map(|family| Self::Config(family::Reader { config, family }))
    }

    /// `None` for an unknown model.
    pub fn find(checkpoint: &'a Checkpoint) -> Result<Option<Self>> {
        if checkpoint.is_gguf() {
            return Ok(gguf::Reader::new(checkpoint).ok().map(Self::Gguf));
        }
        let config = checkpoint.settings();
        Ok(Family::find(config)?.map(|family| Self::Config(family::Reader { config, family })))
    }

    pub fn family(self) -> Result<&'static Family> {
        match self {
            Self::Config(reader) => Ok(reader.family),
            Self::Gguf(reader) => reader.family(),
        }
    }

    /// Whether each layer has experts.
    pub fn sparse_layers(self) -> Result<Vec<bool>> {
        match self {
            Self::Config(reader) => reader.sparse_layers(),
            Self::Gguf(reader) => reader.sparse_layers(),
        }
    }

    pub fn expert_count(self, layer: usize) -> Result<usize> {
        match self {
            Self::Config(reader) => reader.expert_count(layer),
            Self::Gguf(reader) => reader.expert_count(),
        }
    }

    /// Of the routed experts, and of the shared one.
    pub fn activations(self, layer: usize) -> Result<[Activation; 2]> {
        match self {
            Self::Config(reader) => reader.activations(layer),
            Self::Gguf(reader) => reader.activations(layer),
        }
    }

    pub fn facts(self, layer: usize) -> Result<LayerFacts> {
        match self {
            Self::Config(reader) => reader.facts(layer),
            Self::Gguf(reader) => reader.facts(layer),
        }
    }
}
