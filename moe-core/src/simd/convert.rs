//! Conversions between f32 and the other types of hidden states.

use super::{Isa, LANES, Simd, dispatch};
use crate::base::{Dtype, FloatSlice};
use half::slice::HalfFloatSliceExt;

/// Converts `from` to f32, and fills the rest of `to`, a whole number of vectors, with zeros.
#[inline(always)]
pub fn widen<S: Simd>(s: S, from: FloatSlice, to: &mut [f32]) {
    if from.dtype == Dtype::F32 {
        let (head, tail) = bytemuck::cast_slice_mut(to).split_at_mut(from.bytes.len());
        head.copy_from_slice(from.bytes);
        return tail.fill(0);
    }
    let (whole, rest) = from.bytes.as_chunks();
    let mut last = [0; 2 * LANES];
    last[..rest.len()].copy_from_slice(rest);
    for (index, to) in to.as_chunks_mut().0.iter_mut().enumerate() {
        let narrow = match whole.get(index) {
            Some(narrow) => narrow,
            None if index == whole.len() => &last,
            None => &[0; 2 * LANES],
        };
        let wide = match from.dtype {
            Dtype::BF16 => s.widen_bf16(narrow),
            _ => s.widen_f16(narrow),
        };
        *to = s.to_floats(wide);
    }
}

/// Runs [`widen`] on the vectors of `isa`.
pub fn to_f32(isa: Isa, from: FloatSlice, to: &mut [f32]) {
    dispatch!(isa, |s| { widen(s, from, to) })
}

/// Converts whole vectors of f32 to `dtype`, as far as `to` has space.
pub fn narrow(isa: Isa, from: &[f32], dtype: Dtype, to: &mut [u8]) {
    let count = to.len() / dtype.size();
    match dtype {
        Dtype::BF16 => to_bf16(isa, from, to),
        Dtype::F16 => {
            let to: &mut [half::f16] = bytemuck::cast_slice_mut(to);
            to.convert_from_f32_slice(&from[..count]);
        }
        _ => to.copy_from_slice(bytemuck::cast_slice(&from[..count])),
    }
}

fn to_bf16(isa: Isa, from: &[f32], to: &mut [u8]) {
    dispatch!(isa, |s| {
        let vectors = from.as_chunks().0;
        for (from, to) in vectors.iter().zip(to.chunks_mut(2 * LANES)) {
            let value = s.load(from);
            // Rounding could carry a NaN's payload into its sign, so any NaN becomes the usual one.
            let infinity = s.splat(f32::INFINITY);
            let nan = s.splat(f32::NAN);
            let rounded = s.select_greater_i32(s.abs(value), infinity, nan, s.round_bf16(value));
            let narrow = s.narrow_u16(s.shr(rounded, 16));
            match to.first_chunk_mut() {
                Some(whole) => *whole = narrow,
                None => to.copy_from_slice(&narrow[..to.len()]),
            }
        }
    })
}
