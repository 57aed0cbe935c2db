//! The first step of building a layer: its shape and options, checked without looking at any
//! weight.

use super::options::Resolved;
use super::{Activation, Options};
use crate::base::{Error, Result, limits, within};
use crate::simd::Isa;

/// The shape and function of a layer's experts.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) experts: usize,
    pub(crate) top_k: usize,
    pub(crate) hidden: usize,
    pub(crate) width: usize,
    pub(crate) activation: Activation,
    /// `None` is that of the routed experts.
    pub(crate) shared_activation: Option<Activation>,
    pub(crate) clamp: f32,
    pub(crate) weight_on_input: bool,
    pub(crate) map: Option<Vec<Option<usize>>>,
    pub(crate) layer: usize,
    pub(crate) options: Options,
}

impl Config {
    /// `experts` experts of which each token uses `top_k`, with hidden size H and width I. The
    /// activation is SiLU.
    pub fn new(experts: usize, top_k: usize, hidden: usize, width: usize) -> Self {
        Self {
            experts,
            top_k,
            hidden,
            width,
            activation: Activation::default(),
            shared_activation: None,
            clamp: f32::INFINITY,
            weight_on_input: false,
            map: None,
            layer: 0,
            options: Options::default(),
        }
    }

    /// Sets the activation.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Gives the shared expert an activation other than that of the routed ones.
    pub fn shared_activation(self, activation: Activation) -> Self {
        Self {
            shared_activation: Some(activation),
            ..self
        }
    }

    /// The activation of the shared expert, or of a routed one.
    pub(crate) fn activation_of(&self, is_shared: bool) -> Activation {
        let own = self.shared_activation.filter(|_| is_shared);
        own.unwrap_or(self.activation)
    }

    /// Before the activation, caps gate values at `limit`, and up values at `±limit`, as vLLM's
    /// fused call can.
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

    /// Makes id `i` run expert `map[i]` of the weights, or nothing for `None`. Only the experts
    /// named are loaded.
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
        self.activation_of(true).check()?;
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
        let mut loaded: Vec<usize> = map.iter().flatten().copied().collect();
        loaded.sort_unstable();
        loaded.dedup();
        let slot_of =
            |expert: &Option<usize>| Some(loaded.binary_search(expert.as_ref()?).ok()? as u32);
        Ok(Plan {
            slots: map.iter().map(slot_of).collect(),
            loaded,
            options: Resolved::new(&self.options)?,
            config: self,
        })
    }
}

/// A checked [`Config`]. [`Plan::check`] takes it on to the weights.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) config: Config,
    /// The experts of the weights that some id runs, in order. A place in this list is a *slot*.
    pub(crate) loaded: Vec<usize>,
    /// The slot of each id.
    pub(crate) slots: Vec<Option<u32>>,
    pub(crate) options: Resolved,
}

impl Plan {
    /// The instruction set that will run.
    pub fn isa(&self) -> Isa {
        self.options.isa
    }

    /// Options for the layer's router, whose logits must not be rounded.
    pub fn router_options(&self) -> Options {
        self.options.in_f32()
    }

    /// The bytes that a call's buffers may take.
    pub fn scratch_budget(&self) -> usize {
        self.options.scratch_budget
    }

    /// Options for a product before or after the experts, whose errors add to theirs.
    pub fn wide_options(&self) -> Options {
        self.options.wide()
    }

    /// Refuses an expert that has a gate where the activation takes none, or the reverse.
    pub(super) fn require_gate_to_fit(&self, has_gate: bool, is_shared: bool) -> Result<()> {
        let activation = self.config.activation_of(is_shared);
        let (expected, found) = match (activation.is_gated(), has_gate) {
            (true, false) => ("a gate", "none"),
            (false, true) => ("no gate", "one"),
            _ => return Ok(()),
        };
        Err(Error::mismatch(
            format_args!("activation {activation:?}"),
            expected,
            found,
        ))
    }
}
