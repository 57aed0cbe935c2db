//! Reads a layer's router from its checkpoint.

use super::Routing;
use crate::backends::AnyFormat;
use moe_checkpoint::{Checkpoint, LayerSettings, MoeModule, Parameter};
use moe_core::backend::Role;
use moe_core::host::{dequantize, reserve, with_default_float_mode};
use moe_core::{Error, ErrorKind, Linear, LinearConfig, Plan, Projection, Result, Tensor, bf16};
use moe_router::Rule;

/// A layer's routing rule, short of what its tensors give. The error for an invalid one names the config.
pub fn rule_of(checkpoint: &Checkpoint, layer: &LayerSettings) -> Result<Rule> {
    let router = &layer.router;
    let mut rule = Rule::new(layer.experts, layer.top_k)
        .scoring(router.scoring)
        .groups(router.groups.0, router.groups.1)
        .sum_best_two(router.sums_best_two)
        .renormalize(router.renormalize)
        .epsilon(router.epsilon)
        .least_divisor(router.least_divisor)
        .scale(router.scale);
    if let Some(jitter) = router.jitter {
        rule = rule.jitter(jitter);
    }
    let checked = rule.clone().build();
    checked.map_err(|error| checkpoint.settings().blame(error))?;
    Ok(rule)
}

impl Routing {
    /// Without `has_shared`, the shared expert's gate is left out.
    pub fn load(module: &MoeModule, rule: Rule, plan: &Plan, has_shared: bool) -> Result<Self> {
        let settings = module.settings();
        let mut rule = rule.isa(plan.isa());
        let mut logits = Logits::read(&module.router()?, [settings.experts, settings.hidden])?;
        // A layer that normalizes its input also scales it for the router.
        if settings.norm_epsilon.is_some() && settings.latent.is_none() {
            logits.scale_inputs(&module.values(Parameter::RouterInputScales, settings.hidden)?);
        }
        if settings.router.has_expert_scales {
            rule = rule.expert_scales(&module.values(Parameter::ExpertScales, settings.experts)?);
        }
        let mut images = None;
        if module.contains(Parameter::ImageBias) {
            let rule = rule
                .clone()
                .bias(&module.values(Parameter::ImageBias, settings.experts)?);
            images = Some((settings.router.image_ids.clone(), rule.build()?));
        }
        let mut table = None;
        if settings.router.routes_by_token_id {
            table = Some(hash_table(&module.tensor(Parameter::HashTable)?, settings)?);
        } else if settings.router.has_selection_bias {
            rule = rule.bias(&module.selection_bias()?);
        }
        let mut shared_gate = None;
        if settings.shared_width > 0 && settings.has_shared_gate {
            let weight = module.projection(Parameter::SharedGate)?;
            let load = || Logits::read(&weight, [1, settings.hidden])?.load(plan);
            shared_gate = has_shared.then(load).transpose()?;
        }
        Ok(Self {
            logits: logits.load(plan)?,
            router: rule.build()?,
            table,
            images,
            shared_gate,
            top_k: settings.top_k,
        })
    }
}

/// The weights of a dense layer whose products are not to be rounded.
struct Logits {
    name: String,
    shape: [usize; 2],
    values: Vec<f32>,
    bias: Option<Tensor<'static>>,
}

impl Logits {
    /// Reads floats of any type, or any quantized format.
    fn read(projection: &Projection<'static>, shape: [usize; 2]) -> Result<Self> {
        let weight = projection
            .tensor(Role::Weight)
            .expect("a projection has one");
        let mut values = Vec::new();
        if weight.dtype().is_float() && projection.tensor(Role::Scales).is_none() {
            values = weight.expect_shape(&shape)?.to_finite()?;
        } else {
            reserve(&mut values, shape[0] * shape[1], weight.name())?;
            values.resize(shape[0] * shape[1], 0.0);
            dequantize(&AnyFormat::new(), projection, shape, &mut values)?;
        }
        Ok(Self {
            name: weight.name().into(),
            shape,
            values,
            bias: projection.tensor(Role::Bias).cloned(),
        })
    }

    /// Takes in what Gemma-4 multiplies the router's inputs by: `scales`, over the root of their
    /// number.
    fn scale_inputs(&mut self, scales: &[f32]) {
        with_default_float_mode(|| {
            let root = (scales.len() as f64).sqrt();
            for (weight, &scale) in self.values.iter_mut().zip(scales.iter().cycle()) {
                *weight = (f64::from(*weight) * f64::from(scale) / root) as f32;
            }
        });
    }

    /// Packs the weights, as BF16 where that loses nothing.
    fn load(self, plan: &Plan) -> Result<Linear> {
        let fits = |&value: &f32| bf16::from_f32(value).to_f32().to_bits() == value.to_bits();
        let mut narrow = Vec::new();
        let tensor = if self.values.iter().all(fits) {
            reserve(&mut narrow, self.values.len(), &self.name)?;
            narrow.extend(self.values.iter().map(|&value| bf16::from_f32(value)));
            Tensor::new(&narrow, &self.shape)?
        } else {
            Tensor::new(&self.values, &self.shape)?
        };
        let mut projection = Projection::new(tensor.named(&self.name));
        if let Some(bias) = self.bias {
            projection = projection.bias(bias);
        }
        let [outputs, inputs] = self.shape;
        let config = LinearConfig::new(inputs, outputs).options(plan.router_options());
        let checked = config.check(&moe_bf16::Bf16, projection);
        checked
            .and_then(|it| it.load())
            .map_err(|error| match error.kind() {
                ErrorKind::OutOfMemory => error.about(&self.name),
                _ => error,
            })
    }
}

fn hash_table(tensor: &Tensor, settings: &LayerSettings) -> Result<Vec<i32>> {
    if !matches!(tensor.shape(), [_, top_k] if *top_k == settings.top_k) {
        return Err(tensor.unexpected(format_args!("shape [vocabulary, {}]", settings.top_k)));
    }
    let ids = tensor.to_i64()?;
    if let Some(id) = ids
        .iter()
        .find(|&&id| !(0..settings.experts as i64).contains(&id))
    {
        return Err(Error::mismatch(
            tensor.name(),
            format_args!("experts below {}", settings.experts),
            id,
        ));
    }
    let mut table = Vec::new();
    reserve(&mut table, ids.len(), tensor.name())?;
    table.extend(ids.iter().map(|&id| id as i32));
    Ok(table)
}
