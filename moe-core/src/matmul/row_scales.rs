//! Chooses the *row scales* `g`: for each row, the factor that makes its weights the largest i16 whose sums cannot
//! overflow.
//!
//! A row scale of zero marks a row whose weights are so extreme or so uneven that i16 would lose them. Its
//! panel is *odd*, and is always multiplied in f32.
//!
//! Nothing here is fused, so packed bytes are the same on every instruction set.

use super::encoding::{I16_NORM, I16_PEAK, I16_RUN};
use super::kernels::exact::Peaks;
use super::matrix::RowScales;
use super::{KernelTable, Matrix};
use crate::base::Result;
use crate::format::{K_TILE, Layout, ROW_SCALE_BYTES};
use crate::simd::math::power_of_two;
use crate::simd::{Aligned, Isa, LANES, Simd, dispatch};
use crate::sys::Threads;

const PANELS_PER_TASK: usize = 16;
/// The i16 that a row's geometric mean must reach.
const LEAST_TYPICAL_I16: f32 = 64.0;
/// A row's peak must lie between the inverse of this and this.
const RANGE: f32 = power_of_two(40);

/// The constants that decide a format's row scales, for the cache's key.
pub(super) fn recipe(table: &KernelTable) -> String {
    let name = table.name();
    let factor = table.largest_i16_factor;
    format!(
        "{name}: {I16_RUN} columns to {I16_NORM}, {LEAST_TYPICAL_I16} to {I16_PEAK} each, {RANGE:e}, {factor}"
    )
}

/// Writes a packed panel's row scales, and returns its peaks. `run` is scratch for [`I16_RUN`] columns.
pub(super) fn write(
    isa: Isa,
    table: &KernelTable,
    layout: &Layout,
    panel: &mut [u8],
    run: &mut [[f32; LANES]],
) -> Peaks {
    let expand = |k_tile, run: &mut _| (table.expand)(isa, layout, panel, k_tile, run);
    let (row_scales, peaks) = choose(isa, table, layout, run, expand);
    panel[..ROW_SCALE_BYTES].copy_from_slice(bytemuck::bytes_of(&row_scales));
    peaks
}

/// Reads those of `matrices` that are in place and lack their row scales, and gives them those.
pub fn find_row_scales(threads: &Threads, matrices: &[&Matrix]) -> Result<()> {
    let lacking = Vec::from_iter(matrices.iter().filter(|it| it.row_scales.get().is_none()));
    let buffer = |matrix: &&&Matrix| vec![[0.0; LANES]; matrix.panels()];
    let mut all_row_scales = Vec::from_iter(lacking.iter().map(buffer));
    let mut tasks = Vec::new();
    for (matrix, row_scales) in lacking.iter().zip(&mut all_row_scales) {
        let first_panels = (0..).step_by(PANELS_PER_TASK);
        let runs = first_panels.zip(row_scales.chunks_mut(PANELS_PER_TASK));
        tasks.extend(runs.map(|(first_panel, row_scales)| (matrix, first_panel, row_scales)));
    }
    threads.each(tasks.into_iter(), |(matrix, first_panel, row_scales)| {
        let form = &matrix.form;
        let Aligned(run) = &mut Aligned([[0.0; LANES]; I16_RUN]);
        for (panel, row_scales) in (first_panel..).zip(row_scales) {
            let expand = |k_tile, run: &mut _| matrix.expand(panel, k_tile, run);
            (*row_scales, _) = choose(form.isa(), form.kernels.table(), &form.layout, run, expand);
        }
        Ok(())
    })?;
    for (matrix, of_panels) in lacking.iter().zip(all_row_scales) {
        matrix.row_scales.get_or_init(|| RowScales {
            odd_panels: odd_panels(of_panels.iter().copied()),
            of_panels,
        });
    }
    Ok(())
}

/// The row scales and the peaks of a panel. `expand` writes its weights from a K tile on.
fn choose(
    isa: Isa,
    table: &KernelTable,
    layout: &Layout,
    run: &mut [[f32; LANES]],
    expand: impl Fn(usize, &mut [[f32; LANES]]) -> Peaks,
) -> ([f32; LANES], Peaks) {
    let mut peaks = Peaks::default();
    let mut rows = [RowSummary::default(); LANES];
    for k_tile in (0..layout.k_tiles).step_by(I16_RUN / K_TILE) {
        let run = &mut run[..I16_RUN.min(layout.columns() - k_tile * K_TILE)];
        peaks.merge(&expand(k_tile, run));
        for (row, of_run) in rows.iter_mut().zip(summarize(isa, run)) {
            row.merge(of_run);
        }
    }
    let row_scale = |lane: usize| rows[lane].row_scale(peaks.scale[lane], table.largest_i16_factor);
    (std::array::from_fn(row_scale), peaks)
}

/// The row scales of a packed panel.
pub(super) fn of(panel: &[u8]) -> [f32; LANES] {
    bytemuck::pod_read_unaligned(&panel[..ROW_SCALE_BYTES])
}

/// The panels that have a row with a row scale of zero.
pub(super) fn odd_panels(row_scales: impl Iterator<Item = [f32; LANES]>) -> Vec<usize> {
    let odd = row_scales
        .enumerate()
        .filter(|(_, row_scales)| row_scales.contains(&0.0));
    odd.map(|(index, _)| index).collect()
}

/// What matters of a row's weights.
#[derive(Clone, Copy, Default)]
struct RowSummary {
    peak: f32,
    /// The largest sum of squares of any run.
    squares: f32,
    /// The sum of the weights' bits. Read as an integer, a float's bits are close to its logarithm.
    logarithms: f32,
    nonzero: f32,
}

impl RowSummary {
    fn merge(&mut self, other: Self) {
        // As bits, NaN is the largest of all. Weights in place may hold one, which makes its row odd.
        self.peak = f32::from_bits(self.peak.to_bits().max(other.peak.to_bits()));
        self.squares = self.squares.max(other.squares);
        self.logarithms += other.logarithms;
        self.nonzero += other.nonzero;
    }

    fn row_scale(self, largest_scale: f32, largest_factor: f32) -> f32 {
        let by_decoder = largest_factor / largest_scale;
        if self.peak == 0.0 && largest_scale <= RANGE {
            return by_decoder.min(1.0);
        }
        let by_norm = I16_NORM / self.squares.sqrt();
        let row_scale = by_norm.min(I16_PEAK / self.peak).min(by_decoder);
        let geometric_mean = f32::from_bits((self.logarithms / self.nonzero) as u32);
        let is_in_range = (1.0 / RANGE..=RANGE).contains(&self.peak);
        if is_in_range && geometric_mean * row_scale >= LEAST_TYPICAL_I16 {
            row_scale
        } else {
            0.0
        }
    }
}

fn summarize(isa: Isa, columns: &[[f32; LANES]]) -> [RowSummary; LANES] {
    dispatch!(isa, |s| {
        // Without their low bits, the bits of a run's weights add up within an i32.
        const DROPPED_BITS: u32 = 10;
        let [mut peak, mut squares, mut logarithms, mut nonzero] = [s.zero(); 4];
        for column in columns {
            let size = s.abs(s.load(column));
            peak = s.max_i32(peak, size);
            squares = s.add(squares, s.mul(size, size));
            logarithms = s.add_i32(logarithms, s.shr(size, DROPPED_BITS));
            nonzero = s.add_i32(nonzero, s.min_i32(size, s.splat_bits(1)));
        }
        let peak = s.to_floats(peak);
        let squares = s.to_floats(squares);
        let logarithms = s.to_i32s(logarithms);
        let nonzero = s.to_i32s(nonzero);
        std::array::from_fn(|lane| RowSummary {
            peak: peak[lane],
            squares: squares[lane],
            logarithms: logarithms[lane] as f32 * (1 << DROPPED_BITS) as f32,
            nonzero: nonzero[lane] as f32,
        })
    })
}
