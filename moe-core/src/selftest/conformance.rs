//! Checks each entry of a kernel table against the reference: on lone matrices, then inside a
//! layer.

use super::Rng;
use super::reference::Errors;
use super::sample::{Draw, Sample, SampleExperts, Subject, Variant};
use super::tolerance::{Expected, OUTLIER, Rounding};
use crate::base::{FloatSlice, FloatSliceMut, Precision};
use crate::format::N_TILE;
use crate::matmul::{
    Forced, Guarantee, KSplits, KernelChoice, KernelTable, Matrix, MatrixPlan, Memory,
    NTileProduct, Staging, Tier, TileBuffer, Workspace, find_row_scales, kernel_scratch_bytes,
};
use crate::moe::{Activation, Batch, Config, Options};
use crate::simd::{Isa, Method, Target};
use crate::sys::{Buffer, Threads};
use crate::tensor::Tensor;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

/// Outputs and inputs that are ragged both ways, and deeper than any kernel's slab.
const DEEP: [usize; 2] = [40, 552];
/// Deeper than the slabs of tiles, in whole groups. With a second token block it takes two.
const DEEPER: [usize; 2] = [40, 1152];
/// Many N tiles in a call.
const WIDE: [usize; 2] = [24 * N_TILE, 40];
/// More columns than any block has.
const READ_BACK: [usize; 2] = [16, 288];
/// Every shape of tile, the most tokens that need no staging, and both sides of AMX's edges.
const TOKEN_COUNTS: [usize; 17] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 16, 17, 33, 49, 67];
/// Tokens in a call that reads codes back.
const READ_BACK_TOKENS: usize = 96;

/// With a whole long block, more than one tile of each kernel, and both sides of an M tile of AMX.
const BRIEF: [usize; 2] = [20, 288];
const BRIEF_TOKEN_COUNTS: [usize; 7] = [1, 2, 3, 4, 5, 6, 18];

/// How much each kernel must pass.
#[derive(Clone, Copy, PartialEq)]
pub enum Coverage {
    Full,
    /// One small matrix, for an emulator.
    Brief,
}

/// What came of one entry.
pub enum Outcome {
    /// With the error of a layer's output, if the coverage is full.
    Passed(Option<f64>),
    /// With what the CPU lacks.
    Skipped(&'static str),
    Failed(String),
}

type Verdict<T> = Result<T, Box<dyn std::error::Error>>;

/// The kernels of one table, on one form of the weights. It prints as the table's name.
#[derive(Clone, Copy)]
pub struct Entry {
    pub table: &'static KernelTable,
    pub is_in_place: bool,
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = if self.is_in_place { " in place" } else { "" };
        f.pad(&format!("{}{place}", self.table))
    }
}

/// Each table of `subject`, packed and then in place, with the variants that it runs.
pub fn entries(subject: &Subject) -> Vec<(Entry, Vec<&'static Variant>)> {
    let shape = [8, DEEP[1].next_multiple_of(subject.input_multiple)];
    let of_variant =
        |variant| subject.inspect(variant, shape, |it| (it.table(), it.table_in_place()));
    let tables = Vec::from_iter(subject.variants.iter().map(of_variant));
    let (mut packed, mut in_place) = (Vec::new(), Vec::new());
    for &table in &subject.tables {
        let variants = subject.variants.iter().zip(&tables);
        let own = variants.filter(|(_, (own, _))| std::ptr::eq(*own, table));
        let entry = |table, is_in_place| Entry { table, is_in_place };
        packed.push((entry(table, false), own.clone().map(|it| it.0).collect()));
        // A table that several types pack into has no one form in place.
        if let [(variant, &(_, Some(staged)))] = Vec::from_iter(own)[..] {
            in_place.push((entry(staged, true), vec![variant]));
        }
    }
    [packed, in_place].concat()
}

/// Runs every kernel of every table of `subject`, and reports each as it finishes.
pub fn run(
    subject: &Subject,
    coverage: Coverage,
    mut report: impl FnMut(Entry, Method, Target, Outcome),
) {
    for (entry, variants) in entries(subject) {
        let cases = Cases::new(subject, &variants, entry.is_in_place, coverage);
        for kernel in entry.table.kernels() {
            let (method, target) = (kernel.method(), kernel.target());
            let rounding = Rounding {
                method,
                is_in_pairs: kernel.encoding().is_in_pairs(),
                has_minimum: entry.table.has_minimum,
            };
            let check = |()| {
                cases
                    .as_ref()
                    .map_err(ToString::to_string)?
                    .check(rounding, target)
            };
            let outcome = match target.check().map(check) {
                Err(why) => Outcome::Skipped(why),
                Ok(Ok(error)) => Outcome::Passed(error),
                Ok(Err(why)) => Outcome::Failed(why.to_string()),
            };
            report(entry, method, target, outcome);
        }
    }
}

/// All that the kernels of one table must pass.
struct Cases<'a> {
    subject: &'a Subject,
    is_in_place: bool,
    /// Each with its packed or stored bytes, which are the same for every kernel.
    matrices: Vec<(MatrixCase, Arc<Buffer>)>,
    layer: Option<LayerCase>,
}

impl<'a> Cases<'a> {
    /// `variants` are those of one table.
    fn new(
        subject: &'a Subject,
        variants: &[&Variant],
        is_in_place: bool,
        coverage: Coverage,
    ) -> Verdict<Self> {
        let fit =
            |[rows, columns]: [usize; 2]| [rows, columns.next_multiple_of(subject.input_multiple)];
        let (first, others) = variants.split_first().expect("a variant for each table");
        let mut matrices = match coverage {
            Coverage::Brief => vec![MatrixCase::products(first, fit(BRIEF), &BRIEF_TOKEN_COUNTS)],
            Coverage::Full => vec![
                MatrixCase::products(first, fit(DEEP), &TOKEN_COUNTS),
                MatrixCase::products(first, fit(WIDE), &[1, 7, 32]),
                MatrixCase::ordinary(first, fit(DEEPER), 35),
                MatrixCase::read_back(first, fit(READ_BACK)),
            ],
        };
        // Variants of one table differ in their scales and groups, which no shape of tile depends
        // on.
        let shape = if coverage == Coverage::Full {
            DEEP
        } else {
            BRIEF
        };
        matrices.extend(
            others
                .iter()
                .map(|other| MatrixCase::products(other, fit(shape), &[1, 2, 19])),
        );
        let pack = |case: MatrixCase| {
            let bytes = if is_in_place {
                case.store()
            } else {
                case.pack(subject)
            };
            bytes.map(|bytes| (case, Arc::new(bytes)))
        };
        Ok(Self {
            subject,
            is_in_place,
            matrices: matrices.into_iter().map(pack).collect::<Verdict<_>>()?,
            layer: (coverage == Coverage::Full)
                .then(|| LayerCase::new(first, subject.input_multiple)),
        })
    }

    fn check(&self, rounding: Rounding, target: Target) -> Verdict<Option<f64>> {
        let method = rounding.method;
        let isa = Isa::of(target);
        let threads = Threads::new(1)?;
        let forced = Forced {
            method,
            target: Some(target),
        };
        let guarantee = match method.has_estimate() {
            true => Guarantee::Estimated,
            false => Guarantee::None,
        };
        let kernels = KernelChoice::new(isa, method.precision())?;
        let kernels = kernels.guarantee(guarantee).force(Some(forced));
        let mut scratch = Buffer::new(kernel_scratch_bytes(self.is_in_place))?;
        for (case, bytes) in &self.matrices {
            let matrix = match self.is_in_place {
                true => case.in_place(self.subject, bytes, &kernels)?,
                false => (case.plan(self.subject, &kernels)?)
                    .attach(Memory::Packed(bytes.clone(), 0..bytes.len())),
            };
            find_row_scales(&threads, &[&matrix])?;
            let outcome = case.check(&matrix, rounding, &mut scratch);
            outcome.map_err(|why| format!("{} {:?}, {why}", case.name, case.shape))?;
        }
        let Some(layer) = &self.layer else {
            return Ok(None);
        };
        let options = Options::new()
            .isa(isa)
            .threads(threads)
            .parts(1)
            .precision(method.precision())
            .guarantee(guarantee)
            .force(method, target);
        let errors = layer
            .errors(self.subject, self.is_in_place, options)?
            .within(method.precision());
        Ok(Some(errors.map_err(|why| format!("layer: {why}"))?.whole))
    }
}

/// One matrix, some tokens, and the calls to make with them.
struct MatrixCase {
    name: &'static str,
    sample: Sample,
    shape: [usize; 2],
    tokens: Vec<f32>,
    expected: Expected,
    calls: Vec<Range<usize>>,
}

impl MatrixCase {
    fn new(
        variant: &Variant,
        sample: Sample,
        shape: [usize; 2],
        tokens: Vec<f32>,
        calls: Vec<Range<usize>>,
    ) -> Self {
        let expected = Expected::new(&sample.dense, &sample.dropped, shape[1], &tokens);
        Self {
            name: variant.name,
            sample,
            shape,
            tokens,
            expected,
            calls,
        }
    }

    /// Ordinary weights, with ordinary and extreme tokens. `counts` are in rising order.
    fn products(variant: &Variant, shape: [usize; 2], counts: &[usize]) -> Self {
        let columns = shape[1];
        let sample = (variant.make)(&mut Draw::new(1), shape);
        let mut tokens = Rng(2).normals(counts[counts.len() - 1] * columns);
        for (index, token) in tokens.chunks_mut(columns).enumerate() {
            match index % 8 {
                1 => {
                    token[3] = OUTLIER;
                    token[(100 + index) % columns] = -OUTLIER;
                    token[columns - 1] = OUTLIER;
                }
                2 => token.iter_mut().for_each(|value| *value *= 1e15),
                3 => token.iter_mut().for_each(|value| *value *= 1e-20),
                4 => token.fill(0.0),
                // The largest sum that the first row can give.
                5 => {
                    token.copy_from_slice(&sample.dense.weights[..columns]);
                    // Some of ggml's types have so few levels that these would not round independently.
                    if sample.ggml_type.is_some() {
                        let mut rng = Rng(5);
                        token
                            .iter_mut()
                            .for_each(|value| *value *= 1.0 + rng.unit() / 8.0);
                    }
                }
                _ => {}
            }
        }
        Self::new(
            variant,
            sample,
            shape,
            tokens,
            // The second token, with its outliers, also comes alone.
            counts
                .iter()
                .map(|&count| 0..count)
                .chain(std::iter::once(1..2))
                .collect(),
        )
    }

    /// One call, with nothing extreme.
    fn ordinary(variant: &Variant, shape: [usize; 2], count: usize) -> Self {
        let sample = (variant.make)(&mut Draw::new(1), shape);
        let tokens = Rng(2).normals(count * shape[1]);
        Self::new(
            variant,
            sample,
            shape,
            tokens,
            std::iter::once(0..count).collect(),
        )
    }

    /// Every code, with two tokens that single out each column. In the first that column is an
    /// outlier. In the second it is just too small to be one.
    fn read_back(variant: &Variant, shape: [usize; 2]) -> Self {
        let columns = shape[1];
        let sample = (variant.make)(
            &mut Draw {
                every_code: true,
                ..Draw::new(3)
            },
            shape,
        );
        let mut rng = Rng(4);
        let mut tokens = vec![0.0; 2 * columns * columns];
        for (column, pair) in tokens.chunks_mut(2 * columns).enumerate() {
            let (alone, among_others) = pair.split_at_mut(columns);
            alone[column] = OUTLIER;
            among_others.fill_with(|| (2.0 * rng.unit() - 1.0) / 12.0);
            among_others[column] = 1.0;
        }
        let calls = crate::base::even_runs(2 * columns, READ_BACK_TOKENS).collect();
        Self::new(variant, sample, shape, tokens, calls)
    }

    fn plan(&self, subject: &Subject, kernels: &KernelChoice) -> Verdict<MatrixPlan<'_>> {
        Ok(MatrixPlan::new(
            subject.backend,
            &self.sample.projection(),
            self.shape,
            kernels,
        )?)
    }

    fn pack(&self, subject: &Subject) -> Verdict<Buffer> {
        let plan = self.plan(subject, &KernelChoice::new(Isa::Auto, Precision::Accurate)?)?;
        Ok(plan.packed_bytes(&Threads::new(1)?, 0xff)?)
    }

    /// The stored weights. They end at a guard page, as a mapped file may.
    fn store(&self) -> Verdict<Buffer> {
        let stored = &self.sample.tensors[0].1.bytes;
        let mut memory = Buffer::new(stored.len())?;
        memory.copy_from_slice(stored);
        Ok(memory)
    }

    fn in_place<'a>(
        &'a self,
        subject: &Subject,
        stored: &'a [u8],
        kernels: &KernelChoice,
    ) -> Verdict<Matrix<'a>> {
        let own = &self.sample.tensors[0].1;
        let projection =
            (self.sample).projection_of(Tensor::from_bytes(stored, own.dtype, &own.shape)?);
        let plan = MatrixPlan::new(subject.backend, &projection, self.shape, kernels)?;
        Ok(plan.in_place(kernels)?)
    }

    fn check(&self, matrix: &Matrix, rounding: Rounding, scratch: &mut [u8]) -> Verdict<()> {
        let [rows, columns] = self.shape;
        let tokens_of =
            |call: &Range<usize>| &self.tokens[call.start * columns..call.end * columns];
        let k_tiles = matrix.form.layout.k_tiles;
        let whole =
            |tokens: &[f32], scratch: &mut [u8]| product(matrix, tokens, KSplits::WHOLE, scratch);
        for call in &self.calls {
            let found = whole(tokens_of(call), scratch)?;
            let outcome = self.expected.check(rounding, call.start, &found);
            outcome.map_err(|why| format!("{} tokens: {why}", call.len()))?;
        }
        // Three K splits end within most blocks. They give the same bits together as one by one.
        if k_tiles >= 6 && !matrix.form.is_in_place {
            let tokens = tokens_of(&(0..3));
            let k_splits = KSplits {
                taken: 0..3,
                count: 3,
            };
            let together = product(matrix, tokens, k_splits.clone(), scratch)?;
            let outcome = self.expected.check(rounding, 0, &together);
            outcome.map_err(|why| format!("with K splits: {why}"))?;
            let mut sums = vec![0.0; together.len()];
            for k_split in k_splits.each() {
                let products = product(matrix, tokens, k_split, scratch)?;
                sums.iter_mut()
                    .zip(products)
                    .for_each(|(sum, more)| *sum += more);
            }
            if sums != together {
                return Err("its K splits give other bits one by one".into());
            }
        }
        // A token that is not finite gives no finite output, and changes no other token's.
        let mut tokens = tokens_of(&(0..3)).to_vec();
        let clean = whole(&tokens, scratch)?;
        for poison in [f32::NAN, f32::INFINITY] {
            tokens[columns + 9] = poison;
            let found = whole(&tokens, scratch)?;
            let is_contained =
                found[..rows] == clean[..rows] && found[2 * rows..] == clean[2 * rows..];
            if !is_contained || found[rows..2 * rows].iter().any(|value| value.is_finite()) {
                return Err(format!("{poison} is lost, or leaves its token").into());
            }
        }
        Ok(())
    }
}

/// A small layer, with a batch for it.
struct LayerCase {
    config: Config,
    samples: SampleExperts,
    hidden: Vec<f32>,
    ids: Vec<i32>,
    weights: Vec<f32>,
    output: Vec<f64>,
}

impl LayerCase {
    fn new(variant: &Variant, input_multiple: usize) -> Self {
        let [hidden_size, width] = [104usize, 72].map(|size| size.next_multiple_of(input_multiple));
        let samples = SampleExperts::new(variant, 4, 3, hidden_size, width);
        let mut rng = Rng(2);
        let hidden = rng.normals(12 * hidden_size);
        let (ids, weights) = rng.routing(12, 3, 2);
        let output = samples.expected(Activation::Silu, &hidden, &ids, &weights);
        Self {
            config: Config::new(3, 2, hidden_size, width),
            samples,
            hidden,
            ids,
            weights,
            output,
        }
    }

    fn errors(&self, subject: &Subject, is_in_place: bool, options: Options) -> Verdict<Errors> {
        let plan = self.config.clone().options(options).plan()?;
        let weights = self.samples.weights(Activation::Silu);
        let experts = match is_in_place {
            true => plan.in_place(subject.backend, &weights)?.into_host(),
            false => plan.check(subject.backend, &weights)?.load()?.into_host(),
        };
        let mut workspace = Workspace::new();
        let mut output = vec![f32::NAN; self.hidden.len()];
        let batch = Batch::new(&self.hidden, &self.ids, &self.weights);
        experts.forward(&mut workspace, batch, FloatSliceMut::new(&mut output))?;
        workspace.fill(0xff);
        experts.forward(&mut workspace, batch, FloatSliceMut::new(&mut output))?;
        Ok(Errors::of(&output, &self.output, self.samples.hidden))
    }
}

/// Bytes that start as NaN, and end at a guard page.
fn poisoned(bytes: usize) -> Verdict<Buffer> {
    let mut buffer = Buffer::new(bytes)?;
    buffer.fill(0xff);
    Ok(buffer)
}

/// One call of the matrix's kernel, on all of its N tiles, with every buffer [`poisoned`].
fn product(
    matrix: &Matrix,
    tokens: &[f32],
    k_splits: KSplits,
    scratch: &mut [u8],
) -> Verdict<Vec<f32>> {
    let [rows, columns] = matrix.shape();
    let count = tokens.len() / columns;
    let k_tiles = matrix.form.layout.k_tiles;
    let pitch = matrix.form.n_tiles() * N_TILE;
    let multiplier = matrix.multiplier(Tier::Usual, count);
    let encoded_bytes = multiplier.encoded_bytes();
    let mut encoded_tokens = poisoned(count * encoded_bytes)?;
    let mut staging = poisoned(Staging::bytes(k_tiles))?;
    let mut staging = Staging::new(bytemuck::cast_slice_mut(&mut staging));
    for (token, encoded) in tokens
        .chunks(columns)
        .zip(encoded_tokens.chunks_mut(encoded_bytes))
    {
        multiplier.encode(FloatSlice::new(token), &mut staging, encoded);
    }
    let mut out = poisoned(count * pitch * size_of::<f32>())?;
    let out: &mut [f32] = bytemuck::cast_slice_mut(&mut out);
    scratch.fill(0xff);
    let mut later_k_splits = poisoned((k_splits.taken.len() - 1) * size_of_val(out))?;
    let mut tiles = poisoned(count.div_ceil(16) * TileBuffer::m_tile_bytes(k_tiles, false))?;
    let product = NTileProduct {
        n_tiles: 0..matrix.form.n_tiles(),
        k_splits,
        encoded_tokens: &Vec::from_iter(encoded_tokens.chunks(encoded_bytes)),
        tokens_key: None,
        next: std::ptr::null(),
        out,
        up: None,
        later_k_splits: bytemuck::cast_slice_mut(&mut later_k_splits),
        scratch,
    };
    multiplier.multiply_n_tiles(product, &mut TileBuffer::new(&mut tiles));
    Ok(out
        .chunks(pitch)
        .flat_map(|token| &token[..rows])
        .copied()
        .collect())
}
