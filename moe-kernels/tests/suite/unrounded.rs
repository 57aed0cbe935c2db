//! Floats in place whose owner may change them between calls, in either orientation.

use crate::*;
use moe_kernels::host::{FloatSliceMut, Guarantee};

const EXPERTS: usize = 2;

/// A stack of `[outputs, inputs]` matrices, whose values are exact in every type.
struct Stack {
    shape: [usize; 2],
    values: Vec<f32>,
}

impl Stack {
    fn new(shape: [usize; 2], seed: u64) -> Self {
        let normals = Rng(seed).normals(EXPERTS * shape[0] * shape[1]);
        let values = normals.iter().map(|it| (it * 32.0).round() / 256.0);
        Self {
            shape,
            values: values.collect(),
        }
    }

    fn times(&self, expert: usize, input: &[f64]) -> Vec<f64> {
        let rows = self
            .values
            .chunks(self.shape[1])
            .skip(expert * self.shape[0]);
        let dot = |row: &[f32]| row.iter().zip(input).map(|(&w, x)| f64::from(w) * x).sum();
        rows.take(self.shape[0]).map(dot).collect()
    }

    /// Its bytes and shape in a type and an orientation.
    fn stored(&self, dtype: Dtype, orientation: Orientation) -> (Vec<u8>, [usize; 3]) {
        let [n, k] = self.shape;
        let is_turned = orientation == Orientation::InputsFirst;
        let value = |at: usize| match is_turned {
            true => self.values[at / (n * k) * n * k + at % n * k + at / n % k],
            false => self.values[at],
        };
        let bytes = (0..self.values.len())
            .map(value)
            .flat_map(|it| match dtype {
                Dtype::BF16 => bf16::from_f32(it).to_le_bytes().to_vec(),
                Dtype::F16 => f16::from_f32(it).to_le_bytes().to_vec(),
                _ => it.to_le_bytes().to_vec(),
            });
        (
            bytes.collect(),
            if is_turned {
                [EXPERTS, k, n]
            } else {
                [EXPERTS, n, k]
            },
        )
    }
}

/// Holds each type, orientation and order of gate and up to f32's own accuracy, or on tiles to that of two bf16.
pub fn check(isa: Isa, [hidden, width]: [usize; 2], token_counts: &[usize], dtypes: &[Dtype]) {
    let (both, down) = (
        Stack::new([2 * width, hidden], 1),
        Stack::new([hidden, width], 2),
    );
    let orientations = [Orientation::OutputsFirst, Orientation::InputsFirst];
    for (&tokens, is_interleaved) in token_counts.iter().flat_map(|it| [(it, false), (it, true)]) {
        let states = Vec::from_iter(
            Rng(3)
                .normals(tokens * hidden)
                .into_iter()
                .map(bf16::from_f32),
        );
        let wide = Vec::from_iter(states.iter().map(|it| it.to_f32()));
        // The second expert gets just the first token.
        let ids =
            Vec::from_iter((0..tokens).flat_map(|token| [0, if token == 0 { 1 } else { -1 }]));
        let weights = vec![1.0; ids.len()];
        let mut expected = vec![0.0; states.len()];
        for (pair, &id) in ids.iter().enumerate().filter(|(_, id)| **id >= 0) {
            let token = Vec::from_iter(
                wide[pair / 2 * hidden..][..hidden]
                    .iter()
                    .map(|&it| it.into()),
            );
            let products = both.times(id as usize, &token);
            let activated = (0..width).map(|unit| {
                let places = if is_interleaved {
                    [2 * unit, 2 * unit + 1]
                } else {
                    [unit, width + unit]
                };
                let [gate, up] = places.map(|at| products[at]);
                gate / (1.0 + (-gate).exp()) * up
            });
            let output = down.times(id as usize, &Vec::from_iter(activated));
            for (sum, value) in expected[pair / 2 * hidden..].iter_mut().zip(output) {
                *sum += value;
            }
        }
        for (&dtype, orientation) in dtypes
            .iter()
            .flat_map(|it| orientations.map(|other| (it, other)))
        {
            let stored = [&both, &down].map(|it| it.stored(dtype, orientation));
            let [first, second] = stored.each_ref().map(|(bytes, shape)| {
                Projection::new(Tensor::from_bytes(bytes, dtype, shape).unwrap())
                    .orientation(orientation)
            });
            let join = if is_interleaved {
                Mlp::interleaved
            } else {
                Mlp::halves
            };
            let stacked = Weights::stacked(join(first, second));
            let run = |threads, batch| {
                let options = Options::new()
                    .isa(isa)
                    .threads(Threads::new(threads).unwrap());
                let config = Config::new(EXPERTS, 2, hidden, width)
                    .options(options.guarantee(Guarantee::Unrounded));
                let set = config
                    .plan()
                    .unwrap()
                    .in_place(&AnyFormat::new(), &stacked)
                    .unwrap()
                    .into_host();
                let mut output = vec![f32::NAN; states.len()];
                set.forward(
                    &mut Workspace::new(),
                    batch,
                    FloatSliceMut::new(&mut output),
                )
                .unwrap();
                output
            };
            for batch in [
                Batch::new(&states, &ids, &weights),
                Batch::new(&wide, &ids, &weights),
            ] {
                let case = format!(
                    "{isa} {dtype} {orientation:?} {is_interleaved} {hidden} {width} {tokens}"
                );
                let output = run(1, batch);
                let errors = Errors::of(&output, &expected, hidden);
                assert!(errors.worst < 2e-5, "{case}: {errors}");
                assert!(run(3, batch) == output, "{case}");
            }
        }
    }
}

#[test]
fn no_operand_is_rounded_at_any_size_and_the_bits_are_the_same_on_any_threads() {
    let dtypes = [Dtype::BF16, Dtype::F16, Dtype::F32];
    for isa in isas() {
        // Sizes that end within a pair of inputs, an N tile and a window, and some that take several tasks.
        for sizes in [[2, 2], [33, 7], [161, 96], [1120, 40], [64, 1100]] {
            check(isa, sizes, &[1, 5, 13, 40], &dtypes);
        }
        check(isa, [96, 64], &[200], &dtypes);
    }
}
