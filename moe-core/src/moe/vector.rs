//! A token's products with their bias.

use crate::simd::Simd;

/// One token's products with some rows of a matrix, and the bias of those rows.
#[derive(Clone, Copy)]
pub(super) struct Products<'a> {
    pub values: &'a [f32],
    pub bias: Option<&'a [f32]>,
}

impl Products<'_> {
    /// `product · factor + bias` for the vector at `index`.
    #[inline(always)]
    pub fn at<S: Simd>(self, s: S, index: usize, factor: f32) -> S::V {
        let bias = match self.bias {
            Some(bias) => s.load(&bias.as_chunks().0[index]),
            None => s.zero(),
        };
        s.mul_add(
            s.load(&self.values.as_chunks().0[index]),
            s.splat(factor),
            bias,
        )
    }
}
