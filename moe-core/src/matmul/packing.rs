//! Carries out plans: packs or quantizes their weights on all threads, or expands them to f32.

use super::decode::ExpandedPanel;
use super::encoding::I16_RUN;
use super::kernels::exact::Peaks;
use super::{Backend, KernelChoice};
use super::{CheckedSource, KernelTable, MatrixPlan, row_scales};
use crate::base::Precision;
use crate::base::{Error, Result};
use crate::format::{K_TILE, Layout, Loss, N_TILE};
use crate::simd::Isa;
use crate::simd::{Aligned, LANES};
use crate::sys::{Threads, with_default_float_mode};
use crate::tensor::Projection;

/// Bytes of stored weights in a task, which each thread holds beside the packed ones.
const TASK_BYTES: usize = 1 << 20;
/// The size of a task that reads a stretch of each column. With less, each stretch would be too short for a read.
const COLUMN_MAJOR_TASK_BYTES: usize = 8 << 20;

/// Runs the cheap checks of each source, so that a bad scale need not wait for the weights before
/// it.
pub fn check_sources(threads: &Threads, sources: &[&CheckedSource]) -> Result<()> {
    threads.map_in_turns(sources, |source| {
        source.stored.storage.check(&source.stored.views)
    })?;
    Ok(())
}

/// Some N tiles of one matrix.
struct Task<'p, 'a, 'm> {
    plan: &'p MatrixPlan<'a>,
    first_row: usize,
    panels: &'m mut [u8],
    loss: Loss,
}

/// Packs `plans` into `memory`, one after the other. `progress` gets the bytes done so far, on the
/// calling thread, while the pool is free.
pub fn pack_all(
    threads: &Threads,
    plans: &[&MatrixPlan],
    mut memory: &mut [u8],
    progress: &dyn Fn(usize) -> Result<()>,
) -> Result<Loss> {
    let mut tasks = Vec::new();
    for &plan in plans {
        let n_tiles = plan.n_tiles_per_packing_task();
        let matrix = memory
            .split_off_mut(..plan.bytes())
            .expect("sized by the plans");
        let pieces = matrix.chunks_mut(n_tiles * plan.form.layout.n_tile_bytes());
        for (index, panels) in pieces.enumerate() {
            tasks.push(Task {
                plan,
                first_row: index * n_tiles * N_TILE,
                panels,
                loss: Loss::default(),
            });
        }
    }
    let mut done = 0;
    let mut loss = Loss::default();
    let pack = |task: &mut Task| {
        let loss = task.plan.pack_panels(task.first_row, task.panels)?;
        task.loss = loss.times(task.plan.form.factor);
        Ok(())
    };
    threads.each_in_turns(&mut tasks, pack, |finished| {
        for task in finished {
            done += task.panels.len();
            loss += task.loss;
        }
        progress(done)
    })?;
    Ok(loss)
}

impl MatrixPlan<'_> {
    /// The layout that keeps the source's own codes and scales.
    fn source_layout(&self) -> Layout {
        self.source.stored.storage.layout(&self.part)
    }

    fn n_tiles_per_packing_task(&self) -> usize {
        let is_column_major = self.source.stored.views[0].is_column_major();
        let bytes = if is_column_major {
            COLUMN_MAJOR_TASK_BYTES
        } else {
            TASK_BYTES
        };
        bytes.div_ceil(self.source_layout().n_tile_bytes())
    }

    /// Fills whole panels, from `first_row` on.
    fn pack_panels(&self, first_row: usize, panels: &mut [u8]) -> Result<Loss> {
        let isa = self.form.isa();
        let layout = &self.form.layout;
        let stored = &self.source.stored;
        let Aligned(run) = &mut Aligned([[0.0; LANES]; I16_RUN]);
        let mut loss = Loss::default();
        if self.is_quantized() {
            loss = self.quantize_panels(first_row, panels, run)?;
        } else {
            stored
                .storage
                .pack(isa, &stored.views, &self.part, first_row, panels)?;
        }
        let blocks_end = layout.block_at(layout.blocks() - 1).end;
        for (index, panel) in panels.chunks_exact_mut(layout.panel_bytes).enumerate() {
            panel[blocks_end..].fill(0);
            let peaks = row_scales::write(isa, self.table(), layout, panel, run);
            self.require_finite(self.table(), &peaks, first_row + index * LANES)?;
        }
        Ok(loss)
    }

    /// Packs the rows in their own format, and quantizes what that decodes to.
    fn quantize_panels(
        &self,
        first_row: usize,
        panels: &mut [u8],
        run: &mut [[f32; LANES]],
    ) -> Result<Loss> {
        let quantizer = self.quantize.expect("a plan that quantizes").quantizer;
        let isa = self.form.isa();
        let layout = &self.form.layout;
        let CheckedSource { table, stored, .. } = &*self.source;
        let staged_layout = self.source_layout();
        let mut staged = vec![0; panels.len() / layout.panel_bytes * staged_layout.panel_bytes];
        stored
            .storage
            .pack(isa, &stored.views, &self.part, first_row, &mut staged)?;

        let mut loss = Loss::default();
        let staged = staged.chunks_exact(staged_layout.panel_bytes);
        for (index, (from, to)) in staged
            .zip(panels.chunks_exact_mut(layout.panel_bytes))
            .enumerate()
        {
            for k_tile in (0..layout.k_tiles).step_by(I16_RUN / K_TILE) {
                let run = &mut run[..I16_RUN.min(layout.columns() - k_tile * K_TILE)];
                let peaks = (table.expand)(isa, &staged_layout, from, k_tile, run);
                self.require_finite(table, &peaks, first_row + index * LANES)?;
                loss += quantizer.write(isa, run, layout, k_tile, to);
            }
        }
        Ok(loss)
    }

    /// Refuses the panel from `first_row` on if it holds NaN or infinity.
    fn require_finite(&self, table: &KernelTable, peaks: &Peaks, first_row: usize) -> Result<()> {
        let is_finite =
            |lane: usize| peaks.value[lane] <= table.largest_value && peaks.scale[lane].is_finite();
        let Some(lane) = (0..LANES).find(|&lane| !is_finite(lane)) else {
            return Ok(());
        };
        let row = self.part.rows.get(first_row + lane).unwrap_or(0);
        let found = format!("NaN or infinity in output {row}");
        Err(Error::mismatch(
            self.source.weight().name(),
            "finite weights",
            found,
        ))
    }

    /// The packed bytes, in a buffer that held `fill` before. No byte may depend on that.
    #[cfg(any(test, feature = "selftest"))]
    pub fn packed_bytes(&self, threads: &Threads, fill: u8) -> Result<crate::sys::Buffer> {
        let mut buffer = crate::sys::Buffer::new(self.bytes())?;
        buffer.fill(fill);
        check_sources(threads, &[self.source()])?;
        pack_all(threads, &[self], &mut buffer, &|_| Ok(()))?;
        Ok(buffer)
    }

    /// Fills `out`, `[outputs, inputs]`, with the weights as f32, for layers that run elsewhere.
    fn dequantize(&self, out: &mut [f32]) -> Result<()> {
        let count = self.form.outputs * self.form.inputs;
        if out.len() != count {
            return Err(Error::mismatch(
                "weights",
                format_args!("{count} values"),
                out.len(),
            ));
        }
        self.source
            .stored
            .storage
            .check(&self.source.stored.views)?;
        with_default_float_mode(|| self.expand_rows(out))
    }

    fn expand_rows(&self, out: &mut [f32]) -> Result<()> {
        let layout = &self.form.layout;
        let inputs = self.form.inputs;
        let rows_at_once = self.n_tiles_per_packing_task() * N_TILE;
        let mut expanded = ExpandedPanel::new(&self.form);
        for (index, out) in out.chunks_mut(rows_at_once * inputs).enumerate() {
            let mut panels = vec![0; (out.len() / inputs).div_ceil(LANES) * layout.panel_bytes];
            self.pack_panels(index * rows_at_once, &mut panels)?;
            for (panel, out) in panels
                .chunks(layout.panel_bytes)
                .zip(out.chunks_mut(LANES * inputs))
            {
                expanded.expand(panel);
                for (lane, row) in out.chunks_mut(inputs).enumerate() {
                    expanded.read_row(lane, row);
                }
            }
        }
        Ok(())
    }
}

/// Fills `out` with the weights of a projection of `shape` (outputs, inputs) as f32, for a layer that the host
/// runs itself.
pub fn dequantize(
    backend: &dyn Backend,
    weight: &Projection,
    shape: [usize; 2],
    out: &mut [f32],
) -> Result<()> {
    let kernels = KernelChoice::new(Isa::Auto, Precision::Accurate)?;
    MatrixPlan::new(backend, weight, shape, &kernels)?.dequantize(out)
}
