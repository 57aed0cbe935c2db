//! One expert's packed weights as row-major tensors again, for a host that reads them or runs them on a GPU.

mod grid;
mod write;

use super::ExpertSet;
use super::expert::Slice;
use crate::base::{Dtype, Error, FloatSliceMut, Result};
use crate::format::Grouping;
use crate::matmul::{Matrix, QuantizedScales};
use grid::Grid;
use std::ops::Range;

/// The grid of the weights, and that of any scales.
type Grids = [Option<Grid>; 2];

/// What the tensors hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExportForm {
    /// The checkpoint's codes, low bits first, with a scale for each of its blocks. A global scale
    /// is multiplied into those.
    Stored {
        /// F32, BF16 or E8M0. Weights without scales have none.
        scales: Option<Dtype>,
    },
    /// The weights of any format as BF16 or F32, without scales.
    Floats(Dtype),
}

/// An export that has been checked.
pub struct Export<'s> {
    set: &'s ExpertSet<'s>,
    slices: &'s [Slice<Matrix<'s>>],
    form: ExportForm,
    /// The grids of gate and up, and then those of down.
    grids: [Grids; 2],
    /// For the same two, the multiples of the width at which a share may start and end.
    units: [usize; 2],
}

/// Some of an expert's width in one projection, and the row-major tensors that are to hold it.
pub struct Share<'a> {
    /// The projection's index among gate, up and down, or up and down.
    pub projection: usize,
    /// Rows of gate or up, or columns of down.
    pub width: Range<usize>,
    /// The weights or codes, and any scales, with the sizes that [`Export::bytes`] gives.
    pub tensors: [&'a mut [u8]; 2],
}

impl ExpertSet<'_> {
    /// Checks that the packed expert of an id can be written in this form.
    pub fn export(&self, id: usize, form: ExportForm) -> Result<Export<'_>> {
        let slices = self.slices_of(id)?;
        if self.layout.is_in_place {
            return Err(cannot_export(
                "they are in place, so the host has them already",
            ));
        }
        let (grids, units) = match form {
            ExportForm::Stored { scales } => self.stored_grids(&slices[0], scales)?,
            ExportForm::Floats(dtype @ (Dtype::BF16 | Dtype::F32)) => {
                let grids = [Some(Grid::of_codes(8 * dtype.size())), None];
                ([grids; 2], [self.plan.config.width; 2])
            }
            ExportForm::Floats(dtype) => {
                return Err(Error::mismatch("floats", "BF16 or F32", dtype));
            }
        };
        Ok(Export {
            set: self,
            slices,
            form,
            grids,
            units,
        })
    }

    /// How many projections a routed expert has: gate, up and down, or up and down.
    pub fn projections(&self) -> usize {
        2 + usize::from(self.plan.config.activation.is_gated())
    }

    /// Overwrites `output`, in BF16 or F32, with the weights of some `projections` of an id, one after another.
    pub fn decode(
        &self,
        id: usize,
        projections: Range<usize>,
        output: FloatSliceMut,
    ) -> Result<()> {
        let config = &self.plan.config;
        let values = config.width * config.hidden;
        super::require_count(
            "output",
            projections.len().saturating_mul(values),
            output.count(),
        )?;
        let (dtype, bytes) = output.into_bytes();
        let shares = projections.zip(bytes.chunks_mut(values * dtype.size()));
        let shares = shares.map(|(projection, weights)| Share {
            projection,
            width: 0..config.width,
            tensors: [weights, &mut []],
        });
        self.export(id, ExportForm::Floats(dtype))?
            .write(shares.collect())
    }

    /// The biases of an id's gate and then up, and of its down. One that is absent is zeros.
    pub fn biases(&self, id: usize) -> Result<[Vec<f32>; 2]> {
        let slices = self.slices_of(id)?;
        let config = &self.plan.config;
        let mut of_gate_and_up = vec![0.0; slices[0].gate_and_up().count() * config.width];
        for slice in slices {
            for (matrix, to) in slice
                .gate_and_up()
                .zip(of_gate_and_up.chunks_mut(config.width))
            {
                let bias = matrix.form.bias.as_deref().unwrap_or_default();
                for (packed, &value) in bias.iter().enumerate() {
                    if let Some(row) = slice.down.form.columns.get(packed) {
                        to[row] = value;
                    }
                }
            }
        }
        let mut of_down = slices[0]
            .down
            .form
            .bias
            .as_deref()
            .unwrap_or_default()
            .to_vec();
        of_down.resize(config.hidden, 0.0);
        Ok([of_gate_and_up, of_down])
    }

    /// The scales of an id's gate and then up, and of its down.
    pub fn quantized_scales(&self, id: usize) -> Result<Option<[QuantizedScales; 2]>> {
        let slices = self.slices_of(id)?;
        let of_all_parts = || {
            let mut parts = slices.iter().map(|slice| slice.down.quantized_scales());
            let mut of_down = parts.next()??;
            // Parts lie side by side in down, and one under another in gate and up.
            for part in parts {
                for (row, more) in of_down.rows.iter_mut().zip(part?.rows) {
                    row.extend(more);
                }
            }
            let mut rows = Vec::new();
            for index in 0..slices[0].gate_and_up().count() {
                for slice in slices {
                    rows.extend(slice.gate_and_up().nth(index)?.quantized_scales()?.rows);
                }
            }
            Some([QuantizedScales { rows, ..of_down }, of_down])
        };
        Ok(of_all_parts())
    }

    pub(super) fn slices_of(&self, id: usize) -> Result<&[Slice<Matrix<'_>>]> {
        let slots = &self.layout.slots;
        match slots.get(id) {
            Some(&Some(slot)) => Ok(&self.experts[slot as usize]),
            Some(None) => Err(Error::invalid(format_args!("expert {id} is not loaded"))),
            None => Err(Error::mismatch(
                "expert",
                format_args!("0 to {}", slots.len() - 1),
                id,
            )),
        }
    }

    /// [`Export::grids`] and [`Export::units`] for the checkpoint's own codes.
    fn stored_grids(
        &self,
        slice: &Slice<Matrix>,
        scales: Option<Dtype>,
    ) -> Result<([Grids; 2], [usize; 2])> {
        let up = stored_grouping(&slice.up, scales)?;
        let down = stored_grouping(&slice.down, scales)?;
        if let Some(gate) = &slice.gate {
            let gate = stored_grouping(gate, scales)?;
            if (gate.bits, gate.block) != (up.bits, up.block) {
                return Err(cannot_export("gate and up are quantized differently"));
            }
        }
        let (hidden, width) = (self.plan.config.hidden, self.plan.config.width);
        // Each share of down gets a copy of a scale that is for a whole row.
        let is_by_channel = up.block[0] == 1 && up.block[1] >= hidden && down.block[1] >= width;
        let units = match scales.is_some() && !is_by_channel {
            true => [up.block[0], down.block[1]],
            false => [1, 1],
        };
        let grids = |it: Grouping| {
            [
                Some(Grid::of_codes(it.bits)),
                scales.map(|dtype| Grid::of_scales(it.block, dtype)),
            ]
        };
        Ok(([grids(up), grids(down)], units))
    }
}

/// Refuses a matrix of which codes and such `scales` would not be the whole truth.
fn stored_grouping(matrix: &Matrix, scales: Option<Dtype>) -> Result<Grouping> {
    let Some(grouping) = matrix.grouping() else {
        return Err(cannot_export(
            "they were quantized at load, or have zero points or irregular blocks",
        ));
    };
    if matrix.form.bias.is_some() {
        return Err(cannot_export("they have biases"));
    }
    use Dtype::{BF16, F8E4M3, F8E8M0, F16, F32};
    match (grouping.scale_dtype, scales) {
        (None, None) if matrix.form.factor == 1.0 => Ok(grouping),
        (Some(F32 | F16), Some(F32))
        | (Some(BF16 | F8E4M3 | F8E8M0), Some(F32 | BF16))
        | (Some(F8E8M0), Some(F8E8M0)) => Ok(grouping),
        (stored, wanted) => {
            let name = |dtype: Option<Dtype>| dtype.map_or("none".into(), |it| it.to_string());
            Err(cannot_export(format_args!(
                "their scales are {}, and the host's are {}",
                name(stored),
                name(wanted)
            )))
        }
    }
}

fn cannot_export(why: impl std::fmt::Display) -> Error {
    Error::unsupported(format_args!("these weights cannot be exported: {why}"))
}

impl Export<'_> {
    /// The bytes of the weights and of the scales in a [`Share`]. It refuses one that the form cannot be cut to.
    pub fn bytes(&self, projection: usize, width: &Range<usize>) -> Result<[usize; 2]> {
        let whole = self.set.plan.config.width;
        if projection >= self.set.projections() || width.is_empty() || width.end > whole {
            let found = format!("{width:?} of projection {projection}");
            return Err(Error::mismatch(
                "share",
                format_args!("some of the width, {whole}"),
                found,
            ));
        }
        let (grids, shape) = self.grids_and_shape(projection, width);
        let unit = self.units[usize::from(self.is_down(projection))];
        if width.len() < whole
            && !(width.start.is_multiple_of(unit) && width.end.is_multiple_of(unit))
        {
            return Err(Error::invalid(match self.form {
                ExportForm::Stored { .. } => {
                    format!("the cut splits the blocks of {unit} that share a scale")
                }
                ExportForm::Floats(_) => "floats are written only whole".into(),
            }));
        }
        let first_column = if self.is_down(projection) {
            width.start
        } else {
            0
        };
        let is_in_words = |grid: Grid| grid.ends_a_word(first_column) && grid.ends_a_word(shape[1]);
        if matches!(self.form, ExportForm::Stored { .. }) && !grids[0].is_some_and(is_in_words) {
            return Err(cannot_export(format_args!(
                "rows of {} codes are not whole words of 32 bits",
                shape[1]
            )));
        }
        Ok(grids.map(|grid| grid.map_or(0, |grid| grid.bytes(shape))))
    }

    fn is_down(&self, projection: usize) -> bool {
        projection + 1 == self.set.projections()
    }

    /// The grids of a share's two tensors, and its rows and columns of weights.
    fn grids_and_shape(&self, projection: usize, width: &Range<usize>) -> (Grids, [usize; 2]) {
        let hidden = self.set.plan.config.hidden;
        match self.is_down(projection) {
            false => (self.grids[0], [width.len(), hidden]),
            true => (self.grids[1], [hidden, width.len()]),
        }
    }
}
