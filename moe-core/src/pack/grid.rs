//! Finding the value at (row, column) in a tensor whose elements may each hold several.

use crate::tensor::{Bytes, read_bits};
use crate::{Result, Tensor};

/// Which neighbours share an element. They fill it from its low end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Along {
    /// Consecutive columns.
    Columns,
    /// Consecutive rows.
    Rows,
    /// Eight consecutive rows; row `i` of them is in slot `order[i]`.
    ShuffledRows([u8; 8]),
}

/// A matrix of values of `bits` bits, checked against the tensor that holds it.
#[derive(Clone, Debug)]
pub struct Grid<'a> {
    pub(crate) tensor: Tensor<'a>,
    pub(crate) bits: usize,
    pub(crate) along: Along,
    pub(crate) shape: [usize; 2],
}

impl<'a> Grid<'a> {
    /// A grid of `shape` (rows, columns). With `transposed`, the tensor's first dimension runs over columns.
    pub fn new(
        tensor: &Tensor<'a>,
        bits: usize,
        along: Along,
        shape: [usize; 2],
        transposed: bool,
    ) -> Result<Self> {
        let per = (8 * tensor.dtype().size() / bits).max(1);
        let packed = usize::from(along == Along::Columns);
        let mut stored = shape;
        stored[packed] = stored[packed].div_ceil(per);
        if transposed {
            stored.reverse();
        }
        let order = if transposed {
            "inputs, outputs"
        } else {
            "outputs, inputs"
        };
        let view = tensor
            .shaped(&stored)
            .filter(|_| bits <= 8 * tensor.dtype().size());
        let view =
            view.ok_or_else(|| tensor.unexpected(format_args!("shape {stored:?} ({order})")))?;
        Ok(Self {
            tensor: if transposed { view.transposed() } else { view },
            bits,
            along,
            shape,
        })
    }

    /// A grid with one value in each element.
    pub fn plain(tensor: &Tensor<'a>, shape: [usize; 2], transposed: bool) -> Result<Self> {
        Self::new(
            tensor,
            8 * tensor.dtype().size(),
            Along::Columns,
            shape,
            transposed,
        )
    }

    /// How many bits from the first value `index` lies, along rows (axis 0) or columns (axis 1).
    fn bit(&self, axis: usize, index: usize) -> usize {
        let per = 8 * self.tensor.dtype().size() / self.bits;
        let stride = 8 * self.tensor.stride(axis);
        match (self.along, axis) {
            (Along::Columns, 1) | (Along::Rows, 0) => {
                index / per * stride + index % per * self.bits
            }
            (Along::ShuffledRows(order), 0) => {
                let slot = index / 8 * 8 + usize::from(order[index % 8]);
                slot / per * stride + slot % per * self.bits
            }
            _ => index * stride,
        }
    }

    /// Numbers that differ between any two grids that read the same bytes differently.
    pub(super) fn description(&self) -> [usize; 7] {
        [
            self.bits,
            self.shape[0],
            self.shape[1],
            self.bit(0, 1),
            self.bit(0, 64),
            self.bit(1, 1),
            self.bit(1, 64),
        ]
    }

    /// Whether each aligned 32 bits of a row's values are four consecutive bytes.
    pub(super) fn has_words(&self) -> bool {
        let size = self.tensor.dtype().size();
        self.along == Along::Columns && (size >= 4 || self.tensor.stride(1) == size)
    }

    /// Maps just the bytes that hold these rows and columns. `None` stands for padding, which reads as zero.
    pub(super) fn window(
        &self,
        rows: impl Iterator<Item = Option<usize>>,
        columns: impl Iterator<Item = Option<usize>>,
    ) -> Result<Window<'a>> {
        let mut bits: [Vec<_>; 2] = [
            rows.map(|row| row.map(|row| self.bit(0, row))).collect(),
            columns
                .map(|column| column.map(|column| self.bit(1, column)))
                .collect(),
        ];
        let (mut start, mut last) = (0, 0);
        for axis in &mut bits {
            let first = axis.iter().flatten().min().map_or(0, |bit| bit / 8);
            axis.iter_mut().flatten().for_each(|bit| *bit -= 8 * first);
            (start, last) = (
                start + first,
                last + axis.iter().flatten().max().unwrap_or(&0),
            );
        }
        let [rows, columns] = bits;
        Ok(Window {
            bytes: self
                .tensor
                .bytes(start..start + (last + self.bits).div_ceil(8))?,
            rows,
            columns,
            bits: self.bits,
        })
    }
}

/// Some rows and columns of a grid, as offsets in bits.
pub(super) struct Window<'a> {
    pub bytes: Bytes<'a>,
    pub rows: Vec<Option<usize>>,
    pub columns: Vec<Option<usize>>,
    pub bits: usize,
}

impl Window<'_> {
    #[inline(always)]
    pub fn get(&self, row: usize, column: usize) -> Option<u64> {
        let bit = self.rows[row]? + self.columns[column]?;
        let value = read_bits(&self.bytes[bit / 8..], self.bits);
        Some(if self.bits == 4 {
            value >> (bit % 8) & 15
        } else {
            value
        })
    }
}
