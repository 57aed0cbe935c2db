//! Divides a batch's experts between the CPU and a GPU that their weights must be uploaded to.
//!
//! An upload takes as long for an expert with one token as for one with a thousand, while the CPU's time grows with
//! the tokens. So the busiest experts go to the GPU, as many as let both sides finish together:
//!
//! ```text
//! GPU's side = max(uploads, products)                       they overlap
//! CPU's side = fetching the tokens + products + staging     staging copies uploads to pinned memory
//! the batch  = max(both sides) + sending the CPU's result
//! ```
//!
//! Each term is some work times a [rate](rates) that the host measures. The formulas for the work need only be rough:
//! a division is corrected until its measured times are the predicted ones, and both sides then finish together.
//! [`way`] then decides whether the division is used at all.

mod rates;
#[cfg(test)]
mod tests;
mod way;

pub use way::{HostsWay, Way};

use crate::base::{Error, Result};
use rates::{Band, Bands};
use std::cmp::Reverse;
use std::time::Duration;

/// The tokens whose products take a CPU as long as reading their expert does. It is 3 to 20 for ggml's types, and
/// about 50 for BF16 on AMX. An error here moves the division only where staging takes the CPU's threads.
const CPU_TOKENS_PER_READ: f64 = 8.0;
/// The same for a GPU, where the read includes starting its kernels.
const GPU_TOKENS_PER_READ: f64 = 128.0;
/// Whatever has lost is tried again at doubling intervals, and then once in so many batches.
const TRIAL_PERIOD: usize = 64;

/// What one batch asks of one layer.
#[derive(Clone, Copy, Debug)]
pub struct Demand<'a> {
    /// The tokens of each expert.
    pub loads: &'a [usize],
    /// Whether each expert is in the GPU's memory already. It may be empty, if none is.
    pub is_cached: &'a [bool],
    /// Whether each expert has been uploaded ahead of the batch, which the host's own way would gain nothing from. It
    /// may be empty too.
    pub is_ahead: &'a [bool],
    /// The bytes of one expert.
    pub expert_bytes: usize,
    /// The bytes of the tokens, which the CPU must fetch if it takes part.
    pub input_bytes: usize,
    /// The bytes of the CPU's result.
    pub output_bytes: usize,
}

/// How long the parts of a divided batch took. Those of a side that had no work are not read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Times {
    /// The CPU's own experts.
    pub cpu: Duration,
    /// What the CPU's threads lost to preparing uploads.
    pub staging: Duration,
    /// From the start of the first upload until the GPU has its whole result.
    pub uploads: Duration,
    /// The GPU's products.
    pub gpu: Duration,
    /// The whole batch.
    pub total: Duration,
}

/// The work of a division, in bytes.
#[derive(Clone, Copy, Debug, Default)]
struct Work {
    uploads: f64,
    gpu: f64,
    cpu: f64,
}

impl Work {
    /// All parts one after the other. A GPU's memory is about ten times as fast as its link.
    fn in_turn(self) -> f64 {
        self.uploads + self.gpu / 10.0 + self.cpu
    }
}

/// Which experts of a batch go to which side.
#[derive(Clone, Debug)]
pub struct Division {
    of_gpu: Vec<usize>,
    cpu_experts: usize,
    band: usize,
    work: Work,
    /// The work of the host's own way.
    undivided: Work,
    /// The predicted time of one expert's upload.
    upload_seconds: f64,
}

impl Division {
    /// The GPU's experts, in the order of their ids. All others that have tokens are the CPU's.
    pub fn of_gpu(&self) -> &[usize] {
        &self.of_gpu
    }

    /// How many experts the CPU runs.
    pub fn cpu_experts(&self) -> usize {
        self.cpu_experts
    }

    /// How many experts could be uploaded in some `time`.
    pub fn uploads_in(&self, time: Duration) -> usize {
        (time.as_secs_f64() / self.upload_seconds) as usize
    }
}

/// Divides the batches of one model on one pair of devices, and learns their rates as it goes.
#[derive(Debug, Default)]
pub struct Divider {
    fixed_share: Option<f64>,
    hosts_way: HostsWay,
    bands: Bands,
}

impl Divider {
    /// Goes by measured rates, for a host that would otherwise run its batches in this way.
    pub fn new(hosts_way: HostsWay) -> Self {
        Self {
            hosts_way,
            ..Self::default()
        }
    }

    /// Gives the GPU a fixed `share` of the experts that have tokens, from the busiest on. A division then follows
    /// from its batch alone.
    pub fn fixed(share: f64) -> Result<Self> {
        if !(0.0..=1.0).contains(&share) {
            return Err(Error::mismatch("the GPU's share", "0 to 1", share));
        }
        Ok(Self {
            fixed_share: Some(share),
            ..Self::default()
        })
    }

    /// The division that is likely to end soonest.
    pub fn divide(&mut self, demand: Demand) -> Division {
        let Demand { loads, .. } = demand;
        let has = |flags: &[bool], expert: usize| flags.get(expert) == Some(&true);
        let is_there = |expert: usize| {
            self.fixed_share.is_none()
                && (has(demand.is_cached, expert) || has(demand.is_ahead, expert))
        };
        let mut order = Vec::from_iter((0..loads.len()).filter(|&expert| loads[expert] > 0));
        order.sort_by_key(|&expert| Reverse((is_there(expert), loads[expert])));

        // The work with none of `order` on the GPU, with the first, and so on up to all.
        let bytes = demand.expert_bytes as f64;
        let cost = |expert: usize, per_read: f64| bytes * (1.0 + loads[expert] as f64 / per_read);
        let mut works = vec![Work::default(); order.len() + 1];
        for (place, &expert) in order.iter().enumerate() {
            works[place + 1].gpu = works[place].gpu + cost(expert, GPU_TOKENS_PER_READ);
            works[place + 1].uploads =
                works[place].uploads + if is_there(expert) { 0.0 } else { bytes };
        }
        // However few its experts are, the CPU writes a whole result.
        let mut cpu = demand.output_bytes as f64;
        for (place, &expert) in order.iter().enumerate().rev() {
            cpu += cost(expert, CPU_TOKENS_PER_READ);
            works[place].cpu = cpu;
        }

        let index = Bands::index_of(demand.input_bytes);
        let band = self.bands.get(index);
        let count = match self.fixed_share {
            Some(share) => (share * order.len() as f64).round() as usize,
            None => band.choose(&band.predict(&works, demand)),
        };
        let cpu_experts = order.len() - count;
        let misses = order
            .iter()
            .filter(|&&expert| !has(demand.is_cached, expert));
        let undivided = match self.hosts_way {
            HostsWay::Uploads => Work {
                uploads: misses.count() as f64 * bytes,
                ..works[order.len()]
            },
            HostsWay::Cpu => works[0],
        };
        order.truncate(count);
        order.sort_unstable();
        Division {
            of_gpu: order,
            cpu_experts,
            band: index,
            work: works[count],
            undivided,
            upload_seconds: bytes * band.uploads.get(),
        }
    }

    /// Takes note of how long a division took.
    pub fn learn(&mut self, division: &Division, times: Times) {
        let Work { uploads, gpu, cpu } = division.work;
        let band = self.bands.get(division.band);
        band.cpu.add(times.cpu, cpu);
        band.gpu.add(times.gpu, gpu);
        band.uploads.add(times.uploads, uploads);
        band.staging.add(times.staging, uploads);
        band.divided.add(times.total, division.undivided.in_turn());
    }
}

/// Whether what has lost so many `times` is due to be tried again.
fn is_trial(times: usize) -> bool {
    times.is_power_of_two() || times.is_multiple_of(TRIAL_PERIOD)
}

impl Band {
    /// The seconds that each of `works` would take.
    fn predict(&self, works: &[Work], demand: Demand) -> Vec<f64> {
        let [link, gpu, cpu, staging] =
            [&self.uploads, &self.gpu, &self.cpu, &self.staging].map(|rate| rate.get());
        let [fetch, send] = [demand.input_bytes, demand.output_bytes].map(|it| it as f64 * link);
        let seconds = |work: &Work| {
            let of_gpu = (work.uploads * link).max(work.gpu * gpu);
            match work.cpu > 0.0 {
                true => of_gpu.max(fetch + work.cpu * cpu + work.uploads * staging) + send,
                false => of_gpu,
            }
        };
        works.iter().map(seconds).collect()
    }

    /// How many experts the GPU gets, given the `seconds` of each count.
    fn choose(&mut self, seconds: &[f64]) -> usize {
        let all = seconds.len() - 1;
        let least = |a: &usize, b: &usize| seconds[*a].total_cmp(&seconds[*b]);
        let best = (0..=all).min_by(least).unwrap_or(0);
        let Some(of_both) = (1..all).min_by(least).filter(|_| best == 0 || best == all) else {
            self.one_sided = 0;
            return best;
        };
        // An idle side is not measured, so a rate from a bad moment would stay for good. That side therefore gets the
        // share that costs least, at growing intervals, and the new measurement replaces the stale ones.
        self.one_sided += 1;
        if !is_trial(self.one_sided) {
            return best;
        }
        match best {
            0 => [&mut self.uploads, &mut self.gpu, &mut self.staging]
                .into_iter()
                .for_each(|rate| rate.expire()),
            _ => self.cpu.expire(),
        }
        of_both
    }
}
