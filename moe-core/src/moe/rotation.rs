//! A Hadamard transform between the activation and down, for models whose down has the inverse folded in.

use crate::simd::{Isa, LANES, Simd, dispatch};

/// What is done to each token's activations.
#[derive(Clone, Debug)]
pub struct Rotation {
    /// A power of two. Each run of so many activations is transformed alone.
    pub size: usize,
    /// Factors that come first, one for each activation.
    pub signs: Option<Vec<f32>>,
}

/// Applies a rotation to whole runs of values.
pub(super) fn rotate(isa: Isa, Rotation { size, signs }: &Rotation, values: &mut [f32]) {
    dispatch!(isa, |s| {
        // This keeps the norm.
        let scale = 1.0 / (*size as f32).sqrt();
        match signs {
            Some(signs) => values
                .iter_mut()
                .zip(signs)
                .for_each(|(value, sign)| *value *= sign * scale),
            None => values.iter_mut().for_each(|value| *value *= scale),
        }
        let (vectors, rest) = values.as_chunks_mut::<LANES>();
        for level in 0..size.ilog2() {
            let distance = 1 << level;
            if distance >= LANES {
                butterflies(vectors.as_flattened_mut(), distance);
                continue;
            }
            let own_signs = s.load(&std::array::from_fn(|lane| match lane & distance {
                0 => 1.0,
                _ => -1.0,
            }));
            for vector in vectors.iter_mut() {
                let own = s.load(vector);
                *vector = s.to_floats(s.mul_add(own, own_signs, s.swap(own, distance)));
            }
            butterflies(rest, distance);
        }
    })
}

/// Replaces each pair of values that are `distance` apart with their sum and their difference.
#[inline(always)]
fn butterflies(values: &mut [f32], distance: usize) {
    for run in values.chunks_exact_mut(2 * distance) {
        let (low, high) = run.split_at_mut(distance);
        for (low, high) in low.iter_mut().zip(high) {
            (*low, *high) = (*low + *high, *low - *high);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rotation_is_the_product_with_sylvesters_matrix() {
        for isa in Isa::all().filter_map(|isa| isa.resolve().ok()) {
            for size in [1_usize, 4, 16, 64] {
                let values = Vec::from_iter((0..5 * size).map(|at| (at * at % 13) as f32 - 6.0));
                let signs = Vec::from_iter((0..5 * size).map(|at| [1.0, -1.0, -1.0][at % 3]));
                let mut found = values.clone();
                let rotation = Rotation {
                    size,
                    signs: Some(signs.clone()),
                };
                rotate(isa, &rotation, &mut found);
                for (at, found) in found.into_iter().enumerate() {
                    let (first, row) = (at / size * size, at % size);
                    let entry = |column: usize| (-1.0_f32).powi((row & column).count_ones() as i32);
                    let term =
                        |column| entry(column) * signs[first + column] * values[first + column];
                    let expected = (0..size).map(term).sum::<f32>() / (size as f32).sqrt();
                    assert!(
                        (found - expected).abs() < 1e-4,
                        "{isa}, {size}: {found} at {at}"
                    );
                }
            }
        }
    }
}
