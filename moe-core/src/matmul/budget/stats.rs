//! What the error estimate knows of a matrix `W`. The symbols are those of `docs/accuracy.md`.
//!
//! The weight in row `i` and column `k` is taken to be about `r[i] · c[k]` in size.

use super::RowStats;
use super::correlation::RowCorrelation;
use crate::format::N_TILE;
use crate::simd::{LANES, Method, Simd};
use std::ops::Range;

/// What becomes of a matrix's outputs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Position {
    /// The outputs go through an activation and another matrix, so a small row may matter as much as a
    /// large one.
    Inner,
    /// The outputs are the layer's, so only the sum of their squared errors matters. The statistics have a single row,
    /// which stands for all.
    #[default]
    Last,
}

/// Norms and means of a matrix's rows and columns. Padding counts as zero.
#[derive(Clone, Debug, Default)]
pub struct WeightStats {
    pub(super) position: Position,
    /// `r[i]`: the L2 norm of each row.
    pub(super) row_norms: Vec<f32>,
    /// `q[i] = 1 / (g[i] · √6)`: the deviation that rounding to i16 gives each weight of a row.
    pub(super) row_i16_errors: Vec<f32>,
    /// `z[i]`: the L2 norm of the weights that a row loses in a decoder that drops values. Empty if none is lost.
    pub(super) row_dropped: Vec<f32>,
    /// `c[k]`: the L2 norm of each packed column, over `‖W‖`. Empty if no kernel needs it.
    pub(super) columns: Vec<f32>,
    /// `c[k]` by input, where the columns have an order of their own or the inputs are rotated.
    pub(super) reordered_columns: Vec<f32>,
    /// `t[j] = √(Σ c² + 2 · max c²)` over the columns of K tile `j`, padded to whole vectors. The largest column counts
    /// thrice, because a lone rounding error can be √3 deviations.
    pub(super) k_tiles: Vec<f32>,
    /// `‖t‖`.
    pub(super) all_k_tiles: f32,
    /// `m = G / K'`: a row's mean weight over its norm, where `K'` is the effective number of columns.
    pub(super) relative_mean: f32,
    /// `a`: how far the rows' means have the same sign, from 0 to 1.
    pub(super) sign_agreement: f32,
    /// `G = ‖W · 1‖ / ‖W‖`: the gain for a change that is equal in all inputs. It is about 1 if the weights' mean is
    /// zero.
    pub(super) common_mode_gain: f32,
    /// `As`: how far the next matrix amplifies an error that all rows share.
    pub(super) shared_amplification: f32,
    /// `Am`: how far the next matrix amplifies an error that follows each row's mean.
    pub(super) mean_amplification: f32,
    /// `Σ r⁴ / ‖W‖⁴`: what uneven rows add to `1/n`, where `n` is the effective number of terms in the error.
    pub(super) concentration: f64,
    pub(super) correlation: RowCorrelation,
}

impl WeightStats {
    /// Sets `As = max(1, G − ½)` and `Am = max(1, a·G − ½)`, with the `G` of the `next` matrix.
    pub fn precede(&mut self, next: &Self) {
        // By chance, even weights with a mean of zero have a `G` of a little more than 1.
        const BY_CHANCE: f32 = 0.5;
        let amplification = |shared: f32| (shared * next.common_mode_gain - BY_CHANCE).max(1.0);
        self.shared_amplification = amplification(1.0);
        self.mean_amplification = amplification(self.sign_agreement);
    }

    /// Notes that the inputs are rotated in runs of `size`, so that each reaches all columns of its run.
    pub fn mix_inputs(&mut self, size: usize) {
        self.reordered_columns = self.inputs().as_flattened().to_vec();
        for run in self.reordered_columns.chunks_exact_mut(size) {
            let squares: f32 = run.iter().map(|norm| norm * norm).sum();
            run.fill((squares / size as f32).sqrt());
        }
    }

    /// The rows of some N tiles of an [inner](Position::Inner) matrix.
    #[inline]
    pub fn rows(&self, n_tiles: &Range<usize>) -> RowStats<'_> {
        debug_assert_eq!(self.position, Position::Inner);
        let rows = n_tiles.start * N_TILE..n_tiles.end * N_TILE;
        RowStats {
            norms: self.row_norms[rows.clone()].as_chunks().0,
            i16_errors: self.row_i16_errors[rows.clone()].as_chunks().0,
            dropped: self.row_dropped.get(rows).unwrap_or(&[]).as_chunks().0,
        }
    }

    /// Asks for what an estimate will read of some N tiles: of an inner matrix's outputs, or of a
    /// last one's inputs.
    #[inline(always)]
    pub(in crate::matmul) fn prefetch<S: Simd>(
        &self,
        s: S,
        method: Method,
        n_tiles: &Range<usize>,
    ) {
        let rows = match self.position {
            Position::Inner => n_tiles.start * N_TILE..n_tiles.end * N_TILE,
            Position::Last => 0..1,
        };
        prefetch(s, &self.row_norms[rows.clone()]);
        prefetch(s, self.row_dropped.get(rows.clone()).unwrap_or(&[]));
        match method {
            Method::I16 => prefetch(s, &self.row_i16_errors[rows]),
            Method::I8 | Method::I8Slab | Method::I8x2 | Method::AmxI8 => {
                prefetch(s, &self.k_tiles)
            }
            _ => {}
        }
        if self.position == Position::Last {
            prefetch(
                s,
                self.inputs()[2 * n_tiles.start..2 * n_tiles.end].as_flattened(),
            );
        }
    }

    /// The L2 norm of all weights of a [last](Position::Last) matrix.
    #[inline]
    pub fn norm(&self) -> f32 {
        debug_assert_eq!(self.position, Position::Last);
        self.row_norms[0]
    }

    /// How far a change of 1 in each input moves the outputs of a [last](Position::Last) matrix,
    /// over [`Self::norm`].
    #[inline]
    pub fn inputs(&self) -> &[[f32; LANES]] {
        let inputs = match self.reordered_columns.is_empty() {
            true => &self.columns,
            false => &self.reordered_columns,
        };
        inputs.as_chunks().0
    }
}

#[inline(always)]
fn prefetch<S: Simd>(s: S, values: &[f32]) {
    for line in values.chunks(LANES) {
        s.prefetch_far(line.as_ptr().cast());
    }
}
