//! Timing, and the ceilings that times are compared with.

use anyhow::Result;
use moe_kernels::Precision;
use moe_kernels::checkpoint::Shape;
use moe_kernels::host::ExpertSet;
use moe_kernels::selftest::ceiling;
use std::time::Instant;

/// Seconds that a call takes.
pub fn time(call: impl FnOnce() -> moe_kernels::Result<()>) -> Result<f64> {
    let start = Instant::now();
    call()?;
    Ok(start.elapsed().as_secs_f64())
}

pub fn median(values: Vec<f64>) -> f64 {
    quartiles(values)[1]
}

/// The values that a quarter, half and three quarters of the others lie below.
pub fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarters| values[values.len() * quarters / 4])
}

/// What a call must read and compute.
#[derive(Clone, Copy)]
pub struct Cost {
    pub bytes: f64,
    pub flop: f64,
}

impl Cost {
    /// The cost of a call with so many `tokens`, whose experts have so many `bytes`.
    pub fn of(shape: Shape, tokens: usize, bytes: usize) -> Self {
        Self {
            bytes: bytes as f64,
            flop: 2.0 * (tokens * shape.top_k) as f64 * shape.expert_weights() as f64,
        }
    }
}

/// Bytes and operations a second.
#[derive(Clone, Copy)]
pub struct Ceilings {
    pub read: f64,
    pub float: f64,
    /// The peak rates of i16 and of bytes, on vectors that multiply those.
    pub integers: Option<[f64; 2]>,
    /// The peak rate of BF16 tiles, on AMX.
    pub tiles: Option<f64>,
}

/// Takes readings of the ceilings that are short enough to lie beside a timing.
pub struct Gauge {
    /// The best number of streams in which to read.
    streams: usize,
    /// The weights are read a window at a time, in turn, so that no cache holds them.
    windows: usize,
    readings: usize,
}

impl Gauge {
    pub fn new(layers: &[&ExpertSet]) -> Result<Self> {
        const BYTES_PER_THREAD: usize = 128 << 20;
        const TRIALS: usize = 5;
        const STREAMS: [usize; 3] = [1, 2, 4];
        let bytes: usize = layers.iter().map(|layer| layer.weight_bytes()).sum();
        let mut gauge = Self {
            streams: 1,
            windows: (bytes / BYTES_PER_THREAD / layers[0].threads().count()).max(1),
            readings: 0,
        };
        let mut rates = STREAMS.map(|_| Vec::new());
        for _ in 0..TRIALS {
            for (streams, rates) in STREAMS.into_iter().zip(&mut rates) {
                rates.push(gauge.read(layers, streams)?);
            }
        }
        let typical = rates.map(median).into_iter().zip(STREAMS);
        gauge.streams = typical
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .map_or(1, |(_, streams)| streams);
        Ok(gauge)
    }

    fn read(&mut self, layers: &[&ExpertSet], streams: usize) -> Result<f64> {
        self.readings += 1;
        Ok(ceiling::bandwidth(
            layers,
            streams,
            self.readings % self.windows,
            self.windows,
        )?)
    }

    /// Measures on the layers' own threads and instruction set.
    pub fn measure(&mut self, layers: &[&ExpertSet]) -> Result<Ceilings> {
        let (isa, threads) = (layers[0].isa(), layers[0].threads());
        Ok(Ceilings {
            float: ceiling::float_peak(isa, threads)?,
            integers: ceiling::integer_peaks(isa, threads)?,
            tiles: ceiling::tile_peak(isa, threads)?,
            read: self.read(layers, self.streams)?,
        })
    }
}

impl Ceilings {
    /// The higher of each ceiling. A reading can only err low, when something else takes the CPU.
    pub fn best(self, other: Self) -> Self {
        Self::combine(&[self, other], |values| {
            values.into_iter().fold(0.0, f64::max)
        })
    }

    /// The median of each ceiling.
    pub fn typical(all: &[Self]) -> Self {
        Self::combine(all, median)
    }

    fn combine(all: &[Self], pick_from: fn(Vec<f64>) -> f64) -> Self {
        let of = |ceiling: &dyn Fn(&Self) -> Option<f64>| {
            pick_from(all.iter().filter_map(ceiling).collect())
        };
        Self {
            read: of(&|one| Some(one.read)),
            float: of(&|one| Some(one.float)),
            integers: all[0]
                .integers
                .map(|_| [0, 1].map(|kind| of(&|one| Some(one.integers?[kind])))),
            tiles: all[0].tiles.map(|_| of(&|one| one.tiles)),
        }
    }

    /// The least seconds that `work` can take. Integer multiplies outrun f32 ones, hence the
    /// factors.
    pub fn floor(self, work: Cost, precision: Precision) -> f64 {
        let peak = self.tiles.unwrap_or(
            self.float
                * if precision == Precision::Fast {
                    1.6
                } else {
                    1.15
                },
        );
        (work.bytes / self.read).max(work.flop / peak)
    }
}
