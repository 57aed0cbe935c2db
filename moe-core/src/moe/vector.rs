//! A token's products with their bias, and their weighted sum.

use crate::simd::{Routine, Simd};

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

/// `sum += weight · (product + bias)`.
pub(super) struct Accumulate<'a> {
    pub products: Products<'a>,
    pub weight: f32,
    pub sum: &'a mut [f32],
}

impl Routine for Accumulate<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for (index, sum) in self.sum.as_chunks_mut().0.iter_mut().enumerate() {
            let product = self.products.at(s, index, 1.0);
            *sum = s.to_floats(s.mul_add(product, s.splat(self.weight), s.load(sum)));
        }
    }
}
