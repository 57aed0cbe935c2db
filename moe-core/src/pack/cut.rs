//! One packed matrix: the rows and columns of a source that belong to one part.

use super::layout::{Layout, STEP, STRIP, Scale};
use super::panels::Panels;
use super::quantize::{Loss, Quantizer};
use super::source::{PADDING, Source, Zeros};
use super::survey::survey;
use crate::kernel::encode::WORD_RUN;
use crate::kernel::table::Codec;
use crate::simd::LANES;
use crate::{Dtype, Error, Isa, Result};
use std::{ops::Range, sync::Arc};
use xxhash_rust::xxh3::Xxh3Default;

/// Maps packed rows or columns to those of a source: through `range`, then `order`, then `first + step · _`.
#[derive(Clone)]
pub(crate) struct Pick {
    pub range: Range<usize>,
    pub order: Option<Arc<[u32]>>,
    pub first: usize,
    pub step: usize,
}

impl Pick {
    pub fn new(range: Range<usize>, order: Option<Arc<[u32]>>) -> Self {
        Self {
            range,
            order,
            first: 0,
            step: 1,
        }
    }

    /// `None` is padding.
    pub fn get(&self, index: usize) -> Option<usize> {
        let at = Some(self.range.start + index).filter(|at| *at < self.range.end)?;
        let at = match &self.order {
            Some(order) => Some(order[at]).filter(|&at| at != PADDING)? as usize,
            None => at,
        };
        Some(self.first + self.step * at)
    }
}

pub(crate) struct Cut<'a> {
    pub source: Arc<Source<'a>>,
    pub rows: Pick,
    pub columns: Pick,
    pub quantizer: Option<Quantizer>,
}

impl Cut<'_> {
    /// The layout that keeps the source's own codes and scales.
    pub(super) fn source_layout(&self) -> Layout {
        let (source, rows) = (&self.source, &self.rows);
        let aligned = source.block_rows.is_multiple_of(LANES) && rows.first.is_multiple_of(LANES);
        let one_scale = source.block_rows >= source.codes.shape[0]
            || (aligned && rows.step == 1 && rows.order.is_none());
        let scale = match source.scale_dtype() {
            None => Scale::None,
            Some(_) if one_scale && source.block_rows > 1 => Scale::Shared,
            Some(Dtype::BF16) => Scale::Bf16,
            Some(Dtype::F16) => Scale::F16,
            Some(Dtype::F8E8M0) => Scale::E8m0,
            Some(_) => Scale::F32,
        };
        Layout::new(
            source.codec.bits,
            scale,
            source.codec.zeros,
            self.columns.range.len(),
            source.group,
        )
    }

    pub fn layout(&self) -> Layout {
        self.quantizer.map_or_else(
            || self.source_layout(),
            |quantizer| quantizer.layout(self.columns.range.len()),
        )
    }

    pub fn codec(&self) -> &'static Codec {
        self.quantizer
            .map_or(self.source.codec, |quantizer| quantizer.codec)
    }

    pub fn bytes(&self) -> usize {
        self.rows.range.len().div_ceil(STRIP) * self.layout().strip_bytes()
    }

    /// Fills `out` with whole strips, from strip `first` on.
    pub fn pack(&self, isa: Isa, first: usize, out: &mut [u8]) -> Result<Loss> {
        let (layout, source) = (self.layout(), &self.source);
        let panels = Panels::open(
            isa,
            self,
            first * STRIP..first * STRIP + out.len() / layout.panel_bytes * LANES,
        )?;
        let mut staged = vec![
            0;
            if self.quantizer.is_some() {
                panels.layout.panel_bytes
            } else {
                0
            }
        ];
        let mut run = vec![[0.0; LANES]; WORD_RUN.min(layout.columns())];
        let mut loss = Loss::default();
        let refuse = |codec: &Codec, peak: &[f32; LANES], panel: usize| {
            let Some(lane) = peak
                .iter()
                .position(|peak| peak.to_bits() > codec.largest.to_bits())
            else {
                return Ok(());
            };
            let row = self
                .rows
                .get(first * STRIP + panel * LANES + lane)
                .unwrap_or(0);
            Err(Error::mismatch(
                source.codes.tensor.name(),
                "finite weights",
                format_args!("NaN or infinity in output {row}"),
            ))
        };
        for (index, panel) in out.chunks_exact_mut(layout.panel_bytes).enumerate() {
            if let Some(quantizer) = self.quantizer {
                panels.write(index, &mut staged)?;
                for step in (0..layout.steps).step_by(WORD_RUN / STEP) {
                    let run = &mut run[..WORD_RUN.min(layout.columns() - step * STEP)];
                    refuse(
                        source.codec,
                        &(source.codec.expand)(isa, &panels.layout, &staged, step, run).code,
                        index,
                    )?;
                    loss += quantizer.write(isa, run, &layout, step, panel);
                }
            } else {
                panels.write(index, panel)?;
            }
            refuse(
                self.codec(),
                &survey(isa, self.codec(), &layout, panel, &mut run),
                index,
            )?;
        }
        Ok(loss)
    }

    /// Hashes everything but the source's bytes that decides what [`Self::pack`] writes. Cache files keep the result.
    pub fn describe(&self, hasher: &mut Xxh3Default) {
        let (source, layout) = (&self.source, self.layout());
        let zeros = source.zeros.as_ref().map_or(
            0,
            |(Zeros::Stored(_, constant) | Zeros::Fixed(constant))| *constant,
        );
        let mut numbers = vec![
            layout.scale as usize,
            layout.steps,
            layout.group_steps,
            layout.panel_bytes,
        ];
        numbers.extend([
            source.flip as usize,
            source.block_rows,
            source.group,
            zeros.into(),
        ]);
        for pick in [&self.rows, &self.columns] {
            numbers.extend([pick.range.start, pick.range.end, pick.first, pick.step]);
            numbers.extend(
                pick.order
                    .iter()
                    .flat_map(|order| order.iter().map(|&at| at as usize)),
            );
        }
        let mut names = format!("{} {}", source.codec.name(), self.codec().name());
        for grid in source.grids() {
            numbers.extend(grid.description());
            names += &format!(" {}", grid.tensor.dtype());
        }
        hasher.update(names.as_bytes());
        numbers
            .iter()
            .for_each(|&number| hasher.update(&(number as u64).to_le_bytes()));
    }
}
