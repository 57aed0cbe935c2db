//! Which matrix each pair of a chunk goes through, and where its input and its output lie.

use crate::base::{Dtype, FloatSlice};
use crate::matmul::Matrix;
use crate::sys::DisjointBytes;
use std::ops::Range;

#[derive(Clone, Copy)]
pub struct Output<'a> {
    pub dtype: Dtype,
    pub bytes: DisjointBytes<'a>,
}

/// The pairs of some tokens. They are counted from the first of those, token by token.
#[derive(Clone)]
pub struct Pairs<'a> {
    pub matrices: &'a [&'a Matrix<'a>],
    /// For all of the call's pairs. Without ids, each token goes through every matrix.
    pub ids: Option<&'a [i32]>,
    pub per_token: usize,
    pub tokens: Range<usize>,
    /// Of all of the call's tokens.
    pub input: FloatSlice<'a>,
    /// With ids there is one, which has a row for each pair. Otherwise each matrix has its own.
    pub outputs: &'a [Output<'a>],
}

impl<'a> Pairs<'a> {
    pub fn count(&self) -> usize {
        self.tokens.len() * self.per_token
    }

    /// The pair's token, counted from the first of these.
    #[inline]
    pub fn token_of(&self, pair: usize) -> usize {
        pair / self.per_token
    }

    /// The place of the pair's matrix, unless its id is -1.
    #[inline]
    pub fn matrix_of(&self, pair: usize) -> Option<usize> {
        match self.ids {
            Some(ids) => usize::try_from(ids[self.tokens.start * self.per_token + pair]).ok(),
            None => Some(pair % self.per_token),
        }
    }

    #[inline]
    pub fn input_of(&self, token: usize) -> FloatSlice<'a> {
        let inputs = self.matrices[0].form.inputs;
        let first = (self.tokens.start + token) * inputs;
        self.input.slice(first..first + inputs)
    }

    /// The pair's output, and the bytes of some of its rows there. No two pairs share a byte.
    #[inline]
    pub fn output_of(&self, pair: usize, rows: Range<usize>) -> (Output<'a>, Range<usize>) {
        let (place, index) = match self.ids {
            Some(_) => (0, self.tokens.start * self.per_token + pair),
            None => (
                pair % self.per_token,
                self.tokens.start + self.token_of(pair),
            ),
        };
        let output = self.outputs[place];
        let outputs = self.matrices[place].form.outputs;
        let edge = |row: usize| (index * outputs + row.min(outputs)) * output.dtype.size();
        (output, edge(rows.start)..edge(rows.end))
    }

    /// Lists the `pending` pairs in `list`, in order of matrix. `ends` gets the count of those of each
    /// matrix and of all before it. Pairs without a matrix must not be pending.
    pub fn sort<'l>(&self, pending: &[u8], list: &'l mut [u32], ends: &mut [u32]) -> &'l [u32] {
        let pairs = (0..pending.len()).filter(|&pair| pending[pair] != 0);
        let with_matrices = pairs.filter_map(|pair| Some((pair, self.matrix_of(pair)?)));
        ends.fill(0);
        with_matrices
            .clone()
            .for_each(|(_, matrix)| ends[matrix] += 1);
        let mut total = 0;
        for end in &mut *ends {
            total += std::mem::replace(end, total);
        }
        for (pair, matrix) in with_matrices {
            list[ends[matrix] as usize] = pair as u32;
            ends[matrix] += 1;
        }
        &list[..total as usize]
    }
}
