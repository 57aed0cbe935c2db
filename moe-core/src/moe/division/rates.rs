//! What a [`Divider`](super::Divider) has measured.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// The measurements that a rate is the median of. Two slow ones in a row change nothing.
const KEPT: usize = 5;

/// Seconds for a unit of work.
#[derive(Clone, Debug)]
pub struct Rate {
    /// The latest measurements. At first it has a guess.
    recent: VecDeque<f64>,
    count: usize,
    is_stale: bool,
}

impl Rate {
    fn guess(seconds: f64) -> Self {
        Self {
            recent: VecDeque::from([seconds]),
            count: 0,
            is_stale: false,
        }
    }

    /// It is zero until its first measurement.
    fn unknown() -> Self {
        Self {
            is_stale: true,
            ..Self::guess(0.0)
        }
    }

    /// Of two middle values it takes the lower, since a first call or a busy machine can only be slow.
    pub fn get(&self) -> f64 {
        let mut sorted = Vec::from(self.recent.clone());
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() - 1) / 2]
    }

    /// How often it has been measured.
    pub fn count(&self) -> usize {
        self.count
    }

    /// No work is no measurement.
    pub fn add(&mut self, time: Duration, work: f64) {
        if work <= 0.0 {
            return;
        }
        if std::mem::take(&mut self.is_stale) {
            self.recent.clear();
        } else if self.recent.len() == KEPT {
            self.recent.pop_front();
        }
        self.recent.push_back(time.as_secs_f64() / work);
        self.count += 1;
    }

    /// Has the next measurement replace all earlier ones.
    pub fn expire(&mut self) {
        self.is_stale = true;
    }
}

/// The rates for batches of about one size.
#[derive(Debug)]
pub struct Band {
    pub cpu: Rate,
    pub staging: Rate,
    pub uploads: Rate,
    pub gpu: Rate,
    /// Those of a whole batch, divided and in the host's own way. The unit of both is the work of the host's way.
    pub divided: Rate,
    pub undivided: Rate,
    /// The latest batches in a row that were best left to one side.
    pub one_sided: usize,
    /// The batches for which the host's own way might have been better.
    pub doubts: usize,
    /// The batches that are still to be divided, whether or not that seems to gain.
    pub left_of_trial: usize,
    /// Those that are still to run undivided.
    pub left_to_skip: usize,
}

impl Band {
    /// Starts from the rates of a `neighbour`, or else from those of a desktop.
    fn new(neighbour: Option<&Self>) -> Self {
        let [cpu, staging, uploads, gpu] = match neighbour {
            Some(band) => [&band.cpu, &band.staging, &band.uploads, &band.gpu].map(Rate::get),
            None => [1.0 / 30e9, 0.0, 1.0 / 25e9, 1.0 / 200e9],
        };
        Self {
            cpu: Rate::guess(cpu),
            staging: Rate::guess(staging),
            uploads: Rate::guess(uploads),
            gpu: Rate::guess(gpu),
            divided: Rate::unknown(),
            undivided: Rate::unknown(),
            one_sided: 0,
            doubts: 0,
            left_of_trial: 0,
            left_to_skip: 0,
        }
    }
}

/// A band for each octave of batch sizes.
#[derive(Debug, Default)]
pub struct Bands(BTreeMap<usize, Band>);

impl Bands {
    /// The band of a batch with so many bytes of tokens.
    pub fn index_of(input_bytes: usize) -> usize {
        input_bytes.max(1).ilog2() as usize
    }

    pub fn get(&mut self, index: usize) -> &mut Band {
        if !self.0.contains_key(&index) {
            let nearest = self.0.iter().min_by_key(|(known, _)| known.abs_diff(index));
            let band = Band::new(nearest.map(|(_, band)| band));
            self.0.insert(index, band);
        }
        self.0.get_mut(&index).expect("it has just been added")
    }
}
