//! Hidden states and logits of any float type.

use super::{Dtype, Element};
use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use std::ops::Range;

/// The types of hidden states and logits: `f32`, [`bf16`] and [`f16`](struct@f16).
pub trait Float: Element {}
impl Float for f32 {}
impl Float for f16 {}
impl Float for bf16 {}

/// A slice of any [`Float`], so that the driver need not be generic.
#[derive(Clone, Copy)]
pub struct FloatSlice<'a> {
    pub(crate) dtype: Dtype,
    pub(crate) bytes: &'a [u8],
}

impl<'a> FloatSlice<'a> {
    /// Erases the element type of `values`.
    pub fn new<T: Float>(values: &'a [T]) -> Self {
        Self {
            dtype: T::DTYPE,
            bytes: cast_slice(values),
        }
    }

    /// Views aligned `bytes`, if `dtype` is that of a [`Float`].
    pub fn from_bytes(dtype: Dtype, bytes: &'a [u8]) -> Option<Self> {
        let aligned = bytes.as_ptr().addr().is_multiple_of(dtype.size())
            && bytes.len().is_multiple_of(dtype.size());
        (aligned && matches!(dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16))
            .then_some(Self { dtype, bytes })
    }

    /// The type and bytes of the values.
    pub fn into_bytes(self) -> (Dtype, &'a [u8]) {
        (self.dtype, self.bytes)
    }

    /// How many values there are.
    pub fn count(self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// Converts the values into as many f32.
    pub fn copy_to(self, to: &mut [f32]) {
        match self.dtype {
            Dtype::BF16 => cast_slice::<_, bf16>(self.bytes).convert_to_f32_slice(to),
            Dtype::F16 => cast_slice::<_, f16>(self.bytes).convert_to_f32_slice(to),
            _ => to.copy_from_slice(cast_slice(self.bytes)),
        }
    }

    /// The values in `range`.
    pub fn slice(self, range: Range<usize>) -> Self {
        let size = self.dtype.size();
        Self {
            dtype: self.dtype,
            bytes: &self.bytes[range.start * size..range.end * size],
        }
    }
}

/// A mutable slice of any [`Float`].
pub struct FloatSliceMut<'a> {
    pub(crate) dtype: Dtype,
    pub(crate) bytes: &'a mut [u8],
}

impl<'a> FloatSliceMut<'a> {
    /// Erases the element type of `values`.
    pub fn new<T: Float>(values: &'a mut [T]) -> Self {
        Self {
            dtype: T::DTYPE,
            bytes: cast_slice_mut(values),
        }
    }

    /// See [`FloatSlice::from_bytes`].
    pub fn from_bytes(dtype: Dtype, bytes: &'a mut [u8]) -> Option<Self> {
        FloatSlice::from_bytes(dtype, bytes)
            .is_some()
            .then_some(Self { dtype, bytes })
    }

    /// How many values there are.
    pub fn count(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// Fills the values from as many f32.
    pub fn copy_from(self, from: &[f32]) {
        match self.dtype {
            Dtype::BF16 => cast_slice_mut::<_, bf16>(self.bytes).convert_from_f32_slice(from),
            Dtype::F16 => cast_slice_mut::<_, f16>(self.bytes).convert_from_f32_slice(from),
            _ => self.bytes.copy_from_slice(cast_slice(from)),
        }
    }

    /// The type and bytes of the values.
    pub fn into_bytes(self) -> (Dtype, &'a mut [u8]) {
        (self.dtype, self.bytes)
    }

    /// Borrows the values for reading.
    pub(crate) fn as_slice(&self) -> FloatSlice<'_> {
        FloatSlice {
            dtype: self.dtype,
            bytes: self.bytes,
        }
    }

    /// The values in `range`.
    pub fn slice(&mut self, range: Range<usize>) -> FloatSliceMut<'_> {
        let size = self.dtype.size();
        FloatSliceMut {
            dtype: self.dtype,
            bytes: &mut self.bytes[range.start * size..range.end * size],
        }
    }
}
