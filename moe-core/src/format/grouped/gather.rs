//! Turns stored codes, in any layout, into words: 32 bits of consecutive columns of one row.

use crate::format::K_TILE;
use crate::simd::{Isa, LANES, LINE, Simd, dispatch};
use crate::tensor::Window;
use bytemuck::{cast, cast_ref};

/// Columns lie too far apart for the CPU to see a stream in them, so they are prefetched this far
/// ahead.
const COLUMNS_AHEAD: usize = 16;

/// The words of some rows of a window.
pub(super) struct Words<'a> {
    window: &'a Window<'a>,
    /// The rows' offsets in bits.
    rows: &'a [Option<usize>],
    /// The first K tiles, whose words the window holds as they are.
    direct_k_tiles: usize,
    /// The words of the other K tiles, as `[line][row]`.
    gathered: Vec<u32>,
}

impl<'a> Words<'a> {
    pub fn new(
        isa: Isa,
        window: &'a Window<'a>,
        rows: &'a [Option<usize>],
        direct_k_tiles: usize,
    ) -> Self {
        let gathered = match &window.columns[direct_k_tiles * K_TILE..] {
            [] => Vec::new(),
            columns => Gather {
                bytes: &window.bytes,
                bits: window.bits,
                rows,
                columns,
            }
            .run(isa),
        };
        Self {
            window,
            rows,
            direct_k_tiles,
            gathered,
        }
    }

    /// The lines of one K tile, for the 16 rows from `row` on. Padding is zero.
    #[inline(always)]
    pub fn lines<const BITS: usize>(&self, row: usize, k_tile: usize) -> [[u32; LANES]; BITS] {
        let mut lines = [[0; LANES]; BITS];
        if let Some(k_tile) = k_tile.checked_sub(self.direct_k_tiles) {
            for (index, line) in lines.iter_mut().enumerate() {
                let start = (k_tile * BITS + index) * self.rows.len() + row;
                line.copy_from_slice(&self.gathered[start..][..LANES]);
            }
            return lines;
        }
        let columns = &self.window.columns[k_tile * K_TILE..][..K_TILE];
        let offset = |line: usize| columns[line * 32 / BITS].unwrap_or(0) / 8;
        let offsets: [usize; BITS] = std::array::from_fn(offset);
        let bytes = &*self.window.bytes;
        for (lane, start) in self.rows[row..][..LANES].iter().enumerate() {
            let Some(start) = start else { continue };
            let bytes = &bytes[start / 8..];
            for line in 0..BITS {
                lines[line][lane] = word_at(bytes, offsets[line]);
            }
        }
        lines
    }
}

/// Builds the words of some columns, as `[line][row]`, a column at a time.
///
/// Where the inputs come first, as in AWQ, 32 bits of a column hold the codes of several rows, each
/// in a *slot*. So those bits are read once, and then every slot is shifted into place for all
/// rows.
struct Gather<'a> {
    bytes: &'a [u8],
    bits: usize,
    /// Where each row starts, in bits.
    rows: &'a [Option<usize>],
    columns: &'a [Option<usize>],
}

/// The byte at which the 32 bits that hold `bit` start.
fn word_of(bit: usize) -> usize {
    bit / 32 * 4
}

/// The place of `bit` in those 32.
fn slot_of(bit: usize) -> usize {
    bit % 32
}

impl Gather<'_> {
    fn run(self, isa: Isa) -> Vec<u32> {
        dispatch!(isa, |s| {
            let offsets = self.distinct(word_of);
            let slots = self.distinct(slot_of);
            let cache_lines = self.distinct(|bit| bit / 8 / LINE * LINE);

            // The words in the making, as `[slot][offset]`. One more stays zero, for padding.
            let pitch = offsets.len().next_multiple_of(LANES);
            let mut words = vec![0u32; slots.len() * pitch + 1];
            let place = |bit: usize| {
                let slot = slots.partition_point(|&slot| slot < slot_of(bit));
                let offset = offsets.partition_point(|&offset| offset < word_of(bit));
                slot * pitch + offset
            };
            let padding = words.len() - 1;
            let places: Vec<_> = self
                .rows
                .iter()
                .map(|row| row.map_or(padding, place))
                .collect();

            let per_word = 32 / self.bits;
            let mask = s.splat_bits(u32::MAX >> (32 - self.bits));
            let mut stored = vec![[0u32; LANES]; pitch / LANES];
            let mut gathered = Vec::with_capacity(self.columns.len() / per_word * self.rows.len());
            for (index, column) in self.columns.iter().enumerate() {
                if let Some(Some(later)) = self.columns.get(index + COLUMNS_AHEAD) {
                    for line in &cache_lines {
                        s.prefetch_far(self.bytes.as_ptr().wrapping_add(later / 8 + line));
                    }
                }
                if let Some(column) = column {
                    let bytes = &self.bytes[column / 8..];
                    for (word, &offset) in stored.as_flattened_mut().iter_mut().zip(&offsets) {
                        *word = word_at(bytes, offset);
                    }
                    let to_bit = (index % per_word * self.bits) as u32;
                    for (slot, words) in slots.iter().zip(words.chunks_mut(pitch.max(1))) {
                        let from_bit = (slot + column % 8) as u32;
                        for (words, stored) in
                            words.as_chunks_mut::<LANES>().0.iter_mut().zip(&stored)
                        {
                            let codes =
                                s.and(s.shr(s.load_bytes(cast_ref(stored)), from_bit), mask);
                            let so_far = s.load_bytes(cast_ref(words));
                            *words = cast(s.to_bytes(s.or(so_far, s.shl(codes, to_bit))));
                        }
                    }
                }
                if index % per_word == per_word - 1 {
                    gathered.extend(places.iter().map(|&place| words[place]));
                    words.fill(0);
                }
            }
            gathered
        })
    }

    /// The values that `of` gives for the rows' offsets, sorted.
    fn distinct(&self, of: fn(usize) -> usize) -> Vec<usize> {
        let mut all: Vec<_> = self.rows.iter().flatten().map(|&bit| of(bit)).collect();
        all.sort_unstable();
        all.dedup();
        all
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
