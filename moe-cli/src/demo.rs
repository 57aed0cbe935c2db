//! `moe` without a command: one layer of a released model, timed and checked.

use crate::bench::measure::{Gauge, Work, median, time};
use crate::{hub, report, run, stand_in};
use anyhow::{Error, Result};
use moe_kernels::selftest::reference::{Dense, Errors};
use moe_kernels::selftest::{Oracle, Rng};
use moe_kernels::{Model, Precision, Workspace};
use std::io::Write;

const MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
const LAYER: usize = 12;
/// Tokens that are compared with the reference.
const CHECKED: usize = 16;

pub fn demo(out: &mut impl Write) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let source = hub::Source {
        model: MODEL.into(),
        revision: None,
    };
    let (model, index) = match source.open(Some(LAYER)) {
        Ok(model) => {
            writeln!(out, "{MODEL}, layer {LAYER}")?;
            (model, LAYER)
        }
        Err(why) => {
            writeln!(
                out,
                "The model could not be fetched, perhaps for want of a network: {}",
                report::one_line(&why)
            )?;
            writeln!(out, "A generated checkpoint of the same shape, layer 1")?;
            stand_in::save(folder.path(), 1)?;
            (Model::open(folder.path())?, 1)
        }
    };
    let oracle = granite(&model, index)?;
    // Copies of the layer take turns, so that weights come from DRAM as they do in a whole model.
    let mut layers = vec![run::load(model.layer(index).check()?)?];
    let bytes = layers[0].experts().weight_bytes();
    while layers.len() * bytes < 1 << 30 {
        layers.push(model.layer(index).load()?);
    }
    let experts: Vec<_> = layers.iter().map(|layer| layer.experts()).collect();
    let width = model.hidden_size();
    let top_k = model.top_k();
    let count = model.expert_count();
    writeln!(
        out,
        "{count} experts, {top_k} a token; instruction set {}, {} threads",
        experts[0].isa(),
        experts[0].threads().count()
    )?;

    let (hidden, mut workspace) = (Rng(1).normals(512 * width), Workspace::new());
    let expected = oracle.forward(&hidden[..CHECKED * width]);
    let mut gauge = Gauge::new(&experts)?;
    for (tokens, calls) in [(1, 400), (512, 24)] {
        let mut output = vec![0f32; tokens * width];
        let mut times = Vec::new();
        let before = gauge.measure(&experts)?;
        for call in (0..calls).rev() {
            let hidden =
                &hidden[call * width % (hidden.len() - output.len() + width)..][..output.len()];
            times.push(time(|| {
                layers[call % layers.len()].forward(&mut workspace, hidden, &mut output)
            })?);
        }
        let (seconds, checked) = (median(times), output.len().min(expected.len()));
        let errors = Errors::of(&output[..checked], &expected[..checked], width)
            .within(Precision::Accurate)
            .map_err(Error::msg)?;
        let work = Work {
            bytes: (bytes / count * count.min(tokens * top_k)) as f64,
            flop: (6 * tokens * top_k * width * model.expert_width()) as f64,
        };
        let ceilings = before.best(gauge.measure(&experts)?);
        let memory = work.bytes / seconds / ceilings.read;
        let arithmetic = work.flop / seconds / ceilings.float;
        let share = match memory > arithmetic {
            true => format!(
                "{:.0}% of the read bandwidth ({:.0} GB/s)",
                100.0 * memory,
                ceilings.read / 1e9
            ),
            false => format!(
                "{:.0}% of the f32 peak ({:.0} GFLOP/s)",
                100.0 * arithmetic,
                ceilings.float / 1e9
            ),
        };
        let unit = if tokens == 1 { "token: " } else { "tokens:" };
        writeln!(
            out,
            "{tokens:>3} {unit} {:>6.2} ms, {share}, error {:.1e} against f64",
            1e3 * seconds,
            errors.whole
        )?;
    }
    Ok(())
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
