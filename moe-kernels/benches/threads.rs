//! What two parts, too many threads and an idle pool cost, on Qwen3-30B-A3B's experts in int4.
//!
//! The settings take turns in short bursts, so that a ratio compares times from the same moment.

use moe_kernels::testing::reference::Errors;
use moe_kernels::testing::sample::SampleExperts;
use moe_kernels::testing::{Rng, variant};
use moe_kernels::*;
use std::time::{Duration, Instant};

type Outcome<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const EXPERTS: usize = 128;
const TOP_K: usize = 8;
const HIDDEN: usize = 2048;
const WIDTH: usize = 768;
const ROUNDS: usize = 21;
const BURST: Duration = Duration::from_millis(60);

/// Copies of one layer, enough for their weights to come from DRAM.
struct Setting {
    name: String,
    layers: Vec<Experts>,
    workspace: Workspace,
    turn: usize,
}

impl Setting {
    fn new(samples: &SampleExperts, threads: usize, parts: usize) -> Result<Self> {
        let options = Options::new().threads(Threads::new(threads)?).parts(parts);
        let plan = Config::new(EXPERTS, TOP_K, HIDDEN, WIDTH)
            .options(options)
            .plan()?;
        let mut layers = Vec::new();
        while layers.iter().map(Experts::weight_bytes).sum::<usize>() < 1 << 30 {
            layers.push(
                plan.check(&AnyFormat::new(), &samples.weights(Activation::Silu))?
                    .load()?,
            );
        }
        Ok(Self {
            name: format!("threads {threads}, parts {parts}"),
            layers,
            workspace: Workspace::new(),
            turn: 0,
        })
    }

    /// The mean seconds of a call, stalls included. The first token of the last call is checked
    /// against f64.
    fn burst(&mut self, samples: &SampleExperts, hidden: &[f32], mut rng: Rng) -> Outcome<f64> {
        let (mut output, mut spent) = (vec![0f32; hidden.len()], Duration::ZERO);
        for calls in 1.. {
            let (ids, weights) = rng.routing(hidden.len() / HIDDEN, EXPERTS, TOP_K);
            self.turn = (self.turn + 1) % self.layers.len();
            let start = Instant::now();
            self.layers[self.turn].forward(
                &mut self.workspace,
                Batch::new(hidden, &ids, &weights),
                &mut output,
            )?;
            spent += start.elapsed();
            if spent > BURST {
                let expected = samples.expected(
                    Activation::Silu,
                    &hidden[..HIDDEN],
                    &ids[..TOP_K],
                    &weights[..TOP_K],
                );
                Errors::of(&output[..HIDDEN], &expected, HIDDEN).within(Precision::Accurate)?;
                spent /= calls;
                break;
            }
        }
        Ok(spent.as_secs_f64())
    }
}

/// Seconds that all threads of this process have run for.
fn cpu_seconds() -> Outcome<f64> {
    let mut nanoseconds = 0.0;
    for task in std::fs::read_dir("/proc/self/task")? {
        let counts = std::fs::read_to_string(task?.path().join("schedstat"))?;
        nanoseconds += counts
            .split(' ')
            .next()
            .unwrap_or_default()
            .parse::<f64>()?;
    }
    Ok(nanoseconds / 1e9)
}

fn main() -> Outcome<()> {
    let samples = SampleExperts::new(variant("k2"), 1, 3, HIDDEN, WIDTH);
    let cores = Threads::default().count();
    let mut settings = Vec::new();
    for (threads, parts) in [(cores, 1), (cores, 2), (cores + 1, 1), (4 * cores, 1)] {
        settings.push(Setting::new(&samples, threads, parts)?);
    }
    println!(
        "time over that with {}, on {}; median of {ROUNDS} rounds",
        settings[0].name,
        settings[0].layers[0].isa()
    );
    for tokens in [1, 8, 64, 512] {
        let hidden = Rng(1).normals(tokens * HIDDEN);
        let mut times = vec![Vec::new(); settings.len()];
        for round in 0..ROUNDS {
            for (setting, times) in settings.iter_mut().zip(&mut times) {
                times.push(setting.burst(&samples, &hidden, Rng(round as u64))?);
            }
        }
        for (setting, own) in settings.iter().zip(&times).skip(1) {
            let mut ratios: Vec<_> = own
                .iter()
                .zip(&times[0])
                .map(|(own, base)| own / base)
                .collect();
            ratios.sort_by(f64::total_cmp);
            println!(
                "{tokens:>3} tokens, {}: {:.2}",
                setting.name,
                ratios[ROUNDS / 2]
            );
        }
    }
    let (before, start) = (cpu_seconds()?, Instant::now());
    std::thread::sleep(Duration::from_secs(2));
    println!(
        "idle: {:.2}% of a core",
        100.0 * (cpu_seconds()? - before) / start.elapsed().as_secs_f64()
    );
    Ok(())
}
