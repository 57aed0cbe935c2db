//! Timing, and the ceilings that times are compared with.

use anyhow::Result;
use moe_kernels::selftest::ceiling;
use moe_kernels::{Experts, Precision};
use std::time::Instant;

/// Seconds that a call takes.
pub fn time(call: impl FnOnce() -> moe_kernels::Result<()>) -> Result<f64> {
    let start = Instant::now();
    call()?;
    Ok(start.elapsed().as_secs_f64())
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// What a call must read and compute.
#[derive(Clone, Copy)]
pub struct Work {
    pub bytes: f64,
    pub flop: f64,
}

/// Bytes and FLOP a second.
#[derive(Clone, Copy)]
pub struct Ceilings {
    pub read: f64,
    pub float: f64,
    /// Of BF16 tiles, on AMX.
    pub tiles: Option<f64>,
}

impl Ceilings {
    /// Measures on the layers' own threads and instruction set, reading their weights in the best
    /// of three ways.
    pub fn measure(layers: &[&Experts]) -> Result<Self> {
        let (isa, threads) = (layers[0].isa(), layers[0].threads());
        let read = [1, 2, 4].into_iter().try_fold(0.0, |best: f64, streams| {
            ceiling::bandwidth(layers, streams).map(|rate| best.max(rate))
        })?;
        Ok(Self {
            read,
            float: ceiling::float_peak(isa, threads)?,
            tiles: ceiling::tile_peak(isa, threads)?,
        })
    }

    pub fn best(self, other: Self) -> Self {
        Self {
            read: self.read.max(other.read),
            float: self.float.max(other.float),
            tiles: self.tiles.zip(other.tiles).map(|(a, b)| a.max(b)),
        }
    }

    /// The median of each ceiling.
    pub fn typical(all: &[Self]) -> Self {
        let of = |pick: fn(&Self) -> f64| median(all.iter().map(pick).collect());
        Self {
            read: of(|one| one.read),
            float: of(|one| one.float),
            tiles: all[0].tiles.map(|_| of(|one| one.tiles.unwrap_or(0.0))),
        }
    }

    /// The least seconds that `work` can take. Integer multiplies outrun f32 ones, hence the
    /// factors.
    pub fn floor(self, work: Work, precision: Precision) -> f64 {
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
