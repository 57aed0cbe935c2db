//! Tests of the whole library. Those in `every_cpu` also run on emulated CPUs.
#![cfg(all(
    feature = "bf16",
    feature = "fp8",
    feature = "awq",
    feature = "k2",
    feature = "mxfp4",
    feature = "nvfp4",
    feature = "int8",
    feature = "gguf"
))]

mod budget;
mod cache;
mod cancellation;
mod checkpoints;
mod damaged;
mod every_cpu;
mod export;
mod families;
mod formats;
mod forward;
mod ggml_blocks;
mod gguf;
mod hard;
mod in_place;
mod layouts;
mod linear;
mod machines;
mod matrices;
mod outline;
mod planes;
mod properties;
mod quantizers;
mod router;
mod routing;
mod soundness;
mod unrounded;
mod unused;
mod warnings;

use moe_kernels::testing::reference::Errors;
use moe_kernels::testing::sample::SampleExperts;
use moe_kernels::testing::{Generated, Rng, variant};
use moe_kernels::*;
use tempfile::TempDir;

fn isas() -> impl Iterator<Item = Isa> {
    Isa::all().filter(|isa| isa.resolve().is_ok())
}

fn saved(generated: &Generated) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    generated.save(folder.path()).unwrap();
    folder
}

/// The output for ten fixed tokens, whose ids are their positions.
fn output(layer: &Layer) -> Vec<f32> {
    let hidden = Rng(5).normals(10 * layer.hidden_size());
    let mut output = vec![f32::NAN; hidden.len()];
    layer
        .forward_batch(
            &mut Workspace::new(),
            LayerBatch::new(&hidden).input_ids(&Vec::from_iter(0..10)),
            &mut output,
        )
        .unwrap();
    output
}

fn errors(generated: &Generated, layer: &Layer) -> Errors {
    let width = layer.hidden_size();
    Errors::of(
        &output(layer),
        &generated.oracle.forward(&Rng(5).normals(10 * width)),
        width,
    )
}

fn load(folder: &TempDir) -> Result<Layer> {
    Model::open(folder.path())?.layer(1).load()
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, words: &[&str]) {
    let message = outcome
        .err()
        .unwrap_or_else(|| panic!("accepted, though it should say {words:?}"))
        .to_string();
    assert!(
        words.iter().all(|word| message.contains(word)),
        "`{message}` should say {words:?}"
    );
}

/// Generated experts in memory.
struct Fixture {
    samples: SampleExperts,
    config: Config,
    activation: Activation,
}

impl Fixture {
    fn new(name: &str, [experts, top_k, hidden, width]: [usize; 4]) -> Self {
        let samples = SampleExperts::new(variant(name), 3, experts, hidden, width);
        Self {
            samples,
            config: Config::new(experts, top_k, hidden, width),
            activation: Activation::Silu,
        }
    }

    fn plan(&self, options: Options) -> Result<Plan> {
        self.config
            .clone()
            .activation(self.activation)
            .options(options)
            .plan()
    }

    fn checked(&self, options: Options) -> Result<Checked<'_>> {
        self.plan(options)?
            .check(&AnyFormat::new(), &self.samples.weights(self.activation))
    }

    fn in_place(&self, options: Options) -> Result<InPlaceExperts<'_>> {
        self.plan(options)?
            .in_place(&AnyFormat::new(), &self.samples.weights(self.activation))
    }

    fn load(&self, options: Options) -> Experts {
        self.checked(options).unwrap().load().unwrap()
    }

    /// Runs random tokens, and returns the output with its errors.
    fn run(&self, experts: &Experts, ids: &[i32]) -> (Vec<f32>, Errors) {
        self.run_on(
            experts,
            &Rng(6).normals(ids.len() / experts.top_k() * experts.hidden_size()),
            ids,
        )
    }

    fn run_on(&self, experts: &Experts, hidden: &[f32], ids: &[i32]) -> (Vec<f32>, Errors) {
        let weights: Vec<_> = (0..ids.len())
            .map(|at| 0.3 + (at % 5) as f32 / 10.0)
            .collect();
        let mut workspace = Workspace::new();
        let mut output = vec![f32::NAN; hidden.len()];
        for _ in 0..2 {
            workspace.fill(0xff);
            experts
                .forward(
                    &mut workspace,
                    Batch::new(hidden, ids, &weights),
                    &mut output,
                )
                .unwrap();
        }
        let errors = Errors::of(
            &output,
            &self
                .samples
                .expected(self.activation, hidden, ids, &weights),
            self.samples.hidden,
        );
        (output, errors)
    }
}

#[track_caller]
fn assert_accurate(errors: Errors, case: impl std::fmt::Debug) {
    errors
        .within(Precision::Accurate)
        .unwrap_or_else(|why| panic!("{case:?}: {why}"));
}

/// Makes a property test run the same `cases` every time.
fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
