//! Finding the value at (row, column) in a tensor whose elements may each hold several.

use super::{Tensor, Window};
use crate::base::Result;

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

/// Where each value is. Its offset in bits is that of its row plus that of its column.
#[derive(Clone, Copy, Debug)]
struct Addressing {
    bits: usize,
    along: Along,
    element_bytes: usize,
    /// Bytes from one element to the next, down the rows and across the columns.
    row_stride: usize,
    column_stride: usize,
}

impl Addressing {
    fn row_bit(&self, row: usize) -> usize {
        match self.along {
            Along::Columns => 8 * row * self.row_stride,
            Along::Rows => self.slot_bit(row, self.row_stride),
            Along::ShuffledRows(order) => {
                let slot = row / 8 * 8 + usize::from(order[row % 8]);
                self.slot_bit(slot, self.row_stride)
            }
        }
    }

    fn column_bit(&self, column: usize) -> usize {
        match self.along {
            Along::Columns => self.slot_bit(column, self.column_stride),
            _ => 8 * column * self.column_stride,
        }
    }

    /// The offset of a value in the direction in which several share an element.
    fn slot_bit(&self, slot: usize, stride: usize) -> usize {
        let per_element = 8 * self.element_bytes / self.bits;
        8 * (slot / per_element) * stride + slot % per_element * self.bits
    }

    fn row_bits(&self, rows: impl Iterator<Item = Option<usize>>) -> Vec<Option<usize>> {
        rows.map(|row| Some(self.row_bit(row?))).collect()
    }

    fn column_bits(&self, columns: impl Iterator<Item = Option<usize>>) -> Vec<Option<usize>> {
        columns
            .map(|column| Some(self.column_bit(column?)))
            .collect()
    }

    /// Whether each aligned 32 bits of a row's values are four consecutive bytes.
    fn has_words(&self) -> bool {
        let is_gapless = self.element_bytes >= 4 || self.column_stride == self.element_bytes;
        self.along == Along::Columns && is_gapless
    }
}

/// A matrix of codes or scales, checked against the tensor that holds it.
#[derive(Clone, Debug)]
pub struct CodeView<'a> {
    /// With the matrix's rows as its first dimension.
    tensor: Tensor<'a>,
    addressing: Addressing,
    shape: [usize; 2],
}

impl<'a> CodeView<'a> {
    /// A matrix of `shape` (rows, columns) whose values have `bits` bits: 4, or whole bytes. With
    /// `transposed`, the tensor's first dimension runs over columns.
    pub fn new(
        tensor: &Tensor<'a>,
        bits: usize,
        along: Along,
        shape: [usize; 2],
        transposed: bool,
    ) -> Result<Self> {
        let element_bytes = tensor.dtype().size();
        let per_element = (8 * element_bytes / bits).max(1);
        let [rows, columns] = shape;
        let mut stored = match along {
            Along::Columns => [rows, columns.div_ceil(per_element)],
            _ => [rows.div_ceil(per_element), columns],
        };
        if transposed {
            stored.reverse();
        }
        let Some(view) = tensor.shaped(&stored).filter(|_| bits <= 8 * element_bytes) else {
            let order = if transposed {
                "inputs, outputs"
            } else {
                "outputs, inputs"
            };
            return Err(tensor.unexpected(format_args!("shape {stored:?} ({order})")));
        };
        let tensor = if transposed { view.transposed() } else { view };
        let addressing = Addressing {
            bits,
            along,
            element_bytes,
            row_stride: tensor.stride(0),
            column_stride: tensor.stride(1),
        };
        Ok(Self {
            tensor,
            addressing,
            shape,
        })
    }

    /// A matrix with one value in each element.
    pub fn plain(tensor: &Tensor<'a>, shape: [usize; 2], transposed: bool) -> Result<Self> {
        let bits = 8 * tensor.dtype().size();
        Self::new(tensor, bits, Along::Columns, shape, transposed)
    }

    /// The tensor, with the matrix's rows as its first dimension.
    pub fn tensor(&self) -> &Tensor<'a> {
        &self.tensor
    }

    /// Rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// Bits in a value.
    pub fn bits(&self) -> usize {
        self.addressing.bits
    }

    /// Whether a column's values lie closer together than a row's.
    pub(crate) fn is_column_major(&self) -> bool {
        self.addressing.row_stride < self.addressing.column_stride
    }

    /// Numbers that differ between any two views that read the same bytes differently.
    pub(crate) fn description(&self) -> [usize; 7] {
        let at = &self.addressing;
        let [rows, columns] = self.shape;
        // The second value shows the order within an element, and the 65th the stride.
        [
            at.bits,
            rows,
            columns,
            at.row_bit(1),
            at.row_bit(64),
            at.column_bit(1),
            at.column_bit(64),
        ]
    }

    /// Reads these rows and columns. `None` stands for padding, which has no value.
    pub fn window(
        &self,
        rows: impl Iterator<Item = Option<usize>>,
        columns: impl Iterator<Item = Option<usize>>,
    ) -> Result<Window<'a>> {
        let mut window = Window {
            bytes: Default::default(),
            rows: self.addressing.row_bits(rows),
            columns: self.addressing.column_bits(columns),
            bits: self.bits(),
            has_words: self.addressing.has_words(),
        };
        window.load(self.tensor.data(), self.is_column_major())?;
        Ok(window)
    }
}
