//! The interface to a backend: its hook, and the view of a projection that the hook checks.

use crate::pack::grid::{Along, Grid};
use crate::pack::{quantize::Quantizer, source::Source};
use crate::projection::Stated;
use crate::{Dtype, Error, Orientation, Packing, Projection, Result, Tensor};

/// A quantization scheme. Each backend crate has one; its methods are not for users.
pub trait Backend: Sync {
    /// The phase-two hook: checks one projection's settings and tensors, and says where its codes are.
    #[doc(hidden)]
    fn read<'a>(&self, view: &View<'_, 'a>) -> Result<Source<'a>>;

    /// The format that routed experts are turned into as they load.
    #[doc(hidden)]
    fn quantizer(&self) -> Option<Quantizer> {
        None
    }
}

/// One expert's projection, with the shape that phase one has fixed for it.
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
    pub fn refuse(
        &self,
        setting: &str,
        expected: impl std::fmt::Display,
        found: impl std::fmt::Display,
    ) -> Error {
        Error::mismatch(
            format_args!("{}: {setting}", self.weight.name()),
            expected,
            found,
        )
    }

    /// Codes of `bits` bits in integers, in order along the inputs.
    pub fn packed_codes(&self, bits: usize) -> Result<Grid<'a>> {
        self.require_integers(bits)?;
        if !matches!(
            self.stated.packing,
            Packing::Plain | Packing::CompressedTensors
        ) {
            return Err(self.refuse(
                "packing",
                "codes in order along the inputs",
                format_args!("{:?}", self.stated.packing),
            ));
        }
        Grid::new(
            self.weight,
            bits,
            Along::Columns,
            self.shape,
            self.transposed,
        )
    }

    /// Refuses weights that are not integer words, or that are stated to have another width.
    pub fn require_integers(&self, bits: usize) -> Result<()> {
        match self.stated.bits {
            Some(stated) if stated != bits => Err(self.refuse("bits", bits, stated)),
            _ if !self.weight.dtype().is_integer() => Err(self
                .weight
                .unexpected(format_args!("{bits}-bit codes in integers"))),
            _ => Ok(()),
        }
    }

    /// The scales, which must be there.
    pub fn required_scales(&self) -> Result<&'p Tensor<'a>> {
        let scales = self
            .scales
            .ok_or_else(|| self.refuse("scales", "a tensor of scales", "none"))?;
        match scales.dtype() {
            Dtype::F8E4M3 => Err(Error::unsupported(format_args!(
                "{}: NVFP4 (F8_E4M3 scales) is not supported",
                scales.name()
            ))),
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
        Ok((
            grid.map_err(|error| error.about(format_args!("group size {group}")))?,
            group,
        ))
    }

    /// Refuses zero points. Some writers save a tensor of them for symmetric weights too, which passes if it is zero.
    pub fn require_symmetric(&self) -> Result<()> {
        let mut nonzero = false;
        if let Some(zeros) = self.zeros {
            let packed = self.stated.packing != Packing::Plain && zeros.dtype().size() == 4
                || self.stated.zero_point.is_none();
            nonzero = packed;
            zeros.each(|bits| nonzero |= bits != 0)?;
        }
        match nonzero || self.stated.zero_point == Some(true) {
            true => Err(self.refuse(
                "zero points",
                "none (symmetric weights)",
                "asymmetric weights",
            )),
            false => Ok(()),
        }
    }
}
