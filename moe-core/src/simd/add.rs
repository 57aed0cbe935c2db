//! Adding rows of f32.

use super::{Isa, LANES, Simd, dispatch};

/// `sum += values`. As many values at `next` are prefetched meanwhile.
pub fn add(isa: Isa, values: &[f32], next: *const f32, sum: &mut [f32]) {
    dispatch!(isa, |s| {
        let pairs = sum.as_chunks_mut().0.iter_mut().zip(values.as_chunks().0);
        for (index, (sum, values)) in pairs.enumerate() {
            s.prefetch(next.wrapping_add(index * LANES).cast());
            *sum = s.to_floats(s.add(s.load(sum), s.load(values)));
        }
    })
}
