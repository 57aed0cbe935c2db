//! Some rows and columns of a matrix of codes, to read or to write.

use super::data::Data;
use super::view::read_bits;
use crate::base::Result;
use std::borrow::Cow;
use std::ops::Range;

/// In a file, a gap of up to this many bytes is cheaper to read than to skip with another call.
const READ_THROUGH_BYTES: usize = 4096;

/// Some rows and columns of a [`CodeView`](super::CodeView), in memory.
pub struct Window<'a> {
    pub(crate) bytes: Cow<'a, [u8]>,
    /// The offset in bits of each row and each column, or `None` for padding.
    pub(crate) rows: Vec<Option<usize>>,
    pub(crate) columns: Vec<Option<usize>>,
    pub(crate) bits: usize,
    /// Whether each aligned 32 bits of a row's values are four consecutive bytes.
    pub(crate) has_words: bool,
}

impl<'a> Window<'a> {
    /// Fetches the bytes that hold the values, and makes the offsets count from the first of them.
    ///
    /// A *stretch* is the wanted bytes of one row, or with `column_major` of one column.
    pub(super) fn load(&mut self, data: &Data<'a>, column_major: bool) -> Result<()> {
        let (stretches, within) = match column_major {
            true => (&mut self.columns, &mut self.rows),
            false => (&mut self.rows, &mut self.columns),
        };
        let skipped = within.iter().flatten().min().map_or(0, |bit| bit / 8);
        for bit in within.iter_mut().flatten() {
            *bit -= 8 * skipped;
        }
        let stretch_bits = within.iter().flatten().max().unwrap_or(&0) + self.bits;

        let mut starts: Vec<usize> = stretches.iter().flatten().copied().collect();
        starts.sort_unstable();
        if starts.is_empty() {
            // The other offsets must still lie within the bytes.
            starts.push(0);
        }
        let read_through = match data {
            Data::Memory(_) => usize::MAX,
            Data::File { .. } => READ_THROUGH_BYTES,
        };
        let bytes_of = |bit: usize| bit / 8..(bit + stretch_bits).div_ceil(8);
        let ranges = join(starts.into_iter().map(bytes_of), read_through);
        self.bytes = data.skip(skipped).read(&ranges)?;

        // The ranges now lie end to end, so each has moved up by the gaps before it.
        let mut gaps = Vec::new();
        let mut filled = 0;
        for range in &ranges {
            gaps.push(range.start - filled);
            filled += range.len();
        }
        for bit in stretches.iter_mut().flatten() {
            let range = ranges.partition_point(|range| range.end <= *bit / 8);
            *bit -= 8 * gaps[range];
        }
        Ok(())
    }

    /// A row of a window on consecutive columns of bytes. Padding gives `None`.
    pub(crate) fn row_of_bytes(&self, row: usize) -> Option<Cow<'_, [u8]>> {
        let start = self.rows[row]? / 8;
        let columns = 0..self.columns.len();
        if self.has_words {
            return Some(Cow::Borrowed(&self.bytes[start..][columns]));
        }
        let byte = |column| self.get(row, column).unwrap_or(0) as u8;
        Some(columns.map(byte).collect())
    }

    /// The bits of a value, by its place in the window. Padding gives `None`.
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

/// Joins sorted ranges that are at most `gap` apart.
fn join(ranges: impl Iterator<Item = Range<usize>>, gap: usize) -> Vec<Range<usize>> {
    let mut joined: Vec<Range<usize>> = Vec::new();
    for range in ranges {
        match joined.last_mut() {
            Some(last) if range.start <= last.end.saturating_add(gap) => last.end = range.end,
            _ => joined.push(range),
        }
    }
    joined
}
