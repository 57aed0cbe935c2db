//! Copies codes, scales and zero points out of panels, to where their checkpoint had them.

use super::ScaleKind;
use super::storage::{GroupedStorage, ZeroPoints, steps_at};
use crate::base::{Dtype, Error, Result};
use crate::format::{MatrixPart, STEP, Storage};
use crate::simd::LANES;
use crate::tensor::CodeWriter;
use half::{bf16, f16};
use std::ops::Range;

/// The rows of a part, padding included.
fn rows_in(storage: &GroupedStorage, part: &MatrixPart, panels: &[u8]) -> Range<usize> {
    0..panels.len() / storage.layout(part).panel_bytes * LANES
}

pub(super) fn codes(
    storage: &GroupedStorage,
    part: &MatrixPart,
    panels: &[u8],
    to: &mut CodeWriter,
) {
    let layout = storage.layout(part);
    let rows = part.rows.map(rows_in(storage, part, panels));
    let mut window = to.window(rows, part.columns.map(0..layout.columns()));
    let is_direct = window.has_words && part.columns.order.is_none();
    let direct_steps = if is_direct {
        part.columns.range.len() / STEP
    } else {
        0
    };
    let bits = storage.bits;
    let per_word = 32 / bits;
    for (index, panel) in panels.chunks_exact(layout.panel_bytes).enumerate() {
        for (step, offset) in steps_at(layout).enumerate() {
            let words = panel[offset..][..layout.step_bytes].as_chunks().0;
            for (at, &word) in words.iter().enumerate() {
                let row = index * LANES + at % LANES;
                let column = step * STEP + at / LANES * per_word;
                let mut word = u32::from_le_bytes(word);
                if bits == 4 {
                    word = join_nibbles(word) | join_nibbles(word >> 4) << 16;
                }
                word ^= storage.flip;
                if step < direct_steps {
                    window.set_word(row, column, word);
                } else {
                    for k in 0..per_word {
                        window.set(row, column + k, word >> (k * bits));
                    }
                }
            }
        }
    }
}

/// The low nibbles of four bytes, side by side.
#[inline(always)]
fn join_nibbles(bytes: u32) -> u32 {
    let nibbles = bytes & 0x0f0f_0f0f;
    let pairs = (nibbles | nibbles >> 4) & 0x00ff_00ff;
    (pairs | pairs >> 8) & 0xffff
}

pub(super) fn scales(
    storage: &GroupedStorage,
    part: &MatrixPart,
    panels: &[u8],
    to: &mut CodeWriter,
) -> Result<()> {
    let Some(dtype) = storage.scale_dtype.filter(|&dtype| dtype != Dtype::F64) else {
        return Err(Error::unsupported(
            "F64 scales were rounded to F32, and cannot be unpacked",
        ));
    };
    let kind = storage.scale_kind(part);
    let headers = storage.headers(part);
    let rows = storage.scale_rows(part, rows_in(storage, part, panels));
    let mut window = to.window(rows, storage.groups(part));
    let panel_bytes = storage.layout(part).panel_bytes;
    for (index, panel) in panels.chunks_exact(panel_bytes).enumerate() {
        for (group, header) in headers.iter().enumerate() {
            let scales = &panel[header.scales.clone()];
            for lane in 0..LANES {
                let bits = match kind {
                    ScaleKind::PerPanel => stored_bits(dtype, bytemuck::pod_read_unaligned(scales)),
                    ScaleKind::F32 => u32::from_le_bytes(scales.as_chunks().0[lane]),
                    ScaleKind::E8m0 | ScaleKind::E4m3 => scales[lane].into(),
                    _ => u16::from_le_bytes(scales.as_chunks().0[lane]).into(),
                };
                window.set(index * LANES + lane, group, bits);
            }
        }
    }
    Ok(())
}

/// The bits that were widened to `scale`.
fn stored_bits(dtype: Dtype, scale: f32) -> u32 {
    match dtype {
        Dtype::BF16 => bf16::from_f32(scale).to_bits().into(),
        Dtype::F16 => f16::from_f32(scale).to_bits().into(),
        // The exponent field, which is 0 for the subnormal 2^-127 too.
        Dtype::F8E8M0 => scale.to_bits() >> 23,
        _ => scale.to_bits(),
    }
}

pub(super) fn zero_points(
    storage: &GroupedStorage,
    part: &MatrixPart,
    panels: &[u8],
    to: &mut CodeWriter,
) {
    match storage.zero_points {
        ZeroPoints::Stored { added } => write_zero_points(storage, part, panels, added, to),
        // Rows of other parts share the elements, so the whole tensor is brought to true zero
        // points, and back.
        ZeroPoints::Carrying { .. } => {
            // A 1 in the place of each value, as in 0x1111.
            let ones = u64::MAX / ((1 << storage.bits) - 1);
            to.add_to_elements(ones);
            write_zero_points(storage, part, panels, 0, to);
            to.add_to_elements(ones.wrapping_neg());
        }
        ZeroPoints::None | ZeroPoints::Fixed(_) => {}
    }
}

fn write_zero_points(
    storage: &GroupedStorage,
    part: &MatrixPart,
    panels: &[u8],
    added: u8,
    to: &mut CodeWriter,
) {
    let headers = storage.headers(part);
    let rows = part.rows.map(rows_in(storage, part, panels));
    let mut window = to.window(rows, storage.groups(part));
    let panel_bytes = storage.layout(part).panel_bytes;
    for (index, panel) in panels.chunks_exact(panel_bytes).enumerate() {
        for (group, header) in headers.iter().enumerate() {
            for (lane, zero) in panel[header.zero_points.clone()].iter().enumerate() {
                window.set(index * LANES + lane, group, zero.wrapping_sub(added).into());
            }
        }
    }
}
