//! Copies a source's codes, scales and zero points into panels. One routine serves every format.

use super::codes::Codes;
use super::cut::Cut;
use super::grid::Window;
use super::layout::{Layout, STEP, Scale};
use super::source::{Source, Zeros};
use crate::simd::LANES;
use crate::{Dtype, Error, Isa, Result};
use std::ops::Range;

/// The source bytes of some rows of a cut.
pub(super) struct Panels<'a> {
    pub layout: Layout,
    source: &'a Source<'a>,
    codes: Codes<'a>,
    scales: Option<Window<'a>>,
    zeros: Option<Window<'a>>,
}

impl<'a> Panels<'a> {
    pub fn open(isa: Isa, cut: &'a Cut, rows: Range<usize>) -> Result<Self> {
        let (layout, source) = (cut.source_layout(), &*cut.source);
        let rows = || rows.clone().map(|row| cut.rows.get(row));
        let first_group = cut.columns.range.start / source.group;
        let groups = || (first_group..first_group + layout.groups()).map(Some);
        let blocks = || rows().map(|row| row.map(|row| row / source.block_rows));
        let whole = source.codes.has_words() && cut.columns.order.is_none();
        let codes = source.codes.window(
            rows(),
            (0..layout.columns()).map(|column| cut.columns.get(column)),
        )?;
        Ok(Self {
            layout,
            source,
            codes: Codes::new(
                isa,
                codes,
                if whole {
                    cut.columns.range.len() / STEP
                } else {
                    0
                },
            ),
            scales: source
                .scales
                .as_ref()
                .map(|scales| scales.window(blocks(), groups()))
                .transpose()?,
            zeros: if let Some(Zeros::Stored(zeros, _)) = &source.zeros {
                Some(zeros.window(rows(), groups())?)
            } else {
                None
            },
        })
    }

    /// Writes all but the gains of the panel with this index.
    pub fn write(&self, index: usize, panel: &mut [u8]) -> Result<()> {
        let (layout, row) = (&self.layout, index * LANES);
        for group in 0..layout.groups() {
            let (scales, zeros) = panel[layout.header_at(group)..][..layout.header]
                .split_at_mut(layout.scale.bytes());
            self.write_scales(row, group, scales);
            self.write_zeros(row, group, zeros)?;
            for step in
                group * layout.group_steps..layout.steps.min((group + 1) * layout.group_steps)
            {
                let to = &mut panel[layout.codes_at(group, step)..];
                match layout.bits {
                    4 => self.write_codes::<4>(row, step, to),
                    8 => self.write_codes::<8>(row, step, to),
                    16 => self.write_codes::<16>(row, step, to),
                    _ => self.write_codes::<32>(row, step, to),
                }
            }
        }
        Ok(())
    }

    fn write_codes<const BITS: usize>(&self, row: usize, step: usize, to: &mut [u8]) {
        let mut lines = self.codes.lines::<BITS>(row, step);
        for word in lines.as_flattened_mut() {
            *word ^= self.source.flip;
            if BITS == 4 {
                *word = spread_nibbles(*word & 0xffff) | spread_nibbles(*word >> 16) << 4;
            }
        }
        to[..size_of_val(&lines)].copy_from_slice(bytemuck::cast_slice(lines.as_flattened()));
    }

    fn write_scales(&self, row: usize, group: usize, to: &mut [u8]) {
        let (Some(window), Some(dtype)) = (&self.scales, self.source.scale_dtype()) else {
            return;
        };
        let padding = if dtype == Dtype::F8E8M0 { 127 } else { 0 };
        let bits = |lane: usize| window.get(row + lane, group).unwrap_or(padding);
        let float = |lane: usize| (dtype.value(bits(lane)) as f32).to_le_bytes();
        match self.layout.scale {
            Scale::Bf16 | Scale::F16 => fill(to, |lane| (bits(lane) as u16).to_le_bytes()),
            Scale::E8m0 => fill(to, |lane| [bits(lane) as u8]),
            Scale::F32 => fill(to, float),
            // Any row that is not padding has the panel's one scale.
            Scale::Shared => fill(to, |_| {
                float(
                    (0..LANES)
                        .find(|lane| window.rows[row + lane].is_some())
                        .unwrap_or(0),
                )
            }),
            Scale::None => {}
        }
    }

    fn write_zeros(&self, row: usize, group: usize, to: &mut [u8]) -> Result<()> {
        match (&self.source.zeros, &self.zeros) {
            (Some(Zeros::Stored(grid, constant)), Some(window)) => {
                for (lane, to) in to.iter_mut().enumerate() {
                    *to = window
                        .get(row + lane, group)
                        .map_or(0, |zero| (zero as u8).wrapping_add(*constant));
                    if usize::from(*to) > 1 << self.layout.bits {
                        let found = to.wrapping_sub(*constant) as i8;
                        return Err(Error::mismatch(
                            grid.tensor.name(),
                            "zero points within the range of the codes",
                            found,
                        ));
                    }
                }
            }
            (Some(Zeros::Fixed(zero)), _) => to.fill(*zero),
            _ => {}
        }
        Ok(())
    }
}

#[inline(always)]
fn fill<const SIZE: usize>(to: &mut [u8], value: impl Fn(usize) -> [u8; SIZE]) {
    to.as_chunks_mut()
        .0
        .iter_mut()
        .enumerate()
        .for_each(|(lane, to)| *to = value(lane));
}

/// Moves four nibbles to the low ends of four bytes.
#[inline(always)]
fn spread_nibbles(half: u32) -> u32 {
    let bytes = (half | half << 8) & 0x00ff_00ff;
    (bytes | bytes << 4) & 0x0f0f_0f0f
}
