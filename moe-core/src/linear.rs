//! A small dense product in f32, for a router's logits.

use crate::driver::vector::widen;
use crate::floats::Floats;
use crate::simd::{LANES, Routine, Simd, dispatch};
use crate::{Dtype, Isa, Result, Tensor, Threads};

/// Tokens in a tile, and the columns of them that are held as f32 at a time.
const TILE: usize = 4;
const DEPTH: usize = 1024;
/// Batches of up to this many tokens are shared out by rows, and longer ones by tokens.
pub const FEW_TOKENS: usize = 16;
/// Weights in a task that has rows of its own.
const TASK_WEIGHTS: usize = 1 << 15;

/// A matrix `[rows, columns]` with an optional bias. BF16 stays BF16 in memory; other types become f32.
pub struct Linear {
    columns: usize,
    /// Rows are padded to whole vectors.
    weights: Vec<u8>,
    narrow: bool,
    bias: Vec<f32>,
}

impl Linear {
    /// Copies `weight` and `bias`, which must be finite and have this shape.
    pub fn new(
        weight: &Tensor,
        bias: Option<&Tensor>,
        [rows, columns]: [usize; 2],
    ) -> Result<Self> {
        let values = weight.expect_shape(&[rows, columns])?.to_finite()?;
        let bias = bias.map_or_else(
            || Ok(vec![0.0; rows]),
            |bias| bias.expect_shape(&[rows])?.to_finite(),
        )?;
        let narrow = weight.dtype() == Dtype::BF16;
        let padding = columns.next_multiple_of(LANES) - columns;
        let mut weights = Vec::new();
        crate::memory::reserve(
            &mut weights,
            rows * (columns + padding) * if narrow { 2 } else { 4 },
            weight.name(),
        )?;
        for value in values
            .chunks(columns)
            .flat_map(|row| row.iter().chain(&[0.0; LANES][..padding]))
        {
            weights.extend_from_slice(&value.to_le_bytes()[if narrow { 2 } else { 0 }..]);
        }
        Ok(Self {
            columns,
            weights,
            narrow,
            bias,
        })
    }

    /// Fills `out`, `[tokens, rows]`. `spare` must have room for [`FEW_TOKENS`] tokens of it, or all of them if fewer.
    pub fn forward(
        &self,
        isa: Isa,
        threads: &Threads,
        hidden: Floats,
        out: &mut [f32],
        spare: &mut [f32],
    ) -> Result<()> {
        let (rows, tokens) = (self.bias.len(), hidden.count() / self.columns);
        if tokens > FEW_TOKENS {
            return threads.each(
                out.chunks_mut(2 * TILE * rows).enumerate(),
                |(index, out)| {
                    let first = index * 2 * TILE * self.columns;
                    let hidden = hidden.slice(first..first + out.len() / rows * self.columns);
                    dispatch(
                        isa,
                        Product {
                            linear: self,
                            hidden,
                            first_row: 0,
                            strides: [rows, 1],
                            out,
                        },
                    );
                    Ok(())
                },
            );
        }
        let share = TASK_WEIGHTS.div_ceil(self.columns);
        let spare = &mut spare[..out.len()];
        threads.each(
            spare.chunks_mut(share * tokens.max(1)).enumerate(),
            |(index, out)| {
                dispatch(
                    isa,
                    Product {
                        linear: self,
                        hidden,
                        first_row: index * share,
                        strides: [1, tokens],
                        out,
                    },
                );
                Ok(())
            },
        )?;
        for (token, out) in out.chunks_mut(rows).enumerate() {
            out.iter_mut()
                .zip(spare[token..].iter().step_by(tokens))
                .for_each(|(out, value)| *out = *value);
        }
        Ok(())
    }
}

struct Product<'a> {
    linear: &'a Linear,
    hidden: Floats<'a>,
    first_row: usize,
    /// Of tokens and of rows in `out`.
    strides: [usize; 2],
    out: &'a mut [f32],
}

impl Product<'_> {
    #[inline(always)]
    fn tile<S: Simd, const TOKENS: usize>(&mut self, s: S, first_token: usize, rows: usize) {
        let linear = self.linear;
        let mut values = [[[0.0; LANES]; DEPTH / LANES]; TOKENS];
        let size = if linear.narrow { 2 } else { 4 };
        let padded = linear.columns.next_multiple_of(LANES);
        for first in (0..linear.columns).step_by(DEPTH) {
            let columns = DEPTH.min(linear.columns - first);
            let vectors = columns.div_ceil(LANES).min(DEPTH / LANES);
            for token in 0..TOKENS {
                let start = (first_token + token) * linear.columns + first;
                widen(
                    s,
                    self.hidden.slice(start..start + columns),
                    values[token][..vectors].as_flattened_mut(),
                );
            }
            for row in 0..rows {
                let bytes = &linear.weights[((self.first_row + row) * padded + first) * size..]
                    [..vectors * LANES * size];
                let mut sums = [s.zero(); TOKENS];
                for index in 0..vectors {
                    s.prefetch(bytes.as_ptr().wrapping_add((padded + index * LANES) * size));
                    let weights = match linear.narrow {
                        true => s.shl(s.widen_u16(&bytes.as_chunks().0[index]), 16),
                        false => s.load_bytes(&bytes.as_chunks().0[index]),
                    };
                    for token in 0..TOKENS {
                        sums[token] =
                            s.mul_add(weights, s.load(&values[token][index]), sums[token]);
                    }
                }
                for token in 0..TOKENS {
                    let out = &mut self.out
                        [(first_token + token) * self.strides[0] + row * self.strides[1]];
                    *out = s.total(sums[token])
                        + if first == 0 {
                            linear.bias[self.first_row + row]
                        } else {
                            *out
                        };
                }
            }
        }
    }
}

impl Routine for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        let tokens = self.hidden.count() / self.linear.columns;
        let (rows, whole) = (self.out.len() / tokens, tokens / TILE * TILE);
        for first in (0..whole).step_by(TILE) {
            self.tile::<S, TILE>(s, first, rows);
        }
        for first in whole..tokens {
            self.tile::<S, 1>(s, first, rows);
        }
    }
}
