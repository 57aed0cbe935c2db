//! Routed experts in a latent width: `up(norm(experts(down(x)))) + shared(x)`.

use super::rows::{Norm, PerToken};
use crate::backends::AnyFormat;
use crate::routing::Choice;
use moe_checkpoint::{MoeModule, Parameter};
use moe_core::backend::Role;
use moe_core::host::{FloatSlice, FloatSliceMut, ScratchSize};
use moe_core::{
    Batch, Checked, CheckedLinear, Config, Error, Experts, Linear, LinearConfig, Mlp, Options,
    Plan, Result, Weights, Workspace,
};

pub(crate) struct CheckedLatent {
    down: CheckedLinear<'static>,
    norm: Option<Norm>,
    up: CheckedLinear<'static>,
    has_bias_after: bool,
    shared: Option<Checked<'static>>,
}

impl CheckedLatent {
    /// `width` is the latent size.
    pub fn new(
        module: &MoeModule,
        width: usize,
        plan: &Plan,
        options: &Options,
        shared: Option<Mlp<'static>>,
    ) -> Result<Self> {
        let settings = module.settings();
        let backend = AnyFormat::new();
        let linear =
            |inputs, outputs| LinearConfig::new(inputs, outputs).options(plan.wide_options());
        let norm = match settings.norm_epsilon {
            Some(epsilon) => Some(Norm {
                weights: module.values(Parameter::LatentNorm, width)?,
                epsilon,
            }),
            None if module.contains(Parameter::LatentNorm) => {
                let norm = module.tensor(Parameter::LatentNorm)?;
                return Err(norm.unexpected("none, as latent_moe_use_norm is not set"));
            }
            None => None,
        };
        // The shared expert is a layer of one expert. The cache's file is that of the routed ones.
        let check_shared = |mlp: Mlp<'static>| {
            let config = Config::new(1, 1, settings.hidden, settings.shared_width)
                .activation(settings.activations[1])
                .options(options.clone().without_cache());
            let weights = Weights::per_expert(move |_| Ok(mlp.clone()));
            config.plan()?.check(&backend, &weights)
        };
        let down = module.projection(Parameter::LatentDown)?;
        let up = module.projection(Parameter::LatentUp)?;
        Ok(Self {
            down: linear(settings.hidden, width).check(&backend, down)?,
            norm,
            has_bias_after: up.tensor(Role::Bias).is_some(),
            up: linear(width, settings.hidden).check(&backend, up)?,
            shared: shared.map(check_shared).transpose()?,
        })
    }

    pub fn require_linear(&self) -> Result<()> {
        if self.norm.is_none() && !self.has_bias_after {
            return Ok(());
        }
        Err(Error::unsupported(
            "expert map: a norm or bias follows the sum of this layer's experts, so it needs all \
             of them",
        ))
    }

    pub fn weight_bytes(&self) -> usize {
        let of_shared = self.shared.as_ref().map_or(0, Checked::weight_bytes);
        self.down.weight_bytes() + self.up.weight_bytes() + of_shared
    }

    pub fn scratch_size(&self, tokens: usize) -> ScratchSize {
        let of_shared = self.shared.as_ref().map(|it| it.scratch_size(tokens));
        let of_linear = self
            .down
            .scratch_size(tokens)
            .or(self.up.scratch_size(tokens));
        of_linear.or(of_shared.unwrap_or_default())
    }

    pub fn load(self) -> Result<Latent> {
        Ok(Latent {
            weight_bytes: self.weight_bytes(),
            down: self.down.load()?,
            norm: self.norm,
            up: self.up.load()?,
            shared: self.shared.map(Checked::load).transpose()?,
        })
    }
}

pub(crate) struct Latent {
    down: Linear,
    norm: Option<Norm>,
    up: Linear,
    shared: Option<Experts>,
    pub weight_bytes: usize,
}

impl Latent {
    /// The f32 that a token needs: the routed part of the result, and beside it either the experts'
    /// input and output, or the shared expert's output, id and weight.
    pub fn values_per_token(hidden: usize, latent: usize) -> usize {
        hidden + (2 * latent).max(hidden + 2)
    }

    pub fn forward(
        &self,
        workspace: &mut Workspace,
        experts: &Experts,
        choice: &Choice,
        hidden: FloatSlice,
        values: &mut [f32],
        output: FloatSliceMut,
    ) -> Result<()> {
        let [width, latent] = [self.down.in_features(), self.down.out_features()];
        let tokens = hidden.count() / width;
        let (routed, rest) = values.split_at_mut(tokens * width);

        let (inputs, sums) = rest[..2 * tokens * latent].split_at_mut(tokens * latent);
        self.down
            .as_host()
            .forward(workspace, hidden, FloatSliceMut::new(inputs))?;
        experts.forward(workspace, choice.batch(FloatSlice::new(inputs)), sums)?;
        if let Some(norm) = &self.norm {
            PerToken::beside(experts, latent).apply(workspace, norm, sums)?;
        }
        let Some(shared) = &self.shared else {
            return self
                .up
                .as_host()
                .forward(workspace, FloatSlice::new(sums), output);
        };
        self.up.forward(workspace, sums, routed)?;

        let (of_shared, rest) = rest.split_at_mut(tokens * width);
        let (ids, weights) = rest[..2 * tokens].split_at_mut(tokens);
        let ids: &mut [i32] = bytemuck::cast_slice_mut(ids);
        ids.fill(0);
        weights.fill(1.0);
        shared.forward(workspace, Batch::erased(hidden, ids, weights), of_shared)?;
        PerToken::beside(experts, width).sum_into(workspace, routed, of_shared, output)
    }
}
