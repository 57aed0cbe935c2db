//! One expert's weights as row-major tensors, for a host that runs them on its GPUs.
//!
//! Each of the host's *ranks* gets an equal share of the expert's width, in four tensors:
//!
//! ```text
//! 0  its rows of gate, then its rows of up      1  their scales
//! 2  its columns of down                        3  their scales
//! ```

mod grid;
mod write;

use super::ExpertSet;
use super::expert::Slice;
use crate::base::{Dtype, Error, Result};
use crate::format::Grouping;
use crate::matmul::{Matrix, QuantizedScales};
use grid::Grid;

/// What the tensors hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExportForm {
    /// The checkpoint's codes, low bits first, with a scale for each of its blocks. A global scale
    /// is multiplied into those.
    Stored {
        /// F32, BF16 or E8M0. Weights without scales have none.
        scales: Option<Dtype>,
    },
    /// The weights of any format as BF16 or F32, without scales, for one rank.
    Floats(Dtype),
}

/// An export that has been checked.
pub struct Export<'s> {
    set: &'s ExpertSet<'s>,
    slices: &'s [Slice<Matrix<'s>>],
    form: ExportForm,
    ranks: usize,
    /// Of each tensor. One of scales may be absent.
    grids: [Option<Grid>; 4],
}

impl ExpertSet<'_> {
    /// Checks that the expert of an id can be written in this form, for this many ranks.
    pub fn export(&self, id: usize, form: ExportForm, ranks: usize) -> Result<Export<'_>> {
        let slices = self.slices_of(id)?;
        let width = self.plan.config.width;
        if ranks == 0 || !width.is_multiple_of(ranks) {
            let expected = format!("a count that divides the experts' width, {width}");
            return Err(Error::mismatch("GPU ranks", expected, ranks));
        }
        let grids = match form {
            ExportForm::Stored { scales } => self.stored_grids(&slices[0], scales, ranks)?,
            ExportForm::Floats(dtype @ (Dtype::BF16 | Dtype::F32)) if ranks == 1 => {
                let weights = Some(Grid::of_codes(8 * dtype.size()));
                [weights, None, weights, None]
            }
            ExportForm::Floats(dtype) => {
                let found = format!("{dtype} for {ranks}");
                return Err(Error::mismatch("floats", "BF16 or F32 for one rank", found));
            }
        };
        Ok(Export {
            set: self,
            slices,
            form,
            ranks,
            grids,
        })
    }

    /// The biases of an id's gate and then up, and of its down. One that is absent is zeros.
    pub fn biases(&self, id: usize) -> Result<[Vec<f32>; 2]> {
        let slices = self.slices_of(id)?;
        let config = &self.plan.config;
        let mut of_readers = vec![0.0; slices[0].readers().count() * config.width];
        for slice in slices {
            for (reader, to) in slice.readers().zip(of_readers.chunks_mut(config.width)) {
                let bias = reader.form.bias.as_deref().unwrap_or_default();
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
        Ok([of_readers, of_down])
    }

    /// The scales of an id's gate and then up, and of its down. See [`Matrix::quantized_scales`].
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
            for reader in 0..slices[0].readers().count() {
                for slice in slices {
                    rows.extend(slice.readers().nth(reader)?.quantized_scales()?.rows);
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

    fn stored_grids(
        &self,
        slice: &Slice<Matrix>,
        scales: Option<Dtype>,
        ranks: usize,
    ) -> Result<[Option<Grid>; 4]> {
        let up = stored_grouping(&slice.up, scales)?;
        let down = stored_grouping(&slice.down, scales)?;
        if let Some(gate) = &slice.gate {
            let gate = stored_grouping(gate, scales)?;
            if (gate.bits, gate.block) != (up.bits, up.block) {
                return Err(cannot_export("gate and up are quantized differently"));
            }
        }
        let hidden = self.plan.config.hidden;
        let width = self.plan.config.width;
        let share = width / ranks;
        if !(hidden * up.bits).is_multiple_of(32) || !(share * down.bits).is_multiple_of(32) {
            return Err(cannot_export(format_args!(
                "rows of {hidden} and {share} codes are not whole words of 32 bits"
            )));
        }
        // Every rank gets a copy of a scale that is for a whole row.
        let is_by_channel = up.block[0] == 1 && up.block[1] >= hidden && down.block[1] >= width;
        if scales.is_some() && ranks > 1 && !is_by_channel {
            for block in [up.block[0], down.block[1]] {
                if !share.is_multiple_of(block) {
                    return Err(Error::invalid(format_args!(
                        "{ranks} GPU ranks would each get {share} of the experts' width, {width}, \
                         which splits the blocks of {block} that share a scale; use fewer ranks"
                    )));
                }
            }
        }
        let of_scales = |grouping: Grouping| Some(Grid::of_scales(grouping.block, scales?));
        Ok([
            Some(Grid::of_codes(up.bits)),
            of_scales(up),
            Some(Grid::of_codes(down.bits)),
            of_scales(down),
        ])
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
    /// Leaves out down, or else gate and up. Their tensors then have no bytes.
    pub fn only(mut self, is_down: bool) -> Self {
        self.grids[if is_down { 0..2 } else { 2..4 }].fill(None);
        self
    }

    /// The bytes of each of a rank's four tensors.
    pub fn bytes(&self) -> [usize; 4] {
        std::array::from_fn(|tensor| {
            let (matrices, shape) = match tensor {
                0 | 1 => (self.slices[0].readers().count(), self.reader_shape()),
                _ => (1, self.down_shape()),
            };
            self.grids[tensor].map_or(0, |grid| matrices * grid.bytes(shape))
        })
    }

    /// Of a rank's gate or up.
    fn reader_shape(&self) -> [usize; 2] {
        let config = &self.set.plan.config;
        [config.width / self.ranks, config.hidden]
    }

    /// Of a rank's down.
    fn down_shape(&self) -> [usize; 2] {
        let [share, hidden] = self.reader_shape();
        [hidden, share]
    }
}
