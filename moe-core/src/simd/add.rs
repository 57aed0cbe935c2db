//! Adding rows of f32.

use super::{LANES, Routine, Simd};

/// `sum += values`.
pub struct Add<'a> {
    pub values: &'a [f32],
    /// As many values that are wanted next. They are only prefetched.
    pub next: *const f32,
    pub sum: &'a mut [f32],
}

impl<'a> Add<'a> {
    /// The sum of values that are in cache.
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
