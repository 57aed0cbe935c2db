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

mod rates;
#[cfg(test)]
mod tests;

use crate::base::{Error, Result};
use rates::{Band, Bands};
use std::cmp::Reverse;
use std::time::Duration;

/// The tokens whose products take a CPU as long as reading their expert does. Machines range from 3 to 12.
const CPU_TOKENS_PER_READ: f64 = 8.0;
/// The same for a GPU, where the read includes starting its kernels.
const GPU_TOKENS_PER_READ: f64 = 128.0;
/// A division must promise at most this share of the time of the host's own way.
const WORTHWHILE: f64 = 0.97;
/// The batches that are divided before the host's own way is considered. The first few allocate and load kernels, and
/// the next few find the rates.
const FIRST_DIVISIONS: usize = 8;
/// The host's own way is timed so often before the two are compared.
const FIRST_TRIALS: usize = 2;
/// Whatever has lost is tried again at doubling intervals, and then once in so many batches.
const TRIAL_PERIOD: usize = 64;
/// A trial of dividing takes so many batches in a row, since the first has nothing uploaded ahead.
const TRIAL_DIVISIONS: usize = 3;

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
    /// The uploads and then the products. A GPU's memory is about ten times as fast as its link.
    fn in_turn(self) -> f64 {
        self.uploads + self.gpu / 10.0
    }
}

/// Which experts of a batch go to which side.
#[derive(Clone, Debug)]
pub struct Division {
    of_gpu: Vec<usize>,
    cpu_experts: usize,
    band: usize,
    work: Work,
    /// The work with all experts on the GPU.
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

/// How to run a batch, for a host that has a way of its own: to upload all experts, and then to run them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// As the division says.
    Divided,
    /// The host's own way.
    Undivided,
    /// The host's own way, whose time [`Divider::learn_undivided`] is then to get.
    TimedUndivided,
}

/// Divides the batches of one model on one pair of devices, and learns their rates as it goes.
#[derive(Debug, Default)]
pub struct Divider {
    fixed_share: Option<f64>,
    bands: Bands,
}

impl Divider {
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

        let index = Bands::index_of(loads.iter().sum());
        let band = self.bands.get(index);
        let count = match self.fixed_share {
            Some(share) => (share * order.len() as f64).round() as usize,
            None => band.choose(&band.predict(&works, demand)),
        };
        let cpu_experts = order.len() - count;
        let misses = order
            .iter()
            .filter(|&&expert| !has(demand.is_cached, expert));
        let undivided = Work {
            uploads: misses.count() as f64 * bytes,
            ..works[order.len()]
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

    /// Whether a division beats the host's own way. Where that is in doubt, each is timed now and then.
    ///
    /// It goes by the measured times of earlier batches. This batch's prediction would mislead: after the host's way
    /// nothing has been uploaded ahead, so dividing would never again seem to gain.
    pub fn way(&mut self, division: &Division) -> Way {
        if self.fixed_share.is_some() {
            return Way::Divided;
        } else if division.undivided.uploads == 0.0 {
            return Way::Undivided;
        }
        let band = self.bands.get(division.band);
        let (link, divided) = (band.uploads.get(), band.divided.get());
        // The host's way takes at least as long as its uploads. But where our own uploads wait for the products, their
        // rate says nothing of the link.
        let knows_link = division.work.gpu * band.gpu.get() <= 0.8 * division.work.uploads * link;
        let is_sure = knows_link
            && divided * division.undivided.in_turn() < 0.8 * division.undivided.uploads * link;
        if is_sure || band.divided.count() < FIRST_DIVISIONS {
            return Way::Divided;
        }
        if band.left_of_trial > 0 {
            band.left_of_trial -= 1;
            return Way::Divided;
        }
        band.doubts += 1;
        if band.undivided.count() < FIRST_TRIALS || band.doubts % TRIAL_PERIOD == TRIAL_PERIOD - 1 {
            Way::TimedUndivided
        } else if divided < WORTHWHILE * band.undivided.get() {
            Way::Divided
        } else if is_long_trial(band.doubts) {
            band.left_of_trial = TRIAL_DIVISIONS - 1;
            band.divided.expire();
            Way::Divided
        } else {
            Way::Undivided
        }
    }

    /// Takes note of how long the host's own way took for the batch of a division.
    pub fn learn_undivided(&mut self, division: &Division, time: Duration) {
        let band = self.bands.get(division.band);
        band.undivided.add(time, division.undivided.in_turn());
    }
}

/// Whether what has lost so many `times` is due to be tried again.
fn is_trial(times: usize) -> bool {
    times.is_power_of_two() || times.is_multiple_of(TRIAL_PERIOD)
}

/// The same for a trial of several batches. It costs more, so its intervals grow fourfold, to four times the period.
fn is_long_trial(times: usize) -> bool {
    times.is_power_of_two() && times.ilog2().is_multiple_of(2)
        || times.is_multiple_of(4 * TRIAL_PERIOD)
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
