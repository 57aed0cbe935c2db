//! Carries an export out. Workers walk the panels in their packed order, each on its own node.
#![allow(unsafe_code)]

use super::{Export, ExportForm};
use crate::base::{Dtype, Error, Result};
use crate::format::{Grouping, IndexMap};
use crate::matmul::{Matrix, Panel, PanelRows, RowWriter};
use crate::simd::LANES;
use crate::sys::{Claim, CrewMemory, DisjointBytes, Segment, TaskPlan};
use std::ops::Range;

/// Packed bytes in a task.
const LEAST_TASK_BYTES: usize = 16 << 10;
const MOST_TASK_BYTES: usize = 1 << 20;
/// Fewer are not worth waking a thread for.
const LEAST_WORKER_BYTES: usize = 64 << 10;

/// One part's share of gate, up or down.
struct Piece<'a> {
    matrix: &'a Matrix<'a>,
    grouping: Option<Grouping>,
    part: usize,
    /// The place in the expert's width of each row of gate and up, and of each column of down.
    inner: &'a IndexMap,
    /// For gate and up, how many matrices come before it in their tensor. Down has none.
    reader: Option<usize>,
}

impl Piece<'_> {
    /// The number of its tensor of codes. That of its scales is the next.
    fn tensor(&self) -> usize {
        if self.reader.is_some() { 0 } else { 2 }
    }
}

/// The rank of each of a panel's rows, and its row there. Padding has none.
type Places = [Option<(usize, usize)>; LANES];

/// Some columns of one panel, and where they go.
struct Stretch {
    /// Of the panel.
    index: usize,
    /// The first of the panel's columns.
    first: usize,
    places: Places,
    /// In the ranks' matrices.
    columns: Range<usize>,
}

struct Writing<'a> {
    export: &'a Export<'a>,
    ranks: Vec<[DisjointBytes<'a>; 4]>,
}

impl Export<'_> {
    /// Overwrites the four tensors of each rank, which must have the sizes in [`Self::bytes`].
    pub fn write(&self, ranks: &mut [[&mut [u8]; 4]]) -> Result<()> {
        let expected = vec![self.bytes(); self.ranks];
        let found = Vec::from_iter(ranks.iter().map(|it| it.each_ref().map(|it| it.len())));
        if found != expected {
            let [expected, found] = [expected, found].map(|bytes| format!("{bytes:?}"));
            return Err(Error::mismatch("bytes of the tensors", expected, found));
        }
        let threads = &self.set.plan.options.threads;
        let bytes = self.ranks * self.bytes().iter().sum::<usize>();
        let writing = Writing {
            export: self,
            ranks: Vec::from_iter(
                ranks
                    .iter_mut()
                    .map(|it| it.each_mut().map(|it| DisjointBytes::new(it))),
            ),
        };
        let pieces = self.pieces();
        let segments = segments_of(&pieces);
        let plan = TaskPlan::new(&segments, self.set.layout.parts);
        let mut memory = CrewMemory::default();
        let mut crew = memory.crew(threads, threads.count(), 0)?;
        crew.run(plan.on_at_most(bytes / LEAST_WORKER_BYTES), |_, claims| {
            // SAFETY: the tensors are this call's alone, and each of their bytes is written once.
            let writer = &mut unsafe { RowWriter::new(self.set.plan.isa()) };
            for Claim { task, .. } in claims {
                for panel in task.units {
                    writing.panel(writer, &pieces[task.segment], panel);
                }
            }
        })
    }

    fn pieces(&self) -> Vec<Piece<'_>> {
        let mut pieces = Vec::new();
        for (part, slice) in self.slices.iter().enumerate() {
            let readers = slice.readers().zip([Some(0), Some(1)]);
            pieces.extend(
                readers
                    .chain([(&slice.down, None)])
                    .map(|(matrix, reader)| Piece {
                        matrix,
                        grouping: matrix.grouping().filter(|it| self.keeps_codes(matrix, it)),
                        part,
                        inner: &slice.down.form.columns,
                        reader,
                    }),
            );
        }
        pieces.retain(|piece| self.grids[piece.tensor()].is_some());
        pieces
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
}

fn segments_of(pieces: &[Piece]) -> Vec<Segment> {
    let mut end = 0;
    let segment = |piece: &Piece| {
        let form = &piece.matrix.form;
        let panel_bytes = form.layout.panel_bytes();
        end += form.outputs.div_ceil(LANES);
        Segment {
            end,
            unit_cost: panel_bytes,
            least_units: LEAST_TASK_BYTES.div_ceil(panel_bytes),
            most_units: MOST_TASK_BYTES.div_ceil(panel_bytes),
            part: piece.part,
        }
    };
    pieces.iter().map(segment).collect()
}

impl<'a> Writing<'a> {
    fn panel(&self, writer: &mut RowWriter, piece: &Piece, index: usize) {
        let [share, hidden] = self.export.reader_shape();
        let rows: [usize; LANES] = std::array::from_fn(|lane| index * LANES + lane);
        if piece.reader.is_some() {
            let place = |row| piece.inner.get(row).map(|row| (row / share, row % share));
            let stretch = Stretch {
                index,
                first: 0,
                places: rows.map(place),
                columns: 0..hidden,
            };
            return self.stretch(writer, piece, &stretch);
        }
        // With padded groups, there are more packed columns than stored ones.
        let Range { start, end } = piece.inner.range();
        let ranks = match self.ranks.len() {
            1 => 0..1,
            _ => start / share..end.div_ceil(share),
        };
        for rank in ranks {
            let edge = rank * share;
            let first = start.max(edge);
            let stretch = Stretch {
                index,
                first: first - start,
                places: rows.map(|row| (row < hidden).then_some((rank, row))),
                columns: first - edge..share.min(end - edge),
            };
            self.stretch(writer, piece, &stretch);
        }
    }

    fn stretch(&self, writer: &mut RowWriter, piece: &Piece, stretch: &Stretch) {
        let Stretch {
            index,
            first,
            ref places,
            ref columns,
        } = *stretch;
        let panel = Panel {
            matrix: piece.matrix,
            index,
        };
        let tensor = piece.tensor();
        match (&piece.grouping, self.export.form) {
            (Some(grouping), form) => {
                let rows = &mut self.rows(piece, tensor, places, columns);
                writer.codes(panel, grouping, first, rows);
                if let ExportForm::Stored {
                    scales: Some(dtype),
                } = form
                {
                    let rows = &mut self.rows(piece, tensor + 1, places, columns);
                    writer.scales(panel, grouping, dtype, first, rows);
                }
            }
            (None, ExportForm::Floats(dtype)) => writer.floats(panel, dtype, |column, count| {
                self.rows(piece, tensor, places, &(column..column + count))
            }),
            (None, ExportForm::Stored { .. }) => unreachable!("the export has been checked"),
        }
    }

    /// The bytes of a tensor whose elements start among these rows and columns of weights.
    fn rows(
        &self,
        piece: &Piece,
        tensor: usize,
        places: &Places,
        columns: &Range<usize>,
    ) -> PanelRows<'a> {
        let grid = self.export.grids[tensor].expect("the form has this tensor");
        let shape = match piece.reader {
            Some(_) => self.export.reader_shape(),
            None => self.export.down_shape(),
        };
        let matrix = piece.reader.unwrap_or(0) * grid.bytes(shape);
        let pitch = grid.bytes_before(shape[1]);
        let start = matrix + grid.bytes_before(columns.start);
        let end = matrix + grid.bytes_before(columns.end);
        let bytes = |(rank, row): (usize, usize)| {
            let before = grid.row_starting_at(row)? * pitch;
            // SAFETY: an element starts at one weight, which is in one stretch of one panel, and
            // each panel is in one task.
            Some(unsafe { self.ranks[rank][tensor].write(before + start..before + end) })
        };
        std::array::from_fn(|lane| places[lane].and_then(bytes).unwrap_or_default())
    }
}
