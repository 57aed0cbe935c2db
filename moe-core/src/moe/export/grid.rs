//! The geometry of a row-major tensor of codes or of scales.

use crate::base::Dtype;

#[derive(Clone, Copy)]
pub struct Grid {
    /// The rows and columns of weights that one element stands for.
    block: [usize; 2],
    /// Bits in an element.
    bits: usize,
}

impl Grid {
    pub fn of_codes(bits: usize) -> Self {
        Self {
            block: [1, 1],
            bits,
        }
    }

    pub fn of_scales(block: [usize; 2], dtype: Dtype) -> Self {
        let bits = 8 * dtype.size();
        Self { block, bits }
    }

    /// Whether so many codes are whole words of 32 bits.
    pub fn ends_a_word(self, codes: usize) -> bool {
        (codes * self.bits).is_multiple_of(32)
    }

    /// The bytes of the elements for a matrix of this shape.
    pub fn bytes(self, [rows, columns]: [usize; 2]) -> usize {
        rows.div_ceil(self.block[0]) * self.bytes_before(columns)
    }

    /// The bytes, in one row, of the elements whose blocks start before `column`.
    pub fn bytes_before(self, column: usize) -> usize {
        column.div_ceil(self.block[1]) * self.bits / 8
    }

    /// The row of elements whose blocks start at this row of weights, if any do.
    #[inline]
    pub fn row_starting_at(self, row: usize) -> Option<usize> {
        match self.block[0] {
            1 => Some(row),
            rows => row.is_multiple_of(rows).then(|| row / rows),
        }
    }
}
