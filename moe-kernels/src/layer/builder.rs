//! Loading one layer of a model, in the steps of `moe-core`.

use super::{Layer, Model};
use crate::backends::{AnyFormat, Quantize};
use crate::routing::{Routing, rule_of};
use crate::wrapper::{CheckedWrapper, Chunking};
use moe_checkpoint::MoeModule;
use moe_core::{Checked, Error, Options, Plan, Result};

/// The choices for loading a layer. [`Model::layer`] makes one.
#[derive(Clone, Debug)]
pub struct LayerBuilder<'a> {
    model: &'a Model,
    index: usize,
    options: Options,
    backend: AnyFormat,
    map: Option<Vec<Option<usize>>>,
    shared: bool,
}

impl<'a> LayerBuilder<'a> {
    pub(crate) fn new(model: &'a Model, index: usize) -> Self {
        Self {
            model,
            index,
            options: Options::new(),
            backend: AnyFormat::new(),
            map: None,
            shared: true,
        }
    }

    /// Sets how the layer is loaded and run.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// See [`AnyFormat::quantize`].
    pub fn quantize(self, quantize: impl Into<Option<Quantize>>) -> Self {
        Self {
            backend: self.backend.quantize(quantize),
            ..self
        }
    }

    /// See [`AnyFormat::widen_codebooks`].
    pub fn widen_codebooks(self, widen: bool) -> Self {
        Self {
            backend: self.backend.widen_codebooks(widen),
            ..self
        }
    }

    /// See [`Config::expert_map`](moe_core::Config::expert_map). For a whole layer it must have an entry for each of
    /// the router's experts.
    pub fn expert_map(self, map: &[Option<usize>]) -> Self {
        Self {
            map: Some(map.to_vec()),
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

    fn plan(&self, module: &MoeModule) -> Result<Plan> {
        let mut config = module.config().options(self.options.clone());
        if let Some(map) = &self.map {
            config = config.expert_map(map.iter().copied());
        }
        config.plan()
    }

    /// Checks the routed experts alone, for an engine that has its own router and shared expert.
    pub fn check_experts(self) -> Result<Checked<'a>> {
        let module = self.model.module(self.index)?;
        self.plan(&module)?.check(&self.backend, &module.routed()?)
    }

    /// Checks the whole layer. Only the router's weights and those of norms are read.
    pub fn check(self) -> Result<CheckedLayer<'a>> {
        let module = self.model.module(self.index)?;
        let settings = module.settings();
        let plan = self.plan(&module)?;
        let map = self.map.as_deref();
        if let Some(map) = map.filter(|map| map.len() != settings.experts) {
            let expected = format!("{} entries", settings.experts);
            return Err(Error::mismatch("expert map", expected, map.len()));
        }
        let routing = Routing::load(
            &module,
            rule_of(self.model.checkpoint(), settings)?,
            &plan,
            self.shared,
        )?;
        let mut weights = module.routed()?;
        let mut shared = if self.shared { module.shared()? } else { None };
        // Beside a latent width, the shared expert reads other tokens than the routed ones.
        if let Some(shared) = shared.take_if(|_| settings.latent.is_none()) {
            weights = weights.shared(shared, settings.shared_width);
        }
        let wrapper = CheckedWrapper::new(&module, &plan, &self.options, shared)?;
        module.require_all_used()?;
        if map.is_some_and(|map| map.contains(&None)) {
            wrapper.require_shares_to_add_up()?;
        }
        Ok(CheckedLayer {
            chunking: Chunking::new(&routing, settings, plan.scratch_budget()),
            experts: plan.check(&self.backend, &weights)?,
            routing,
            wrapper,
        })
    }

    /// Checks and loads the whole layer.
    pub fn load(self) -> Result<Layer> {
        self.check()?.load()
    }

    /// Sets both [`Self::quantize`] and [`Self::widen_codebooks`].
    pub fn backend(self, backend: AnyFormat) -> Self {
        Self { backend, ..self }
    }
}

/// A whole layer whose experts have been checked, but not yet read.
pub struct CheckedLayer<'a> {
    routing: Routing,
    experts: Checked<'a>,
    wrapper: CheckedWrapper,
    chunking: Chunking,
}

impl<'a> CheckedLayer<'a> {
    /// The routed and shared experts, which know their sizes. With a
    /// [latent size](moe_checkpoint::Description::latent_size), just the routed ones.
    pub fn experts(&self) -> &Checked<'a> {
        &self.experts
    }

    /// Bytes that the packed weights will take, those of any latent projections included.
    pub fn weight_bytes(&self) -> usize {
        let bytes = self.experts.weight_bytes();
        bytes.saturating_add(self.wrapper.weight_bytes())
    }

    /// Bytes of [`Workspace`](crate::Workspace) that a batch of `tokens` needs, the router's share
    /// included.
    pub fn scratch_bytes(&self, tokens: usize) -> usize {
        let chunk = self.chunking.tokens(tokens);
        // All products take turns at one scratch.
        let of_router = self.routing.logits.as_host().scratch_size(chunk);
        let of_others = self.wrapper.scratch_size(chunk).or(of_router);
        let of_products = self.experts.scratch_size(chunk).or(of_others);
        of_products.bytes() + self.chunking.bytes(tokens)
    }

    /// See [`Checked::load`].
    pub fn load(self) -> Result<Layer> {
        self.load_with(&|_| {})
    }

    /// See [`Checked::load_with`].
    pub fn load_with(self, progress: &(dyn Fn(usize) + Sync)) -> Result<Layer> {
        Ok(Layer {
            experts: self.experts.load_with(progress)?,
            wrapper: self.wrapper.load()?,
            routing: self.routing,
            chunking: self.chunking,
        })
    }
}

impl std::fmt::Debug for CheckedLayer<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("CheckedLayer").field(&self.experts).finish()
    }
}
