//! Turns a source's codes, in any layout, into words: 32 bits of consecutive columns of one row.

use super::grid::Window;
use super::layout::STEP;
use crate::Isa;
use crate::simd::{LANES, LINE, Routine, Simd, dispatch};
use bytemuck::{cast, cast_ref};

/// Columns lie too far apart for the CPU to see a stream in them, so they are prefetched this many ahead.
const COLUMNS_AHEAD: usize = 16;

/// The codes of some rows.
pub(super) struct Codes<'a> {
    window: Window<'a>,
    /// The first steps, whose words the source holds as they are.
    whole_steps: usize,
    /// The words of the other steps, as `[line][row]`.
    gathered: Vec<u32>,
}

impl<'a> Codes<'a> {
    pub fn new(isa: Isa, window: Window<'a>, whole_steps: usize) -> Self {
        let columns = &window.columns[whole_steps * STEP..];
        let gathered = if columns.is_empty() {
            Vec::new()
        } else {
            dispatch(
                isa,
                Gather {
                    window: &window,
                    columns,
                },
            )
        };
        Self {
            window,
            whole_steps,
            gathered,
        }
    }

    /// The lines of one step, for the 16 rows from `row` on. Padding is zero.
    #[inline(always)]
    pub fn lines<const BITS: usize>(&self, row: usize, step: usize) -> [[u32; LANES]; BITS] {
        let (window, mut lines) = (&self.window, [[0; LANES]; BITS]);
        if let Some(step) = step.checked_sub(self.whole_steps) {
            for (index, line) in lines.iter_mut().enumerate() {
                line.copy_from_slice(
                    &self.gathered[(step * BITS + index) * window.rows.len() + row..][..LANES],
                );
            }
            return lines;
        }
        let columns = &window.columns[step * STEP..][..STEP];
        let offsets: [usize; BITS] =
            std::array::from_fn(|line| columns[line * 32 / BITS].unwrap_or(0) / 8);
        for (lane, start) in window.rows[row..][..LANES].iter().enumerate() {
            let Some(start) = start else { continue };
            let bytes = &window.bytes[start / 8..];
            for line in 0..BITS {
                lines[line][lane] = word_at(bytes, offsets[line]);
            }
        }
        lines
    }
}

/// Builds the words of some columns, as `[line][row]`, a column at a time.
///
/// Where the inputs come first, as in AWQ, 32 bits of a column hold the codes of several rows, each in a *slot*. So
/// those bits are read once, and then every slot is shifted into place for all rows together.
struct Gather<'a> {
    window: &'a Window<'a>,
    columns: &'a [Option<usize>],
}

impl Gather<'_> {
    /// The values that `of` gives for the rows' offsets in bits, sorted.
    fn distinct(&self, of: fn(usize) -> usize) -> Vec<usize> {
        let mut all: Vec<_> = self
            .window
            .rows
            .iter()
            .flatten()
            .map(|&bit| of(bit))
            .collect();
        all.sort_unstable();
        all.dedup();
        all
    }
}

impl Routine for Gather<'_> {
    type Output = Vec<u32>;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> Vec<u32> {
        let Window {
            bytes, rows, bits, ..
        } = self.window;
        let offsets = self.distinct(|bit| bit / 32 * 4);
        let slots = self.distinct(|bit| bit % 32);
        let cache_lines = self.distinct(|bit| bit / 8 / LINE * LINE);
        // `[slot][offset]`, then one word that stays zero, for padding.
        let pitch = offsets.len().next_multiple_of(LANES);
        let mut words = vec![0u32; slots.len() * pitch + 1];
        let place = |bit: usize| {
            slots.partition_point(|&slot| slot < bit % 32) * pitch
                + offsets.partition_point(|&at| at < bit / 32 * 4)
        };
        let places: Vec<_> = rows
            .iter()
            .map(|row| row.map_or(words.len() - 1, place))
            .collect();

        let (per, mask) = (32 / bits, s.splat_bits(u32::MAX >> (32 - bits)));
        let mut read = vec![[0u32; LANES]; pitch / LANES];
        let mut gathered = Vec::with_capacity(self.columns.len() / per * rows.len());
        for (index, column) in self.columns.iter().enumerate() {
            if let Some(Some(later)) = self.columns.get(index + COLUMNS_AHEAD) {
                for line in &cache_lines {
                    s.prefetch_far(bytes.as_ptr().wrapping_add(later / 8 + line));
                }
            }
            if let Some(column) = column {
                let bytes = &bytes[column / 8..];
                for (read, &offset) in read.as_flattened_mut().iter_mut().zip(&offsets) {
                    *read = word_at(bytes, offset);
                }
                for (slot, words) in slots.iter().zip(words.chunks_mut(pitch.max(1))) {
                    let (from, to) = ((slot + column % 8) as u32, (index % per * bits) as u32);
                    for (words, read) in words.as_chunks_mut::<LANES>().0.iter_mut().zip(&read) {
                        let codes =
                            s.shl(s.and(s.shr(s.load_bytes(cast_ref(read)), from), mask), to);
                        *words = cast(s.to_bytes(s.or(s.load_bytes(cast_ref(words)), codes)));
                    }
                }
            }
            if index % per == per - 1 {
                gathered.extend(places.iter().map(|&place| words[place]));
                words.fill(0);
            }
        }
        gathered
    }
}

/// The four bytes at `offset`. Those past the end are zero.
#[inline(always)]
fn word_at(bytes: &[u8], offset: usize) -> u32 {
    #[cold]
    fn last(bytes: &[u8]) -> u32 {
        bytes
            .iter()
            .rfold(0, |word, &byte| word << 8 | u32::from(byte))
    }
    match bytes.get(offset..offset + 4) {
        Some(word) => bytemuck::pod_read_unaligned(word),
        None => last(&bytes[offset..]),
    }
}
