//! Decides whether a batch is divided, or runs as its host would run it without us.
//!
//! It goes by the measured times of earlier batches in both ways. A batch's own prediction would mislead: after the
//! host's way nothing has been uploaded ahead, so dividing would never again seem to gain.

use super::rates::{Band, Bands};
use super::{Divider, Division, TRIAL_PERIOD};
use std::time::Duration;

/// A division must take at most this share of the time of the host's own way.
const WORTHWHILE: f64 = 0.97;
/// The batches that are divided before the host's own way is considered. The first few allocate and load kernels, and
/// the next few find the rates.
pub(super) const FIRST_DIVISIONS: usize = 8;
/// The host's own way is timed so often before the two are compared.
const FIRST_TRIALS: usize = 2;
/// A trial of dividing takes so many batches in a row, since the first has nothing uploaded ahead.
const TRIAL_DIVISIONS: usize = 3;
/// Reading a batch's routing takes a fiftieth of its time. So once a batch is left undivided, so many more are too.
const SKIPPED_BATCHES: usize = 7;

/// How a host runs a batch that is not divided.
#[derive(Clone, Copy, Debug, Default)]
pub enum HostsWay {
    /// It uploads all experts in use, and then runs them on the GPU.
    #[default]
    Uploads,
    /// It runs all experts on the CPU.
    Cpu,
}

/// How to run a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// As the division says.
    Divided,
    /// The host's own way.
    Undivided,
    /// The host's own way, whose time [`Divider::learn_undivided`] is then to get.
    TimedUndivided,
}

impl Divider {
    /// Whether the next batch, with so many bytes of tokens, is to run undivided without a look at its routing.
    pub fn skips(&mut self, input_bytes: usize) -> bool {
        let left = &mut self.bands.get(Bands::index_of(input_bytes)).left_to_skip;
        left.checked_sub(1).map(|fewer| *left = fewer).is_some()
    }

    /// Whether a division beats the host's own way. Where that is in doubt, each is timed now and then.
    pub fn way(&mut self, division: &Division) -> Way {
        if self.fixed_share.is_some() {
            return Way::Divided;
        }
        let band = self.bands.get(division.band);
        let way = match self.hosts_way {
            HostsWay::Uploads if division.undivided.uploads == 0.0 => Way::Undivided,
            _ if band.divided.count() < FIRST_DIVISIONS => Way::Divided,
            hosts_way if band.surely_beats(hosts_way, division) => Way::Divided,
            _ => band.way_in_doubt(),
        };
        if way == Way::Undivided {
            band.left_to_skip = SKIPPED_BATCHES;
        }
        way
    }

    /// Takes note of how long the host's own way took for the batch of a division.
    pub fn learn_undivided(&mut self, division: &Division, time: Duration) {
        let band = self.bands.get(division.band);
        band.undivided.add(time, division.undivided.in_turn());
    }
}

impl Band {
    /// Whether the rates alone rule the host's way out, which spares timing it where that would cost the most.
    fn surely_beats(&self, hosts_way: HostsWay, division: &Division) -> bool {
        let Division {
            work, undivided, ..
        } = *division;
        let divided = self.divided.get() * undivided.in_turn();
        match hosts_way {
            // That way takes at least as long as its uploads. But where our own uploads wait for the products, their
            // rate says nothing of the link.
            HostsWay::Uploads => {
                let link = self.uploads.get();
                let knows_link = work.gpu * self.gpu.get() <= 0.8 * work.uploads * link;
                knows_link && divided < 0.8 * undivided.uploads * link
            }
            // The CPU's rate comes from light experts, and may make busy ones seem three times as slow as they are.
            HostsWay::Cpu => divided < undivided.cpu * self.cpu.get() / 4.0,
        }
    }

    fn way_in_doubt(&mut self) -> Way {
        if self.left_of_trial > 0 {
            self.left_of_trial -= 1;
            return Way::Divided;
        }
        self.doubts += 1;
        let (divided, undivided) = (self.divided.get(), self.undivided.get());
        // The slower the host's way is, the less often it is tried.
        let period = TRIAL_PERIOD * ((undivided / divided).round() as usize).clamp(1, 16);
        if self.undivided.count() < FIRST_TRIALS || self.doubts % period == period - 1 {
            Way::TimedUndivided
        } else if divided < WORTHWHILE * undivided {
            Way::Divided
        } else if is_long_trial(self.doubts) {
            self.left_of_trial = TRIAL_DIVISIONS - 1;
            self.divided.expire();
            Way::Divided
        } else {
            Way::Undivided
        }
    }
}

/// Whether dividing, which has lost so many `times`, is due for a trial. The intervals grow fourfold, up to the period.
fn is_long_trial(times: usize) -> bool {
    times.is_power_of_two() && times.ilog2().is_multiple_of(2) || times.is_multiple_of(TRIAL_PERIOD)
}
