//! Where the experts that are timed come from, and what they should give.

use anyhow::{Result, bail};
use moe_kernels::checkpoint::Shape;
use moe_kernels::host::{ExpertSet, FloatSliceMut};
use moe_kernels::selftest::Buffer;
use moe_kernels::selftest::reference::{self, Dense};
use moe_kernels::selftest::sample::SampleExperts;
use moe_kernels::{
    Activation, AnyFormat, Backend, Checked, Config, Mlp, Model, Options, Plan, Tensor, Weights,
};
use std::io::Write;

pub trait Supply {
    fn shape(&self) -> Shape;

    /// A layer of the first so many `experts`.
    fn check(&self, experts: usize, options: Options) -> Result<Checked<'_>>;

    /// The stored weights of the first so many `experts`, in memory of their own.
    fn store(&self, _experts: usize) -> Result<Buffer> {
        bail!("only generated weights are timed in place")
    }

    /// The experts in place, on what [`Self::store`] gave.
    fn in_place<'a>(&'a self, _stored: &'a [u8], _: Options) -> Result<ExpertSet<'a>> {
        bail!("only generated weights are timed in place")
    }

    /// The bytes that a call is taken to read for each of its experts.
    fn expert_bytes(&self) -> Result<usize>;

    /// The output in f64 for one token, given a loaded layer.
    fn expected(
        &self,
        layer: &ExpertSet,
        token: &[f32],
        ids: &[i32],
        weights: &[f32],
    ) -> Result<Vec<f64>>;
}

/// Each expert is a copy of one of a few samples, in memory of its own.
pub struct Generated {
    pub shape: Shape,
    pub samples: SampleExperts,
    pub backend: &'static dyn Backend,
    pub activation: Activation,
}

impl Generated {
    fn plan(&self, experts: usize, options: Options) -> Result<Plan> {
        let shape = self.shape;
        let config = Config::new(experts, shape.top_k, shape.hidden, shape.width);
        Ok(config.activation(self.activation).options(options).plan()?)
    }

    /// The size of one expert's weights, without any scales that lie apart.
    fn stored_bytes(&self) -> usize {
        let samples = self.samples.experts[0].iter();
        samples.map(|sample| sample.tensors[0].1.bytes.len()).sum()
    }
}

impl Supply for Generated {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn check(&self, experts: usize, options: Options) -> Result<Checked<'_>> {
        let weights = self.samples.weights(self.activation);
        Ok(self.plan(experts, options)?.check(self.backend, &weights)?)
    }

    fn store(&self, experts: usize) -> Result<Buffer> {
        let samples = self.samples.experts.iter().cycle().take(experts).flatten();
        let mut stored = Buffer::new(experts * self.stored_bytes())?;
        let mut rest = &mut stored[..];
        for sample in samples {
            rest.write_all(&sample.tensors[0].1.bytes)?;
        }
        Ok(stored)
    }

    fn in_place<'a>(&'a self, stored: &'a [u8], options: Options) -> Result<ExpertSet<'a>> {
        let weights = Weights::per_expert(|expert| {
            let mut rest = &stored[expert * self.stored_bytes()..];
            let samples = &self.samples.experts[expert % self.samples.experts.len()];
            let [gate, up, down] = samples.each_ref().map(|sample| {
                let codes = &sample.tensors[0].1;
                let bytes = rest.split_off(..codes.bytes.len()).unwrap_or_default();
                let codes = Tensor::from_bytes(bytes, codes.dtype, &codes.shape);
                codes.map(|codes| sample.projection_of(codes))
            });
            Ok(Mlp::separate(gate?, up?, down?))
        });
        let plan = self.plan(stored.len() / self.stored_bytes(), options)?;
        Ok(plan.in_place(self.backend, &weights)?.into_host())
    }

    fn expert_bytes(&self) -> Result<usize> {
        Ok(self.check(1, Options::new())?.source_bytes())
    }

    fn expected(
        &self,
        _: &ExpertSet,
        token: &[f32],
        ids: &[i32],
        weights: &[f32],
    ) -> Result<Vec<f64>> {
        // Copies of one sample give one result, so their weights can be added.
        let distinct = self.samples.experts.len();
        let mut sums = vec![0.0; distinct];
        for (&id, weight) in ids.iter().zip(weights) {
            sums[id as usize % distinct] += weight;
        }
        let samples = Vec::from_iter(0..distinct as i32);
        Ok(self
            .samples
            .expected(self.activation, token, &samples, &sums))
    }
}

/// The routed experts of a layer of a checkpoint.
pub struct Released {
    model: Model,
    layer: usize,
    shape: Shape,
    backend: AnyFormat,
    activation: Activation,
    weighs_input: bool,
}

impl Released {
    pub fn new(model: Model, layer: usize, backend: AnyFormat) -> Result<Self> {
        // This has the errors for a layer that is dense, or is not there.
        model.layer(layer).backend(backend).check_experts()?;
        let module = model.module(layer)?;
        let (activation, weighs_input) = (module.settings().activations[0], module.weighs_input());
        let shape = module.settings().shape();
        Ok(Self {
            model,
            layer,
            shape,
            backend,
            activation,
            weighs_input,
        })
    }

    /// Gate, up and down with the weights as they are held. Without a gate, up stands in its place.
    fn decode(&self, layer: &ExpertSet, id: usize) -> Result<[Dense; 3]> {
        let mut all = vec![0f32; self.shape.expert_weights()];
        layer.decode(id, 0..layer.projections(), FloatSliceMut::new(&mut all))?;
        let (gate_and_up, down) = all.split_at(all.len() - self.shape.hidden * self.shape.width);
        let [gate_up_biases, bias] = layer.biases(id)?;
        let Shape {
            hidden,
            width,
            is_gated,
            ..
        } = self.shape;
        let [gate, up] = [0, usize::from(is_gated)].map(|index| Dense {
            weights: gate_and_up[index * width * hidden..][..width * hidden].to_vec(),
            bias: gate_up_biases[index * width..][..width].to_vec(),
        });
        Ok([
            gate,
            up,
            Dense {
                weights: down.to_vec(),
                bias,
            },
        ])
    }
}

impl Supply for Released {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn check(&self, experts: usize, options: Options) -> Result<Checked<'_>> {
        let map = Vec::from_iter((0..experts).map(Some));
        let builder = self.model.layer(self.layer).options(options);
        Ok(builder
            .backend(self.backend)
            .expert_map(&map)
            .check_experts()?)
    }

    fn expert_bytes(&self) -> Result<usize> {
        Ok(self.check(1, Options::new())?.weight_bytes())
    }

    fn expected(
        &self,
        layer: &ExpertSet,
        token: &[f32],
        ids: &[i32],
        weights: &[f32],
    ) -> Result<Vec<f64>> {
        let mut sums = vec![0.0; token.len()];
        for (&id, &weight) in ids.iter().zip(weights) {
            let weight = f64::from(weight);
            let (before, after) = if self.weighs_input {
                (weight, 1.0)
            } else {
                (1.0, weight)
            };
            let input = Vec::from_iter(token.iter().map(|&value| before * f64::from(value)));
            let matrices = self.decode(layer, id as usize)?;
            let output = reference::expert(matrices.each_ref(), self.activation, &input);
            for (sum, value) in sums.iter_mut().zip(output) {
                *sum += after * value;
            }
        }
        Ok(sums)
    }
}
