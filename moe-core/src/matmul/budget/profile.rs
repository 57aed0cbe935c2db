//! What an estimate of rounding errors needs to know of a matrix.
//!
//! The weight in row `i` and column `k` is taken to be about `row_norms[i] · columns[k]` in size.

use super::Rows;
use super::likeness::Likeness;
use crate::format::STRIP;
use crate::simd::{LANES, Method, Simd};
use std::ops::Range;

/// What becomes of a matrix's outputs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Position {
    /// They go through an activation and another matrix, so a small row may matter as much as a
    /// large one.
    Inner,
    /// They are the layer's, so only the sum of their squared errors matters. The profile has a
    /// single row, which stands for all.
    #[default]
    Last,
}

/// The sizes of a matrix's rows and columns. Padding counts as zero.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub(super) position: Position,
    /// The L2 norm of each row.
    pub(super) row_norms: Vec<f32>,
    /// The standard deviation of the error that i16 gives each weight of a row.
    pub(super) row_i16_errors: Vec<f32>,
    /// The L2 norm of the weights that a row loses in a decoder that drops values. It is empty if
    /// there are none.
    pub(super) row_dropped: Vec<f32>,
    /// The L2 norm of each packed column, in a matrix whose own norm is 1. It is empty if nothing
    /// will read it.
    pub(super) columns: Vec<f32>,
    /// The same by input, where the columns have an order of their own or the inputs are mixed.
    pub(super) reordered_columns: Vec<f32>,
    /// The same for each step, with its largest column counted thrice: a lone rounding error can be
    /// √3 standard deviations. It is padded to whole vectors.
    pub(super) steps: Vec<f32>,
    /// The L2 norm of `steps`.
    pub(super) all_steps: f32,
    /// The mean of a row's weights over its norm, in the columns that count. It is about zero
    /// unless they lean to one sign.
    pub(super) lean: f32,
    /// How far the rows lean to the same sign, from 0 to 1.
    pub(super) agreement: f32,
    /// How far an equal change in all inputs moves the outputs, over what independent changes would.
    /// It is about 1 unless the weights lean.
    pub(super) pooling: f32,
    /// How many times more an error counts if all rows have it. See [`Self::precede`].
    pub(super) weight_of_shared_errors: f32,
    /// The same for an error that follows each row's mean, and so is shared as far as those agree.
    pub(super) weight_of_drift: f32,
    /// One over the number of equal rows that would spread an error as evenly as these do.
    pub(super) concentration: f64,
    pub(super) likeness: Likeness,
}

impl Profile {
    /// Notes the matrix that the outputs go on to. If its weights lean, it adds up the errors that
    /// the outputs share.
    pub fn precede(&mut self, next: &Self) {
        // By chance, even weights that do not lean pool a little more than 1.
        const BY_CHANCE: f32 = 0.5;
        let weight = |shared: f32| (shared * next.pooling - BY_CHANCE).max(1.0);
        self.weight_of_shared_errors = weight(1.0);
        self.weight_of_drift = weight(self.agreement);
    }

    /// Notes that the inputs are rotated in runs of `size`, so that each reaches all columns of its run.
    pub fn mix_inputs(&mut self, size: usize) {
        self.reordered_columns = self.inputs().as_flattened().to_vec();
        for run in self.reordered_columns.chunks_exact_mut(size) {
            let squares: f32 = run.iter().map(|norm| norm * norm).sum();
            run.fill((squares / size as f32).sqrt());
        }
    }

    /// The rows of some strips of an [inner](Position::Inner) matrix.
    #[inline]
    pub fn rows(&self, strips: &Range<usize>) -> Rows<'_> {
        debug_assert_eq!(self.position, Position::Inner);
        let rows = strips.start * STRIP..strips.end * STRIP;
        Rows {
            norms: self.row_norms[rows.clone()].as_chunks().0,
            i16_errors: self.row_i16_errors[rows.clone()].as_chunks().0,
            dropped: self.row_dropped.get(rows).unwrap_or(&[]).as_chunks().0,
        }
    }

    /// Asks for what an estimate will read of some strips: of an inner matrix's outputs, or of a
    /// last one's inputs.
    #[inline(always)]
    pub(in crate::matmul) fn prefetch<S: Simd>(&self, s: S, method: Method, strips: &Range<usize>) {
        let rows = match self.position {
            Position::Inner => strips.start * STRIP..strips.end * STRIP,
            Position::Last => 0..1,
        };
        prefetch(s, &self.row_norms[rows.clone()]);
        prefetch(s, self.row_dropped.get(rows.clone()).unwrap_or(&[]));
        match method {
            Method::I16 => prefetch(s, &self.row_i16_errors[rows]),
            Method::I8 | Method::I8Slab | Method::I8x2 | Method::AmxI8 => prefetch(s, &self.steps),
            _ => {}
        }
        if self.position == Position::Last {
            prefetch(
                s,
                self.inputs()[2 * strips.start..2 * strips.end].as_flattened(),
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
