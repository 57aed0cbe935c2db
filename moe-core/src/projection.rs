//! The tensors of one weight matrix, and what is stated about them.

use crate::pack::grid::{Along, Grid};
use crate::pack::source::Source;
use crate::{Backend, Dtype, Error, Result, Tensor};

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
        Self { scales: Some(scales), ..self }
    }

    /// Adds zero points.
    pub fn zeros(self, zeros: Tensor<'a>) -> Self {
        Self { zeros: Some(zeros), ..self }
    }

    /// Adds the group of each input, as in GPTQ's `g_idx`.
    pub fn group_index(self, index: Tensor<'a>) -> Self {
        Self { group_index: Some(index), ..self }
    }

    /// Adds a bias for each output.
    pub fn bias(self, bias: Tensor<'a>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// States the order of the dimensions.
    pub fn orientation(self, orientation: Orientation) -> Self {
        Self { orientation, ..self }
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
    pub(crate) fn source(&self, backend: &dyn Backend, shape: [usize; 2], halves: bool) -> Result<Source<'a>> {
        if let Some(declared) = &self.declared_shape {
            let found = declared.expect_shape(&[2])?.to_i64()?;
            if found != shape.map(|len| len as i64) {
                return Err(Error::mismatch(declared.name(), format_args!("{shape:?}"), format_args!("{found:?}")));
            }
        }
        let tries = self.schemes.iter().map(|&stated| backend.read(&View { halves, ..View::new(self, stated, shape) }));
        tries.reduce(|first, next| first.or_else(|error| next.or(Err(error)))).expect("a projection has a scheme")
    }

    /// The projection of one of `count` stacked experts.
    pub(crate) fn unstack(&self, expert: usize, count: usize) -> Result<Self> {
        let one = |tensor: &Option<Tensor<'a>>| tensor.as_ref().map(|tensor| tensor.unstack(expert, count)).transpose();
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

/// What a backend's hook sees: one expert's projection, with the shape that phase one has fixed for it.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct View<'p, 'a> {
    pub weight: &'p Tensor<'a>,
    pub scales: Option<&'p Tensor<'a>>,
    pub zeros: Option<&'p Tensor<'a>>,
    pub group_index: Option<&'p Tensor<'a>>,
    pub transposed: bool,
    /// Whether the outputs are all of gate, then all of up.
    pub halves: bool,
    pub stated: Stated,
    /// Outputs and inputs.
    pub shape: [usize; 2],
}

impl<'p, 'a> View<'p, 'a> {
    pub(crate) fn new(projection: &'p Projection<'a>, stated: Stated, shape: [usize; 2]) -> Self {
        Self {
            weight: &projection.weight,
            scales: projection.scales.as_ref(),
            zeros: projection.zeros.as_ref(),
            group_index: projection.group_index.as_ref(),
            transposed: projection.orientation == Orientation::InputsFirst,
            halves: false,
            stated,
            shape,
        }
    }

    /// The error for a setting that the backend cannot take.
    pub fn refuse(&self, setting: &str, expected: impl std::fmt::Display, found: impl std::fmt::Display) -> Error {
        Error::mismatch(format_args!("{}: {setting}", self.weight.name()), expected, found)
    }

    /// Codes of `bits` bits in integers, in order along the inputs.
    pub fn packed_codes(&self, bits: usize) -> Result<Grid<'a>> {
        self.require_integers(bits)?;
        if !matches!(self.stated.packing, Packing::Plain | Packing::CompressedTensors) {
            return Err(self.refuse(
                "packing",
                "codes in order along the inputs",
                format_args!("{:?}", self.stated.packing),
            ));
        }
        Grid::new(self.weight, bits, Along::Columns, self.shape, self.transposed)
    }

    /// Refuses weights that are not integer words, or that are stated to have another width.
    pub fn require_integers(&self, bits: usize) -> Result<()> {
        match self.stated.bits {
            Some(stated) if stated != bits => Err(self.refuse("bits", bits, stated)),
            _ if !self.weight.dtype().is_integer() => {
                Err(self.weight.unexpected(format_args!("{bits}-bit codes in integers")))
            }
            _ => Ok(()),
        }
    }

    /// The scales, which must be there.
    pub fn required_scales(&self) -> Result<&'p Tensor<'a>> {
        let scales = self.scales.ok_or_else(|| self.refuse("scales", "a tensor of scales", "none"))?;
        match scales.dtype() {
            Dtype::F8E4M3 => {
                Err(Error::unsupported(format_args!("{}: NVFP4 (F8_E4M3 scales) is not supported", scales.name())))
            }
            _ => Ok(scales),
        }
    }

    /// Float scales for each output and group, with the size of a group.
    pub fn group_scales(&self, transposed: bool) -> Result<(Grid<'a>, usize)> {
        let (scales, [rows, columns]) = (self.required_scales()?, self.shape);
        if !scales.dtype().is_float() {
            return Err(scales.unexpected("scales in BF16, F16 or F32"));
        }
        if self.stated.scattered && self.group_index.is_none() {
            return Err(self.refuse("activation order", "a g_idx tensor", "none"));
        }
        let groups = (scales.byte_count() / scales.dtype().size() / rows).max(1);
        let group = match self.stated.group {
            Some(0) => return Err(self.refuse("group size", "at least 1", 0)),
            Some(group) => group.min(columns),
            None if columns.is_multiple_of(groups) => columns / groups,
            None => {
                return Err(self.refuse(
                    "group size",
                    "a stated one",
                    format_args!("{groups} groups in {columns} inputs"),
                ));
            }
        };
        let grid = Grid::plain(scales, [rows, columns.div_ceil(group)], transposed);
        Ok((grid.map_err(|error| error.about(format_args!("group size {group}")))?, group))
    }

    /// Refuses zero points. Some writers save a tensor of them for symmetric weights too, which passes if it is zero.
    pub fn require_symmetric(&self) -> Result<()> {
        let mut nonzero = false;
        if let Some(zeros) = self.zeros {
            let packed =
                self.stated.packing != Packing::Plain && zeros.dtype().size() == 4 || self.stated.zero_point.is_none();
            nonzero = packed;
            zeros.each(|bits| nonzero |= bits != 0)?;
        }
        match nonzero || self.stated.zero_point == Some(true) {
            true => Err(self.refuse("zero points", "none (symmetric weights)", "asymmetric weights")),
            false => Ok(()),
        }
    }
}
