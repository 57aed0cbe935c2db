//! Phase one of building a layer: its shape and options, checked without looking at any weight.

use crate::error::{Error, Result, within};
use crate::kernel::switch::Method;
use crate::{Activation, Isa, Precision, Threads, cpu::Target, limits};
use std::path::PathBuf;

/// How a layer is loaded and run, whatever its shape.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(crate) isa: Isa,
    pub(crate) precision: Precision,
    pub(crate) threads: Option<Threads>,
    pub(crate) parts: Option<usize>,
    pub(crate) cache: Option<PathBuf>,
    pub(crate) forced: Option<(Method, Target)>,
}

impl Options {
    /// The best instruction set, accurate results, the default threads, a part for each NUMA node, and no cache.
    pub fn new() -> Self {
        Self::default()
    }

    /// Forces an instruction set. Planning fails if the CPU lacks it.
    pub fn isa(self, isa: Isa) -> Self {
        Self { isa, ..self }
    }

    /// Sets the error budget.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Loads and runs on these threads.
    pub fn threads(self, threads: Threads) -> Self {
        Self {
            threads: Some(threads),
            ..self
        }
    }

    /// Cuts every expert along its width into this many parts, which are dealt to the NUMA nodes.
    pub fn parts(self, parts: usize) -> Self {
        Self {
            parts: Some(parts),
            ..self
        }
    }

    /// Keeps packed weights under this folder, and loads them from it when they are still valid.
    pub fn cache(self, folder: impl Into<PathBuf>) -> Self {
        Self {
            cache: Some(folder.into()),
            ..self
        }
    }

    /// Runs one entry of the kernel table at every token count.
    #[doc(hidden)]
    pub fn force(self, method: Method, target: Target) -> Self {
        Self {
            forced: Some((method, target)),
            ..self
        }
    }
}

/// The shape and function of a layer's experts.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) experts: usize,
    pub(crate) top_k: usize,
    pub(crate) hidden: usize,
    pub(crate) width: usize,
    pub(crate) activation: Activation,
    pub(crate) clamp: f32,
    pub(crate) weight_on_input: bool,
    pub(crate) map: Option<Vec<Option<usize>>>,
    pub(crate) layer: usize,
    pub(crate) options: Options,
}

impl Config {
    /// `experts` experts of which each token uses `top_k`, with hidden size H and width I. The activation is SiLU.
    pub fn new(experts: usize, top_k: usize, hidden: usize, width: usize) -> Self {
        let (activation, options) = Default::default();
        Self {
            experts,
            top_k,
            hidden,
            width,
            activation,
            clamp: f32::INFINITY,
            weight_on_input: false,
            map: None,
            layer: 0,
            options,
        }
    }

    /// Sets the activation.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Before the activation, caps gate values at `limit`, and up values at `±limit`, as vLLM's fused call can.
    #[doc(hidden)]
    pub fn clamp(self, limit: f32) -> Self {
        Self {
            clamp: limit,
            ..self
        }
    }

    /// Applies each routing weight to the expert's input instead of its output, as Llama-4 does.
    pub fn weight_on_input(self, on_input: bool) -> Self {
        Self {
            weight_on_input: on_input,
            ..self
        }
    }

    /// Makes id `i` run expert `map[i]` of the weights, or nothing for `None`. Only the experts named are loaded.
    pub fn expert_map(self, map: impl IntoIterator<Item = Option<usize>>) -> Self {
        Self {
            map: Some(map.into_iter().take(limits::EXPERTS + 1).collect()),
            ..self
        }
    }

    /// Sets the layer's index, which names its folder in the cache.
    pub fn layer(self, layer: usize) -> Self {
        Self { layer, ..self }
    }

    /// Sets how the layer is loaded and run.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Checks the shape, and resolves the options for this machine.
    pub fn plan(self) -> Result<Plan> {
        within("number of experts", self.experts, limits::EXPERTS)?;
        within("experts per token", self.top_k, limits::TOP_K)?;
        within("hidden size", self.hidden, limits::WIDTH)?;
        within("expert width", self.width, limits::WIDTH)?;
        self.activation.check()?;
        if self.clamp.is_nan() || self.clamp <= 0.0 {
            return Err(Error::mismatch(
                "clamp limit",
                "a positive number",
                self.clamp,
            ));
        }
        let map = self
            .map
            .clone()
            .unwrap_or_else(|| (0..self.experts).map(Some).collect());
        within("length of the expert map", map.len(), limits::EXPERTS)?;
        if let Some(expert) = map.iter().flatten().find(|&&expert| expert >= self.experts) {
            return Err(Error::mismatch(
                "expert map",
                format_args!("experts below {}", self.experts),
                expert,
            ));
        }
        let isa = self.options.isa.resolve()?;
        let threads = self.options.threads.clone().unwrap_or_default();
        let nodes = threads.machine().nodes().len().clamp(1, limits::PARTS);
        let parts = within("parts", self.options.parts.unwrap_or(nodes), limits::PARTS)?;
        Ok(Plan {
            config: self,
            map,
            isa,
            threads,
            parts,
        })
    }
}

/// A checked [`Config`]. [`Plan::check`] takes it on to the weights.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) config: Config,
    pub(crate) map: Vec<Option<usize>>,
    pub(crate) isa: Isa,
    pub(crate) threads: Threads,
    pub(crate) parts: usize,
}

impl Plan {
    /// The instruction set that will run.
    pub fn isa(&self) -> Isa {
        self.isa
    }
}
