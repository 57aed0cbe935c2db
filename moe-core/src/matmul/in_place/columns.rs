//! Float weights that are stored with their inputs first, as `[K, N]`, and how to stage them.
//!
//! A line of a float panel has one word for each of 16 outputs: an f32, or the 16-bit weights of two inputs
//! that follow each other. So these weights need no transposition. A line is a copy from one stored row, or
//! two rows zipped.

use crate::format::{IndexMap, K_TILE, Layout, N_TILE, ROW_SCALE_BYTES};
use crate::matmul::kernels::prefetch::LaterRuns;
use crate::simd::{Isa, LINE, Simd, dispatch};
use crate::tensor::Tensor;
use std::ops::Range;

/// What a stored row has for two N tiles of f32.
const MOST_STAGED_BYTES: usize = 2 * N_TILE * size_of::<f32>();

#[derive(Clone, Copy)]
pub struct StoredColumns<'m> {
    /// From the first weight to the end of the last.
    pub bytes: &'m [u8],
    /// From one input's weights to the next one's.
    pub pitch: usize,
    /// The size of one input's weights.
    pub row_bytes: usize,
    pub element_bytes: usize,
    pub inputs: usize,
    /// Whether the outputs of gate and up alternate. The bytes then start with gate's, for either matrix.
    pub is_interleaved: bool,
}

impl<'m> StoredColumns<'m> {
    /// Some `outputs` of a tensor with two dimensions, of which the first runs over the outputs. `None`
    /// unless it is floats in memory, with the outputs of each input side by side.
    pub fn new(tensor: &Tensor<'m>, outputs: &IndexMap) -> Option<Self> {
        let (element_bytes, inputs) = (tensor.dtype().size(), tensor.shape()[1]);
        let has_rows = inputs == 1 || tensor.stride(1) == element_bytes;
        let has_columns = tensor.shape()[0] == 1 || tensor.stride(0) == element_bytes;
        if has_rows || !has_columns || !tensor.dtype().is_float() || outputs.stride > 2 {
            return None;
        }
        let first = outputs.get(0)? / outputs.stride * outputs.stride * element_bytes;
        let row_bytes = outputs.range().len() * outputs.stride * element_bytes;
        let pitch = tensor.stride(1);
        Some(Self {
            bytes: &tensor.in_memory()?[first..][..(inputs - 1) * pitch + row_bytes],
            pitch,
            row_bytes,
            element_bytes,
            inputs,
            is_interleaved: outputs.stride == 2,
        })
    }

    /// Whether one sweep can take this matrix and `other`.
    pub fn is_like(&self, other: &Self) -> bool {
        let outline = |it: &Self| {
            (
                it.pitch,
                it.row_bytes,
                it.element_bytes,
                it.inputs,
                it.is_interleaved,
            )
        };
        outline(self) == outline(other)
    }

    /// What a stored row has for each N tile of the matrix.
    #[inline(always)]
    pub fn n_tile_bytes(&self) -> usize {
        (1 + usize::from(self.is_interleaved)) * N_TILE * self.element_bytes
    }

    /// Where an N tile's weights for an input start, or would if there were so many.
    #[inline(always)]
    pub fn address_of(&self, input: usize, n_tile: usize) -> *const u8 {
        let offset = input * self.pitch + n_tile * self.n_tile_bytes();
        self.bytes.as_ptr().wrapping_add(offset)
    }
}

/// Writes two N tiles of some K tiles as panels. They are `n_tile` and the next, or else gate's and up's of
/// that number. Weights that the matrix lacks are zero.
pub(super) struct StageColumns<'a> {
    pub columns: &'a StoredColumns<'a>,
    pub n_tile: usize,
    pub k_tiles: Range<usize>,
    /// The layout of the staged N tiles.
    pub layout: &'a Layout,
    pub staged: &'a mut [u8],
    pub later: &'a mut LaterRuns,
    /// For so many of the staged inputs, as many bytes are prefetched as they have.
    pub prefetching_inputs: usize,
}

impl StageColumns<'_> {
    pub fn run(self, isa: Isa) {
        dispatch!(isa, |s| {
            match (self.columns.element_bytes, self.columns.is_interleaved) {
                (2, false) => self.each_line::<_, 2, { MOST_STAGED_BYTES / 2 }>(s, zip),
                (2, true) => self.each_line::<_, 2, { MOST_STAGED_BYTES / 2 }>(s, zip_apart),
                (_, false) => self.each_line::<_, 1, MOST_STAGED_BYTES>(s, copy),
                (_, true) => self.each_line::<_, 1, MOST_STAGED_BYTES>(s, copy_apart),
            }
        })
    }

    /// `line_of` gives the line of one of the four panels, from the `BYTES` that each of `INPUTS` has.
    #[inline(always)]
    fn each_line<S: Simd, const INPUTS: usize, const BYTES: usize>(
        self,
        s: S,
        line_of: impl Fn(S, [&[u8; BYTES]; INPUTS], usize) -> S::V,
    ) {
        let Self { columns, later, .. } = self;
        let inputs = self.k_tiles.start * K_TILE..self.k_tiles.end * K_TILE;
        let lines = inputs.len() / INPUTS;
        let mut panels = self.staged.chunks_exact_mut(self.layout.panel_bytes);
        let panels: [&mut [[u8; LINE]]; 4] = std::array::from_fn(|_| {
            let panel = panels.next().expect("there is space for two N tiles");
            &mut panel[ROW_SCALE_BYTES..].as_chunks_mut().0[..lines]
        });
        let first_byte = self.n_tile * columns.n_tile_bytes();
        let stored_bytes = BYTES.min(columns.row_bytes - first_byte);
        let is_whole = stored_bytes == BYTES && inputs.end <= columns.inputs;
        let mut padded = [[0; BYTES]; INPUTS];
        for line in 0..lines {
            if line * INPUTS < self.prefetching_inputs {
                for _ in 0..INPUTS {
                    let first = later.take(BYTES / LINE);
                    (0..BYTES / LINE)
                        .for_each(|line| s.prefetch_far(first.wrapping_add(line * LINE)));
                }
            }
            let first_input = inputs.start + line * INPUTS;
            let stored =
                |index: usize| &columns.bytes[(first_input + index) * columns.pitch + first_byte..];
            let rows: [&[u8; BYTES]; INPUTS] = if is_whole {
                std::array::from_fn(|index| {
                    stored(index)
                        .first_chunk()
                        .expect("the row has both N tiles")
                })
            } else {
                for (index, to) in padded.iter_mut().enumerate() {
                    match first_input + index < columns.inputs {
                        true => to[..stored_bytes].copy_from_slice(&stored(index)[..stored_bytes]),
                        false => to.fill(0),
                    }
                }
                padded.each_ref()
            };
            for panel in 0..4 {
                panels[panel][line] = s.to_bytes(line_of(s, rows, panel));
            }
        }
    }
}

type SixteenBitRows<'a> = [&'a [u8; MOST_STAGED_BYTES / 2]; 2];

#[inline(always)]
fn zip<S: Simd>(s: S, rows: SixteenBitRows, panel: usize) -> S::V {
    let (even, odd) = (&rows[0].as_chunks().0[panel], &rows[1].as_chunks().0[panel]);
    // As a bf16, any 16 bits widen to the upper half of a word.
    s.or(s.widen_u16(even), s.widen_bf16(odd))
}

/// Each stored word has a weight of gate, and above it one of up. The first two panels are gate's.
#[inline(always)]
fn zip_apart<S: Simd>(s: S, rows: SixteenBitRows, panel: usize) -> S::V {
    let even = s.load_bytes(&rows[0].as_chunks().0[panel % 2]);
    let odd = s.load_bytes(&rows[1].as_chunks().0[panel % 2]);
    match panel / 2 {
        0 => s.merge_u16(even, s.shl(odd, 16)),
        _ => s.merge_u16(s.shr(even, 16), odd),
    }
}

#[inline(always)]
fn copy<S: Simd>(s: S, [row]: [&[u8; MOST_STAGED_BYTES]; 1], panel: usize) -> S::V {
    s.load_bytes(&row.as_chunks().0[panel])
}

/// Gate has the even words, and up the odd ones.
#[inline(always)]
fn copy_apart<S: Simd>(s: S, [row]: [&[u8; MOST_STAGED_BYTES]; 1], panel: usize) -> S::V {
    let words = row.as_chunks::<{ 2 * LINE }>().0[panel % 2]
        .as_chunks::<4>()
        .0;
    let picked: [[u8; 4]; LINE / 4] = std::array::from_fn(|lane| words[2 * lane + panel / 2]);
    s.load_bytes(&bytemuck::cast(picked))
}
