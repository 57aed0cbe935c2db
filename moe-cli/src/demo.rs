//! `moe` without a command: one layer of a released model, timed and checked.

use crate::bench::measure::{Ceilings, Cost, Gauge, median, time};
use crate::bench::stack::ROTATION_BYTES;
use crate::errors;
use crate::hub;
use crate::run;
use crate::stand_in;
use anyhow::{Error, Result};
use moe_kernels::checkpoint::Shape;
use moe_kernels::selftest::reference::{Dense, Errors};
use moe_kernels::selftest::{Oracle, Rng};
use moe_kernels::{Layer, Model, Precision, Workspace, progress};
use serde::Serialize;
use std::fmt::{self, Display};

const MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
const LAYER: usize = 12;
/// Tokens that are compared with the reference.
const CHECKED: usize = 16;

/// Tokens in each call, and calls.
const BATCHES: [(usize, usize); 2] = [(1, 400), (512, 24)];

#[derive(Serialize)]
pub struct Demo {
    model: &'static str,
    /// Why a generated checkpoint has stood in for it.
    fetch_error: Option<String>,
    layer: usize,
    experts: usize,
    top_k: usize,
    isa: String,
    threads: usize,
    batches: Vec<Timed>,
}

#[derive(Serialize)]
struct Timed {
    tokens: usize,
    ms: f64,
    gbps: f64,
    gflops: f64,
    read_gbps: f64,
    peak_gflops: f64,
    error: f64,
}

pub fn demo() -> Result<Demo> {
    let folder = tempfile::tempdir()?;
    let source = hub::Source {
        model: MODEL.into(),
        revision: None,
    };
    let (model, index, fetch_error) = match source.open(Some(LAYER)) {
        Ok(model) => (model, LAYER, None),
        Err(why) => {
            stand_in::save(folder.path(), 1)?;
            (Model::open(folder.path())?, 1, Some(errors::one_line(&why)))
        }
    };
    let mut layers = vec![run::load(model.layer(index).check()?)?.0];
    // Copies of the layer take turns, so that weights come from DRAM as they do in a whole model.
    let copies = ROTATION_BYTES.div_ceil(layers[0].weight_bytes());
    let bar = progress::of_steps("timing", copies + BATCHES.len()).with_position(1);
    while layers.len() < copies {
        layers.push(model.layer(index).load()?);
        bar.inc(1);
    }
    let (shape, oracle) = (model.settings(index)?.shape(), granite(&model, index)?);
    let mut gauge = Gauge::new(&Vec::from_iter(
        layers.iter().map(|it| it.experts().as_host()),
    ))?;
    let timed = |(tokens, calls)| Timed::of(&layers, shape, &oracle, &mut gauge, tokens, calls);
    let batches = bar.wrap_iter(BATCHES.into_iter()).map(timed);
    Ok(Demo {
        model: MODEL,
        fetch_error,
        layer: index,
        experts: model.expert_count(),
        top_k: model.top_k(),
        isa: layers[0].experts().isa().to_string(),
        threads: layers[0].experts().threads().count(),
        batches: batches.collect::<Result<_>>()?,
    })
}

impl Timed {
    /// Times `calls` of so many `tokens` on copies of a model's layer, and checks the last.
    fn of(
        layers: &[Layer],
        shape: Shape,
        oracle: &Oracle,
        gauge: &mut Gauge,
        tokens: usize,
        calls: usize,
    ) -> Result<Self> {
        let width = shape.hidden;
        // Each call starts a token earlier, so that it takes other experts.
        let hidden = Rng(1).normals((tokens + calls) * width);
        let mut output = vec![0f32; tokens * width];
        let mut workspace = Workspace::new();
        let experts = Vec::from_iter(layers.iter().map(|it| it.experts().as_host()));

        let before = gauge.measure(&experts)?;
        let mut times = Vec::new();
        for call in (0..calls).rev() {
            let hidden = &hidden[call * width..][..output.len()];
            let layer = &layers[call % layers.len()];
            times.push(time(|| layer.forward(&mut workspace, hidden, &mut output))?);
        }
        let Ceilings { read, float, .. } = before.best(gauge.measure(&experts)?);

        let checked = tokens.min(CHECKED) * width;
        let expected = oracle.forward(&hidden[..checked]);
        let errors = Errors::of(&output[..checked], &expected, width).within(Precision::Accurate);
        let touched = shape.experts.min(tokens * shape.top_k);
        let work = Cost::of(
            shape,
            tokens,
            layers[0].weight_bytes() / shape.experts * touched,
        );
        let seconds = median(times);
        Ok(Self {
            tokens,
            ms: 1e3 * seconds,
            gbps: work.bytes / seconds / 1e9,
            gflops: work.flop / seconds / 1e9,
            read_gbps: read / 1e9,
            peak_gflops: float / 1e9,
            error: errors.map_err(Error::msg)?.whole,
        })
    }
}

/// The reference for a layer of Granite, read straight from its tensors.
fn granite(model: &Model, layer: usize) -> Result<Oracle> {
    let read = |name: &str| {
        model
            .checkpoint()
            .tensor(&format!(
                "model.layers.{layer}.block_sparse_moe.{name}.weight"
            ))?
            .to_f32()
    };
    let both = read("input_linear")?;
    let down = read("output_linear")?;
    let size = model.hidden_size() * model.expert_width();
    let experts = both
        .chunks(2 * size)
        .zip(down.chunks(size))
        .map(|(both, down)| {
            [&both[..size], &both[size..], down].map(|weights| Dense::new(weights.to_vec()))
        });
    Ok(Oracle::new(
        Dense::new(read("router.layer")?),
        model.top_k(),
        experts.collect(),
    ))
}

impl Display for Demo {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            model,
            layer,
            experts,
            top_k,
            isa,
            threads,
            ..
        } = self;
        match &self.fetch_error {
            None => writeln!(f, "{model}, layer {layer}")?,
            Some(why) => {
                writeln!(
                    f,
                    "The model could not be fetched, perhaps for want of a network: {why}"
                )?;
                writeln!(f, "A generated checkpoint of the same shape, layer {layer}")?;
            }
        }
        writeln!(
            f,
            "{experts} experts, {top_k} a token; instruction set {isa}, {threads} threads"
        )?;
        self.batches
            .iter()
            .try_for_each(|batch| writeln!(f, "{batch}"))
    }
}

impl Display for Timed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            tokens,
            ms,
            read_gbps,
            peak_gflops,
            error,
            ..
        } = self;
        let of_read = 100.0 * self.gbps / read_gbps;
        let of_peak = 100.0 * self.gflops / peak_gflops;
        let share = match of_read > of_peak {
            true => format!("{of_read:.0}% of the read bandwidth ({read_gbps:.0} GB/s)"),
            false => format!("{of_peak:.0}% of the f32 peak ({peak_gflops:.0} GFLOP/s)"),
        };
        let unit = if *tokens == 1 { "token: " } else { "tokens:" };
        write!(
            f,
            "{tokens:>3} {unit} {ms:>6.2} ms, {share}, error {error:.1e} against f64"
        )
    }
}
