//! Panels with a row that is too uneven or too extreme for the rounding kernels. Their products are
//! made again in plain f32, from the same encoded tokens.

use super::KernelTable;
use super::call::{Call, SCRATCH_BYTES};
use super::encoding::Encoding;
use crate::format::{K_TILE, N_TILE};
use crate::simd::{Isa, LANES, LINE, Simd, dispatch};

/// Columns that are expanded at a time.
const RUN: usize = 256;
const _: () = assert!(RUN * LINE < SCRATCH_BYTES);

/// Overwrites the outputs of one panel of a call, leaving out the outliers as a kernel does.
pub(super) fn multiply(
    isa: Isa,
    table: &KernelTable,
    encoding: Encoding,
    call: &mut Call,
    panel: usize,
) {
    let layout = call.layout;
    let pitch = call.n_tiles() * N_TILE;
    let bytes = &call.weights[panel * layout.panel_bytes..][..layout.panel_bytes];
    let k_tiles = call.k_tiles();
    let columns = k_tiles.start * K_TILE..k_tiles.end * K_TILE;
    let (_, buffer, _) = bytemuck::pod_align_to_mut(call.scratch);
    for first in columns.clone().step_by(RUN) {
        let weights = &mut buffer[..RUN.min(columns.end - first)];
        (table.expand)(isa, layout, bytes, first / K_TILE, weights);
        for (encoded, out) in call
            .encoded_tokens
            .iter()
            .zip(call.out.chunks_exact_mut(pitch))
        {
            let out = &mut out.as_chunks_mut().0[panel];
            if first == columns.start {
                *out = [0.0; LANES];
            }
            let add_products = AddProducts {
                weights,
                encoding,
                encoded,
                first_k_tile: call.first_k_tile + first / K_TILE,
                k_tiles: call.encoded_k_tiles,
                out,
            };
            add_products.run(isa);
        }
    }
}

/// One token times a run of a panel's columns.
struct AddProducts<'a> {
    weights: &'a [[f32; LANES]],
    encoding: Encoding,
    encoded: &'a [u8],
    first_k_tile: usize,
    /// The K tiles of the whole encoded token.
    k_tiles: usize,
    out: &'a mut [f32; LANES],
}

impl AddProducts<'_> {
    fn run(self, isa: Isa) {
        dispatch!(isa, |s| {
            let mut values = [[0.0; K_TILE]; RUN / K_TILE];
            for (index, to) in values[..self.weights.len() / K_TILE].iter_mut().enumerate() {
                let k_tile = self.first_k_tile + index;
                self.encoding.decode(self.encoded, self.k_tiles, k_tile, to);
            }
            // Four sums do not wait on each other.
            let mut sums = [s.load(self.out), s.zero(), s.zero(), s.zero()];
            let values = values.as_flattened().as_chunks::<4>().0;
            for (weights, values) in self.weights.as_chunks::<4>().0.iter().zip(values) {
                for index in 0..4 {
                    let value = s.splat(values[index]);
                    sums[index] = s.mul_add(s.load(&weights[index]), value, sums[index]);
                }
            }
            *self.out = s.to_floats(s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3])));
        })
    }
}
