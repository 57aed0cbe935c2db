//! The view of a projection that a backend checks, with the checks that several backends share.

use crate::base::{Dtype, Error, Result};
use crate::tensor::{Along, CodeView, Orientation, Packing, Projection, QuantConfig, Role, Tensor};
use std::fmt::Display;

/// One matrix, with the shape that the layer's config has fixed for it.
#[derive(Clone, Copy)]
pub struct View<'p, 'a> {
    /// The weights, or their codes.
    pub weight: &'p Tensor<'a>,
    /// See [`Role::Scales`].
    pub scales: Option<&'p Tensor<'a>>,
    /// See [`Role::Zeros`].
    pub zeros: Option<&'p Tensor<'a>>,
    /// See [`Role::GroupIndex`].
    pub group_index: Option<&'p Tensor<'a>>,
    /// Each has a [`Role::Extra`]. One that the backend does not use is an error.
    pub extras: &'p [(Role, Tensor<'a>)],
    /// Whether the tensors have the inputs first.
    pub transposed: bool,
    /// Whether the outputs are all of gate, then all of up.
    pub halves: bool,
    /// What the config or the caller has said.
    pub stated: QuantConfig,
    /// Outputs and inputs.
    pub shape: [usize; 2],
}

impl<'p, 'a> View<'p, 'a> {
    pub(crate) fn new(
        projection: &'p Projection<'a>,
        stated: QuantConfig,
        shape: [usize; 2],
    ) -> Self {
        Self {
            weight: &projection.weight,
            scales: projection.scales.as_ref(),
            zeros: projection.zeros.as_ref(),
            group_index: projection.group_index.as_ref(),
            extras: &projection.extras,
            transposed: projection.orientation == Orientation::InputsFirst,
            halves: false,
            stated,
            shape,
        }
    }

    /// The error for a setting that the backend cannot take.
    pub fn refuse(&self, setting: &str, expected: impl Display, found: impl Display) -> Error {
        let what = format!("{}: {setting}", self.weight.name());
        Error::mismatch(what, expected, found)
    }

    /// Refuses scales, zero points and groups beside weights of this `kind`, which need none.
    pub fn require_weight_alone(&self, kind: &str) -> Result<()> {
        match self.scales.or(self.zeros).or(self.group_index) {
            Some(other) => Err(self.refuse(kind, "no scales, zero points or groups", other.name())),
            None => Ok(()),
        }
    }

    /// Whether codes are in order along the inputs, rather than in a layout of AWQ's or GPTQ's.
    pub fn has_plain_order(&self) -> bool {
        matches!(
            self.stated.packing,
            Packing::Plain | Packing::CompressedTensors | Packing::Signed
        )
    }

    /// Codes of `bits` bits in integers, in order along the inputs.
    pub fn packed_codes(&self, bits: usize) -> Result<CodeView<'a>> {
        self.require_integers(bits)?;
        if !self.has_plain_order() {
            let found = format!("{:?}", self.stated.packing);
            return Err(self.refuse("packing", "codes in order along the inputs", found));
        }
        CodeView::new(
            self.weight,
            bits,
            Along::Columns,
            self.shape,
            self.transposed,
        )
    }

    /// Refuses weights that are not in integers, or that are stated to have another width.
    pub fn require_integers(&self, bits: usize) -> Result<()> {
        if let Some(stated) = self.stated.bits.filter(|&stated| stated != bits) {
            return Err(self.refuse("bits", bits, stated));
        }
        if !self.weight.dtype().is_integer() || self.weight.ggml_type().is_some() {
            return Err(self
                .weight
                .unexpected(format_args!("{bits}-bit codes in integers")));
        }
        // Only MXFP4 has scales that are bytes.
        let has_float_scales = self.scales.is_some_and(|scales| scales.dtype().is_float());
        if bits == 4 && self.stated.has_unknown_nibbles && has_float_scales {
            let expected = "a quantization_config that says whether 4-bit codes are offset by 8, \
                            signed or FP4";
            return Err(self.refuse("layout", expected, "none that does"));
        }
        Ok(())
    }

    /// The tensor with a [`Role::Extra`].
    pub fn extra(&self, role: Role) -> Option<&'p Tensor<'a>> {
        let found = self.extras.iter().find(|(own, _)| *own == role);
        found.map(|(_, tensor)| tensor)
    }

    /// The scales of a grouped format, which must be there. Those in E4M3 are for NVFP4 alone.
    pub fn required_scales(&self) -> Result<&'p Tensor<'a>> {
        match self.scales {
            None => Err(self.refuse("scales", "a tensor of scales", "none")),
            Some(scales) if scales.dtype() == Dtype::F8E4M3 => {
                Err(scales.unexpected("other scales than NVFP4's"))
            }
            Some(scales) => Ok(scales),
        }
    }

    /// Zero points in integers, which must be there.
    pub fn required_zeros(&self) -> Result<&'p Tensor<'a>> {
        match self.zeros {
            None => Err(self.refuse("zero points", "a tensor of them", "none")),
            Some(zeros) if zeros.dtype().is_integer() => Ok(zeros),
            Some(zeros) => Err(zeros.unexpected("zero points in integers")),
        }
    }

    /// Float scales for each output and group, with the size of a group.
    pub fn group_scales(&self, transposed: bool) -> Result<(CodeView<'a>, usize)> {
        let scales = self.required_scales()?;
        let [rows, columns] = self.shape;
        if !scales.dtype().is_float() {
            return Err(scales.unexpected("scales in BF16, F16 or F32"));
        }
        let groups = (scales.byte_count() / scales.dtype().size() / rows).max(1);
        let group = match self.stated.group {
            Some(0) => return Err(self.refuse("group size", "at least 1", 0)),
            Some(group) => group.min(columns),
            None if columns.is_multiple_of(groups) && !self.may_be_ragged(groups) => {
                columns / groups
            }
            None => {
                let found = format!("{groups} groups in {columns} inputs");
                return Err(self.refuse("group size", "a stated one", found));
            }
        };
        match CodeView::plain(scales, [rows, columns.div_ceil(group)], transposed) {
            Ok(scales) => Ok((scales, group)),
            Err(error) => Err(error.about(format_args!("group size {group}"))),
        }
    }

    /// Whether `groups` in a row could also be those of a usual size, with a short one at the end.
    fn may_be_ragged(&self, groups: usize) -> bool {
        let columns = self.shape[1];
        let usual = (columns / groups).next_power_of_two();
        let fits = groups > 1 && usual * groups != columns && columns.div_ceil(usual) == groups;
        self.stated.is_from_checkpoint && fits
    }

    /// Whether the weights have no zero points. Some writers save a tensor of them all the same.
    pub fn is_symmetric(&self) -> Result<bool> {
        let Some(zeros) = self.zeros else {
            return Ok(self.stated.zero_point != Some(true));
        };
        // Without the config's word, a tensor of zero points is taken at face value.
        if self.stated.zero_point != Some(false) {
            return Ok(false);
        }
        // In packed words a zero point is offset as the codes are, so zero bits do not mean none.
        if self.stated.packing != Packing::Plain && zeros.dtype().size() == 4 {
            return Ok(false);
        }
        let mut all_zero = true;
        zeros.each(|bits| all_zero &= bits == 0)?;
        Ok(all_zero)
    }

    /// Refuses weights that have zero points.
    pub fn require_symmetric(&self) -> Result<()> {
        if !self.is_symmetric()? {
            return Err(self.refuse(
                "zero points",
                "none (symmetric weights)",
                "asymmetric weights",
            ));
        }
        Ok(())
    }
}
