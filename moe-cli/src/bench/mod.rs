//! `moe bench`. `docs/performance.md` gives the method.

pub mod measure;
mod rounds;
mod stack;

use crate::compute::Compute;
use anyhow::{Result, ensure};
use measure::{Gauge, median};
use moe_kernels::internal::{Size, choose, within};
use moe_kernels::selftest::sample::Subject;
use moe_kernels::selftest::{ggml_subjects, subjects};
use rounds::{Timing, repeat};
use stack::{Routing, Shape, Stack};
use std::io::Write;

const SHAPES: [(&str, Shape); 6] = [
    (
        "qwen3-30b",
        Shape {
            experts: 128,
            top_k: 8,
            hidden: 2048,
            width: 768,
        },
    ),
    (
        "deepseek-v3",
        Shape {
            experts: 256,
            top_k: 8,
            hidden: 7168,
            width: 2048,
        },
    ),
    (
        "kimi-k2",
        Shape {
            experts: 384,
            top_k: 8,
            hidden: 7168,
            width: 2048,
        },
    ),
    (
        "granite-1b",
        Shape {
            experts: 32,
            top_k: 8,
            hidden: 1024,
            width: 512,
        },
    ),
    (
        "gpt-oss-20b",
        Shape {
            experts: 32,
            top_k: 4,
            hidden: 2880,
            width: 2880,
        },
    ),
    (
        "glm-4.5-air",
        Shape {
            experts: 128,
            top_k: 8,
            hidden: 4096,
            width: 1408,
        },
    ),
];
/// Other names by which users know the formats.
const ALIASES: [(&str, &str); 2] = [("int4", "k2"), ("gptq", "awq")];
/// Formats that are not the first of their backend's variants.
const LATER_VARIANTS: [&str; 3] = ["mxfp8", "f16", "f32"];

/// Each backend's usual format. The [later ones](LATER_VARIANTS) and ggml's types come as if they were
/// backends too.
fn benchmarked() -> Vec<Subject> {
    let mut all = subjects();
    let of_ggml = ggml_subjects().into_iter().map(|subject| (subject, true));
    for (subject, takes_all) in subjects().into_iter().map(|it| (it, false)).chain(of_ggml) {
        for (index, variant) in subject.variants.iter().enumerate() {
            if takes_all || LATER_VARIANTS.contains(&variant.name) {
                all.push(Subject {
                    name: variant.name,
                    variants: &subject.variants[index..],
                    ..subject.clone()
                });
            }
        }
    }
    all
}

#[derive(clap::Args)]
pub struct Bench {
    /// qwen3-30b, deepseek-v3, kimi-k2, granite-1b, gpt-oss-20b or glm-4.5-air
    #[arg(long, default_value = "qwen3-30b")]
    shape: String,
    /// bf16, f16, f32, fp8, awq (or gptq), k2 (or int4), mxfp4, nvfp4, int8, mxfp8, or a GGUF type such as q4_k.
    /// GGUF's MXFP4 is mxfp4-gguf, and a widened codebook type ends in -wide
    #[arg(long, default_value = "bf16")]
    format: String,
    /// The batch sizes to time
    #[arg(long, value_delimiter = ',', default_value = "1,8,64,512")]
    tokens: Vec<usize>,
    /// How tokens choose their experts
    #[arg(long, value_enum, default_value = "uniform")]
    routing: Routing,
    /// Make three channels of the input 300 times the rest
    #[arg(long)]
    outliers: bool,
    /// Seconds of calls for each batch size
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,
    /// Print one JSON object for each batch size, and nothing else, on stdout
    #[arg(long)]
    json: bool,
    /// Instead, time both kernels on both sides of each switch
    #[arg(long, conflicts_with_all = ["json", "tokens", "routing"])]
    switches: bool,
    #[command(flatten)]
    compute: Compute,
}

impl Bench {
    pub fn run(self, out: &mut impl Write) -> Result<()> {
        let shape = choose("shape", &self.shape, &SHAPES)?;
        let all = benchmarked();
        let mut formats: Vec<_> = all.iter().map(|subject| (subject.name, subject)).collect();
        for (alias, name) in ALIASES {
            formats.push((alias, choose("format", name, &formats)?));
        }
        let subject = choose("format", &self.format, &formats)?;
        let block = subject.input_multiple;
        ensure!(
            shape.hidden.is_multiple_of(block) && shape.width.is_multiple_of(block),
            "{} has blocks of {block} weights, which do not divide the rows of {}: {} and {}",
            subject.name,
            self.shape,
            shape.hidden,
            shape.width
        );
        self.tokens
            .iter()
            .try_for_each(|&tokens| within("tokens", tokens, 1 << 16).map(drop))?;
        ensure!(
            (0.0..=3600.0).contains(&self.seconds),
            "--seconds: expected 0 to 3600, found {}",
            self.seconds
        );
        let options = self.compute.options()?;
        let mut stack = Stack::new(shape, subject.clone())?;
        if stack.shape.experts < shape.experts {
            eprintln!(
                "using {} of the {} experts, to fit in memory",
                stack.shape.experts, shape.experts
            );
        }
        if self.switches {
            return self.switches(out, subject, &mut stack);
        }
        stack.load(options)?;
        let isa = stack.layers[0].isa();
        let threads = stack.layers[0].threads().count();
        let precision = self.compute.precision;
        if !self.json {
            writeln!(
                out,
                "{}, {}, {precision}, {isa}, {threads} threads, {} in rotation",
                self.shape,
                subject.name,
                Size(stack.bytes() as u64)
            )?;
            writeln!(
                out,
                "tokens         ms    GB/s  GFLOP/s  of read  of peak  floor/time  middle half    error  read GB/s  \
                 peak GFLOP/s  i16 GOP/s  i8 GOP/s"
            )?;
        }
        let mut gauge = Gauge::new(&Vec::from_iter(&stack.layers))?;
        for &count in &self.tokens {
            let mut tokens = stack.tokens(count, self.routing, self.outliers);
            let timing =
                Timing::take(&mut stack, &mut tokens, &mut gauge, self.seconds, precision)?;
            let error = stack.check(&tokens, precision)?.whole;
            let Timing {
                seconds,
                work,
                ceilings,
                shares: [low, share, high],
            } = timing;
            let floor = ceilings.floor(work, precision);
            let [i16_peak, i8_peak] =
                [0, 1].map(|kind| ceilings.integers.map(|peaks| peaks[kind] / 1e9));
            let ms = 1e3 * seconds;
            let gbps = work.bytes / seconds / 1e9;
            let gflops = work.flop / seconds / 1e9;
            let read = ceilings.read / 1e9;
            let peak = ceilings.tiles.unwrap_or(ceilings.float) / 1e9;
            if self.json {
                let row = serde_json::json!({
                    "shape": self.shape, "format": subject.name, "precision": precision.to_string(), "isa": isa.to_string(),
                    "threads": threads, "experts": stack.shape.experts, "tokens": count, "ms": ms, "gbps": gbps, "gflops": gflops,
                    "read_gbps": read, "peak_gflops": peak, "floor_ms": 1e3 * floor, "share": share, "error": error,
                    "share_low": low, "share_high": high, "i16_peak_gops": i16_peak, "i8_peak_gops": i8_peak,
                });
                writeln!(out, "{row}")?;
            } else {
                let [of_read, of_peak, low, share, high] =
                    [gbps / read, gflops / peak, low, share, high].map(|it| 100.0 * it);
                let [i16_peak, i8_peak] = [i16_peak, i8_peak]
                    .map(|peak| peak.map_or("-".into(), |it| format!("{it:.0}")));
                let rates = format!("{gbps:>7.1} {gflops:>8.1} {of_read:>7.0}% {of_peak:>7.0}%");
                let shares = format!("{share:>10.0}% {:>12}", format!("{low:.0}-{high:.0}%"));
                let peaks = format!("{read:>10.1} {peak:>13.0} {i16_peak:>10} {i8_peak:>9}");
                writeln!(
                    out,
                    "{count:>6} {ms:>10.3} {rates} {shares} {error:>8.1e} {peaks}"
                )?;
            }
        }
        Ok(())
    }

    fn switches(&self, out: &mut impl Write, subject: &Subject, stack: &mut Stack) -> Result<()> {
        let (isa, precision) = (self.compute.isa.resolve()?, self.compute.precision);
        stack.load(self.compute.options()?)?;
        let switches = stack.layers[0].set().switches();
        if switches.len() == 1 {
            writeln!(
                out,
                "{} on {isa} runs {} at every count",
                subject.name, switches[0].1
            )?;
        }
        for pair in switches.windows(2) {
            let counts = pair[1].0.saturating_sub(3).max(1)..=pair[1].0 + 3;
            writeln!(
                out,
                "{} takes over at {} tokens in an expert; ms at each count:",
                pair[1].1, pair[1].0
            )?;
            writeln!(
                out,
                "{:<24}{}",
                "",
                counts
                    .clone()
                    .map(|count| format!("{count:>8}"))
                    .collect::<String>()
            )?;
            for &(_, method, target) in pair {
                stack.load(self.compute.options()?.force(method, target))?;
                write!(out, "{:<24}", format!("{method} ({target})"))?;
                for count in counts.clone() {
                    let mut tokens = stack.tokens(count, Routing::Together, self.outliers);
                    let calls = repeat(stack, &mut tokens, self.seconds / 4.0)?;
                    stack.check(&tokens, precision)?;
                    write!(
                        out,
                        "{:>8.3}",
                        1e3 * median(calls.into_iter().map(|(seconds, _)| seconds).collect())
                    )?;
                }
                writeln!(out)?;
            }
        }
        Ok(())
    }
}
