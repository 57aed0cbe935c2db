//! Reads a layer's router from its checkpoint.

use super::Routing;
use crate::AnyFormat;
use crate::block::Block;
use crate::family::{Frame, LayerFacts};
use moe_core::backend::Role;
use moe_core::internal::{KernelChoice, MatrixPlan, reserve, with_default_float_mode};
use moe_core::{
    Error, ErrorKind, Isa, Linear, LinearConfig, Plan, Precision, Projection, Result, Tensor, bf16,
};

/// DeepSeek's selection bias for the tokens of images.
const IMAGE_BIAS: &str = "gate.bias_vl";

impl Routing {
    /// Without `has_shared`, the shared expert's gate is left out.
    pub fn load(block: &Block, plan: &Plan, has_shared: bool) -> Result<Self> {
        let facts = &block.facts;
        let mut rule = facts.rule.clone().isa(plan.isa());
        let mut logits = Logits::read(&block.router()?, [facts.experts, facts.hidden])?;
        if block.family.frame == Frame::Norms {
            logits.scale_inputs(&block.values("router.scale", facts.hidden)?);
        }
        if facts.has_expert_scales {
            rule = rule.expert_scales(&block.values("router.per_expert_scale", facts.experts)?);
        }
        let mut images = None;
        if block.contains(IMAGE_BIAS) {
            let rule = rule.clone().bias(&block.values(IMAGE_BIAS, facts.experts)?);
            images = Some((facts.image_ids.clone(), rule.build()?));
        }
        let mut table = None;
        if facts.routes_by_token_id {
            table = Some(hash_table(&block.tensor("gate.tid2eid")?, facts)?);
        } else if facts.has_selection_bias {
            rule = rule.bias(&block.selection_bias()?);
        }
        let mut shared_gate = None;
        if facts.shared_width > 0 && facts.has_shared_gate {
            let weight = block.unbiased_projection("shared_expert_gate")?;
            let load = || Logits::read(&weight, [1, facts.hidden])?.load(plan);
            shared_gate = has_shared.then(load).transpose()?;
        }
        Ok(Self {
            logits: logits.load(plan)?,
            router: rule.build()?,
            table,
            images,
            shared_gate,
            top_k: facts.top_k,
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
    /// From floats of any type, or from any quantized format.
    fn read(projection: &Projection<'static>, shape: [usize; 2]) -> Result<Self> {
        let weight = projection
            .tensor(Role::Weight)
            .expect("a projection has one");
        let mut values = Vec::new();
        if weight.dtype().is_float() && projection.tensor(Role::Scales).is_none() {
            values = weight.expect_shape(&shape)?.to_finite()?;
        } else {
            let kernels = KernelChoice::new(Isa::Auto, Precision::Accurate)?;
            let plan = MatrixPlan::new(&AnyFormat::new(), projection, shape, &kernels)?;
            reserve(&mut values, shape[0] * shape[1], weight.name())?;
            values.resize(shape[0] * shape[1], 0.0);
            plan.dequantize(&mut values)?;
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

    /// It keeps BF16 where that loses nothing.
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

fn hash_table(tensor: &Tensor, facts: &LayerFacts) -> Result<Vec<i32>> {
    if !matches!(tensor.shape(), [_, top_k] if *top_k == facts.top_k) {
        return Err(tensor.unexpected(format_args!("shape [vocabulary, {}]", facts.top_k)));
    }
    let ids = tensor.to_i64()?;
    if let Some(id) = ids
        .iter()
        .find(|&&id| !(0..facts.experts as i64).contains(&id))
    {
        return Err(Error::mismatch(
            tensor.name(),
            format_args!("experts below {}", facts.experts),
            id,
        ));
    }
    let mut table = Vec::new();
    reserve(&mut table, ids.len(), tensor.name())?;
    table.extend(ids.iter().map(|&id| id as i32));
    Ok(table)
}
