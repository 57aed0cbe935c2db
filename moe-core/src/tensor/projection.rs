//! The tensors of one weight matrix, and what is stated about them.

use super::Tensor;
use crate::base::Result;

/// The order of a weight's last two dimensions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Orientation {
    /// `[N, K]`: outputs, then inputs, as in `torch.nn.Linear`.
    #[default]
    OutputsFirst,
    /// `[K, N]`. Scales and zero points are then transposed too.
    InputsFirst,
}

/// The tool whose conventions integer codes follow. `docs/formats.md` gives the shapes of each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Packing {
    /// Codes in order along the inputs, low bits first. Int4 is offset by 8; int8 is signed.
    #[default]
    Plain,
    /// compressed-tensors' `weight_packed`: as `Plain`, but int8 is offset by 128.
    CompressedTensors,
    /// AutoAWQ's GEMM layout.
    AwqGemm,
    /// AutoAWQ's GEMV layout.
    AwqGemv,
    /// GPTQ with 1 taken off each zero point. That is done to whole words, so a 0 borrows from the
    /// next.
    GptqV1,
    /// GPTQ with zero points stored as they are.
    GptqV2,
    /// As `Plain`, but int4 is in two's complement, as in W4AFP8.
    Signed,
}

impl Packing {
    /// The names that Python and C give them.
    pub const NAMED: [(&str, Self); 7] = [
        ("plain", Self::Plain),
        ("compressed-tensors", Self::CompressedTensors),
        ("awq-gemm", Self::AwqGemm),
        ("awq-gemv", Self::AwqGemv),
        ("gptq-v1", Self::GptqV1),
        ("gptq-v2", Self::GptqV2),
        ("signed", Self::Signed),
    ];
}

/// What a config or a caller states about quantization. `None` is not stated.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct QuantConfig {
    /// The name of the format, where a container or a caller gives one.
    pub format: Option<&'static str>,
    /// How integer codes are packed.
    pub packing: Packing,
    /// Bits in a code.
    pub bits: Option<usize>,
    /// Whether codes are floats.
    pub float: Option<bool>,
    /// Inputs that share a scale. `usize::MAX` is a whole row.
    pub group: Option<usize>,
    /// Outputs and inputs that share a scale.
    pub block: Option<[usize; 2]>,
    /// Whether there are zero points.
    pub zero_point: Option<bool>,
    /// Whether groups are scattered, so that a group index must be there.
    pub scattered: bool,
    /// Whether a checkpoint says all this. A caller's own tensors follow documented defaults where
    /// nothing is stated, but a checkpoint's may fit several layouts, and are then refused.
    pub is_from_checkpoint: bool,
    /// Whether neither a checkpoint's config nor its tensors' names say what 4-bit codes mean.
    pub has_unknown_nibbles: bool,
    /// Whether the config is compressed-tensors', which has names of its own for packed codes.
    pub is_compressed_tensors: bool,
}

/// What one of a projection's tensors is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The weights, or their codes.
    Weight,
    /// The scales of groups or blocks.
    Scales,
    /// The zero points of groups.
    Zeros,
    /// The group of each input.
    GroupIndex,
    /// A bias for each output.
    Bias,
    /// The shape of the matrix, as two integers.
    DeclaredShape,
    /// Something of this name that one format needs, such as a second level of scales.
    Extra(&'static str),
    /// Something that only matters to those who quantize activations.
    OfActivations,
    /// A sign of the format of this name, which is refused.
    Unsupported(&'static str),
}

impl Role {
    /// A number that all weights are multiplied by.
    pub const GLOBAL_SCALE: Self = Self::Extra("global scale");
    /// A number that all weights are divided by.
    pub const GLOBAL_DIVISOR: Self = Self::Extra("global divisor");
}

/// A weight matrix, or a stack of one for each expert, with the tensors that go with it.
///
/// A [`Tensor`] of float weights converts into one as it is.
#[derive(Clone, Debug)]
pub struct Projection<'a> {
    pub(crate) weight: Tensor<'a>,
    pub(crate) scales: Option<Tensor<'a>>,
    pub(crate) zeros: Option<Tensor<'a>>,
    pub(crate) group_index: Option<Tensor<'a>>,
    pub(crate) bias: Option<Tensor<'a>>,
    /// compressed-tensors' `weight_shape`.
    pub(crate) declared_shape: Option<Tensor<'a>>,
    /// Each has a [`Role::Extra`].
    pub(crate) extras: Vec<(Role, Tensor<'a>)>,
    pub(crate) orientation: Orientation,
    /// A config may describe several schemes. The first that the tensors fit applies.
    pub(crate) schemes: Vec<QuantConfig>,
}

impl<'a> From<Tensor<'a>> for Projection<'a> {
    fn from(weight: Tensor<'a>) -> Self {
        Self::new(weight)
    }
}

impl<'a> Projection<'a> {
    /// Weights or codes alone, outputs first.
    pub fn new(weight: Tensor<'a>) -> Self {
        Self {
            weight,
            scales: None,
            zeros: None,
            group_index: None,
            bias: None,
            declared_shape: None,
            extras: Vec::new(),
            orientation: Orientation::default(),
            schemes: vec![QuantConfig::default()],
        }
    }

    /// Adds the scales of quantized weights.
    pub fn scales(self, scales: Tensor<'a>) -> Self {
        self.with(Role::Scales, scales)
    }

    /// Adds the number that all weights are multiplied by: ModelOpt's `weight_scale_2` for NVFP4, or a
    /// `.scale` in GGUF.
    pub fn global_scale(self, scale: Tensor<'a>) -> Self {
        self.with(Role::GLOBAL_SCALE, scale)
    }

    /// Adds the number that NVFP4's weights are divided by: compressed-tensors'
    /// `weight_global_scale`.
    pub fn global_divisor(self, divisor: Tensor<'a>) -> Self {
        self.with(Role::GLOBAL_DIVISOR, divisor)
    }

    /// Adds the tensor that has a role, or replaces it.
    pub fn with(mut self, role: Role, tensor: Tensor<'a>) -> Self {
        match role {
            Role::Weight => self.weight = tensor,
            Role::Scales => self.scales = Some(tensor),
            Role::Zeros => self.zeros = Some(tensor),
            Role::GroupIndex => self.group_index = Some(tensor),
            Role::Bias => self.bias = Some(tensor),
            Role::DeclaredShape => self.declared_shape = Some(tensor),
            Role::Extra(_) | Role::OfActivations | Role::Unsupported(_) => {
                self.extras.retain(|(own, _)| *own != role);
                self.extras.push((role, tensor));
            }
        }
        self
    }

    /// Adds zero points.
    pub fn zeros(self, zeros: Tensor<'a>) -> Self {
        self.with(Role::Zeros, zeros)
    }

    /// Adds the group of each input, as in GPTQ's `g_idx`.
    pub fn group_index(self, index: Tensor<'a>) -> Self {
        self.with(Role::GroupIndex, index)
    }

    /// Adds a bias for each output.
    pub fn bias(self, bias: Tensor<'a>) -> Self {
        self.with(Role::Bias, bias)
    }

    /// States the order of the dimensions.
    pub fn orientation(self, orientation: Orientation) -> Self {
        Self {
            orientation,
            ..self
        }
    }

    /// States how integer codes are packed.
    pub fn packing(self, packing: Packing) -> Self {
        self.stating(|stated| {
            stated.packing = packing;
            stated.has_unknown_nibbles = false;
        })
    }

    /// States how many inputs share a scale. Without it, the scales must divide each row evenly.
    pub fn group_size(self, inputs: usize) -> Self {
        self.stating(|stated| stated.group = Some(inputs))
    }

    /// States the block of FP8 weights that shares a scale.
    pub fn block(self, outputs: usize, inputs: usize) -> Self {
        self.stating(|stated| stated.block = Some([outputs, inputs]))
    }

    /// States the schemes that the tensors may follow, as a config lists them. The first that fits applies.
    pub fn schemes(mut self, schemes: Vec<QuantConfig>) -> Self {
        if !schemes.is_empty() {
            self.schemes = schemes;
        }
        self
    }

    /// Changes what is stated in each scheme.
    pub fn stating(mut self, change: impl FnMut(&mut QuantConfig)) -> Self {
        self.schemes.iter_mut().for_each(change);
        self
    }

    /// Leaves out any bias.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Leaves out any global scale.
    pub fn without_global_scale(mut self) -> Self {
        self.extras.retain(|(role, _)| *role != Role::GLOBAL_SCALE);
        self
    }

    /// The tensor that has this role.
    pub fn tensor(&self, role: Role) -> Option<&Tensor<'a>> {
        match role {
            Role::Weight => Some(&self.weight),
            Role::Scales => self.scales.as_ref(),
            Role::Zeros => self.zeros.as_ref(),
            Role::GroupIndex => self.group_index.as_ref(),
            Role::Bias => self.bias.as_ref(),
            Role::DeclaredShape => self.declared_shape.as_ref(),
            Role::Extra(_) | Role::OfActivations | Role::Unsupported(_) => {
                let found = self.extras.iter().find(|(own, _)| *own == role);
                found.map(|(_, tensor)| tensor)
            }
        }
    }

    /// The projection of one of `count` stacked experts.
    pub(crate) fn unstack(&self, expert: usize, count: usize) -> Result<Self> {
        let one = |tensor: &Option<Tensor<'a>>| {
            tensor
                .as_ref()
                .map(|tensor| tensor.unstack(expert, count))
                .transpose()
        };
        // A lone number serves all experts.
        let own_or_common = |tensor: &Tensor<'a>| match tensor.shape() {
            [] | [1] => Ok(tensor.clone()),
            _ => tensor.unstack(expert, count),
        };
        let extra = |(role, tensor): &(Role, Tensor<'a>)| Ok((*role, own_or_common(tensor)?));
        Ok(Self {
            weight: self.weight.unstack(expert, count)?,
            scales: self.scales.as_ref().map(own_or_common).transpose()?,
            zeros: one(&self.zeros)?,
            group_index: one(&self.group_index)?,
            bias: one(&self.bias)?,
            declared_shape: None,
            extras: self.extras.iter().map(extra).collect::<Result<_>>()?,
            orientation: self.orientation,
            schemes: self.schemes.clone(),
        })
    }
}
