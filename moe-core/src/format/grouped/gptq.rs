//! GPTQ's zero points, which its writers store in more ways than their configs admit.

use super::{GroupedMatrix, Zeros};
use crate::base::{Error, Result};
use crate::format::View;
use crate::tensor::{Along, CodeView, Packing};

impl<'a> View<'_, 'a> {
    /// Whether the tensors are in GPTQ's layout, which has the inputs first.
    pub fn is_gptq(&self) -> bool {
        matches!(self.stated.packing, Packing::GptqV1 | Packing::GptqV2)
    }

    /// Whether GPTQ's zero points of `bits` bits are all in the middle of their range. `shape` is
    /// the outputs and groups.
    pub fn is_centred_gptq(&self, bits: usize, shape: [usize; 2]) -> Result<bool> {
        let middle = 1 << (bits - 1);
        Ok(match self.stored_zeros(bits, shape)? {
            Some((_, values)) if self.stated.zero_point != Some(false) => {
                values == [middle - self.added_to_zeros()]
            }
            _ => true,
        })
    }

    /// Gives `matrix` the zero points that GPTQ's tensor stands for.
    pub fn with_gptq_zeros(
        &self,
        matrix: GroupedMatrix<'a>,
        bits: usize,
        shape: [usize; 2],
    ) -> Result<GroupedMatrix<'a>> {
        let middle = 1 << (bits - 1);
        let largest = u8::MAX >> (8 - bits);
        let added = self.added_to_zeros();
        let Some((stored, values)) = self.stored_zeros(bits, shape)? else {
            return Ok(matrix.with_zeros(Zeros::Fixed(middle)));
        };
        if self.stated.zero_point == Some(false) && values != [middle - added] {
            let zeros = match values[..] {
                [only] => Zeros::Stored(stored, middle - only),
                _ => Zeros::Fixed(middle),
            };
            let matrix = matrix.with_zeros(zeros);
            return Ok(matrix.revised("symmetric GPTQ is centred on 8"));
        }
        Ok(if added == 1 && values.contains(&largest) {
            let zeros = Zeros::Carrying(stored);
            matrix.with_zeros(zeros).revised("GPTQ v1 zero points wrap")
        } else {
            matrix.with_zeros(Zeros::Stored(stored, added))
        })
    }

    fn added_to_zeros(&self) -> u8 {
        u8::from(self.stated.packing == Packing::GptqV1)
    }

    /// The tensor of zero points with its distinct values, if they agree with the config. Symmetric
    /// weights may have none.
    fn stored_zeros(
        &self,
        bits: usize,
        shape: [usize; 2],
    ) -> Result<Option<(CodeView<'a>, Vec<u8>)>> {
        let is_symmetric = self.stated.zero_point == Some(false);
        if self.zeros.is_none() && is_symmetric {
            return Ok(None);
        }
        let zeros = self.required_zeros()?;
        let stored = CodeView::new(zeros, bits, Along::Rows, shape, true)?;
        let values = distinct_values(&stored)?;

        // Symmetric means the middle, and writers store that or one less in either version.
        let middle = 1 << (bits - 1);
        let below = middle - 1;
        if is_symmetric && values.iter().any(|value| ![below, middle].contains(value)) {
            let expected =
                format!("zero points of {below} or {middle}, as the config's `sym` is true");
            let found = format!("{values:?}");
            return Err(Error::mismatch(zeros.name(), expected, found));
        }
        // Symmetric weights under the other version's rule are as likely as a shift of all groups.
        let is_unstated = self.stated.is_from_checkpoint && self.stated.zero_point.is_none();
        let doubtful = below + self.added_to_zeros();
        if is_unstated && values == [doubtful] {
            let expected = "one `sym` in the quantization_config";
            let found = format!("none, and every stored zero point is {doubtful}");
            return Err(Error::mismatch(zeros.name(), expected, found));
        }
        Ok(Some((stored, values)))
    }
}

/// The values of a view whose elements each hold several rows, in order. Padding does not count.
fn distinct_values(view: &CodeView) -> Result<Vec<u8>> {
    let rows = view.shape()[0];
    let bits = view.bits();
    let mask = (1 << bits) - 1;
    let per_element = 8 * view.tensor().dtype().size() / bits;
    let mut is_there = [false; 256];
    let mut first_row = 0;
    // The groups come first in the file.
    view.tensor().clone().transposed().each(|element| {
        for slot in 0..per_element.min(rows - first_row) {
            is_there[(element >> (bits * slot) & mask) as usize] = true;
        }
        first_row += per_element;
        if first_row >= rows {
            first_row = 0;
        }
    })?;
    Ok((0..=u8::MAX)
        .filter(|&value| is_there[usize::from(value)])
        .collect())
}
