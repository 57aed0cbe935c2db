//! Reads packed matrices once, to make their profiles.
//!
//! Profiles follow from the packed bytes, so the cache need not hold them. Tasks follow from a
//! matrix's shape and are summed in order, so a profile is the same on any number of threads.

use super::likeness::{Likeness, PairSums, add_overlaps};
use super::noise::OF_I16_WEIGHTS;
use super::{Position, Profile};
use crate::base::Result;
use crate::format::{STEP, STRIP};
use crate::matmul::encoding::{Encoding, I16_PEAK};
use crate::matmul::kernels::exact::Peaks;
use crate::matmul::{PackedMatrix, row_gains};
use crate::simd::math::power_of_two;
use crate::simd::{Aligned, LANES, LINE, Routine, Simd, dispatch};
use crate::sys::{Threads, with_default_float_mode};
use std::ops::Range;

const PANELS_PER_TASK: usize = 64;
/// Tasks for each thread whose results are held at once.
const TASKS_PER_TURN: usize = 16;
/// Columns that go through all panels of a task together, so that their sums stay in cache.
const RUN: usize = 256;
/// No column counts for less, so that one whose squares were too small for f32 still counts.
const LEAST_COLUMN: f32 = power_of_two(-40);

/// Gives each matrix its profile.
pub fn survey_all(threads: &Threads, matrices: &mut [(&mut PackedMatrix, Position)]) -> Result<()> {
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
                let (matrix, position) = &mut matrices[*index];
                if panels.end == matrix.panels() {
                    let whole = std::mem::take(&mut so_far);
                    matrix.profile = whole.profile(matrix, *position);
                }
            }
        });
    }
    Ok(())
}

/// The squares of what a [`Profile`] has for a row.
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
    /// In an inner matrix, of rows that were first brought to about one size.
    columns: Vec<f64>,
    /// The squares of the sums of the same rows.
    row_sums: f64,
    /// Those sums themselves, with their signs.
    signed_sum: f64,
    /// Of the same rows, for each step.
    likeness: Vec<Likeness>,
}

impl Sums {
    fn of(matrix: &PackedMatrix, position: Position, panels: Range<usize>) -> Self {
        let form = &matrix.form;
        let layout = &form.layout;
        let expand = form.kernels.table().expand;
        let Aligned(run) = &mut Aligned([[0.0; LANES]; RUN]);
        let mut factors: Vec<f32> = panels
            .clone()
            .flat_map(|panel| row_factors(matrix, panel, run))
            .collect();
        let least_factor = factors.iter().copied().fold(f32::MAX, f32::min);
        if position == Position::Last {
            factors.fill(least_factor);
        }

        let run_bytes = layout.panel_bytes * RUN / layout.columns();
        let mut peaks = vec![Peaks::default(); panels.len()];
        let mut row_squares = vec![[0.0; LANES]; panels.len()];
        let mut row_sums = vec![[0.0; LANES]; panels.len()];
        let mut columns = Vec::with_capacity(layout.columns());
        let mut likeness = Vec::with_capacity(layout.steps);
        for first in (0..layout.columns()).step_by(RUN) {
            let run = &mut run[..RUN.min(layout.columns() - first)];
            let pairs = &mut [PairSums::default(); RUN / STEP][..run.len() / STEP];
            let is_padding = |column: &usize| form.columns.get(first + column).is_none();
            let padding: Vec<usize> = (0..run.len()).filter(is_padding).collect();
            let Aligned(column_squares) = &mut Aligned([[0.0; LANES]; RUN]);
            for (index, panel) in panels.clone().enumerate() {
                let bytes = matrix.panel(panel);
                peaks[index].merge(&expand(form.isa(), layout, bytes, first / STEP, run));
                padding.iter().for_each(|&column| run[column].fill(0.0));
                let next_panel = bytes.as_ptr_range().end;
                let add_squares = AddSquares {
                    run,
                    factors: &factors.as_chunks().0[index],
                    rows: &mut row_squares[index],
                    row_sums: &mut row_sums[index],
                    columns: column_squares,
                    pairs,
                    next: next_panel.wrapping_add(run_bytes * first / RUN),
                    next_bytes: run_bytes,
                };
                dispatch(form.isa(), add_squares);
            }
            let of_run = column_squares[..run.len()].iter();
            columns.extend(of_run.map(|lanes| f64::from(lanes.iter().sum::<f32>())));
            likeness.extend(pairs.iter().map(PairSums::total));
        }
        let row_sums = row_sums.as_flattened().iter().copied().map(f64::from);
        let mut signed_sum: f64 = row_sums.clone().sum();
        let mut row_sums: f64 = row_sums.map(|sum| sum.powi(2)).sum();
        if position == Position::Last {
            let unit = f64::from(least_factor).powi(-2);
            columns.iter_mut().for_each(|squares| *squares *= unit);
            row_sums *= unit;
            signed_sum *= unit.sqrt();
            likeness.iter_mut().for_each(|it| *it = it.scaled(unit));
        }

        let row = |row: usize| {
            let (index, lane) = (row / LANES, row % LANES);
            let norm = f64::from(row_squares[index][lane]) / f64::from(factors[row]).powi(2);
            let gains = row_gains::of(matrix.panel(panels.start + index));
            RowSquares::new(norm, &gains, &peaks[index], lane)
        };
        Self {
            rows: (0..factors.len()).map(row).collect(),
            columns,
            row_sums,
            signed_sum,
            likeness,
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
        self.likeness
            .resize(next.likeness.len(), Likeness::default());
        for (sum, more) in self.likeness.iter_mut().zip(next.likeness) {
            sum.add(more);
        }
    }

    /// The number of equal columns that would spread the weights as evenly, given their `total`.
    fn columns_that_count(&self, total: f64) -> f64 {
        let concentration: f64 = self.columns.iter().map(|it| (it / total).powi(2)).sum();
        // With fewer, the drift of all the other columns would count for more than their noise.
        let least = 2.0 * (self.columns.len() as f64).sqrt();
        concentration.recip().max(least)
    }

    fn profile(mut self, matrix: &PackedMatrix, position: Position) -> Profile {
        let form = &matrix.form;
        let total = self.columns.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let mut columns = Vec::with_capacity(self.columns.len());
        for (of_step, likeness) in self.columns.chunks(STEP).zip(&self.likeness) {
            let factor = likeness.factor(of_step);
            let share =
                |squares: &f64| ((factor * squares / total) as f32).sqrt().max(LEAST_COLUMN);
            columns.extend(of_step.iter().map(share));
        }
        let mut steps: Vec<f32> = columns.chunks(STEP).map(size_of_step).collect();
        steps.resize(steps.len().next_multiple_of(LANES), 0.0);

        let pooling = (self.row_sums / total).sqrt();
        let most_signed_sum = (self.row_sums * form.outputs as f64).sqrt();
        let mut profile = Profile {
            position,
            lean: (pooling / self.columns_that_count(total)) as f32,
            pooling: pooling as f32,
            agreement: (self.signed_sum.abs() / most_signed_sum.max(f64::MIN_POSITIVE)) as f32,
            weight_of_shared_errors: 1.0,
            weight_of_drift: 1.0,
            all_steps: steps.iter().map(|step| step * step).sum::<f32>().sqrt(),
            steps,
            ..Profile::default()
        };
        if position == Position::Last {
            let shares = self.rows.iter().map(|row| (row.norm / total).powi(2));
            profile.concentration = shares.sum();
            self.rows = vec![
                self.rows
                    .iter()
                    .fold(RowSquares::default(), RowSquares::plus),
            ];
            if let Some(order) = &form.order {
                profile.reordered_columns = vec![0.0; form.inputs.next_multiple_of(STRIP)];
                order.scatter(&columns, &mut profile.reordered_columns);
            }
        }
        if position == Position::Last || form.kernels.may_read(Encoding::Bf16) {
            profile.columns = columns;
        }
        let roots = |of: fn(&RowSquares) -> f64| -> Vec<f32> {
            let root = |row| of(row).sqrt() as f32 * form.factor.abs();
            self.rows.iter().map(root).collect()
        };
        profile.row_norms = roots(|row| row.norm);
        profile.row_i16_errors = roots(|row| row.i16_error);
        if self.rows.iter().any(|row| row.dropped > 0.0) {
            profile.row_dropped = roots(|row| row.dropped);
        }
        profile
    }
}

impl RowSquares {
    /// The row in one lane of a panel, given its squared norm.
    fn new(norm: f64, gains: &[f32; LANES], peaks: &Peaks, lane: usize) -> Self {
        // An odd panel is multiplied by its exact weights, and zeros round to themselves.
        if gains.contains(&0.0) || norm == 0.0 {
            return Self {
                norm,
                ..Self::default()
            };
        }
        Self {
            norm,
            i16_error: (f64::from(OF_I16_WEIGHTS) / f64::from(gains[lane])).powi(2),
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

/// See [`Profile::steps`].
fn size_of_step(columns: &[f32]) -> f32 {
    let squares = columns.iter().map(|column| column * column);
    (squares.clone().sum::<f32>() + 2.0 * squares.fold(0.0, f32::max)).sqrt()
}

/// For each row of a panel, a factor that brings its largest weights near the top of an i16, where
/// their squares fit an f32.
fn row_factors(matrix: &PackedMatrix, panel: usize, run: &mut [[f32; LANES]]) -> [f32; LANES] {
    let bytes = matrix.panel(panel);
    let gains = row_gains::of(bytes);
    // That is what a gain is, unless its row is odd or all zeros.
    if gains.iter().all(|&gain| gain > 1.0) {
        return gains;
    }
    let form = &matrix.form;
    let mut peaks = [0f32; LANES];
    for first in (0..form.layout.columns()).step_by(RUN) {
        let run = &mut run[..RUN.min(form.layout.columns() - first)];
        (form.kernels.table().expand)(form.isa(), &form.layout, bytes, first / STEP, run);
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
    /// Of the weights themselves.
    row_sums: &'a mut [f32; LANES],
    /// Lanes are summed once all panels are in.
    columns: &'a mut [[f32; LANES]],
    /// For each step of the run.
    pairs: &'a mut [PairSums],
    /// About where the same run of the next panel lies. It is only prefetched.
    next: *const u8,
    next_bytes: usize,
}

impl Routine for AddSquares<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let factors = s.load(self.factors);
        let mut rows = s.load(self.rows);
        // Two sums do not wait on each other.
        let mut sums = [s.load(self.row_sums), s.zero()];
        let mut to_fetch = (0..self.next_bytes).step_by(LINE);
        let steps = self.run.as_chunks::<STEP>().0.iter();
        let steps = steps.zip(self.columns.as_chunks_mut::<STEP>().0);
        for ((weights, columns), pairs) in steps.zip(self.pairs) {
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
        }
        *self.row_sums = s.to_floats(s.add(sums[0], sums[1]));
        *self.rows = s.to_floats(rows);
    }
}
