//! Which rows and columns of a stored matrix a packed one holds.

use std::ops::Range;
use std::sync::Arc;

/// The stored column of each packed one, where a format has had to gather or pad its groups.
#[derive(Clone, Debug)]
pub struct ColumnOrder(Arc<[u32]>);

impl ColumnOrder {
    /// No matrix has this many columns.
    const PADDING: u32 = u32::MAX;

    /// `None` is a column of padding.
    pub fn new(columns: impl Iterator<Item = Option<usize>>) -> Self {
        let entry = |column: Option<usize>| column.map_or(Self::PADDING, |column| column as u32);
        Self(columns.map(entry).collect())
    }

    /// Packed columns.
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    fn get(&self, packed: usize) -> Option<usize> {
        let column = self.0[packed];
        (column != Self::PADDING).then_some(column as usize)
    }

    /// Fills `packed` from a token's `stored` values. Padding is zero.
    pub(crate) fn gather(&self, stored: &[f32], packed: &mut [f32]) {
        let (listed, rest) = packed.split_at_mut(self.len());
        for (value, &column) in listed.iter_mut().zip(self.0.iter()) {
            *value = *stored.get(column as usize).unwrap_or(&0.0);
        }
        rest.fill(0.0);
    }

    /// The reverse of [`Self::gather`].
    pub(crate) fn scatter(&self, packed: &[f32], stored: &mut [f32]) {
        for (&value, &column) in packed.iter().zip(self.0.iter()) {
            if column != Self::PADDING {
                stored[column as usize] = value;
            }
        }
    }
}

/// Maps packed rows or columns to stored ones: through `range`, then `order`, then
/// `first + stride · _`.
#[derive(Clone, Debug)]
pub struct IndexMap {
    pub(crate) range: Range<usize>,
    pub(crate) order: Option<ColumnOrder>,
    /// With `stride`, picks gate or up out of a tensor that holds both.
    pub(crate) first: usize,
    pub(crate) stride: usize,
}

impl IndexMap {
    pub(crate) fn new(range: Range<usize>, order: Option<ColumnOrder>) -> Self {
        Self {
            range,
            order,
            first: 0,
            stride: 1,
        }
    }

    /// The packed indices that this covers, counted as in the whole matrix.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// The stored index of a packed one, counted from the start of the range. `None` is padding.
    pub fn get(&self, index: usize) -> Option<usize> {
        let mut at = self.range.start + index;
        if at >= self.range.end {
            return None;
        }
        if let Some(order) = &self.order {
            at = order.get(at)?;
        }
        Some(self.first + self.stride * at)
    }

    /// [`Self::get`] of each of `indices`.
    pub fn map(&self, indices: Range<usize>) -> impl Iterator<Item = Option<usize>> + Clone {
        indices.map(|index| self.get(index))
    }

    /// Adds numbers that differ between any two maps.
    pub(crate) fn describe(&self, numbers: &mut Vec<usize>) {
        numbers.extend([self.range.start, self.range.end, self.first, self.stride]);
        if let Some(ColumnOrder(order)) = &self.order {
            numbers.extend(order.iter().map(|&column| column as usize));
        }
    }
}

/// The rows and columns of a stored matrix that go into one packed matrix.
#[derive(Clone, Debug)]
pub struct MatrixPart {
    /// The outputs.
    pub rows: IndexMap,
    /// The inputs. The range starts at a multiple of the storage's `column_unit`.
    pub columns: IndexMap,
}
