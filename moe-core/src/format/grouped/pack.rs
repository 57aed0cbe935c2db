//! Copies a grouped matrix's codes, scales and zero points into panels.
//!
//! Each function fills its share of `panels`, which hold the part's `rows`.

use super::ScaleKind;
use super::gather::Words;
use super::storage::{GroupedStorage, ZeroPoints, k_tiles_at};
use crate::base::{Dtype, Error, Result};
use crate::format::{K_TILE, Layout, MatrixPart, Storage};
use crate::simd::{Isa, LANES};
use crate::tensor::CodeView;
use std::ops::Range;

/// Codes are gathered for about this many bytes of panels at a time, so that they stay in cache.
const GATHERED_BYTES: usize = 1 << 20;

pub(super) fn codes(
    storage: &GroupedStorage,
    isa: Isa,
    view: &CodeView,
    part: &MatrixPart,
    rows: Range<usize>,
    panels: &mut [u8],
) -> Result<()> {
    let layout = storage.layout(part);
    let window = view.window(part.rows.map(rows), part.columns.map(0..layout.columns()))?;
    let is_direct = window.has_words && part.columns.order.is_none();
    let direct_k_tiles = if is_direct {
        part.columns.range.len() / K_TILE
    } else {
        0
    };
    let clears_padding = storage.clears_padding(part);
    let at_once = GATHERED_BYTES.div_ceil(layout.panel_bytes);
    for (batch, panels) in panels.chunks_mut(at_once * layout.panel_bytes).enumerate() {
        let count = panels.len() / layout.panel_bytes * LANES;
        let rows = &window.rows[batch * at_once * LANES..][..count];
        let words = Words::new(isa, &window, rows, direct_k_tiles);
        for (index, panel) in panels.chunks_exact_mut(layout.panel_bytes).enumerate() {
            let row = index * LANES;
            let is_cleared = |lane: usize| clears_padding && rows[row + lane].is_none();
            let flips = std::array::from_fn(|lane| if is_cleared(lane) { 0 } else { storage.flip });
            match storage.bits {
                4 => panel_codes::<4>(layout, &words, row, flips, panel),
                8 => panel_codes::<8>(layout, &words, row, flips, panel),
                16 => panel_codes::<16>(layout, &words, row, flips, panel),
                _ => panel_codes::<32>(layout, &words, row, flips, panel),
            }
        }
    }
    Ok(())
}

fn panel_codes<const BITS: usize>(
    layout: Layout,
    words: &Words,
    row: usize,
    flips: [u32; LANES],
    panel: &mut [u8],
) {
    for (k_tile, offset) in k_tiles_at(layout).enumerate() {
        let mut lines = words.lines::<BITS>(row, k_tile);
        for line in &mut lines {
            for (word, flip) in line.iter_mut().zip(flips) {
                *word ^= flip;
                if BITS == 4 {
                    // The first four codes go to the low nibbles, and the others to the high ones.
                    *word = spread_nibbles(*word & 0xffff) | spread_nibbles(*word >> 16) << 4;
                }
            }
        }
        let bytes = bytemuck::cast_slice(lines.as_flattened());
        panel[offset..][..bytes.len()].copy_from_slice(bytes);
    }
}

/// Moves four nibbles to the low ends of four bytes.
#[inline(always)]
fn spread_nibbles(nibbles: u32) -> u32 {
    let pairs = (nibbles | nibbles << 8) & 0x00ff_00ff;
    (pairs | pairs << 4) & 0x0f0f_0f0f
}

pub(super) fn scales(
    storage: &GroupedStorage,
    view: &CodeView,
    part: &MatrixPart,
    rows: Range<usize>,
    panels: &mut [u8],
) -> Result<()> {
    let Some(dtype) = storage.scale_dtype else {
        return Ok(());
    };
    let window = view.window(storage.scale_rows(part, rows), storage.groups(part))?;
    let kind = storage.scale_kind(part);
    let headers = storage.headers(part);
    // A power of two cannot be zero, so padding gets 1, and codes of zero.
    let padding = if dtype == Dtype::F8E8M0 { 127 } else { 0 };
    let panel_bytes = storage.layout(part).panel_bytes;
    for (index, panel) in panels.chunks_exact_mut(panel_bytes).enumerate() {
        let row = index * LANES;
        // Where a panel has one scale, any row that is not padding gives it.
        let real_lane = (0..LANES).find(|lane| window.rows[row + lane].is_some());
        for (group, header) in headers.iter().enumerate() {
            let bits = |lane: usize| window.get(row + lane, group).unwrap_or(padding);
            let float = |lane: usize| (dtype.value(bits(lane)) as f32).to_le_bytes();
            let to = &mut panel[header.scales.clone()];
            match kind {
                ScaleKind::Bf16 | ScaleKind::F16 => {
                    fill(to, |lane| (bits(lane) as u16).to_le_bytes())
                }
                ScaleKind::E8m0 | ScaleKind::E4m3 => fill(to, |lane| [bits(lane) as u8]),
                ScaleKind::F32 => fill(to, float),
                ScaleKind::PerPanel => to.copy_from_slice(&float(real_lane.unwrap_or(0))),
                ScaleKind::None => {}
            }
        }
    }
    Ok(())
}

#[inline(always)]
fn fill<const SIZE: usize>(to: &mut [u8], value: impl Fn(usize) -> [u8; SIZE]) {
    for (lane, to) in to.as_chunks_mut().0.iter_mut().enumerate() {
        *to = value(lane);
    }
}

pub(super) fn zero_points(
    storage: &GroupedStorage,
    view: Option<&CodeView>,
    part: &MatrixPart,
    rows: Range<usize>,
    panels: &mut [u8],
) -> Result<()> {
    let headers = storage.headers(part);
    let panels = panels.chunks_exact_mut(storage.layout(part).panel_bytes);
    match (storage.zero_points, view) {
        (ZeroPoints::Stored { added }, Some(view)) => {
            let window = view.window(part.rows.map(rows), storage.groups(part))?;
            for (index, panel) in panels.enumerate() {
                for (group, header) in headers.iter().enumerate() {
                    for (lane, to) in panel[header.zero_points.clone()].iter_mut().enumerate() {
                        let stored = window.get(index * LANES + lane, group);
                        *to = stored.map_or(0, |zero| (zero as u8).wrapping_add(added));
                        if usize::from(*to) > 1 << storage.bits {
                            let expected = "zero points within the range of the codes";
                            let found = to.wrapping_sub(added) as i8;
                            return Err(Error::mismatch(view.tensor().name(), expected, found));
                        }
                    }
                }
            }
        }
        (ZeroPoints::Carrying { element_bytes }, Some(view)) => {
            // Each row comes with all those that share its element.
            let per_element = 8 * element_bytes / storage.bits;
            let rows: Vec<_> = part.rows.map(rows).collect();
            let with_neighbours = rows.iter().flat_map(|&row| {
                let first = row.map(|row| row - row % per_element);
                (0..per_element).map(move |slot| Some(first? + slot))
            });
            let window = view.window(with_neighbours, storage.groups(part))?;
            let zero_point = |index: usize, group: usize| {
                let mut sum = 0;
                for slot in 0..=rows[index]? % per_element {
                    let carry = sum >> storage.bits;
                    sum = window.get(index * per_element + slot, group)? + 1 + carry;
                }
                Some((sum % (1 << storage.bits)) as u8)
            };
            for (index, panel) in panels.enumerate() {
                for (group, header) in headers.iter().enumerate() {
                    for (lane, to) in panel[header.zero_points.clone()].iter_mut().enumerate() {
                        *to = zero_point(index * LANES + lane, group).unwrap_or(0);
                    }
                }
            }
        }
        (ZeroPoints::Fixed(zero), _) => {
            for panel in panels {
                for header in &headers {
                    panel[header.zero_points.clone()].fill(zero);
                }
            }
        }
        _ => {}
    }
    Ok(())
}
