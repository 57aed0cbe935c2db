//! Layers and inputs that are hard on rounding, in each format, and a search among them.

use crate::cancellation::{Floors, norm};
use crate::*;
use moe_kernels::backend::QuantConfig;
use moe_kernels::backend::{Kernel, KernelChoice, MatrixPlan};
use moe_kernels::host::FloatSliceMut;
use moe_kernels::testing::codes::e4m3;
use moe_kernels::testing::reference::{self, Dense};
use moe_kernels::testing::sample::{Owned, Sample};
use proptest::prelude::{Strategy, TestCaseError, any, prop_oneof};

const ROUTING_WEIGHT: f32 = 0.7;

/// A format, and the inputs that share a scale. There is one for each kernel table of safetensors.
pub type Form = (&'static str, usize);
pub const FORMS: [Form; 21] = [
    ("bf16", 0),
    ("f16", 0),
    ("f32", 0),
    ("fp8", 64),
    ("fp8", 16),
    ("fp8", 8),
    ("int8", 64),
    ("int8", 16),
    ("int8", 8),
    ("k2", 32),
    ("k2", 16),
    ("k2", 8),
    ("awq", 64),
    ("awq", 16),
    ("awq", 8),
    ("mxfp4", 32),
    ("nvfp4", 16),
    ("mxfp8", 32),
    ("gptq8", 64),
    ("gptq8", 16),
    ("gptq8", 8),
];

/// The values of a format's codes from 0 up to the one that a group's peak gets. Each with its code,
/// and with that of its negative.
fn magnitudes(format: &str) -> Vec<(f32, [u32; 2])> {
    let e2m1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    match format {
        "gptq8" => Vec::from_iter((0..=120).map(|code| (code as f32, [120 + code, 120 - code]))),
        "fp8" | "mxfp8" => Vec::from_iter((0..127).map(|code| (e4m3(code), [code, code | 0x80]))),
        "int8" => Vec::from_iter((0..128).map(|code| (code as f32, [code, (256 - code) % 256]))),
        "mxfp4" | "nvfp4" => {
            Vec::from_iter((0..8).map(|code| (e2m1[code as usize], [code, code | 8])))
        }
        _ => Vec::from_iter((0..8).map(|code| (code as f32, [8 + code, 8 - code]))),
    }
}

/// NVFP4's tensors for these scales, which are rounded up in place.
fn in_two_levels(shape: [usize; 2], scales: &mut [f32]) -> Vec<(&'static str, Owned)> {
    let global = (scales.iter().copied().fold(0.0, f32::max) / 448.0).max(1e-35);
    let nearest = |&scale: &f32| {
        (1..126)
            .find(|&code| e4m3(code) * global >= scale)
            .unwrap_or(126)
    };
    let codes = Vec::from_iter(scales.iter().map(nearest));
    for (scale, &code) in scales.iter_mut().zip(&codes) {
        *scale = e4m3(code) * global;
    }
    let local = Owned::packed(Dtype::F8E4M3, 8, shape, |row, group| {
        codes[row * shape[1] + group]
    });
    vec![
        ("weight_scale", local),
        (
            "weight_scale_2",
            Owned::floats(Dtype::F32, &[], &mut [global]),
        ),
    ]
}

/// `weights`, rounded to a form.
pub fn stored((format, group): Form, shape: [usize; 2], weights: &[f32]) -> Sample {
    let [rows, columns] = shape;
    let mut values = weights.to_vec();
    if let Ok(dtype) = format.to_uppercase().parse::<Dtype>() {
        if dtype == Dtype::F16 {
            values.iter_mut().for_each(|it| *it = it.clamp(-6e4, 6e4));
        }
        let tensors = vec![("weight", Owned::floats(dtype, &shape, &mut values))];
        let value = |row: usize, column: usize| values[row * columns + column];
        return Sample::new(tensors, QuantConfig::default(), shape, value);
    }
    if group == crate::ggml_blocks::IN_BLOCKS {
        return crate::ggml_blocks::stored(format.parse().unwrap(), shape, weights);
    }
    let table = magnitudes(format);
    let peak = |group: &[f32]| group.iter().fold(1e-44, |peak, it| it.abs().max(peak));
    let scale_of = |group: &[f32]| (peak(group) / table[table.len() - 1].0).max(2e-38);
    let mut scales: Vec<_> = weights.chunks(group).map(scale_of).collect();
    let (bits, container, scale_type) = match format {
        "fp8" => (8, Dtype::F8E4M3, Dtype::F32),
        "int8" => (8, Dtype::I8, Dtype::F32),
        "mxfp4" => (4, Dtype::U8, Dtype::U8),
        "nvfp4" => (4, Dtype::U8, Dtype::F8E4M3),
        "mxfp8" => (8, Dtype::F8E4M3, Dtype::U8),
        "gptq8" => (8, Dtype::I32, Dtype::F32),
        _ => (4, Dtype::I32, Dtype::BF16),
    };
    let groups = [rows, columns / group];
    let mut scale_tensors = match format {
        "nvfp4" => in_two_levels(groups, &mut scales),
        _ => vec![(
            "weight_scale",
            Owned::floats(scale_type, &groups, &mut scales),
        )],
    };
    let mut codes = Vec::new();
    for (at, value) in values.iter_mut().enumerate() {
        let size = value.abs() / scales[at / group];
        let above = table
            .partition_point(|entry| entry.0 < size)
            .clamp(1, table.len() - 1);
        let is_below_nearer = size - table[above - 1].0 < table[above].0 - size;
        let (nearest, code) = table[above - usize::from(is_below_nearer)];
        codes.push(code[usize::from(*value < 0.0)]);
        *value = (nearest * scales[at / group]).copysign(*value);
    }
    let code = |row: usize, column: usize| codes[row * columns + column];
    let mut tensors = vec![("weight", Owned::packed(container, bits, shape, code))];
    tensors.append(&mut scale_tensors);
    let mut packing = Packing::Plain;
    if format == "gptq8" {
        tensors.iter_mut().for_each(|it| it.1 = it.1.transposed());
        let zeros = Owned::packed(Dtype::I32, 8, [groups[1], rows], |_, _| 120);
        tensors.push(("qzeros", zeros));
        packing = Packing::GptqV2;
    }
    if format == "awq" {
        tensors.push((
            "weight_zero_point",
            Owned::packed(Dtype::I8, 8, groups, |_, _| 0),
        ));
    }
    let stated = QuantConfig {
        group: Some(group),
        packing,
        ..QuantConfig::default()
    };
    Sample::new(tensors, stated, shape, |row, column| {
        values[row * columns + column]
    })
}

/// The entries of a form's table that this CPU can run.
pub fn kernels_of(form: Form) -> Vec<&'static Kernel> {
    kernels_for(Placement::Packed, form)
}

#[derive(Clone, Copy, Debug)]
pub enum Placement {
    Packed,
    InPlace,
}

/// Those of both placements. Most forms have none in place.
pub fn every_kernel_of(form: Form) -> impl Iterator<Item = (Placement, &'static Kernel)> {
    let of = move |placement| {
        kernels_for(placement, form)
            .into_iter()
            .map(move |it| (placement, it))
    };
    of(Placement::Packed).chain(of(Placement::InPlace))
}

fn kernels_for(placement: Placement, form: Form) -> Vec<&'static Kernel> {
    let sample = stored(form, [1, 256], &[1.0; 256]);
    let choice = KernelChoice::new(Isa::Portable, Precision::Accurate).unwrap();
    let plan = MatrixPlan::new(&AnyFormat::new(), &sample.projection(), [1, 256], &choice).unwrap();
    let table = match placement {
        Placement::Packed => Some(plan.table()),
        Placement::InPlace => plan.table_in_place(),
    };
    let all = table.into_iter().flat_map(|table| table.kernels());
    all.filter(|kernel| kernel.method().has_estimate() && kernel.target().check().is_ok())
        .collect()
}

/// Options that make `kernel` the first to run, under the tightest budget that it is meant for.
pub fn forcing(kernel: &Kernel) -> (Options, Precision) {
    let precision = kernel.method().precision();
    let options = Options::new()
        .isa(Isa::of(kernel.target()))
        .precision(precision);
    (options.force(kernel.method(), kernel.target()), precision)
}

/// A factor for each channel or unit.
#[derive(Clone, Copy, Debug)]
pub enum Gains {
    /// This share of them, at random places, has this factor.
    Some(f32, f32),
    /// The same in runs of 32.
    Runs(f32, f32),
    LogNormal(f32),
}

impl Gains {
    fn draw(self, rng: &mut Rng, count: usize) -> Vec<f32> {
        let mut pick = |share, gain| if rng.unit() < share { gain } else { 1.0 };
        match self {
            Self::Some(share, gain) => (0..count).map(|_| pick(share, gain)).collect(),
            Self::Runs(share, gain) => (0..count / 32)
                .flat_map(|_| [pick(share, gain); 32])
                .collect(),
            Self::LogNormal(sigma) => rng
                .normals(count)
                .iter()
                .map(|it| (sigma * it).exp())
                .collect(),
        }
    }
}

/// One way to make normal inputs and weights harder.
#[derive(Clone, Copy, Debug)]
pub enum Twist {
    /// Channels of the input are multiplied, and the columns that they meet divided.
    Channels(Gains),
    /// The same for the activations on their way into down.
    Units(Gains),
    /// Half of the rows of up have the loud columns of `Channels`, and the others quiet ones.
    Checkered(Gains),
    /// This is added to the input, and the rows of gate and up sum to zero.
    Offset(f32),
    /// Units come in pairs that nearly cancel in down, by this factor.
    Twins(f32),
    /// Gates are about this far below zero, where the activation magnifies their errors.
    Shut(f32),
    /// Weights are mostly positive and inputs have two positive values, so errors do not average.
    Aligned(f32),
    /// The input is multiplied, and gate and up divided, by 10 to this power.
    Decades(i32),
}

fn gains() -> impl Strategy<Value = Gains> {
    let gain = || (0.5f32..4.5).prop_map(|decades| 10f32.powf(decades));
    prop_oneof![
        (0.005f32..0.9, gain()).prop_map(|(share, gain)| Gains::Some(share, gain)),
        (0.1f32..0.9, gain()).prop_map(|(share, gain)| Gains::Runs(share, gain)),
        (0.5f32..3.0).prop_map(Gains::LogNormal),
    ]
}

/// A seed, and one or two twists.
pub fn cases() -> impl Strategy<Value = (u64, Vec<Twist>)> {
    let twist = prop_oneof![
        3 => gains().prop_map(Twist::Channels),
        3 => gains().prop_map(Twist::Units),
        1 => gains().prop_map(Twist::Checkered),
        1 => (1f32..100.0).prop_map(Twist::Offset),
        1 => (2f32..100.0).prop_map(Twist::Twins),
        1 => (1f32..12.0).prop_map(Twist::Shut),
        1 => (5f32..400.0).prop_map(Twist::Aligned),
        1 => (-14..14).prop_map(Twist::Decades),
    ];
    (any::<u64>(), proptest::collection::vec(twist, 1..=2))
}

/// One expert in f32, and some tokens.
pub struct Hard {
    pub hidden: usize,
    pub width: usize,
    pub tokens: Vec<f32>,
    /// Gate, up and down.
    pub weights: [Vec<f32>; 3],
}

impl Hard {
    pub fn new([tokens, hidden, width]: [usize; 3], seed: u64, twists: &[Twist]) -> Self {
        let mut rng = Rng(seed);
        let mut matrix = |inputs: usize| {
            let normals = rng.normals(hidden * width).into_iter();
            normals.map(|it| it / (inputs as f32).sqrt()).collect()
        };
        let mut hard = Self {
            hidden,
            width,
            weights: [matrix(hidden), matrix(hidden), matrix(width)],
            tokens: rng.normals(tokens * hidden),
        };
        twists.iter().for_each(|&twist| hard.twist(&mut rng, twist));
        hard
    }

    fn twist(&mut self, rng: &mut Rng, twist: Twist) {
        let Self { hidden, width, .. } = *self;
        let (x, [gate, up, down]) = (&mut self.tokens, &mut self.weights);
        let each = |values: &mut [f32], change: &dyn Fn(usize, f32) -> f32| {
            (0..values.len()).for_each(|at| values[at] = change(at, values[at]))
        };
        match twist {
            Twist::Channels(gains) | Twist::Checkered(gains) => {
                let gains = gains.draw(rng, hidden);
                let is_spared = |at| matches!(twist, Twist::Checkered(_)) && at / hidden % 2 == 0;
                each(x, &|at, it| it * gains[at % hidden]);
                each(gate, &|at, it| it / gains[at % hidden]);
                each(up, &|at, it| {
                    if is_spared(at) {
                        it / 100.0
                    } else {
                        it / gains[at % hidden]
                    }
                });
            }
            Twist::Units(gains) => {
                let gains = gains.draw(rng, width);
                each(up, &|at, it| it * gains[at / hidden]);
                each(down, &|at, it| it / gains[at % width]);
            }
            Twist::Offset(size) => {
                each(x, &|_, it| it + size);
                for row in gate.chunks_mut(hidden).chain(up.chunks_mut(hidden)) {
                    let mean = row.iter().sum::<f32>() / hidden as f32;
                    each(row, &|_, it| it - mean);
                }
            }
            Twist::Twins(factor) => {
                let half = hidden * width / 2;
                gate.copy_within(..half, half);
                (0..half).for_each(|at| up[half + at] = up[at] + up[half + at] / factor);
                for row in down.chunks_mut(width) {
                    (0..width / 2).for_each(|at| row[width / 2 + at] = -row[at]);
                }
            }
            Twist::Shut(depth) => {
                each(x, &|_, it| it + 1.0);
                each(gate, &|_, it| it - depth / hidden as f32);
            }
            Twist::Aligned(ratio) => {
                each(x, &|at, _| if at % 6 == 0 { 1.0 } else { 1.0 / ratio });
                each(up, &|_, it| it.abs());
                each(down, &|_, it| it.abs());
            }
            Twist::Decades(decades) => {
                let factor = 10f32.powi(decades);
                each(x, &|_, it| it * factor);
                each(gate, &|_, it| it / factor);
                each(up, &|_, it| it / factor);
            }
        }
    }

    pub fn in_form(&self, form: Form) -> Fixture {
        let first = [self.width, self.hidden];
        let shapes = [first, first, [self.hidden, self.width]];
        let expert = [0, 1, 2].map(|index| stored(form, shapes[index], &self.weights[index]));
        Fixture {
            samples: SampleExperts {
                experts: vec![expert],
                hidden: self.hidden,
            },
            config: Config::new(1, 1, self.hidden, self.width),
            activation: Activation::Silu,
        }
    }
}

/// The errors of the tokens that f32 could have worked out better: their right output is not too small for it, and
/// their error is not within their floor.
fn avoidable_errors(found: &[f32], expected: &[f64], floors: &[f64]) -> Errors {
    let width = found.len() / floors.len();
    let tokens = found.chunks(width).zip(expected.chunks(width));
    let avoidable = tokens
        .zip(floors)
        .filter_map(|((found, expected), &floor)| {
            let gaps = found.iter().zip(expected).map(|(&a, b)| f64::from(a) - b);
            let is_within_floor = norm(gaps) <= floor;
            let is_in_range = expected.iter().any(|it| it.abs() > 1e-28);
            (is_in_range && !is_within_floor).then_some((found, expected))
        });
    let (found, expected): (Vec<_>, Vec<_>) = avoidable.unzip();
    Errors::of(&found.concat(), &expected.concat(), width)
}

/// Loads the expert, and its up as a dense layer, and holds each token of both to the budget of a
/// whole output. Gives how many of the expert's tokens needed a second pass.
pub fn check(
    fixture: &Fixture,
    tokens: &[f32],
    options: (Options, Precision),
) -> Result<u64, String> {
    check_placed(Placement::Packed, fixture, tokens, options)
}

pub fn check_placed(
    placement: Placement,
    fixture: &Fixture,
    tokens: &[f32],
    options: (Options, Precision),
) -> Result<u64, String> {
    let floors = Floors::zero(tokens.len() / fixture.samples.hidden);
    check_down_to(&floors, placement, fixture, tokens, options)
}

/// The same, but a token may miss the budget if its error is within its floor.
pub fn check_down_to(
    floors: &Floors,
    placement: Placement,
    fixture: &Fixture,
    tokens: &[f32],
    (options, precision): (Options, Precision),
) -> Result<u64, String> {
    let hidden = fixture.samples.hidden;
    let count = tokens.len() / hidden;
    let (ids, weights) = (vec![0; count], vec![ROUTING_WEIGHT; count]);
    let experts = match placement {
        Placement::Packed => fixture.load(options.clone()).into_host(),
        Placement::InPlace => fixture.in_place(options.clone()).unwrap().into_host(),
    };
    let mut output = vec![f32::NAN; tokens.len()];
    let batch = Batch::new(tokens, &ids, &weights);
    experts
        .forward(
            &mut Workspace::new(),
            batch,
            FloatSliceMut::new(&mut output),
        )
        .unwrap();
    let expected = fixture
        .samples
        .expected(fixture.activation, tokens, &ids, &weights);
    let weighed = floors
        .expert
        .iter()
        .map(|it| it * f64::from(ROUTING_WEIGHT));
    let of_expert = avoidable_errors(&output, &expected, &Vec::from_iter(weighed));

    let up = &fixture.samples.experts[0][1];
    let width = up.dense.weights.len() / hidden;
    let config = LinearConfig::new(hidden, width).options(options);
    let (backend, workspace) = (&AnyFormat::new(), &mut Workspace::new());
    let mut output = vec![f32::NAN; count * width];
    match placement {
        Placement::Packed => {
            let linear = config.check(backend, up.projection()).unwrap().load();
            linear
                .unwrap()
                .forward(workspace, tokens, &mut output)
                .unwrap()
        }
        Placement::InPlace => {
            let linear = config.in_place(backend, up.projection());
            linear
                .unwrap()
                .forward(workspace, tokens, &mut output)
                .unwrap()
        }
    }
    let times = |token| Dense::times(&up.dense, &reference::wide(token));
    let expected = Vec::from_iter(tokens.chunks(hidden).flat_map(times));
    let of_linear = avoidable_errors(&output, &expected, &floors.dense);

    match of_expert.worst.max(of_linear.worst) <= precision.budget().0 {
        true => Ok(experts.second_passes()),
        false => Err(format!("expert: {of_expert}; dense: {of_linear}")),
    }
}

/// Draws `count` cases for each form, and runs each on every kernel. `MOE_SEED` gives other cases.
pub fn search(forms: &[Form], count: u32, shape: [usize; 3]) {
    let second_passes = std::cell::Cell::new(0);
    let runs = std::cell::Cell::new(0);
    let seed: u64 = std::env::var("MOE_SEED").map_or(0, |seed| seed.parse().unwrap());
    for (index, form) in forms.iter().copied().enumerate() {
        let mut config = seeded(count);
        config.rng_seed = proptest::test_runner::RngSeed::Fixed(seed << 8 | index as u64);
        config.max_shrink_iters = 64;
        let outcome =
            proptest::test_runner::TestRunner::new(config).run(&cases(), |(seed, twists)| {
                let hard = Hard::new(shape, seed, &twists);
                let fixture = hard.in_form(form);
                let floors = Floors::of(&fixture, &hard.tokens);
                for (placement, kernel) in every_kernel_of(form) {
                    let name = format!(
                        "{form:?} {placement:?} {} {}",
                        kernel.method(),
                        kernel.target()
                    );
                    let outcome =
                        check_down_to(&floors, placement, &fixture, &hard.tokens, forcing(kernel));
                    let again =
                        outcome.map_err(|why| TestCaseError::fail(format!("{name}: {why}")))?;
                    second_passes.set(second_passes.get() + u32::from(again > 0));
                    runs.set(runs.get() + 1);
                }
                Ok(())
            });
        outcome.unwrap();
    }
    // The portable kernels round nothing.
    if Isa::Auto.resolve().unwrap() != Isa::Portable {
        assert!(
            (1..runs.get()).contains(&second_passes.get()),
            "one side goes untested"
        );
    }
}
