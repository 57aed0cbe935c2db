//! The tensors of one weight matrix, and what is stated about them.

use crate::backend::View;
use crate::pack::source::Source;
use crate::{Backend, Error, Result, Tensor};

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
    /// GPTQ with zero points stored minus one.
    GptqV1,
    /// GPTQ with zero points stored as they are.
    GptqV2,
}

/// What a config or a caller states about quantization. `None` is not stated.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct Stated {
    pub packing: Packing,
    pub bits: Option<usize>,
    pub float: Option<bool>,
    /// `usize::MAX` is a whole row.
    pub group: Option<usize>,
    pub block: Option<[usize; 2]>,
    pub zero_point: Option<bool>,
    /// Whether groups are scattered, so that a group index must be there.
    pub scattered: bool,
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
    pub(crate) orientation: Orientation,
    /// A config may describe several schemes. The first that the tensors fit applies.
    pub(crate) schemes: Vec<Stated>,
}

impl<'a> From<Tensor<'a>> for Projection<'a> {
    fn from(weight: Tensor<'a>) -> Self {
        Self::new(weight)
    }
}

impl<'a> Projection<'a> {
    /// Weights or codes alone, outputs first.
    pub fn new(weight: Tensor<'a>) -> Self {
        let (orientation, schemes) = (Orientation::default(), vec![Stated::default()]);
        Self {
            weight,
            scales: None,
            zeros: None,
            group_index: None,
            bias: None,
            declared_shape: None,
            orientation,
            schemes,
        }
    }

    /// Adds the scales of quantized weights.
    pub fn scales(self, scales: Tensor<'a>) -> Self {
        Self {
            scales: Some(scales),
            ..self
        }
    }

    /// Adds zero points.
    pub fn zeros(self, zeros: Tensor<'a>) -> Self {
        Self {
            zeros: Some(zeros),
            ..self
        }
    }

    /// Adds the group of each input, as in GPTQ's `g_idx`.
    pub fn group_index(self, index: Tensor<'a>) -> Self {
        Self {
            group_index: Some(index),
            ..self
        }
    }

    /// Adds a bias for each output.
    pub fn bias(self, bias: Tensor<'a>) -> Self {
        Self {
            bias: Some(bias),
            ..self
        }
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
        self.stating(|stated| stated.packing = packing)
    }

    /// States how many inputs share a scale. Without it, the scales must divide each row evenly.
    pub fn group_size(self, inputs: usize) -> Self {
        self.stating(|stated| stated.group = Some(inputs))
    }

    /// States the block of FP8 weights that shares a scale.
    pub fn block(self, outputs: usize, inputs: usize) -> Self {
        self.stating(|stated| stated.block = Some([outputs, inputs]))
    }

    #[doc(hidden)]
    pub fn stating(mut self, change: impl FnMut(&mut Stated)) -> Self {
        self.schemes.iter_mut().for_each(change);
        self
    }

    /// Has `backend` read this as a matrix of `shape`. If it fits none of the schemes, the error is the first one's.
    pub(crate) fn source(
        &self,
        backend: &dyn Backend,
        shape: [usize; 2],
        halves: bool,
    ) -> Result<Source<'a>> {
        if let Some(declared) = &self.declared_shape {
            let found = declared.expect_shape(&[2])?.to_i64()?;
            if found != shape.map(|len| len as i64) {
                return Err(Error::mismatch(
                    declared.name(),
                    format_args!("{shape:?}"),
                    format_args!("{found:?}"),
                ));
            }
        }
        let tries = self.schemes.iter().map(|&stated| {
            backend.read(&View {
                halves,
                ..View::new(self, stated, shape)
            })
        });
        tries
            .reduce(|first, next| first.or_else(|error| next.or(Err(error))))
            .expect("a projection has a scheme")
    }

    /// The projection of one of `count` stacked experts.
    pub(crate) fn unstack(&self, expert: usize, count: usize) -> Result<Self> {
        let one = |tensor: &Option<Tensor<'a>>| {
            tensor
                .as_ref()
                .map(|tensor| tensor.unstack(expert, count))
                .transpose()
        };
        Ok(Self {
            weight: self.weight.unstack(expert, count)?,
            scales: one(&self.scales)?,
            zeros: one(&self.zeros)?,
            group_index: one(&self.group_index)?,
            bias: one(&self.bias)?,
            declared_shape: None,
            ..self.clone()
        })
    }
}
