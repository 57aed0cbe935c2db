//! Copies a source's codes, scales and zero points into panels. One routine serves every format.

use super::cut::Cut;
use super::grid::Window;
use super::layout::{Layout, STEP, Scale};
use super::source::{Source, Zeros};
use crate::simd::LANES;
use crate::{Dtype, Error, Result};
use std::ops::Range;

/// The source bytes of some rows of a cut.
pub(super) struct Panels<'a> {
    pub layout: Layout,
    source: &'a Source<'a>,
    codes: Window<'a>,
    scales: Option<Window<'a>>,
    zeros: Option<Window<'a>>,
    /// Steps whose words can be copied whole.
    whole_steps: usize,
}

impl<'a> Panels<'a> {
    pub fn open(cut: &'a Cut, rows: Range<usize>) -> Result<Self> {
        let (layout, source) = (cut.source_layout(), &*cut.source);
        let rows = || rows.clone().map(|row| cut.rows.get(row));
        let first_group = cut.columns.range.start / source.group;
        let groups = || (first_group..first_group + layout.groups()).map(Some);
        let blocks = || rows().map(|row| row.map(|row| row / source.block_rows));
        let whole = source.codes.has_words() && cut.columns.order.is_none();
        Ok(Self {
            layout,
            source,
            codes: source.codes.window(rows(), (0..layout.columns()).map(|column| cut.columns.get(column)))?,
            scales: source.scales.as_ref().map(|scales| scales.window(blocks(), groups())).transpose()?,
            zeros: if let Some(Zeros::Stored(zeros, _)) = &source.zeros {
                Some(zeros.window(rows(), groups())?)
            } else {
                None
            },
            whole_steps: if whole { cut.columns.range.len() / STEP } else { 0 },
        })
    }

    /// Writes all but the gains of the panel with this index.
    pub fn write(&self, index: usize, panel: &mut [u8]) -> Result<()> {
        let (layout, row) = (&self.layout, index * LANES);
        for group in 0..layout.groups() {
            let (scales, zeros) = panel[layout.header_at(group)..][..layout.header].split_at_mut(layout.scale.bytes());
            self.write_scales(row, group, scales)?;
            self.write_zeros(row, group, zeros)?;
            for step in group * layout.group_steps..layout.steps.min((group + 1) * layout.group_steps) {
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
        let (codes, per, mut lines) = (&self.codes, 32 / BITS, [[0u32; LANES]; BITS]);
        let columns = &codes.columns[step * STEP..][..STEP];
        for lane in 0..LANES {
            let Some(start) = codes.rows[row + lane] else { continue };
            for line in 0..BITS {
                lines[line][lane] = if step < self.whole_steps {
                    let at = (start + columns[line * per].unwrap_or(0)) / 8;
                    bytemuck::pod_read_unaligned(&codes.bytes[at..at + 4])
                } else {
                    let code = |k| codes.get(row + lane, step * STEP + line * per + k).unwrap_or(0) as u32;
                    (0..per).fold(0, |word, k| word | code(k) << (k * BITS))
                };
            }
        }
        for word in lines.as_flattened_mut() {
            *word ^= self.source.flip;
            if BITS == 4 {
                *word = spread_nibbles(*word & 0xffff) | spread_nibbles(*word >> 16) << 4;
            }
        }
        to[..size_of_val(&lines)].copy_from_slice(bytemuck::cast_slice(lines.as_flattened()));
    }

    fn write_scales(&self, row: usize, group: usize, to: &mut [u8]) -> Result<()> {
        let (Some(window), Some(grid)) = (&self.scales, &self.source.scales) else { return Ok(()) };
        let dtype = Some(grid.tensor.dtype()).filter(|&dtype| dtype != Dtype::U8).unwrap_or(Dtype::F8E8M0);
        // A panel that shares one scale takes it from any row that is not padding.
        let shared = (0..LANES).find(|lane| window.rows[row + lane].is_some()).unwrap_or(0);
        for lane in if self.layout.scale == Scale::Shared { shared..shared + 1 } else { 0..LANES } {
            let bits = window.get(row + lane, group).unwrap_or(if dtype == Dtype::F8E8M0 { 127 } else { 0 });
            let value = dtype.value(bits) as f32;
            if !value.is_finite() {
                return Err(Error::mismatch(grid.tensor.name(), "finite scales", format_args!("{value} ({bits:#x})")));
            }
            match self.layout.scale {
                Scale::Bf16 | Scale::F16 => to[2 * lane..][..2].copy_from_slice(&(bits as u16).to_le_bytes()),
                Scale::E8m0 => to[lane] = bits as u8,
                Scale::F32 => to[4 * lane..][..4].copy_from_slice(&value.to_le_bytes()),
                Scale::Shared | Scale::None => to.copy_from_slice(&value.to_le_bytes()),
            }
        }
        Ok(())
    }

    fn write_zeros(&self, row: usize, group: usize, to: &mut [u8]) -> Result<()> {
        match (&self.source.zeros, &self.zeros) {
            (Some(Zeros::Stored(grid, constant)), Some(window)) => {
                for (lane, to) in to.iter_mut().enumerate() {
                    *to = window.get(row + lane, group).map_or(0, |zero| (zero as u8).wrapping_add(*constant));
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

/// Moves four nibbles to the low ends of four bytes.
#[inline(always)]
fn spread_nibbles(half: u32) -> u32 {
    let bytes = (half | half << 8) & 0x00ff_00ff;
    (bytes | bytes << 4) & 0x0f0f_0f0f
}
