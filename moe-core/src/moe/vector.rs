//! A token's products with their bias, and sums of them.

use crate::simd::{LANES, Routine, Simd};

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

/// `sum += values`.
pub(super) struct Add<'a> {
    pub values: &'a [f32],
    /// As many values that are wanted next. They are only prefetched.
    pub next: *const f32,
    pub sum: &'a mut [f32],
}

impl<'a> Add<'a> {
    /// For values that are in cache.
    pub fn new(values: &'a [f32], sum: &'a mut [f32]) -> Self {
        Self {
            values,
            next: values.as_ptr(),
            sum,
        }
    }
}

impl Routine for Add<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let values = self.values.as_chunks().0;
        for (index, (sum, values)) in self
            .sum
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(values)
            .enumerate()
        {
            s.prefetch(self.next.wrapping_add(index * LANES).cast());
            *sum = s.to_floats(s.add(s.load(sum), s.load(values)));
        }
    }
}
