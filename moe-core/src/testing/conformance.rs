//! Checks one entry of a kernel table against the reference: first alone, then inside a layer.

use super::Rng;
use super::reference::{Errors, wide};
use super::sample::{Draw, Sample, SampleExperts, Subject};
use crate::driver::vector::Encode;
use crate::internal::{Codec, Method, Target, View};
use crate::kernel::{Call, MOST_TOKENS, SCRATCH_BYTES};
use crate::memory::Buffer;
use crate::pack::layout::STRIP;
use crate::simd::dispatch;
use crate::{
    Activation, Batch, Config, Experts, Isa, Mlp, Options, Precision, Threads, Weights, Workspace,
};

/// Outputs and inputs of the lone matrix: ragged both ways, and deeper than any kernel's block.
const SHAPE: [usize; 2] = [40, 552];
const TOKEN_COUNTS: [usize; 16] = [
    1,
    2,
    3,
    4,
    5,
    6,
    7,
    8,
    9,
    10,
    11,
    16,
    17,
    33,
    49,
    MOST_TOKENS,
];

/// What came of one entry.
pub enum Outcome {
    /// With the largest error of a layer's output.
    Passed(f64),
    /// With what the CPU lacks.
    Skipped(&'static str),
    Failed(String),
}

/// Runs every entry of every table of `subject`, and reports each as it finishes.
pub fn run(subject: &Subject, mut report: impl FnMut(&Codec, Method, Target, Outcome)) {
    for &codec in &subject.codecs {
        let cases = Cases::new(subject, codec);
        for kernel in codec.kernels() {
            let outcome = match kernel.target.check() {
                Err(why) => Outcome::Skipped(why),
                Ok(()) => cases
                    .check(kernel.method, kernel.target)
                    .map_or_else(|why| Outcome::Failed(why.to_string()), Outcome::Passed),
            };
            report(codec, kernel.method, kernel.target, outcome);
        }
    }
}

type Verdict<T> = Result<T, Box<dyn std::error::Error>>;

/// The inputs for one format, and what they must give.
struct Cases<'a> {
    subject: &'a Subject,
    matrix: Sample,
    /// Only there to complete an expert.
    down: Sample,
    every_code: Sample,
    tokens: Vec<f32>,
    products: Vec<f64>,
    layer: SampleExperts,
    hidden: Vec<f32>,
    routing: (Vec<i32>, Vec<f32>),
    output: Vec<f64>,
}

impl<'a> Cases<'a> {
    fn new(subject: &'a Subject, codec: &Codec) -> Self {
        let reads_as = |sample: Sample| {
            subject
                .backend
                .read(&View::new(&sample.projection(), sample.stated, [8, 32]))
                .map(|source| source.codec)
        };
        let mut variants = subject.variants.iter();
        let variant = variants.find(|variant| {
            reads_as((variant.make)(&mut Draw::new(0), [8, 32]))
                .is_ok_and(|found| std::ptr::eq(found, codec))
        });
        let variant = variant.expect("a variant for each format");
        let mut draw = Draw::new(1);
        let mut rng = Rng(2);
        let matrix = (variant.make)(&mut draw, SHAPE);
        let down = (variant.make)(&mut draw, [SHAPE[1], SHAPE[0]]);
        let every_code = (variant.make)(
            &mut Draw {
                every_code: true,
                ..Draw::new(3)
            },
            SHAPE,
        );
        let mut tokens = rng.normals(MOST_TOKENS * SHAPE[1]);
        for (index, token) in tokens.chunks_mut(SHAPE[1]).enumerate() {
            match index % 8 {
                1 => [3, 100 + index, SHAPE[1] - 1]
                    .into_iter()
                    .for_each(|loud| token[loud] *= 300.0),
                2 => token.iter_mut().for_each(|value| *value *= 1e15),
                3 => token.iter_mut().for_each(|value| *value *= 1e-20),
                4 => token.fill(0.0),
                // The largest sum that the first row can give.
                5 => token.copy_from_slice(&matrix.dense.weights[..SHAPE[1]]),
                _ => {}
            }
        }
        let products = tokens
            .chunks(SHAPE[1])
            .flat_map(|token| matrix.dense.times(&wide(token)))
            .collect();
        let layer = SampleExperts::new(variant, 4, 3, 104, 72);
        let hidden = rng.normals(12 * 104);
        let routing = rng.routing(12, 3, 2);
        let output = layer.expected(Activation::Silu, &hidden, &routing.0, &routing.1);
        Self {
            subject,
            matrix,
            down,
            every_code,
            tokens,
            products,
            layer,
            hidden,
            routing,
            output,
        }
    }

    fn check(&self, method: Method, target: Target) -> Verdict<f64> {
        let (precision, [rows, columns]) = (method.precision(), SHAPE);
        let options = Options::new()
            .isa(Isa::of(target))
            .threads(Threads::new(1)?)
            .parts(1)
            .force(method, target);
        let load = |matrix: &Sample| {
            let config = Config::new(1, 1, columns, rows)
                .activation(Activation::Relu2NoMul)
                .options(options.clone());
            let weights = Weights::per_expert(|_| {
                Ok(Mlp::ungated(matrix.projection(), self.down.projection()))
            });
            config.plan()?.check(self.subject.backend, &weights)?.load()
        };
        let experts = load(&self.matrix)?;
        for count in TOKEN_COUNTS {
            let found = product(&experts, &self.tokens[..count * columns])?;
            let errors = Errors::of(&found, &self.products[..count * rows], rows);
            errors
                .within(precision)
                .map_err(|why| format!("{count} tokens: {why}"))?;
        }
        self.check_codes(&load(&self.every_code)?, method)?;

        let experts = Config::new(3, 2, 104, 72)
            .options(options)
            .plan()?
            .check(self.subject.backend, &self.layer.weights(Activation::Silu))?
            .load()?;
        let mut workspace = Workspace::new();
        let mut output = vec![f32::NAN; self.hidden.len()];
        let batch = Batch::new(&self.hidden, &self.routing.0, &self.routing.1);
        experts.forward(&mut workspace, batch, &mut output)?;
        workspace.fill(0xff);
        experts.forward(&mut workspace, batch, &mut output)?;
        Ok(Errors::of(&output, &self.output, 104)
            .within(precision)
            .map_err(|why| format!("layer: {why}"))?
            .whole)
    }

    /// Reads weights back one by one. Each token is one channel of 1 among others that are too small to count, but
    /// too large for it to be taken out as loud.
    fn check_codes(&self, experts: &Experts, method: Method) -> Verdict<()> {
        let (dense, [rows, columns]) = (&self.every_code.dense, SHAPE);
        for quiet in [0.0, 1.0 / 16.0] {
            let tokens: Vec<_> = (0..64 * columns)
                .map(|at| {
                    if at % columns == at / columns {
                        1.0
                    } else {
                        quiet
                    }
                })
                .collect();
            let found = product(experts, &tokens)?;
            for (row, weights) in dense.weights.chunks(columns).enumerate() {
                let sum = weights.iter().sum::<f32>();
                let peak = weights
                    .iter()
                    .fold(0.0f32, |peak, weight| peak.max(weight.abs()));
                let slack = weights.iter().map(|weight| weight.abs()).sum::<f32>() * quiet;
                let tolerance = match (method, method.precision()) {
                    (Method::Floats | Method::Lifted, _) => 1e-5 * slack,
                    (Method::TilesBf16, _) | (_, Precision::Fast) => (peak + slack) / 100.0,
                    _ => (peak + slack) / 2000.0,
                };
                for (column, weight) in weights.iter().enumerate().take(64) {
                    let found = found[column * rows + row];
                    let expected = weight * (1.0 - quiet) + sum * quiet;
                    if (found - expected).abs() > tolerance + 2e-7 * expected.abs()
                        || found.is_nan()
                    {
                        return Err(format!(
                            "weight ({row}, {column}): expected {expected}, found {found}"
                        )
                        .into());
                    }
                }
            }
        }
        Ok(())
    }
}

/// Calls the kernel of the first expert's up projection directly. Every buffer ends at a guard page, and starts as NaN.
pub fn product(experts: &Experts, tokens: &[f32]) -> Verdict<Vec<f32>> {
    let slice = &experts.blueprint.experts[0].slices[0];
    let config = &experts.blueprint.plan.config;
    let matrix = &slice.up;
    let count = tokens.len() / config.hidden;
    let pitch = slice.strips() * STRIP;
    let (kernel, layout) = (matrix.kernel(count), &matrix.layout);
    let poisoned = |bytes: usize| {
        let mut buffer = Buffer::new(bytes)?;
        buffer.fill(0xff);
        Ok::<_, crate::Error>(buffer)
    };
    let bytes = kernel.encoding().record_bytes(layout.steps);
    let mut records = poisoned(count * bytes)?;
    let mut out = poisoned(4 * count * pitch)?;
    let mut weights = poisoned(matrix.bytes.len())?;
    weights.copy_from_slice(&experts.parts[0][matrix.bytes.clone()]);
    for (token, record) in tokens.chunks(config.hidden).zip(records.chunks_mut(bytes)) {
        let mut values = token.to_vec();
        values.resize(layout.columns(), 0.0);
        dispatch(
            experts.isa(),
            Encode {
                encoding: kernel.encoding(),
                values: &mut values,
                split: true,
                record,
            },
        );
    }
    let (records, out): (Vec<_>, &mut [f32]) = (
        records.chunks(bytes).collect(),
        bytemuck::cast_slice_mut(&mut out),
    );
    kernel.run(Call {
        layout,
        weights: &weights,
        next: std::ptr::null(),
        records: &records,
        out,
        scratch: &mut poisoned(SCRATCH_BYTES)?,
    });
    Ok(out
        .chunks(pitch)
        .flat_map(|token| &token[..config.width])
        .copied()
        .collect())
}
