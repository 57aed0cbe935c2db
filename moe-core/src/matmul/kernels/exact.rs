//! Two uses of weights that are decoded exactly to f32.
//!
//! [`add_outliers`] multiplies the few channels that an encoding has left out of its integers. [`expand`] writes a
//! whole panel as floats, from which loading takes the row scales and the statistics of the error estimate.

use crate::format::{Cursor, Format, Group, K_TILE, Layout, starts_group, weights};
use crate::matmul::call::Call;
use crate::matmul::encoding::Encoding;
use crate::simd::{Isa, LANES, Simd, dispatch, each_of_8};

/// Adds the products of each token's outliers to the output of a call.
pub(in crate::matmul) fn add_outliers<F: Format>(isa: Isa, encoding: Encoding, call: &mut Call) {
    assert!(
        call.layout.known_to::<F>() == *call.layout && call.k_tiles().end <= call.layout.k_tiles
    );
    dispatch!(isa, |s| {
        let layout = &call.layout.known_to::<F>();
        let panels = 2 * call.n_tiles();
        let k_tiles = call.k_tiles();
        for (encoded, out) in call
            .encoded_tokens
            .iter()
            .zip(call.out.chunks_exact_mut(panels * LANES))
        {
            for outlier in encoding.outliers(encoded, call.encoded_k_tiles) {
                let k_tile = (outlier.column as usize / K_TILE).wrapping_sub(call.first_k_tile);
                let column = outlier.column as usize % K_TILE;
                if !k_tiles.contains(&k_tile) {
                    continue;
                }
                let cursor = Cursor::new(layout, call.weights.as_ptr(), k_tile);
                for (panel, out) in out.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                    // SAFETY: the K tile exists, and `out` has a vector for each panel of the
                    // weights.
                    let k_tile = unsafe { cursor.k_tile(layout, panel * layout.panel_bytes) };
                    let weights = weights::<_, F>(s, k_tile, &F::group(s, k_tile, column), column);
                    *out = s.to_floats(s.mul_add(weights, s.splat(outlier.value), s.load(out)));
                }
            }
        }
    })
}

/// The largest magnitudes met in each row while expanding. NaN is the largest of all.
#[derive(Clone, Default)]
pub struct Peaks {
    pub value: [f32; LANES],
    pub scale: [f32; LANES],
    /// The sum of the squares of the values that [`Format::value`] drops.
    pub dropped_squares: [f32; LANES],
}

impl Peaks {
    pub fn merge(&mut self, other: &Self) {
        let larger = |a: f32, b: f32| f32::from_bits(a.to_bits().max(b.to_bits()));
        for lane in 0..LANES {
            self.value[lane] = larger(self.value[lane], other.value[lane]);
            self.scale[lane] = larger(self.scale[lane], other.scale[lane]);
            self.dropped_squares[lane] += other.dropped_squares[lane];
        }
    }
}

/// Writes the weights of `panel`, from `first_k_tile` on, one column to each element of `columns`.
pub(in crate::matmul) fn expand<F: Format>(
    isa: Isa,
    layout: &Layout,
    panel: &[u8],
    first_k_tile: usize,
    columns: &mut [[f32; LANES]],
) -> Peaks {
    assert!(layout.known_to::<F>() == *layout && panel.len() == layout.panel_bytes);
    assert!(first_k_tile + columns.len() / K_TILE <= layout.k_tiles);
    let mut cursor = Cursor::new(layout, panel.as_ptr(), first_k_tile);
    dispatch!(isa, |s| {
        let layout = &layout.known_to::<F>();
        let mut value_peak = s.zero();
        let mut scale_peak = s.zero();
        let mut dropped_squares = [s.zero(); 2];
        let mut group = Group::scaled(s, s.zero());
        let mut starts_block = true;
        for columns in columns.as_chunks_mut::<K_TILE>().0 {
            // SAFETY: the assertions above show that the panel has this layout and these K tiles.
            let k_tile = unsafe { cursor.k_tile(layout, 0) };
            for first in (0..4).map(|eight| 8 * eight) {
                if starts_group::<F>(starts_block, first) {
                    group = F::group(s, k_tile, first);
                    scale_peak = s.max_i32(scale_peak, s.abs(group.scale));
                    if F::HAS_MINIMUM {
                        // Times zero, a minimum counts only if it is not finite.
                        scale_peak = s.max_i32(scale_peak, s.abs(s.mul(group.minimum, s.zero())));
                    }
                }
                // Columns share a decoder's loads only if no store comes between them.
                let mut eight = [s.zero(); 8];
                each_of_8!(s, k => {
                    eight[k] = F::exact_value(s, k_tile, &group, first + k);
                });
                each_of_8!(s, k => {
                    let values = eight[k];
                    if F::DROPPED_BELOW > 0.0 {
                        let limit = s.splat(F::DROPPED_BELOW);
                        let squares = s.mul(values, values);
                        let dropped = s.select_greater_i32(limit, s.abs(values), squares, s.zero());
                        // Two sums do not wait on each other.
                        dropped_squares[k % 2] = s.add(dropped_squares[k % 2], dropped);
                    }
                    value_peak = s.max_i32(value_peak, s.abs(values));
                    columns[first + k] = s.to_floats(group.weights::<F>(s, values));
                });
            }
            starts_block = cursor.advance(layout);
        }
        Peaks {
            value: s.to_floats(value_peak),
            scale: s.to_floats(scale_peak),
            dropped_squares: s.to_floats(s.add(dropped_squares[0], dropped_squares[1])),
        }
    })
}
