//! Reads matrices once, to measure their [`WeightStats`]. The symbols are those of `docs/accuracy.md`.
//!
//! The statistics follow from the weights, so the cache need not hold them. Tasks follow from a matrix's shape and are
//! summed in order, so the result is the same on any number of threads.

use super::correlation::{Overlap, PairSums, RowCorrelation, add_overlaps, cosines};
use super::noise::OF_I16_WEIGHTS;
use super::{Position, WeightStats};
use crate::base::Result;
use crate::format::{K_TILE, N_TILE};
use crate::matmul::encoding::{Encoding, I16_PEAK};
use crate::matmul::kernels::exact::Peaks;
use crate::matmul::{Matrix, find_row_scales};
use crate::simd::math::power_of_two;
use crate::simd::{Aligned, Isa, LANES, LINE, Simd, dispatch};
use crate::sys::{Threads, with_default_float_mode};
use std::ops::Range;

const PANELS_PER_TASK: usize = 64;
/// Tasks for each thread whose results are held at once.
const TASKS_PER_TURN: usize = 16;
/// Columns that go through all panels of a task together, so that their sums stay in cache.
const RUN: usize = 256;
/// No column counts for less, so that one whose squares were too small for f32 still counts.
const LEAST_COLUMN: f32 = power_of_two(-40);

/// The statistics of each matrix. Those in place get their row scales too.
pub fn measure_all(
    threads: &Threads,
    matrices: &[(&Matrix, Position)],
) -> Result<Vec<WeightStats>> {
    find_row_scales(threads, &Vec::from_iter(matrices.iter().map(|it| it.0)))?;
    let mut all_stats = Vec::with_capacity(matrices.len());
    let mut tasks = Vec::new();
    for (index, (matrix, _)) in matrices.iter().enumerate() {
        let count = matrix.panels();
        let starts = (0..count).step_by(PANELS_PER_TASK);
        tasks.extend(starts.map(|start| (index, start..count.min(start + PANELS_PER_TASK))));
    }
    let mut so_far = Sums::default();
    for turn in tasks.chunks(TASKS_PER_TURN * threads.count()) {
        let results = threads.map_in_turns(turn, |(index, panels)| {
            let (matrix, position) = &matrices[*index];
            Ok(Sums::of(matrix, *position, panels.clone()))
        })?;
        with_default_float_mode(|| {
            for ((index, panels), sums) in turn.iter().zip(results) {
                so_far.append(sums);
                let (matrix, position) = matrices[*index];
                if panels.end == matrix.panels() {
                    let whole = std::mem::take(&mut so_far);
                    all_stats.push(whole.stats(matrix, position));
                }
            }
        });
    }
    Ok(all_stats)
}

/// The squares of what a [`WeightStats`] has for a row.
#[derive(Clone, Copy, Default)]
struct RowSquares {
    norm: f64,
    i16_error: f64,
    dropped: f64,
}

/// Sums of squares over some rows.
#[derive(Default)]
struct Sums {
    rows: Vec<RowSquares>,
    /// The sum of the squares in each column. In an inner matrix, the rows are first brought to about one size.
    columns: Vec<f64>,
    /// The squares of the sums of the same rows.
    row_sums: f64,
    /// `Σ s`: the rows' sums added up, with their signs.
    signed_sum: f64,
    /// The overlaps of the same rows, for each K tile.
    overlaps: Vec<Overlap>,
    /// The sum over rows of what [`RowCorrelation::new`] takes the mean of.
    across_k_tiles: f64,
}

impl Sums {
    fn of(matrix: &Matrix, position: Position, panels: Range<usize>) -> Self {
        let form = &matrix.form;
        let layout = &form.layout;
        let Aligned(run) = &mut Aligned([[0.0; LANES]; RUN]);
        let mut factors: Vec<f32> = panels
            .clone()
            .flat_map(|panel| row_factors(matrix, panel, run))
            .collect();
        let least_factor = factors.iter().copied().fold(f32::MAX, f32::min);
        if position == Position::Last {
            factors.fill(least_factor);
        }

        // Staging prefetches the rows that are in place.
        let run_bytes = match form.is_in_place {
            true => 0,
            false => layout.panel_bytes * RUN / layout.columns(),
        };
        let mut peaks = vec![Peaks::default(); panels.len()];
        let mut row_squares = vec![[0.0; LANES]; panels.len()];
        let mut row_sums = vec![[0.0; LANES]; panels.len()];
        let mut cosine_sums = vec![[[0.0; LANES]; 2]; panels.len()];
        let mut columns = Vec::with_capacity(layout.columns());
        let mut overlaps = Vec::with_capacity(layout.k_tiles);
        for first in (0..layout.columns()).step_by(RUN) {
            let run = &mut run[..RUN.min(layout.columns() - first)];
            let pairs = &mut [PairSums::default(); RUN / K_TILE][..run.len() / K_TILE];
            let is_padding = |column: &usize| form.columns.get(first + column).is_none();
            let padding: Vec<usize> = (0..run.len()).filter(is_padding).collect();
            let Aligned(column_squares) = &mut Aligned([[0.0; LANES]; RUN]);
            for (index, panel) in panels.clone().enumerate() {
                peaks[index].merge(&matrix.expand(panel, first / K_TILE, run));
                padding.iter().for_each(|&column| run[column].fill(0.0));
                let next_panel =
                    (matrix.address_of(0)).wrapping_add((panel + 1) * layout.panel_bytes);
                let add_squares = AddSquares {
                    run,
                    factors: &factors.as_chunks().0[index],
                    rows: &mut row_squares[index],
                    row_sums: &mut row_sums[index],
                    columns: column_squares,
                    pairs,
                    cosine_sums: &mut cosine_sums[index],
                    next: next_panel.wrapping_add(run_bytes * first / RUN),
                    next_bytes: run_bytes,
                };
                add_squares.run(form.isa());
            }
            let of_run = column_squares[..run.len()].iter();
            columns.extend(of_run.map(|lanes| f64::from(lanes.iter().sum::<f32>())));
            overlaps.extend(pairs.iter().map(PairSums::total));
        }
        let row_sums = row_sums.as_flattened().iter().copied().map(f64::from);
        let mut signed_sum: f64 = row_sums.clone().sum();
        let mut row_sums: f64 = row_sums.map(|sum| sum.powi(2)).sum();
        if position == Position::Last {
            let unit = f64::from(least_factor).powi(-2);
            columns.iter_mut().for_each(|squares| *squares *= unit);
            row_sums *= unit;
            signed_sum *= unit.sqrt();
            overlaps.iter_mut().for_each(|it| *it = it.scaled(unit));
        }

        let row = |row: usize| {
            let (index, lane) = (row / LANES, row % LANES);
            let norm = f64::from(row_squares[index][lane]) / f64::from(factors[row]).powi(2);
            let row_scales = matrix.row_scales(panels.start + index);
            RowSquares::new(norm, &row_scales, &peaks[index], lane)
        };
        let of_rows = (cosine_sums.iter()).flat_map(|[sums, squares]| sums.iter().zip(squares));
        let across_k_tiles = of_rows.map(|(sum, squares)| f64::from(sum * sum - squares));
        Self {
            rows: (0..factors.len()).map(row).collect(),
            columns,
            row_sums,
            signed_sum,
            overlaps,
            across_k_tiles: across_k_tiles.sum(),
        }
    }

    /// Adds the rows that follow.
    fn append(&mut self, next: Self) {
        self.rows.extend(next.rows);
        self.row_sums += next.row_sums;
        self.signed_sum += next.signed_sum;
        self.columns.resize(next.columns.len(), 0.0);
        for (sum, more) in self.columns.iter_mut().zip(next.columns) {
            *sum += more;
        }
        self.across_k_tiles += next.across_k_tiles;
        self.overlaps
            .resize(next.overlaps.len(), Overlap::default());
        for (sum, more) in self.overlaps.iter_mut().zip(next.overlaps) {
            sum.add(more);
        }
    }

    /// `K' = 1 / Σ c⁴`: the number of equal columns that would spread the weights as evenly. `total` is `‖W‖²`.
    fn effective_columns(&self, total: f64) -> f64 {
        let concentration: f64 = self.columns.iter().map(|it| (it / total).powi(2)).sum();
        // With fewer than `2·√K`, the summed errors of all the other columns would count for more than their noise.
        let least = 2.0 * (self.columns.len() as f64).sqrt();
        concentration.recip().max(least)
    }

    /// Turns the sums over all rows of `matrix` into its statistics.
    fn stats(mut self, matrix: &Matrix, position: Position) -> WeightStats {
        let form = &matrix.form;
        // `‖W‖²`, and from it `c` and `t`.
        let total = self.columns.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let share = |squares: &f64| ((squares / total) as f32).sqrt().max(LEAST_COLUMN);
        let columns = Vec::from_iter(self.columns.iter().map(share));
        let mut k_tiles: Vec<f32> = columns.chunks(K_TILE).map(size_of_k_tile).collect();
        k_tiles.resize(k_tiles.len().next_multiple_of(LANES), 0.0);

        // `L` for each K tile.
        let of_k_tiles = self.overlaps.iter().zip(self.columns.chunks(K_TILE));
        let excesses = Vec::from_iter(of_k_tiles.map(|(overlap, squares)| overlap.excess(squares)));

        // With the row sums `s = W · 1` of `N` rows, `G = ‖s‖ / ‖W‖` and `a = |Σ s| / (√N · ‖s‖)`.
        let common_mode_gain = (self.row_sums / total).sqrt();
        let most_signed_sum = (self.row_sums * form.outputs as f64).sqrt();
        let mut stats = WeightStats {
            position,
            relative_mean: (common_mode_gain / self.effective_columns(total)) as f32,
            common_mode_gain: common_mode_gain as f32,
            sign_agreement: (self.signed_sum.abs() / most_signed_sum.max(f64::MIN_POSITIVE)) as f32,
            shared_amplification: 1.0,
            mean_amplification: 1.0,
            all_k_tiles: k_tiles.iter().map(|t| t * t).sum::<f32>().sqrt(),
            k_tiles,
            correlation: RowCorrelation::new(&excesses, self.across_k_tiles / form.outputs as f64),
            ..WeightStats::default()
        };
        // Only the sum of a last matrix's squared errors matters, so one row can stand for all.
        if position == Position::Last {
            let shares = self.rows.iter().map(|row| (row.norm / total).powi(2));
            stats.concentration = shares.sum();
            self.rows = vec![
                self.rows
                    .iter()
                    .fold(RowSquares::default(), RowSquares::plus),
            ];
            if let Some(order) = &form.order {
                stats.reordered_columns = vec![0.0; form.inputs.next_multiple_of(N_TILE)];
                order.scatter(&columns, &mut stats.reordered_columns);
            }
        }
        if position == Position::Last || form.kernels.may_read(Encoding::Bf16) {
            stats.columns = columns;
        }
        let roots = |of: fn(&RowSquares) -> f64| -> Vec<f32> {
            let root = |row| of(row).sqrt() as f32 * form.factor.abs();
            self.rows.iter().map(root).collect()
        };
        stats.row_norms = roots(|row| row.norm);
        stats.row_i16_errors = roots(|row| row.i16_error);
        if self.rows.iter().any(|row| row.dropped > 0.0) {
            stats.row_dropped = roots(|row| row.dropped);
        }
        stats
    }
}

impl RowSquares {
    /// The row in one lane of a panel, given its squared norm.
    fn new(norm: f64, row_scales: &[f32; LANES], peaks: &Peaks, lane: usize) -> Self {
        // An odd panel is multiplied by its exact weights, and zeros round to themselves.
        if row_scales.contains(&0.0) || norm == 0.0 {
            return Self {
                norm,
                ..Self::default()
            };
        }
        Self {
            norm,
            i16_error: (f64::from(OF_I16_WEIGHTS) / f64::from(row_scales[lane])).powi(2),
            dropped: f64::from(peaks.dropped_squares[lane]) * f64::from(peaks.scale[lane]).powi(2),
        }
    }

    fn plus(self, other: &Self) -> Self {
        Self {
            norm: self.norm + other.norm,
            i16_error: self.i16_error + other.i16_error,
            dropped: self.dropped + other.dropped,
        }
    }
}

/// `t` for the K tile whose columns have these `c`.
fn size_of_k_tile(columns: &[f32]) -> f32 {
    let squares = columns.iter().map(|column| column * column);
    (squares.clone().sum::<f32>() + 2.0 * squares.fold(0.0, f32::max)).sqrt()
}

/// For each row of a panel, a factor that brings its largest weights near the top of an i16, where
/// their squares fit an f32.
fn row_factors(matrix: &Matrix, panel: usize, run: &mut [[f32; LANES]]) -> [f32; LANES] {
    let row_scales = matrix.row_scales(panel);
    // That is what a row scale is, unless its row is odd or all zeros.
    if row_scales.iter().all(|&row_scale| row_scale > 1.0) {
        return row_scales;
    }
    let form = &matrix.form;
    let mut peaks = [0f32; LANES];
    for first in (0..form.layout.columns()).step_by(RUN) {
        let run = &mut run[..RUN.min(form.layout.columns() - first)];
        matrix.expand(panel, first / K_TILE, run);
        for column in run {
            peaks = std::array::from_fn(|lane| peaks[lane].max(column[lane].abs()));
        }
    }
    peaks.map(|peak| (I16_PEAK / peak).min(f32::MAX))
}

/// Adds the squares of `run · factors` to the sums of its rows and of its columns.
struct AddSquares<'a> {
    run: &'a [[f32; LANES]],
    factors: &'a [f32; LANES],
    rows: &'a mut [f32; LANES],
    /// The sums of the weights themselves, not of their squares.
    row_sums: &'a mut [f32; LANES],
    /// Lanes are summed once all panels are in.
    columns: &'a mut [[f32; LANES]],
    /// For each K tile of the run.
    pairs: &'a mut [PairSums],
    /// For each row, the sum of its [`cosines`] in all K tiles, and that of their squares.
    cosine_sums: &'a mut [[f32; LANES]; 2],
    /// About where the same run of the next panel lies. It is only prefetched.
    next: *const u8,
    next_bytes: usize,
}

impl AddSquares<'_> {
    fn run(self, isa: Isa) {
        dispatch!(isa, |s| {
            let factors = s.load(self.factors);
            let mut rows = s.load(self.rows);
            // Two sums do not wait on each other.
            let mut sums = [s.load(self.row_sums), s.zero()];
            let mut to_fetch = (0..self.next_bytes).step_by(LINE);
            let k_tiles = self.run.as_chunks::<K_TILE>().0.iter();
            let k_tiles = k_tiles.zip(self.columns.as_chunks_mut::<K_TILE>().0);
            for ((weights, columns), pairs) in k_tiles.zip(self.pairs) {
                let (mut squares, mut overlaps) = (s.zero(), s.zero());
                let columns = columns.as_chunks_mut::<4>().0;
                for (weights, columns) in weights.as_chunks::<4>().0.iter().zip(columns) {
                    // Four columns of the widest codes are four lines.
                    for offset in to_fetch.by_ref().take(4) {
                        s.prefetch_far(self.next.wrapping_add(offset));
                    }
                    for index in 0..4 {
                        let scaled = s.mul(s.load(&weights[index]), factors);
                        sums[index % 2] = s.add(sums[index % 2], scaled);
                        squares = s.mul_add(scaled, scaled, squares);
                        overlaps = add_overlaps(s, overlaps, scaled);
                        columns[index] =
                            s.to_floats(s.mul_add(scaled, scaled, s.load(&columns[index])));
                    }
                }
                pairs.add(s, overlaps, squares);
                rows = s.add(rows, squares);
                let cosines = cosines(s, overlaps, squares);
                let [sums, of_squares] = &mut *self.cosine_sums;
                *sums = s.to_floats(s.add(s.load(sums), cosines));
                *of_squares = s.to_floats(s.mul_add(cosines, cosines, s.load(of_squares)));
            }
            *self.row_sums = s.to_floats(s.add(sums[0], sums[1]));
            *self.rows = s.to_floats(rows);
        })
    }
}
