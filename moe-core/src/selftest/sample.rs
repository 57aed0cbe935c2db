//! Weights as a checkpoint would hold them, together with the values that they stand for.
//!
//! A backend's samples are written from its format's definition, never with its decoder.

use super::Rng;
use super::reference::{self, Dense};
use crate::backend::{KernelTable, QuantConfig};
use crate::base::{Dtype, GgmlType, Precision};
use crate::matmul::{Backend, KernelChoice, MatrixPlan};
use crate::moe::{Activation, Mlp, Weights};
use crate::simd::Isa;
use crate::tensor::{Packing, Projection, Tensor};
use half::{bf16, f16};

/// A tensor that owns its bytes.
#[derive(Clone)]
pub struct Owned {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Owned {
    /// Packs `values` of `bits` bits, low bits first. Each run along the last dimension starts a
    /// fresh element.
    pub fn packed(
        dtype: Dtype,
        bits: usize,
        [rows, columns]: [usize; 2],
        value: impl Fn(usize, usize) -> u32,
    ) -> Self {
        let pitch = (columns * bits).div_ceil(8 * dtype.size());
        let mut bytes = vec![0; rows * pitch * dtype.size()];
        for (row, bytes) in bytes.chunks_mut(pitch * dtype.size()).enumerate() {
            for column in 0..columns {
                let shifted = (value(row, column) << (column * bits % 8)).to_le_bytes();
                (0..bits.div_ceil(8))
                    .for_each(|byte| bytes[column * bits / 8 + byte] |= shifted[byte]);
            }
        }
        Self {
            dtype,
            shape: vec![rows, pitch],
            bytes,
        }
    }

    /// Stores `values` as `dtype`, and rounds them in place to what was stored.
    pub fn floats(dtype: Dtype, shape: &[usize], values: &mut [f32]) -> Self {
        let mut bytes = Vec::with_capacity(values.len() * dtype.size());
        for value in values {
            let (bits, rounded) = match dtype {
                Dtype::BF16 => (
                    bf16::from_f32(*value).to_bits().into(),
                    bf16::from_f32(*value).into(),
                ),
                Dtype::F16 => (
                    f16::from_f32(*value).to_bits().into(),
                    f16::from_f32(*value).into(),
                ),
                Dtype::F32 => (value.to_bits(), *value),
                _ => (
                    value.to_bits() >> 23,
                    f32::from_bits(value.to_bits() >> 23 << 23),
                ),
            };
            bytes.extend_from_slice(&bits.to_le_bytes()[..dtype.size()]);
            *value = rounded;
        }
        Self {
            dtype,
            shape: shape.to_vec(),
            bytes,
        }
    }

    /// Swaps the last two dimensions.
    pub fn transposed(&self) -> Self {
        let mut shape = self.shape.clone();
        let size = self.dtype.size();
        let mut bytes = Vec::new();
        let [.., rows, columns] = &mut shape[..] else {
            return self.clone();
        };
        for matrix in self.bytes.chunks(*rows * *columns * size) {
            (0..*rows * *columns).for_each(|at| {
                bytes.extend(&matrix[(at % *rows * *columns + at / *rows) * size..][..size])
            });
        }
        std::mem::swap(rows, columns);
        Self {
            dtype: self.dtype,
            shape,
            bytes,
        }
    }

    /// Joins tensors along a new first dimension.
    pub fn stack<'a>(all: impl IntoIterator<Item = &'a Self>) -> Self {
        let all: Vec<_> = all.into_iter().collect();
        let bytes = all.iter().flat_map(|one| &one.bytes).copied().collect();
        Self {
            dtype: all[0].dtype,
            shape: [&[all.len()], &all[0].shape[..]].concat(),
            bytes,
        }
    }

    pub fn view(&self) -> Tensor<'_> {
        Tensor::from_bytes(&self.bytes, self.dtype, &self.shape)
            .expect("a sample's shape fits its bytes")
    }
}

/// What a sample's values are drawn from.
pub struct Draw {
    pub rng: Rng,
    /// Whether codes are to run through every value rather than look like trained weights.
    pub every_code: bool,
}

impl Draw {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: Rng(seed),
            every_code: false,
        }
    }

    /// Codes of `bits` bits. `typical` turns a normal value into one.
    pub fn codes(&mut self, count: usize, bits: usize, typical: impl Fn(f32) -> u32) -> Vec<u32> {
        // The drift brings each code to each place in a word.
        let every = |at: usize| ((at + (at >> bits)) % (1 << bits)) as u32;
        (0..count)
            .map(|at| {
                if self.every_code {
                    every(at)
                } else {
                    typical(self.rng.normal())
                }
            })
            .collect()
    }

    /// Scales that give codes of this `spread` a variance of about one over the number of `inputs`.
    pub fn scales(
        &mut self,
        dtype: Dtype,
        shape: [usize; 2],
        spread: f32,
        inputs: usize,
    ) -> (Owned, Vec<f32>) {
        let size = 1.0 / (spread * (inputs as f32).sqrt());
        let mut values: Vec<_> = (0..shape[0] * shape[1])
            .map(|_| size * (0.6 + 0.8 * self.rng.unit()))
            .collect();
        (Owned::floats(dtype, &shape, &mut values), values)
    }
}

/// One projection.
#[derive(Clone)]
pub struct Sample {
    /// By the suffix of their names in a checkpoint.
    pub tensors: Vec<(&'static str, Owned)>,
    pub stated: QuantConfig,
    /// The type of the blocks that its first tensor holds, if it holds any.
    pub ggml_type: Option<GgmlType>,
    pub dense: Dense,
    /// The places in `dense` of the weights that a quick decoder may take for zero, in order.
    pub dropped: Vec<usize>,
}

impl Sample {
    pub fn new(
        tensors: Vec<(&'static str, Owned)>,
        stated: QuantConfig,
        [rows, columns]: [usize; 2],
        weight: impl Fn(usize, usize) -> f32,
    ) -> Self {
        let weights = (0..rows)
            .flat_map(|row| (0..columns).map(move |column| (row, column)))
            .map(|(row, column)| weight(row, column));
        Self {
            tensors,
            stated,
            ggml_type: None,
            dense: Dense::new(weights.collect()),
            dropped: Vec::new(),
        }
    }

    pub fn add_bias(&mut self, rng: &mut Rng, rows: usize) {
        self.dense.bias = rng.normals(rows).iter().map(|value| value / 2.0).collect();
        self.tensors.push((
            "bias",
            Owned::floats(Dtype::BF16, &[rows], &mut self.dense.bias),
        ));
    }

    pub fn projection(&self) -> Projection<'_> {
        self.projection_of(self.tensors[0].1.view())
    }

    /// The projection with another view of its codes.
    pub fn projection_of<'a>(&'a self, codes: Tensor<'a>) -> Projection<'a> {
        let codes = match self.ggml_type {
            Some(ggml_type) => codes.holding(ggml_type).expect("a sample has whole blocks"),
            None => codes,
        };
        let plain =
            Projection::new(codes.named(self.tensors[0].0)).stating(|stated| *stated = self.stated);
        self.tensors[1..]
            .iter()
            .fold(plain, |projection, (suffix, tensor)| {
                let tensor = tensor.view().named(suffix);
                match *suffix {
                    "bias" => projection.bias(tensor),
                    "qzeros" | "weight_zero_point" => projection.zeros(tensor),
                    "g_idx" | "weight_g_idx" => projection.group_index(tensor),
                    "weight_scale_2" => projection.global_scale(tensor),
                    "weight_global_scale" => projection.global_divisor(tensor),
                    "weight_shape" => projection,
                    _ => projection.scales(tensor),
                }
            })
    }
}

/// One way that checkpoints store a backend's weights.
#[derive(Clone, Copy)]
pub struct Variant {
    pub name: &'static str,
    /// The `quantization_config` that goes with it, as JSON.
    pub config: &'static str,
    pub make: fn(&mut Draw, [usize; 2]) -> Sample,
}

/// Everything that the suite needs to know of a backend. The first variant is the one that
/// benchmarks use.
#[derive(Clone)]
pub struct Subject {
    pub name: &'static str,
    pub backend: &'static dyn Backend,
    pub tables: Vec<&'static KernelTable>,
    pub variants: &'static [Variant],
    /// The inputs of a matrix must be a multiple of this.
    pub input_multiple: usize,
}

impl Subject {
    /// What `look` finds in the plan for a sample of this `shape`.
    pub fn inspect<T>(
        &self,
        variant: &Variant,
        shape: [usize; 2],
        look: impl FnOnce(&MatrixPlan) -> T,
    ) -> T {
        let sample = (variant.make)(&mut Draw::new(0), shape);
        let kernels =
            KernelChoice::new(Isa::Portable, Precision::Accurate).expect("any CPU has it");
        let plan = MatrixPlan::new(self.backend, &sample.projection(), shape, &kernels);
        look(&plan.expect("a backend reads its own samples"))
    }
}

/// Gate, up and down for some experts.
pub struct SampleExperts {
    pub experts: Vec<[Sample; 3]>,
    pub hidden: usize,
}

impl SampleExperts {
    pub fn new(variant: &Variant, seed: u64, experts: usize, hidden: usize, width: usize) -> Self {
        let mut draw = Draw::new(seed);
        let shapes = [[width, hidden], [width, hidden], [hidden, width]];
        Self {
            experts: (0..experts)
                .map(|_| shapes.map(|shape| (variant.make)(&mut draw, shape)))
                .collect(),
            hidden,
        }
    }

    /// Where there are more ids than samples, the samples repeat.
    pub fn weights(&self, activation: Activation) -> Weights<'_> {
        Weights::per_expert(move |expert| {
            let [gate, up, down] = self.experts[expert % self.experts.len()]
                .each_ref()
                .map(Sample::projection);
            Ok(if activation.is_gated() {
                Mlp::separate(gate, up, down)
            } else {
                Mlp::ungated(up, down)
            })
        })
    }

    pub fn dense(&self, expert: usize) -> [&Dense; 3] {
        self.experts[expert % self.experts.len()]
            .each_ref()
            .map(|sample| &sample.dense)
    }

    pub fn expected(
        &self,
        activation: Activation,
        hidden: &[f32],
        ids: &[i32],
        weights: &[f32],
    ) -> Vec<f64> {
        reference::mixture(hidden, self.hidden, ids, weights, |id, token| {
            reference::expert(self.dense(id), activation, token)
        })
    }
}

/// A compressed-tensors `quantization_config`, given its format and the keys of its `weights`.
#[doc(hidden)]
#[macro_export]
macro_rules! compressed_tensors {
    ($format:literal, $weights:literal) => {
        concat!(
            r#"{"quant_method":"compressed-tensors","format":""#,
            $format,
            r#"","config_groups":{"a":{"weights":{"#,
            $weights,
            "}}}}"
        )
    };
}

/// Codes in order along the inputs, with a scale for each output and group: the form of three
/// backends.
pub struct GroupedForm {
    pub bits: usize,
    /// The suffix and type of the codes, and of the scales.
    pub tensors: [(&'static str, Dtype); 2],
    pub group: usize,
    /// The standard deviation of the codes' values.
    pub spread: f32,
    /// A code whose value is near the argument.
    pub encode: fn(f32) -> u32,
    pub decode: fn(u32) -> f32,
}

impl GroupedForm {
    pub fn make(self, draw: &mut Draw, [rows, columns]: [usize; 2]) -> Sample {
        let [(weight, container), (scale, dtype)] = self.tensors;
        let groups = columns.div_ceil(self.group);
        let codes = draw.codes(rows * columns, self.bits, |normal| {
            (self.encode)(normal * self.spread)
        });
        let (stored, scales) = draw.scales(dtype, [rows, groups], self.spread, columns);
        let packed = Owned::packed(container, self.bits, [rows, columns], |row, column| {
            codes[row * columns + column]
        });
        let packing = if weight == "weight_packed" {
            Packing::CompressedTensors
        } else {
            Packing::Plain
        };
        let stated = QuantConfig {
            packing,
            bits: Some(self.bits),
            group: Some(self.group),
            ..QuantConfig::default()
        };
        Sample::new(
            vec![(weight, packed), (scale, stored)],
            stated,
            [rows, columns],
            |row, column| {
                (self.decode)(codes[row * columns + column])
                    * scales[row * groups + column / self.group]
            },
        )
    }
}
