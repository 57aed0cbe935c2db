//! Carries an export out. Workers walk the panels in their packed order, each on its own node.
#![allow(unsafe_code)]

use super::{Export, ExportForm, Share};
use crate::base::{Dtype, Error, Result};
use crate::format::{Grouping, IndexMap};
use crate::matmul::{Matrix, Panel, PanelRows, RowWriter};
use crate::simd::LANES;
use crate::sys::{Claim, DisjointBytes, Segment, TaskPlan, TeamMemory};
use std::ops::Range;

/// Packed bytes in a task.
const LEAST_TASK_BYTES: usize = 16 << 10;
const MOST_TASK_BYTES: usize = 1 << 20;
/// Fewer are not worth waking a thread for.
const LEAST_WORKER_BYTES: usize = 64 << 10;

/// What one part holds of one share.
struct Section<'a> {
    matrix: &'a Matrix<'a>,
    grouping: Option<Grouping>,
    /// The place in the expert's width of each packed row of gate and up, and of each packed column of down.
    inner: &'a IndexMap,
    /// The range of `inner` that belongs to the share.
    overlap: Range<usize>,
    projection: usize,
    width: Range<usize>,
    tensors: [DisjointBytes<'a>; 2],
}

impl Export<'_> {
    /// Overwrites the tensors of each share, on the layer's threads.
    pub fn write(&self, shares: Vec<Share>) -> Result<()> {
        let mut all_bytes = 0;
        let mut checked = Vec::new();
        for Share {
            projection,
            width,
            tensors,
        } in shares
        {
            let (expected, found) = (
                self.bytes(projection, &width)?,
                tensors.each_ref().map(|it| it.len()),
            );
            if found != expected {
                let [expected, found] = [expected, found].map(|bytes| format!("{bytes:?}"));
                return Err(Error::mismatch("bytes of the tensors", expected, found));
            }
            all_bytes += found[0] + found[1];
            checked.push((projection, width, tensors.map(DisjointBytes::new)));
        }
        let (mut sections, mut segments, mut end) = (Vec::new(), Vec::new(), 0);
        for (part, slice) in self.slices.iter().enumerate() {
            for (projection, width, tensors) in checked.iter().cloned() {
                let matrix = slice
                    .matrices()
                    .nth(projection)
                    .expect("the share has been checked");
                let inner = &slice.down.form.columns;
                let mut overlap = inner.range();
                // With padded groups there are more packed columns than stored ones, but then shares are whole.
                if width.len() < self.set.plan.config.width {
                    overlap = overlap.start.max(width.start)..overlap.end.min(width.end);
                }
                if overlap.is_empty() {
                    continue;
                }
                let grouping = matrix.grouping().filter(|it| self.keeps_codes(matrix, it));
                let section = Section {
                    matrix,
                    grouping,
                    inner,
                    overlap,
                    projection,
                    width,
                    tensors,
                };
                let panel_bytes = matrix.form.layout.panel_bytes();
                end += self.panels(&section).len();
                segments.push(Segment {
                    end,
                    unit_cost: panel_bytes,
                    least_units: LEAST_TASK_BYTES.div_ceil(panel_bytes),
                    most_units: MOST_TASK_BYTES.div_ceil(panel_bytes),
                    part,
                });
                sections.push(section);
            }
        }
        let threads = self.set.threads();
        let plan = TaskPlan::new(&segments, self.set.layout.parts);
        let mut memory = TeamMemory::default();
        let mut team = memory.team(threads, threads.count(), 0)?;
        team.run(
            plan.on_at_most(all_bytes / LEAST_WORKER_BYTES),
            |_, claims| {
                // SAFETY: the tensors are this call's alone, and each of their bytes is written once.
                let writer = &mut unsafe { RowWriter::new(self.set.plan.isa()) };
                for Claim { task, .. } in claims {
                    let section = &sections[task.segment];
                    let first = self.panels(section).start;
                    task.units
                        .for_each(|unit| self.write_panel(writer, section, first + unit));
                }
            },
        )
    }

    /// The panels that hold a section.
    fn panels(&self, section: &Section) -> Range<usize> {
        let first = section.inner.range().start;
        match self.is_down(section.projection) {
            true => 0..section.matrix.form.outputs.div_ceil(LANES),
            false => {
                (section.overlap.start - first) / LANES
                    ..(section.overlap.end - first).div_ceil(LANES)
            }
        }
    }

    /// BF16 weights need no decoding to become BF16.
    fn keeps_codes(&self, matrix: &Matrix, grouping: &Grouping) -> bool {
        match self.form {
            ExportForm::Stored { .. } => true,
            ExportForm::Floats(dtype) => {
                let is_bare = grouping.scale_dtype.is_none() && matrix.form.factor == 1.0;
                is_bare && dtype == Dtype::BF16 && matrix.form.kernels.table().name() == "bf16"
            }
        }
    }

    fn write_panel(&self, writer: &mut RowWriter, section: &Section, index: usize) {
        let Section {
            matrix,
            inner,
            overlap,
            width,
            ..
        } = section;
        let (grids, [share_rows, share_columns]) = self.grids_and_shape(section.projection, width);
        let is_down = self.is_down(section.projection);
        // The share's row for each of the panel's lanes. Padding has none, nor has a row of another share.
        let row_of = |lane: usize| match is_down {
            true => Some(index * LANES + lane).filter(|&row| row < share_rows),
            false => Some(
                inner
                    .get(index * LANES + lane)
                    .filter(|it| width.contains(it))?
                    - width.start,
            ),
        };
        let rows: [Option<usize>; LANES] = std::array::from_fn(row_of);
        // The first packed column to write, and the share's columns that it and the later ones go to.
        let (first, columns) = match is_down {
            true => (
                overlap.start - inner.range().start,
                overlap.start - width.start..share_columns.min(overlap.end - width.start),
            ),
            false => (0, 0..share_columns),
        };
        // The bytes of a tensor whose elements start among the panel's rows and these columns.
        let bytes_of = |tensor: usize, columns: &Range<usize>| -> PanelRows {
            let grid = grids[tensor].expect("the form has this tensor");
            let [pitch, start, end] =
                [share_columns, columns.start, columns.end].map(|it| grid.bytes_before(it));
            let in_row = |row: usize| {
                let before = grid.row_starting_at(row)? * pitch;
                // SAFETY: an element starts at one weight, which is in one panel of one section of the share,
                // and each such panel is in one task.
                Some(unsafe { section.tensors[tensor].write(before + start..before + end) })
            };
            std::array::from_fn(|lane| rows[lane].and_then(in_row).unwrap_or_default())
        };
        let panel = Panel { matrix, index };
        match (&section.grouping, self.form) {
            (Some(grouping), form) => {
                writer.codes(panel, grouping, first, &mut bytes_of(0, &columns));
                if let ExportForm::Stored {
                    scales: Some(dtype),
                } = form
                {
                    writer.scales(panel, grouping, dtype, first, &mut bytes_of(1, &columns));
                }
            }
            (None, ExportForm::Floats(dtype)) => writer.floats(panel, dtype, |column, count| {
                bytes_of(0, &(column..column + count))
            }),
            (None, ExportForm::Stored { .. }) => unreachable!("the export has been checked"),
        }
    }
}
