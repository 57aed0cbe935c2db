//! Reading a tensor's elements one by one.

use super::Tensor;
use crate::base::{Error, Result};
use crate::sys::{reserve, with_default_float_mode};
use std::borrow::Cow;

/// A tensor in a file is read in pieces of about this size, which bounds the memory that it takes.
const PIECE_BYTES: usize = 1 << 20;

/// For backends and loaders.
#[doc(hidden)]
impl Tensor<'_> {
    /// Calls `visit` with the bits of each element, in row-major order.
    pub fn each(&self, mut visit: impl FnMut(u64)) -> Result<()> {
        let size = self.dtype.size();
        let (&len, outer) = self.shape.split_last().unwrap_or((&1, &[]));
        let stride = *self.strides.last().unwrap_or(&0);
        let at_once = (PIECE_BYTES / stride.max(1)).clamp(1, len);
        let mut held = 0..0;
        let mut bytes = Cow::default();
        for row in 0..outer.iter().product() {
            let row_start = self.row_start(row);
            for first in (0..len).step_by(at_once) {
                let count = at_once.min(len - first);
                let start = row_start + first * stride;
                let end = start + (count - 1) * stride + size;
                if start < held.start || end > held.end {
                    // Reading on serves the rows that follow.
                    held = start..self.span().min(end + PIECE_BYTES);
                    bytes = self.bytes(held.clone())?;
                }
                let bytes = &bytes[start - held.start..];
                for index in 0..count {
                    visit(read_bits(&bytes[index * stride..], 8 * size));
                }
            }
        }
        Ok(())
    }

    /// The offset of a run along the last dimension, by its number in row-major order.
    fn row_start(&self, mut row: usize) -> usize {
        let mut start = 0;
        for axis in (0..self.shape.len().saturating_sub(1)).rev() {
            start += row % self.shape[axis] * self.strides[axis];
            row /= self.shape[axis];
        }
        start
    }

    /// The elements in row-major order. They must be floats.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        if !self.dtype.is_float() {
            return Err(self.unexpected("BF16, F16 or F32"));
        }
        self.collect(|value| value as f32)
    }

    /// As [`Self::to_f32`], refusing NaN and infinities.
    pub fn to_finite(&self) -> Result<Vec<f32>> {
        let values = self.to_f32()?;
        match values.iter().position(|value| !value.is_finite()) {
            Some(at) => Err(Error::mismatch(
                &self.name,
                "finite values",
                format_args!("{} at index {at}", values[at]),
            )),
            None => Ok(values),
        }
    }

    /// The elements in row-major order. They must be integers.
    pub fn to_i64(&self) -> Result<Vec<i64>> {
        if !self.dtype.is_integer() || self.blocks.is_some() {
            return Err(self.unexpected("integers"));
        }
        self.collect(|value| value as i64)
    }

    fn collect<T>(&self, convert: impl Fn(f64) -> T) -> Result<Vec<T>> {
        let mut values = Vec::new();
        reserve(&mut values, self.shape.iter().product(), &self.name)?;
        let push = |bits| values.push(convert(self.dtype.value(bits)));
        with_default_float_mode(|| self.each(push))?;
        Ok(values)
    }
}

/// The little-endian value of `bits` bits (at least one byte) at the start of `bytes`.
#[inline]
pub fn read_bits(bytes: &[u8], bits: usize) -> u64 {
    match bits {
        ..=8 => bytes[0].into(),
        16 => bytemuck::pod_read_unaligned::<u16>(&bytes[..2]).into(),
        32 => bytemuck::pod_read_unaligned::<u32>(&bytes[..4]).into(),
        _ => bytemuck::pod_read_unaligned(&bytes[..8]),
    }
}
