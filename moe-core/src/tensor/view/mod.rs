//! A checked, read-only view of a tensor in memory or in a file.

mod elements;

pub(super) use elements::read_bits;

use super::data::Data;
use crate::base::{Dtype, Element, Error, GgmlType, Result};
use std::borrow::Cow;
use std::{fmt, ops::Range, sync::Arc};

/// A read-only view of a tensor: element type, shape and strides over little-endian bytes.
#[derive(Clone)]
pub struct Tensor<'a> {
    name: Arc<str>,
    dtype: Dtype,
    /// The type of the blocks that each row's bytes are, if they are any.
    blocks: Option<GgmlType>,
    shape: Vec<usize>,
    /// The stride of each dimension, in bytes.
    strides: Vec<usize>,
    /// From the first element on.
    data: Data<'a>,
}

impl<'a> Tensor<'a> {
    /// Views `values` as a row-major tensor of this shape.
    pub fn new<T: Element>(values: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(values), T::DTYPE, shape)
    }

    /// Views `bytes`, which need no alignment, as a row-major tensor.
    pub fn from_bytes(bytes: &'a [u8], dtype: Dtype, shape: &[usize]) -> Result<Self> {
        Self::row_major(Data::Memory(bytes), bytes.len(), dtype, shape)
    }

    /// Views `bytes`, which need no alignment, as a tensor of ggml's. `shape` counts weights, and has
    /// the inputs last, where a GGUF header lists them first.
    ///
    /// For a quantized type the view is of bytes, so the last number of its [shape](Self::shape) is
    /// the bytes in a row.
    pub fn from_ggml(bytes: &'a [u8], ggml_type: GgmlType, shape: &[usize]) -> Result<Self> {
        Self::of_ggml(Data::Memory(bytes), bytes.len(), ggml_type, shape)
    }

    pub(super) fn of_ggml(
        data: Data<'a>,
        len: usize,
        ggml_type: GgmlType,
        shape: &[usize],
    ) -> Result<Self> {
        if let Some(dtype) = ggml_type.float() {
            return Self::row_major(data, len, dtype, shape);
        }
        let what = format_args!("{ggml_type} {shape:?}");
        let block = ggml_type.block_weights();
        let (&inputs, outer) = shape.split_last().unwrap_or((&1, &[]));
        if !inputs.is_multiple_of(block) {
            let expected = format_args!("rows of whole blocks of {block} weights");
            return Err(Error::mismatch(what, expected, inputs));
        }
        let row_bytes = (inputs / block).saturating_mul(ggml_type.block_bytes());
        let bytes = Self::row_major(data, len, Dtype::U8, &[outer, &[row_bytes]].concat());
        bytes.map_err(|error| error.about(what))?.holding(ggml_type)
    }

    /// Views `bytes` with one stride per dimension, counted in elements.
    pub fn strided(
        bytes: &'a [u8],
        dtype: Dtype,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        if strides.len() != shape.len() {
            return Err(Error::mismatch(
                "strides",
                format_args!("one for each of {shape:?}"),
                strides.len(),
            ));
        }
        byte_count(dtype, shape)?;
        // A dimension of one element never moves, whatever its stride says.
        let in_bytes = |(&stride, &len): (&usize, &usize)| {
            if len > 1 {
                stride.saturating_mul(dtype.size())
            } else {
                0
            }
        };
        let strides: Vec<_> = strides.iter().zip(shape).map(in_bytes).collect();
        let steps = strides
            .iter()
            .zip(shape)
            .map(|(stride, len)| stride.saturating_mul(len.saturating_sub(1)));
        let end = steps.fold(dtype.size(), usize::saturating_add);
        if end > bytes.len() {
            let what = format_args!("{dtype} {shape:?} with these strides");
            return Err(Error::mismatch(
                what,
                format_args!("at least {end} bytes"),
                bytes.len(),
            ));
        }
        Ok(Self {
            name: "tensor".into(),
            dtype,
            blocks: None,
            shape: shape.to_vec(),
            strides,
            data: Data::Memory(bytes),
        })
    }

    pub(super) fn row_major(
        data: Data<'a>,
        len: usize,
        dtype: Dtype,
        shape: &[usize],
    ) -> Result<Self> {
        let needed = byte_count(dtype, shape)?;
        if needed != len {
            return Err(Error::mismatch(
                format_args!("{dtype} {shape:?}"),
                format_args!("{needed} bytes"),
                len,
            ));
        }
        let mut strides = vec![dtype.size(); shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis];
        }
        Ok(Self {
            name: "tensor".into(),
            dtype,
            blocks: None,
            shape: shape.to_vec(),
            strides,
            data,
        })
    }

    /// Sets the name that error messages use.
    pub fn named(mut self, name: &str) -> Self {
        self.name = name.into();
        self
    }

    /// The element type.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The quantized type of ggml whose blocks its bytes are, if any.
    pub fn ggml_type(&self) -> Option<GgmlType> {
        self.blocks
    }

    /// The length of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }
}

/// For backends and loaders.
#[doc(hidden)]
impl<'a> Tensor<'a> {
    /// The name that errors use.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// States its type in ggml. It must have that type already, or rows of bytes in whole blocks.
    pub fn holding(self, ggml_type: GgmlType) -> Result<Self> {
        if ggml_type.float() == Some(self.dtype) {
            return Ok(self);
        }
        let bytes = ggml_type.block_bytes();
        let has_whole_blocks = self
            .shape
            .last()
            .is_some_and(|row| row.is_multiple_of(bytes));
        if self.dtype != Dtype::U8 || !has_whole_blocks {
            let expected = format!("U8 rows of whole {ggml_type} blocks, of {bytes} bytes each");
            return Err(self.unexpected(expected));
        }
        match ggml_type.float() {
            Some(dtype) => self.bytes_as(dtype),
            None => Ok(Self {
                blocks: Some(ggml_type),
                ..self
            }),
        }
    }

    /// Reads rows of bytes as whole elements of `dtype`, as the `gguf` package leaves BF16 to be read.
    fn bytes_as(mut self, dtype: Dtype) -> Result<Self> {
        let last = self.shape.len() - 1;
        if self.strides[last] != 1 {
            return Err(self.unexpected("rows of consecutive bytes"));
        }
        self.shape[last] /= dtype.size();
        self.strides[last] = dtype.size();
        Ok(Self { dtype, ..self })
    }

    /// The shape, with any blocks counted by their weights.
    pub fn shape_in_weights(&self) -> Vec<usize> {
        let mut shape = self.shape.clone();
        if let (Some(blocks), Some(row)) = (self.blocks, shape.last_mut()) {
            *row = *row / blocks.block_bytes() * blocks.block_weights();
        }
        shape
    }

    /// The type and the shape, for messages.
    fn description(&self) -> String {
        let kind = self
            .blocks
            .map_or(self.dtype.to_string(), |it| it.to_string());
        format!("{kind} {:?}", self.shape_in_weights())
    }

    /// The error for a tensor that is not what `expected` describes.
    pub fn unexpected(&self, expected: impl fmt::Display) -> Error {
        Error::mismatch(&self.name, expected, self.description())
    }

    /// Bytes that the elements take, gaps not counted.
    pub fn byte_count(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    /// A view in `shape`, which may differ only by dimensions of length one.
    pub fn shaped(&self, shape: &[usize]) -> Option<Self> {
        // Each dimension that is longer than one takes the stride of the next such one here.
        let mut long = self
            .shape
            .iter()
            .zip(&self.strides)
            .filter(|(len, _)| **len != 1);
        let stride = |&len: &usize| match len {
            1 => Some(0),
            _ => long
                .next()
                .filter(|(own, _)| **own == len)
                .map(|(_, stride)| *stride),
        };
        let strides = shape.iter().map(stride).collect::<Option<Vec<_>>>()?;
        long.next().is_none().then(|| Self {
            shape: shape.to_vec(),
            strides,
            ..self.clone()
        })
    }

    /// As [`Self::shaped`], with an error for any other shape.
    pub fn expect_shape(&self, shape: &[usize]) -> Result<Self> {
        self.shaped(shape)
            .ok_or_else(|| self.unexpected(format_args!("shape {shape:?}")))
    }

    /// The first `len` elements along `axis`, if there are that many.
    pub fn narrowed(&self, axis: usize, len: usize) -> Option<Self> {
        let mut narrowed = self.clone();
        *narrowed
            .shape
            .get_mut(axis)
            .filter(|own| **own >= len && len > 0)? = len;
        Some(narrowed)
    }

    /// Joins the last two dimensions if they lie one after the other in memory.
    pub fn join_last(&self) -> Option<Self> {
        let [.., outer, inner] = self.shape[..] else {
            return None;
        };
        let mut joined = self.clone();
        joined.shape.pop();
        let inner_stride = joined.strides.pop()?;
        let outer_stride = joined.strides.pop()?;
        joined.strides.push(inner_stride);
        *joined.shape.last_mut()? = outer * inner;
        (outer == 1 || outer_stride == inner * inner_stride).then_some(joined)
    }

    /// A view with the dimensions reversed.
    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// One of the `count` tensors that are stacked along the first dimension.
    pub fn unstack(&self, index: usize, count: usize) -> Result<Self> {
        if self.shape.first() != Some(&count) || index >= count {
            return Err(self.unexpected(format_args!("{count} experts along the first dimension")));
        }
        let (shape, strides) = (self.shape[1..].to_vec(), self.strides[1..].to_vec());
        Ok(Self {
            shape,
            strides,
            data: self.data.skip(index * self.strides[0]),
            ..self.clone()
        })
    }

    /// The stride of an axis, in bytes.
    pub(crate) fn stride(&self, axis: usize) -> usize {
        self.strides[axis]
    }

    /// Bytes from the first element to the end of the last.
    pub(crate) fn span(&self) -> usize {
        self.shape
            .iter()
            .zip(&self.strides)
            .map(|(len, stride)| (len - 1) * stride)
            .sum::<usize>()
            + self.dtype.size()
    }

    pub(super) fn data(&self) -> &Data<'a> {
        &self.data
    }

    /// All bytes from the first element to the end of the last, unless they are in a file.
    pub(crate) fn in_memory(&self) -> Option<&'a [u8]> {
        match self.data {
            Data::Memory(bytes) => Some(&bytes[..self.span()]),
            Data::File { .. } => None,
        }
    }

    /// The bytes in `range`, counted from the first element.
    pub(crate) fn bytes(&self, range: Range<usize>) -> Result<Cow<'a, [u8]>> {
        self.data.read(&[range])
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.name, self.description())
    }
}

fn byte_count(dtype: Dtype, shape: &[usize]) -> Result<usize> {
    let bytes = shape
        .iter()
        .try_fold(dtype.size(), |bytes, &len| bytes.checked_mul(len));
    bytes
        .filter(|bytes| (1..1 << 56).contains(bytes))
        .ok_or_else(|| {
            Error::mismatch(
                "shape",
                "at least one element and less than 2^56 bytes",
                format_args!("{dtype} {shape:?}"),
            )
        })
}
