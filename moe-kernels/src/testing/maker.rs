//! Draws the tensors of a generated checkpoint, and returns the values that they stand for.

use super::reference::Dense;
use super::sample::{Draw, Owned, Sample, Variant};
use moe_core::Dtype;
use std::collections::BTreeMap;

/// The makings of a checkpoint.
pub struct Maker<'a> {
    pub variant: &'a Variant,
    pub draw: Draw,
    pub tensors: BTreeMap<String, Owned>,
    pub hidden: usize,
}

impl Maker<'_> {
    pub fn floats(&mut self, name: String, dtype: Dtype, shape: &[usize], size: f32) -> Vec<f32> {
        let mut values: Vec<_> = self
            .draw
            .rng
            .normals(shape.iter().product())
            .iter()
            .map(|value| value * size)
            .collect();
        self.tensors
            .insert(name, Owned::floats(dtype, shape, &mut values));
        values
    }

    pub fn projection(&mut self, name: String, shape: [usize; 2]) -> Dense {
        let sample = (self.variant.make)(&mut self.draw, shape);
        self.tensors.extend(
            sample
                .tensors
                .into_iter()
                .map(|(suffix, tensor)| (format!("{name}.{suffix}"), tensor)),
        );
        sample.dense
    }

    pub fn separate(&mut self, prefix: String, names: [&str; 3], width: usize) -> [Dense; 3] {
        let shapes = [
            [width, self.hidden],
            [width, self.hidden],
            [self.hidden, width],
        ];
        [0, 1, 2].map(|at| self.projection(format!("{prefix}.{}", names[at]), shapes[at]))
    }

    /// All experts in one tensor for each suffix. Float weights are transposed if `inputs_first`.
    pub fn stacked(
        &mut self,
        name: String,
        [experts, rows, columns]: [usize; 3],
        inputs_first: bool,
        biased: bool,
    ) -> Vec<Dense> {
        let mut samples: Vec<Sample> = (0..experts)
            .map(|_| (self.variant.make)(&mut self.draw, [rows, columns]))
            .collect();
        samples
            .iter_mut()
            .filter(|_| biased)
            .for_each(|sample| sample.add_bias(&mut self.draw.rng, rows));
        for (at, (suffix, first)) in samples[0].tensors.iter().enumerate() {
            let all = Owned::stack(samples.iter().map(|sample| &sample.tensors[at].1));
            let (suffix, all) = match (at, *suffix) {
                (_, "bias") => ("_bias".into(), all),
                (0, _) if biased && !first.dtype.is_float() => (
                    "_blocks".into(),
                    Owned {
                        shape: vec![experts, rows, columns / 32, 16],
                        ..all
                    },
                ),
                (1, _) if biased => ("_scales".into(), all),
                (0, _) if name.ends_with("_proj") => (
                    String::new(),
                    if inputs_first { all.transposed() } else { all },
                ),
                _ => (format!(".{suffix}"), all),
            };
            self.tensors.insert(format!("{name}{suffix}"), all);
        }
        samples.into_iter().map(|sample| sample.dense).collect()
    }
}

/// Gate, up and down, from the first two in one matrix.
pub fn unfuse(both: &Dense, down: Dense, hidden: usize, interleaved: bool) -> [Dense; 3] {
    let width = both.weights.len() / hidden / 2;
    let [gate, up] = [0, 1].map(|half| {
        let rows = || {
            (0..width).map(move |row| {
                if interleaved {
                    2 * row + half
                } else {
                    half * width + row
                }
            })
        };
        let weights = rows()
            .flat_map(|row| &both.weights[row * hidden..][..hidden])
            .copied()
            .collect();
        Dense {
            weights,
            bias: rows()
                .filter_map(|row| both.bias.get(row).copied())
                .collect(),
        }
    });
    [gate, up, down]
}
