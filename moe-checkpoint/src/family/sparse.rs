//! Which layers of a model have experts.

use super::{ConfigReader, Sparse};
use crate::files::limits::LAYERS;
use moe_core::{Error, Result};

impl<'a> ConfigReader<'a> {
    /// Without any multi-token-prediction layers.
    pub fn layer_count(self) -> Result<usize> {
        match self.family.sparse {
            Sparse::Pattern => Ok(self.pattern()?.len()),
            _ => self.config.size(&["num_hidden_layers"], LAYERS),
        }
    }

    pub(super) fn layer_type(self, layer: usize) -> Option<&'a str> {
        self.config.get("mlp_layer_types")?.get(layer)?.as_str()
    }

    /// Whether each layer has experts.
    pub(super) fn read_sparse_layers(self) -> Result<Vec<bool>> {
        let layers = self.layer_count()?;
        let mut sparse = match self.listed()? {
            Some(listed) => (0..layers).map(|layer| listed.contains(&layer)).collect(),
            None => self.by_rule(layers)?,
        };
        for (layer, is_sparse) in sparse.iter_mut().enumerate() {
            *is_sparse = self
                .layer_type(layer)
                .map_or(*is_sparse, |it| it != "dense");
        }
        Ok(sparse)
    }

    /// The layers with experts, if the config lists them in any of its ways.
    fn listed(self) -> Result<Option<Vec<usize>>> {
        let config = self.config;
        if let Some(text) = config.get("moe_layers_enum").and_then(|it| it.as_str()) {
            let items = text.split(',').map(str::trim).filter(|it| !it.is_empty());
            let layers: Result<_, _> = items.take(LAYERS).map(str::parse).collect();
            let expected = "numbers with commas between them";
            return Ok(Some(
                layers.map_err(|_| config.unexpected("moe_layers_enum", expected))?,
            ));
        }
        if config.get("moe_layer_freq").is_some_and(|it| it.is_array()) {
            let flags = config.counts("moe_layer_freq", 1)?.unwrap_or_default();
            let layers = 0..flags.len().min(LAYERS);
            return Ok(Some(layers.filter(|&layer| flags[layer] == 1).collect()));
        }
        let listed = config.counts("moe_layers", LAYERS)?;
        Ok(listed.or(config.counts("moe_layers_enum", LAYERS)?))
    }

    fn by_rule(self, layers: usize) -> Result<Vec<bool>> {
        let count = |key, default| Ok::<_, Error>(self.count(key, LAYERS)?.unwrap_or(default));
        // A layer within the range has experts if its index plus the phase is a multiple of the period.
        let (range, period, phase) = match self.family.sparse {
            Sparse::All => (0..layers, 1, 0),
            Sparse::After(default) => {
                let first = count("first_k_dense_replace", default)?;
                (first..layers, count("moe_layer_freq", 1)?, 0)
            }
            Sparse::Every(key) => (0..layers, count(key, 1)?, 1),
            Sparse::EveryBetween(key) => {
                let last = match self.number("moe_layer_end_index")? {
                    Some(-1.0) => layers,
                    _ => count("moe_layer_end_index", layers)?,
                };
                (
                    count("moe_layer_start_index", 1)?..last + 1,
                    count(key, 1)?,
                    1,
                )
            }
            Sparse::Periodic => {
                let period = count("expert_layer_period", 2)?;
                let offset = count("expert_layer_offset", 1)?;
                (0..layers, period, period.saturating_sub(offset))
            }
            Sparse::Pattern => return self.pattern(),
        };
        let dense = self
            .config
            .counts("mlp_only_layers", LAYERS)?
            .unwrap_or_default();
        let is_sparse = |layer: usize| {
            let is_due = range.contains(&layer) && (layer + phase).is_multiple_of(period);
            is_due && !dense.contains(&layer)
        };
        Ok((0..layers).map(is_sparse).collect())
    }

    /// Nemotron-H has a word for each layer, or in older configs a letter.
    fn pattern(self) -> Result<Vec<bool>> {
        const LETTERS: &str = "hybrid_override_pattern";
        let config = self.config;
        let words = config
            .get("layers_block_type")
            .or(config.get("layer_types"));
        let sparse: Vec<bool> = match words.and_then(|words| words.as_array()) {
            Some(words) => words.iter().map(|word| word == "moe").collect(),
            None => {
                let letters = config.text(LETTERS)?.unwrap_or_default().chars();
                letters.map(|letter| letter == 'E').collect()
            }
        };
        if !(1..=LAYERS).contains(&sparse.len()) {
            let expected = format!("1 to {LAYERS} layers, here or in layers_block_type");
            return Err(config.unexpected(LETTERS, expected));
        }
        Ok(sparse)
    }
}
