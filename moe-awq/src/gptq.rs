//! GPTQ's zero points, which its writers store in more ways than their configs admit.

use moe_core::backend::{CodeView, GroupedMatrix, View, Zeros};
use moe_core::{Error, Packing, Result};

/// The zero point of symmetric codes.
const MIDDLE: u8 = 8;

/// Gives `matrix` the zero points that `stored` stands for.
pub fn with_zeros<'a>(
    matrix: GroupedMatrix<'a>,
    view: &View,
    stored: CodeView<'a>,
) -> Result<GroupedMatrix<'a>> {
    let is_v1 = view.stated.packing == Packing::GptqV1;
    let added = u8::from(is_v1);
    let values = Values::of(&stored)?;
    let refuse = |expected: &str, found: String| {
        Err(Error::mismatch(stored.tensor().name(), expected, found))
    };
    if view.stated.zero_point == Some(false) {
        // Symmetric means 8, and writers store that or 7 in either version.
        let zeros = match values.list()[..] {
            [only] if only + added == MIDDLE => {
                return Ok(matrix.with_zeros(Zeros::Stored(stored, added)));
            }
            [only @ (7 | 8)] => Zeros::Stored(stored, MIDDLE - only),
            [7, 8] => Zeros::Fixed(MIDDLE),
            ref found => {
                let expected = "zero points of 7 or 8, as the config's `sym` is true";
                return refuse(expected, format!("{found:?}"));
            }
        };
        return Ok(matrix
            .with_zeros(zeros)
            .revised("symmetric GPTQ is centred on 8"));
    }
    // Symmetric weights under the other version's rule are as likely as a shift of all groups.
    let is_unstated = view.stated.is_from_checkpoint && view.stated.zero_point.is_none();
    if is_unstated && values.list() == [MIDDLE - 1 + added] {
        let found = format!(
            "none, and every stored zero point is {}",
            MIDDLE - 1 + added
        );
        return refuse("one `sym` in the quantization_config", found);
    }
    Ok(if is_v1 && values.contains(15) {
        let zeros = Zeros::Carrying(stored);
        matrix.with_zeros(zeros).revised("GPTQ v1 zero points wrap")
    } else {
        matrix.with_zeros(Zeros::Stored(stored, added))
    })
}

/// A set of nibbles, with a bit for each.
struct Values(u16);

impl Values {
    /// Those of a view whose elements each hold several rows. Padding does not count.
    fn of(view: &CodeView) -> Result<Self> {
        let rows = view.shape()[0];
        let per_element = 2 * view.tensor().dtype().size();
        let elements_per_group = rows.div_ceil(per_element);
        let mut set = 0;
        let mut element = 0;
        // The groups come first in the file.
        view.tensor().clone().transposed().each(|bits| {
            for slot in 0..per_element.min(rows - element * per_element) {
                set |= 1 << (bits >> (4 * slot) & 15);
            }
            element = if element + 1 == elements_per_group {
                0
            } else {
                element + 1
            };
        })?;
        Ok(Self(set))
    }

    fn contains(&self, value: u8) -> bool {
        self.0 >> value & 1 == 1
    }

    fn list(&self) -> Vec<u8> {
        (0..16).filter(|&value| self.contains(value)).collect()
    }
}
