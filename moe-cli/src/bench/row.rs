//! What `moe bench` reports of one batch size.

use super::rounds::Timing;
use moe_kernels::Precision;
use moe_kernels::host::Size;
use serde::Serialize;
use std::fmt::{self, Display};

/// What all rows of a run share.
#[derive(Serialize)]
pub struct Setting {
    /// The name of a shape, or of a model.
    pub shape: String,
    /// A model's.
    pub layer: Option<usize>,
    pub format: String,
    pub in_place: bool,
    pub precision: String,
    pub isa: String,
    pub threads: usize,
    pub experts: usize,
    pub rotation_bytes: u64,
}

/// As text, it heads the rows.
impl Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            shape,
            format,
            precision,
            isa,
            threads,
            ..
        } = self;
        let layer = self
            .layer
            .map_or(String::new(), |layer| format!(", layer {layer}"));
        let place = if self.in_place { " in place" } else { "" };
        let rotation = Size(self.rotation_bytes);
        writeln!(
            f,
            "{shape}{layer}, {format}{place}, {precision}, {isa}, {threads} threads, {rotation} in rotation"
        )?;
        writeln!(
            f,
            "tokens         ms    GB/s  GFLOP/s  of read  of peak  floor/time  middle half    error  read GB/s  \
             peak GFLOP/s  i16 GOP/s  i8 GOP/s"
        )
    }
}

#[derive(Serialize)]
pub struct Row<'a> {
    #[serde(flatten)]
    setting: &'a Setting,
    tokens: usize,
    ms: f64,
    gbps: f64,
    gflops: f64,
    read_gbps: f64,
    peak_gflops: f64,
    i16_peak_gops: Option<f64>,
    i8_peak_gops: Option<f64>,
    floor_ms: f64,
    share: f64,
    share_low: f64,
    share_high: f64,
    error: f64,
    /// The share of the timed tokens that needed one.
    second_passes: f64,
}

impl<'a> Row<'a> {
    pub fn new(
        setting: &'a Setting,
        tokens: usize,
        timing: Timing,
        precision: Precision,
        error: f64,
    ) -> Self {
        let Timing {
            seconds,
            work,
            ceilings,
            shares: [share_low, share, share_high],
            second_passes,
        } = timing;
        let integer_peak = |kind: usize| ceilings.integers.map(|peaks| peaks[kind] / 1e9);
        Self {
            setting,
            tokens,
            ms: 1e3 * seconds,
            gbps: work.bytes / seconds / 1e9,
            gflops: work.flop / seconds / 1e9,
            read_gbps: ceilings.read / 1e9,
            peak_gflops: ceilings.tiles.unwrap_or(ceilings.float) / 1e9,
            i16_peak_gops: integer_peak(0),
            i8_peak_gops: integer_peak(1),
            floor_ms: 1e3 * ceilings.floor(work, precision),
            share,
            share_low,
            share_high,
            error,
            second_passes,
        }
    }
}

impl Display for Row<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            tokens,
            ms,
            gbps,
            gflops,
            read_gbps,
            peak_gflops,
            error,
            ..
        } = self;
        let [of_read, of_peak] = [gbps / read_gbps, gflops / peak_gflops].map(|it| 100.0 * it);
        let [low, share, high] = [self.share_low, self.share, self.share_high].map(|it| 100.0 * it);
        let [i16_peak, i8_peak] = [self.i16_peak_gops, self.i8_peak_gops]
            .map(|peak| peak.map_or("-".into(), |it| format!("{it:.0}")));
        let rates = format!("{gbps:>7.1} {gflops:>8.1} {of_read:>7.0}% {of_peak:>7.0}%");
        let shares = format!("{share:>10.0}% {:>12}", format!("{low:.0}-{high:.0}%"));
        let peaks = format!("{read_gbps:>10.1} {peak_gflops:>13.0} {i16_peak:>10} {i8_peak:>9}");
        writeln!(
            f,
            "{tokens:>6} {ms:>10.3} {rates} {shares} {error:>8.1e} {peaks}"
        )
    }
}
