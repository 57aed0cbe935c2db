//! Writes panels out row by row, at the speed of memory.
#![allow(unsafe_code)]

use super::Matrix;
use super::encoding::I16_RUN;
use crate::base::Dtype;
use crate::format::{Grouping, K_TILE, Lines, Narrowed};
use crate::simd::{Aligned, Isa, LANES, LINE, Simd, dispatch, transpose, unroll_16};

/// Lines of one row that are stored together. Rows often lie a power of two apart, where single
/// lines of 16 of them halve the speed. Longer runs overlap reading and writing less.
const RUN_LINES: usize = 4;

/// Where some columns of a panel's rows go. Those that are wanted have one length, and the others
/// are empty.
pub type PanelRows<'a> = [&'a mut [u8]; LANES];

/// Tiles of 16 lines, before or after they are transposed.
type Staging = [[[u8; LINE]; LANES]; RUN_LINES];

/// One of a matrix's panels.
#[derive(Clone, Copy)]
pub struct Panel<'a> {
    pub matrix: &'a Matrix<'a>,
    pub index: usize,
}

/// A thread's means of writing rows.
///
/// Whole lines go past the caches. A GPU that reads them next does so up to twice as fast.
pub struct RowWriter {
    isa: Isa,
    staging: Aligned<Staging>,
}

impl RowWriter {
    /// # Safety
    /// Nothing may reach the rows that it has written until it is dropped.
    pub unsafe fn new(isa: Isa) -> Self {
        Self {
            isa,
            staging: Aligned([[[0; LINE]; LANES]; RUN_LINES]),
        }
    }

    /// Fills `rows` with the codes from `column` on.
    pub fn codes(
        &mut self,
        panel: Panel,
        grouping: &Grouping,
        column: usize,
        rows: &mut PanelRows,
    ) {
        let Panel { matrix, index } = panel;
        self.write(
            grouping.codes(&matrix.form.layout, matrix.panel(index), column),
            rows,
        );
    }

    /// Fills `rows` with the scales from that of `column` on, times any global one.
    pub fn scales(
        &mut self,
        panel: Panel,
        grouping: &Grouping,
        dtype: Dtype,
        column: usize,
        rows: &mut PanelRows,
    ) {
        let Panel { matrix, index } = panel;
        let scales = Narrowed {
            values: grouping.scales(&matrix.form.layout, matrix.panel(index), column),
            factor: matrix.form.factor,
            dtype,
        };
        self.write(scales, rows);
    }

    /// Decodes the panel to BF16 or F32, a run of columns at a time.
    ///
    /// `rows_at` is given each stretch of the matrix's stored columns, as its first and their count.
    pub fn floats<'r>(
        &mut self,
        panel: Panel,
        dtype: Dtype,
        rows_at: impl Fn(usize, usize) -> PanelRows<'r>,
    ) {
        let form = &panel.matrix.form;
        let Aligned(run) = &mut Aligned([[0.0; LANES]; I16_RUN]);
        // Columns that were reordered go back one by one.
        let stretch = if form.columns.order.is_some() {
            1
        } else {
            I16_RUN
        };
        for first in (0..form.layout.columns()).step_by(I16_RUN) {
            let run = &mut run[..I16_RUN.min(form.layout.columns() - first)];
            panel.matrix.expand(panel.index, first / K_TILE, run);
            let run = &run[..run.len().min(form.columns.range.len() - first)];
            for (index, columns) in run.chunks(stretch).enumerate() {
                let Some(stored) = form.columns.get(first + index * stretch) else {
                    continue;
                };
                let weights = Narrowed {
                    values: columns.iter(),
                    factor: form.factor,
                    dtype,
                };
                self.write(weights, &mut rows_at(stored, columns.len()));
            }
        }
    }

    fn write(&mut self, lines: impl Lines, rows: &mut PanelRows) {
        write_rows(self.isa, lines, rows, &mut self.staging.0);
    }
}

impl Drop for RowWriter {
    fn drop(&mut self) {
        // The fence takes too long to run after each panel.
        dispatch!(self.isa, |s| s.finish_streaming())
    }
}

fn write_rows(isa: Isa, mut lines: impl Lines, rows: &mut PanelRows, staging: &mut Staging) {
    dispatch!(isa, |s| {
        let mut bytes = 0;
        for row in rows.iter() {
            bytes = bytes.max(row.len());
        }
        for start in (0..bytes).step_by(RUN_LINES * LINE) {
            let end = bytes.min(start + RUN_LINES * LINE);
            let mut words = (end - start).div_ceil(4);
            for tile in &mut staging[..words.div_ceil(LANES)] {
                for line in &mut tile[..words.min(LANES)] {
                    *line = s.to_bytes(lines.next(s));
                    words -= 1;
                }
                let mut vectors = [s.zero(); LANES];
                unroll_16!(INDEX => { vectors[INDEX] = s.load_bytes(&tile[INDEX]) });
                transpose(s, &mut vectors);
                unroll_16!(ROW => { tile[ROW] = s.to_bytes(vectors[ROW]) });
            }
            for (index, row) in rows.iter_mut().enumerate() {
                if let Some(run) = row.get_mut(start..end) {
                    store_run(s, staging, index, run);
                }
            }
        }
    })
}

/// Fills `run` from one row of the transposed tiles.
#[inline(always)]
fn store_run<S: Simd>(s: S, tiles: &Staging, row: usize, run: &mut [u8]) {
    let is_aligned = run.as_ptr().addr().is_multiple_of(LINE);
    let (lines, rest) = run.as_chunks_mut::<LINE>();
    for (line, tile) in lines.iter_mut().zip(tiles) {
        if is_aligned {
            // SAFETY: this is a whole line, and the duty of `RowWriter::new` covers the rest.
            unsafe { s.write_streaming(line.as_mut_ptr(), s.load_bytes(&tile[row])) }
        } else {
            *line = tile[row];
        }
    }
    if !rest.is_empty() {
        rest.copy_from_slice(&tiles[lines.len()][row][..rest.len()]);
    }
}
