//! `moe bench`. `docs/performance.md` gives the method.

pub mod measure;
mod names;
pub mod rounds;
mod row;
pub mod stack;
pub mod supply;
mod switches;

use crate::compute::{Compute, Holding};
use crate::hub;
use crate::info::Memory;
use crate::inspect;
use crate::output::Output;
use anyhow::{Result, ensure};
use measure::Gauge;
use moe_kernels::host::{Size, within};
use moe_kernels::selftest::sample::SampleExperts;
use moe_kernels::{Activation, Options, progress};
use rounds::Timing;
use row::{Row, Setting};
use stack::{ROTATION_BYTES, RoutingMode, Stack};
use supply::{Generated, Released, Supply};

/// A layer that would take more is timed with only some of its experts.
const MOST_LAYER_BYTES: usize = 6 << 30;
/// Distinct experts that are generated.
const SAMPLES: usize = 3;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("of_a_model")
    .args(["revision", "layer", "quantize", "widen_codebooks"])
    .multiple(true)
    .requires("model"))]
pub struct Bench {
    /// A folder, a GGUF file, or a Hugging Face model id. Without one, weights are generated
    #[arg(conflicts_with_all = ["shape", "format", "in_place"])]
    model: Option<String>,
    /// The branch, tag or commit of a model id [default: its main branch]
    #[arg(long, value_name = "NAME")]
    revision: Option<String>,
    /// The model's layer, counted from 0 [default: its first with experts]
    #[arg(long, value_name = "L")]
    layer: Option<usize>,
    #[command(flatten)]
    holding: Holding,
    /// qwen3-30b, deepseek-v3, kimi-k2, granite-1b, gpt-oss-20b or glm-4.5-air
    #[arg(long, default_value = "qwen3-30b")]
    shape: String,
    /// bf16, f16, f32, fp8, awq (or gptq), k2 (or int4), mxfp4, int8, nvfp4, mxfp8, or a GGUF type such as q4_k.
    /// GGUF's MXFP4 is mxfp4-gguf, and a widened codebook type ends in -wide
    #[arg(long, default_value = "bf16")]
    format: String,
    /// Run on the stored rows, as under llama.cpp, and not on a packed copy. It is for floats and GGUF's types
    #[arg(long)]
    in_place: bool,
    /// Print the name of each format, for `cargo xtask bench`
    #[arg(long, hide = true)]
    list_formats: bool,
    /// The batch sizes to time
    #[arg(long, value_delimiter = ',', default_value = "1,8,64,512")]
    tokens: Vec<usize>,
    /// How tokens choose their experts
    #[arg(long, value_enum, default_value = "uniform")]
    routing: RoutingMode,
    /// Make three channels of the input 300 times the rest
    #[arg(long)]
    outliers: bool,
    /// Seconds of calls for each batch size
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,
    /// Instead, time both kernels on both sides of each switch
    #[arg(long, conflicts_with_all = ["tokens", "routing"])]
    switches: bool,
    #[command(flatten)]
    compute: Compute,
}

/// Some weights to time, with what the report calls them.
struct Subject {
    supply: Box<dyn Supply>,
    name: String,
    layer: Option<usize>,
    format: String,
}

impl Bench {
    pub fn run(self, output: Output) -> Result<()> {
        if self.list_formats {
            return output.print(&names::Formats::all());
        }
        for &tokens in &self.tokens {
            within("tokens", tokens, 1 << 16)?;
        }
        require_seconds(self.seconds)?;
        let options = self.compute.options()?;
        let subject = match &self.model {
            Some(name) => self.released(name)?,
            None => self.generated()?,
        };
        let all_experts = subject.supply.shape().experts;
        let room = Memory::of_this_machine().map_or(usize::MAX, |it| it.free_bytes as usize / 2);
        let mut stored = Vec::new();
        let mut stack = Stack::new(&*subject.supply, room.min(MOST_LAYER_BYTES))?;
        let experts = stack.shape.experts;
        if experts < all_experts {
            eprintln!("using {experts} of the {all_experts} experts, to fit in memory");
        }
        if self.in_place {
            stack.store_in(&mut stored, ROTATION_BYTES)?;
        }
        load(&mut stack, &options)?;
        if self.switches {
            return self.time_switches(output, &subject.format, &mut stack);
        }
        let setting = Setting {
            shape: subject.name,
            layer: subject.layer,
            format: subject.format,
            in_place: self.in_place,
            precision: self.compute.precision().to_string(),
            isa: stack.layers[0].isa().to_string(),
            threads: stack.layers[0].threads().count(),
            experts,
            rotation_bytes: stack.bytes() as u64,
        };
        self.time_batches(output, &setting, &mut stack)
    }

    fn generated(&self) -> Result<Subject> {
        let shape = names::shape(&self.shape)?;
        let format = names::format(&self.format)?;
        let (hidden, width, block) = (shape.hidden, shape.width, format.input_multiple);
        ensure!(
            hidden.is_multiple_of(block) && width.is_multiple_of(block),
            "{} has blocks of {block} weights, which do not divide the rows of {}: {hidden} and {width}",
            format.name,
            self.shape
        );
        let _bar = progress::of_steps("generating", 1);
        let supply = Generated {
            shape,
            samples: SampleExperts::new(&format.variants[0], 1, SAMPLES, hidden, width),
            backend: format.backend,
            activation: Activation::Silu,
        };
        Ok(Subject {
            supply: Box::new(supply),
            name: self.shape.clone(),
            layer: None,
            format: format.name.into(),
        })
    }

    fn released(&self, name: &str) -> Result<Subject> {
        let source = hub::Source {
            model: name.into(),
            revision: self.revision.clone(),
        };
        let model = source.open(self.layer)?;
        let layer = self
            .layer
            .map_or_else(|| inspect::first_layer(&model), Ok)?;
        let supply = Released::new(model, layer, self.holding.backend())?;
        let format = supply.check(1, Options::new())?.formats().join(" and ");
        Ok(Subject {
            supply: Box::new(supply),
            name: name.into(),
            layer: Some(layer),
            format,
        })
    }

    fn time_batches(&self, output: Output, setting: &Setting, stack: &mut Stack) -> Result<()> {
        if !output.is_json {
            output.print(setting)?;
        }
        let precision = self.compute.precision();
        let bar = progress::of_steps("timing", self.tokens.len());
        let mut gauge = Gauge::new(&Vec::from_iter(&stack.layers))?;
        for &count in &self.tokens {
            let mut tokens = stack.tokens(count, self.routing, self.outliers);
            let timing = Timing::take(stack, &mut tokens, &mut gauge, self.seconds, precision)?;
            let error = stack.check(&tokens, precision)?.whole;
            bar.suspend(|| output.print(&Row::new(setting, count, timing, precision, error)))?;
            bar.inc(1);
        }
        Ok(())
    }
}

pub fn require_seconds(seconds: f64) -> Result<()> {
    let is_sensible = (0.0..=3600.0).contains(&seconds);
    ensure!(
        is_sensible,
        "--seconds: expected 0 to 3600, found {seconds}"
    );
    Ok(())
}

fn load(stack: &mut Stack, options: &Options) -> Result<()> {
    stack.load(options, ROTATION_BYTES, &progress::of_bytes("loading", 0))?;
    if stack.bytes() < ROTATION_BYTES {
        let bytes = Size(stack.bytes() as u64);
        log::warn!(
            "the layer is so small that only {bytes} are in rotation, which caches may hold"
        );
    }
    Ok(())
}
