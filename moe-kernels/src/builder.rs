//! Loading one layer of a model, in the stages of `moe-core`.

use crate::block::Block;
use crate::routing::{Routing, logits_layer};
use crate::{AnyFormat, Layer, Model, Quantize};
use moe_core::internal::reserve;
use moe_core::{Checked, Config, Error, Options, Result, Tensor};
use std::collections::BTreeSet;
use std::path::Path;

/// The choices for loading a layer. [`Model::layer`] makes one.
#[derive(Clone, Debug)]
pub struct LayerBuilder<'a> {
    model: &'a Model,
    index: usize,
    config: Config,
    backend: AnyFormat,
    ids: usize,
    shared: bool,
}

impl<'a> LayerBuilder<'a> {
    pub(crate) fn new(model: &'a Model, index: usize) -> Self {
        let config = Config::new(
            model.expert_count(),
            model.top_k(),
            model.hidden_size(),
            model.expert_width(),
        );
        let config = config
            .activation(model.activation)
            .weight_on_input(model.family.weight_on_input)
            .layer(index);
        Self {
            model,
            index,
            config,
            backend: AnyFormat::new(),
            ids: model.expert_count(),
            shared: true,
        }
    }

    /// Sets how the layer is loaded and run.
    pub fn options(self, options: Options) -> Self {
        Self {
            config: self.config.options(options),
            ..self
        }
    }

    /// See [`AnyFormat::quantize`].
    pub fn quantize(self, quantize: impl Into<Option<Quantize>>) -> Self {
        Self {
            backend: self.backend.quantize(quantize),
            ..self
        }
    }

    /// See [`Config::expert_map`]. For a whole layer it must have an entry for each of the router's
    /// experts.
    pub fn expert_map(self, map: &[Option<usize>]) -> Self {
        Self {
            config: self.config.expert_map(map.iter().copied()),
            ids: map.len(),
            ..self
        }
    }

    /// Leaves the shared expert out, as all ranks but one do when a layer is spread over several.
    pub fn without_shared(self) -> Self {
        Self {
            shared: false,
            ..self
        }
    }

    /// Replaces the config that the model's own gave.
    #[doc(hidden)]
    pub fn configure(self, config: Config) -> Self {
        Self { config, ..self }
    }

    /// Checks the routed experts alone, for an engine that has its own router and shared expert.
    pub fn check_experts(self) -> Result<Checked<'a>> {
        self.config.plan()?.check(
            &self.backend,
            &Block::find(self.model, self.index)?.routed()?,
        )
    }

    /// Checks the whole layer. Only the router's weights are read.
    pub fn check(self) -> Result<CheckedLayer<'a>> {
        let model = self.model;
        let block = Block::find(self.model, self.index)?;
        let plan = self.config.plan()?;
        let experts = model.expert_count();
        let hidden = model.hidden_size();
        let mut rule = model.rule.clone();
        if self.ids != experts {
            return Err(Error::mismatch(
                "expert map",
                format_args!("{experts} entries"),
                self.ids,
            ));
        }
        let (weight, bias) = block.router()?;
        let logits = logits_layer(&weight, bias, [experts, hidden], plan.router_options())?;
        let table = model
            .hash_layers
            .contains(&self.index)
            .then(|| hash_table(&block.hash_table()?, model))
            .transpose()?;
        if model.family.selection_bias && table.is_none() {
            rule = rule.bias(
                &block
                    .selection_bias()?
                    .expect_shape(&[experts])?
                    .to_finite()?,
            );
        }
        let mut weights = block.routed()?;
        let mut shared_gate = None;
        if let Some(shared) = self.shared.then(|| block.shared()).transpose()?.flatten() {
            weights = weights.shared(shared, model.shared_width);
            shared_gate = block
                .shared_gate()?
                .map(|gate| logits_layer(&gate, None, [1, hidden], plan.router_options()))
                .transpose()?;
        }
        let router = rule.isa(plan.isa()).build()?;
        let routing = Routing {
            logits,
            router,
            table,
            shared_gate,
            top_k: model.top_k(),
        };
        Ok(CheckedLayer {
            routing,
            experts: plan.check(&self.backend, &weights)?,
        })
    }

    /// Checks and loads the whole layer.
    pub fn load(self) -> Result<Layer> {
        self.check()?.load()
    }

    /// The files that hold the layer, relative to the model's folder.
    #[doc(hidden)]
    pub fn files(&self) -> Result<BTreeSet<&'a Path>> {
        let checkpoint = &self.model.checkpoint;
        let prefixes = Block::find(self.model, self.index)?.prefixes();
        let names = checkpoint
            .names()
            .filter(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)));
        Ok(names.filter_map(|name| checkpoint.file_of(name)).collect())
    }
}

fn hash_table(tensor: &Tensor, model: &Model) -> Result<Vec<i32>> {
    if !matches!(tensor.shape(), [_, top_k] if *top_k == model.top_k()) {
        return Err(tensor.unexpected(format_args!("shape [vocabulary, {}]", model.top_k())));
    }
    let ids = tensor.to_i64()?;
    if let Some(id) = ids
        .iter()
        .find(|&&id| !(0..model.expert_count() as i64).contains(&id))
    {
        return Err(Error::mismatch(
            tensor.name(),
            format_args!("experts below {}", model.expert_count()),
            id,
        ));
    }
    let mut table = Vec::new();
    reserve(&mut table, ids.len(), tensor.name())?;
    table.extend(ids.iter().map(|&id| id as i32));
    Ok(table)
}

/// A whole layer whose experts have been checked, but not yet read.
pub struct CheckedLayer<'a> {
    routing: Routing,
    experts: Checked<'a>,
}

impl<'a> CheckedLayer<'a> {
    /// The routed and shared experts, which know their sizes.
    pub fn experts(&self) -> &Checked<'a> {
        &self.experts
    }

    /// Bytes of [`Workspace`](crate::Workspace) that a batch of `tokens` needs, the router's share
    /// included.
    pub fn scratch_bytes(&self, tokens: usize) -> usize {
        let chunk = self.routing.chunk(tokens);
        // The router's product and the experts take turns at one scratch.
        let of_router = self.routing.logits.scratch_size(chunk);
        let of_products = self.experts.scratch_size(chunk).or(of_router);
        of_products.bytes() + self.routing.result_bytes(tokens)
    }

    /// See [`Checked::load`].
    pub fn load(self) -> Result<Layer> {
        self.load_with(&|_| {})
    }

    /// See [`Checked::load_with`].
    pub fn load_with(self, progress: &(dyn Fn(usize) + Sync)) -> Result<Layer> {
        Ok(Layer {
            experts: self.experts.load_with(progress)?,
            routing: self.routing,
        })
    }
}

impl std::fmt::Debug for CheckedLayer<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("CheckedLayer").field(&self.experts).finish()
    }
}
