//! What some families put around their routed experts: norms of the input, or a latent width.

mod latent;
mod rows;

use crate::routing::{Choice, Request, Routing};
use latent::{CheckedLatent, Latent};
use moe_checkpoint::{LayerSettings, MoeModule, Parameter};
use moe_core::host::{FloatSlice, FloatSliceMut, ScratchSize};
use moe_core::{Experts, Mlp, Options, Plan, Result, Workspace};
use rows::{Norm, PerToken};

/// Tokens are routed in chunks whose results take at most about this many bytes.
const ROUTING_BYTES: usize = 16 << 20;

/// How a layer cuts a batch, and what it holds of each chunk beside the products' scratch.
#[derive(Clone, Copy)]
pub(crate) struct Chunking {
    most_tokens: usize,
    /// The f32 of each token: the router's, then the wrapper's.
    values: [usize; 2],
}

impl Chunking {
    pub fn new(routing: &Routing, settings: &LayerSettings, scratch_budget: usize) -> Self {
        let of_wrapper = match (settings.latent, settings.norm_epsilon) {
            (Some(latent), _) => Latent::values_per_token(settings.hidden, latent),
            (None, Some(_)) => settings.hidden,
            (None, None) => 0,
        };
        let of_router = routing.values_per_token();
        let by_router = ROUTING_BYTES / size_of::<f32>() / of_router;
        let by_wrapper = (scratch_budget / size_of::<f32>()).checked_div(of_wrapper);
        Self {
            most_tokens: by_router.min(by_wrapper.unwrap_or(usize::MAX)).max(1),
            values: [of_router, of_wrapper],
        }
    }

    /// The most tokens of a batch that run at once.
    pub fn tokens(self, batch: usize) -> usize {
        batch.min(self.most_tokens)
    }

    pub fn bytes(self, batch: usize) -> usize {
        self.tokens(batch) * (self.values[0] + self.values[1]) * size_of::<f32>()
    }

    /// The router's share of `buffer` and the wrapper's, for a chunk of `tokens`.
    pub fn split(self, buffer: &mut [u8], tokens: usize) -> [&mut [f32]; 2] {
        let buffer: &mut [f32] = bytemuck::cast_slice_mut(buffer);
        let (of_router, rest) = buffer.split_at_mut(tokens * self.values[0]);
        [of_router, &mut rest[..tokens * self.values[1]]]
    }
}

/// A wrapper whose latent projections are `L`.
pub(crate) enum Wrapper<L = Latent> {
    Nothing,
    /// The router gets the input over its root mean square, and the experts that times the weights.
    Norms(Norm),
    Latent(Box<L>),
}

pub(crate) type CheckedWrapper = Wrapper<CheckedLatent>;

impl CheckedWrapper {
    /// `shared` is the shared expert of a layer with a latent width.
    pub fn new(
        module: &MoeModule,
        plan: &Plan,
        options: &Options,
        shared: Option<Mlp<'static>>,
    ) -> Result<Self> {
        let settings = module.settings();
        Ok(match (settings.latent, settings.norm_epsilon) {
            (Some(width), _) => Self::Latent(Box::new(CheckedLatent::new(
                module, width, plan, options, shared,
            )?)),
            (None, Some(epsilon)) => Self::Norms(Norm {
                weights: module.values(Parameter::InputNorm, settings.hidden)?,
                epsilon,
            }),
            (None, None) => Self::Nothing,
        })
    }

    /// Refuses a wrapper through which the outputs of some of the experts cannot be summed later.
    pub fn require_shares_to_add_up(&self) -> Result<()> {
        match self {
            Self::Latent(latent) => latent.require_linear(),
            _ => Ok(()),
        }
    }

    pub fn weight_bytes(&self) -> usize {
        match self {
            Self::Latent(latent) => latent.weight_bytes(),
            _ => 0,
        }
    }

    pub fn scratch_size(&self, tokens: usize) -> ScratchSize {
        match self {
            Self::Latent(latent) => latent.scratch_size(tokens),
            _ => ScratchSize::default(),
        }
    }

    pub fn load(self) -> Result<Wrapper> {
        Ok(match self {
            Self::Nothing => Wrapper::Nothing,
            Self::Norms(norm) => Wrapper::Norms(norm),
            Self::Latent(latent) => Wrapper::Latent(Box::new(latent.load()?)),
        })
    }
}

/// Some tokens of a call.
pub(crate) struct Chunk<'a> {
    pub hidden: FloatSlice<'a>,
    pub request: Request<'a>,
    pub output: FloatSliceMut<'a>,
    /// See [`Chunking::split`].
    pub buffers: [&'a mut [f32]; 2],
}

impl Wrapper {
    pub fn weight_bytes(&self) -> usize {
        match self {
            Self::Latent(latent) => latent.weight_bytes,
            _ => 0,
        }
    }

    /// Runs the router and the experts within this wrapper, and tells which experts those were.
    pub fn forward<'a>(
        &self,
        workspace: &mut Workspace,
        routing: &Routing,
        experts: &Experts,
        chunk: Chunk<'a>,
    ) -> Result<Choice<'a>> {
        let Chunk {
            hidden,
            request,
            output,
            buffers: [results, values],
        } = chunk;
        match self {
            Self::Nothing => {
                let choice = routing.route(workspace, hidden, request, results)?;
                experts
                    .as_host()
                    .forward(workspace, choice.batch(hidden), output)?;
                Ok(choice)
            }
            Self::Norms(norm) => {
                let rows = PerToken::beside(experts, experts.hidden_size());
                rows.widen_and_normalize(workspace, hidden, norm.epsilon, values)?;
                let choice = routing.route(workspace, FloatSlice::new(values), request, results)?;
                rows.multiply(workspace, values, &norm.weights)?;
                experts.as_host().forward(
                    workspace,
                    choice.batch(FloatSlice::new(values)),
                    output,
                )?;
                Ok(choice)
            }
            Self::Latent(latent) => {
                let choice = routing.route(workspace, hidden, request, results)?;
                latent.forward(workspace, experts, &choice, hidden, values, output)?;
                Ok(choice)
            }
        }
    }
}
