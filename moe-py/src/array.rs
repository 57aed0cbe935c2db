//! Tensors borrowed through DLPack.
//!
//! The capsule is held but never consumed, so its producer frees the tensor when the capsule goes.
#![allow(unsafe_code)]

use crate::Raise;
use moe_kernels::internal::{Floats, FloatsMut};
use moe_kernels::{Dtype, Tensor};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::{ffi, prelude::*};
use std::fmt::Display;

/// `DLTensor`, which also starts a `DLManagedTensor`.
#[repr(C)]
struct Description {
    data: usize,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    offset: usize,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: [usize; 2],
    flags: u64,
    description: Description,
}

/// The flags for a tensor that is read-only, and for one that is a copy.
const NOT_WRITABLE: u64 = 1 | 2;
/// The device types for ordinary and for pinned host memory.
const HOST: [i32; 2] = [1, 3];

#[pyclass(frozen)]
pub struct Array {
    _capsule: Py<PyAny>,
    name: String,
    dtype: Dtype,
    #[pyo3(get)]
    pub shape: Vec<usize>,
    strides: Vec<usize>,
    address: usize,
    /// Bytes from the first element to the end of the last.
    span: usize,
    writable: bool,
}

#[pymethods]
impl Array {
    /// `dtype` names the true type of a tensor that its library can export only as integers.
    #[new]
    fn new(capsule: Bound<PyAny>, name: String, dtype: Option<&str>) -> PyResult<Self> {
        let pointer = |kind: &std::ffi::CStr| {
            // SAFETY: both calls take any object, and the second follows only on the first's success.
            unsafe {
                (ffi::PyCapsule_IsValid(capsule.as_ptr(), kind.as_ptr()) == 1)
                    .then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), kind.as_ptr()))
            }
        };
        // SAFETY: by the protocol, a capsule of either name points to that record for as long as it lives.
        let (tensor, flags) = unsafe {
            match (
                pointer(c"dltensor_versioned").map(|to| &*to.cast::<Versioned>()),
                pointer(c"dltensor"),
            ) {
                (Some(managed), _) if managed.version[0] == 1 => {
                    (&managed.description, managed.flags)
                }
                (_, Some(managed)) => (&*managed.cast::<Description>(), 0),
                _ => {
                    return Err(PyTypeError::new_err(format!(
                        "{name}: expected a DLPack capsule of version 0 or 1"
                    )));
                }
            }
        };
        if !HOST.contains(&tensor.device[0]) {
            return Err(PyValueError::new_err(format!(
                "{name}: expected a CPU tensor, found DLPack device type {}",
                tensor.device[0]
            )));
        }
        let kind = ["I", "U", "F", "?", "BF", "complex", "U"]
            .get(usize::from(tensor.code))
            .unwrap_or(&"?");
        let stored = format!(
            "{kind}{}",
            usize::from(tensor.bits) * usize::from(tensor.lanes)
        );
        let parsed = stored
            .parse::<Dtype>()
            .ok()
            .zip(dtype.unwrap_or(&stored).parse::<Dtype>().ok());
        let dtype = parsed
            .filter(|(stored, stated)| stored.size() == stated.size())
            .map(|(_, stated)| stated);
        let dtype = dtype.ok_or_else(|| {
            PyTypeError::new_err(format!(
                "{name}: expected floats or integers, found {stored}"
            ))
        })?;
        let axes = 0..tensor.dimensions.max(0) as usize;
        // SAFETY: the shape has an entry for each dimension.
        let shape: Vec<_> = axes
            .clone()
            .map(|axis| unsafe { *tensor.shape.add(axis) }.max(0) as usize)
            .collect();
        let stride = |axis: usize| match shape[axis] {
            1 => Ok(0),
            // SAFETY: so have the strides, which are read only if they are not null.
            _ => usize::try_from(unsafe { *tensor.strides.add(axis) }),
        };
        let strides = if tensor.strides.is_null() || shape.contains(&0) {
            Ok(row_major(&shape))
        } else {
            axes.map(stride).collect()
        };
        let strides = strides.map_err(|_| {
            PyValueError::new_err(format!(
                "{name}: expected strides of 0 or more, found a negative one"
            ))
        })?;
        let last: usize = shape
            .iter()
            .zip(&strides)
            .map(|(len, stride)| len.saturating_sub(1) * stride)
            .sum();
        let span = if shape.contains(&0) {
            0
        } else {
            (last + 1) * dtype.size()
        };
        let address = tensor.data + tensor.offset;
        let writable = flags & NOT_WRITABLE == 0;
        if span > 0 && tensor.data == 0 {
            return Err(PyValueError::new_err(format!(
                "{name}: the tensor has no memory"
            )));
        }
        Ok(Self {
            _capsule: capsule.unbind(),
            name,
            dtype,
            shape,
            strides,
            address,
            span,
            writable,
        })
    }

    #[getter]
    fn dtype(&self) -> String {
        self.dtype.to_string()
    }
}

fn row_major(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len())
        .map(|axis| shape[axis..].iter().product())
        .collect()
}

impl Array {
    pub fn wrong(&self, expected: impl Display, found: impl std::fmt::Debug) -> PyErr {
        PyValueError::new_err(format!(
            "{}: expected {expected}, found {found:?}",
            self.name
        ))
    }

    fn wrong_type(&self, expected: &str) -> PyErr {
        PyTypeError::new_err(format!(
            "{}: expected {expected}, found {}",
            self.name, self.dtype
        ))
    }

    /// Where the elements start. An empty tensor may have no address, so it is given an aligned one.
    pub fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(if self.span == 0 { 64 } else { self.address })
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: the capsule keeps this memory alive. As with any array library, the caller must not change or
        // resize a tensor from another thread during a call.
        unsafe { std::slice::from_raw_parts(self.start(), self.span) }
    }

    pub fn tensor(&self) -> PyResult<Tensor<'_>> {
        Ok(
            Tensor::strided(self.bytes(), self.dtype, &self.shape, &self.strides)
                .map_err(|error| error.about(&self.name))
                .raise()?
                .named(&self.name),
        )
    }

    pub fn require_shape(&self, shape: &[usize]) -> PyResult<&Self> {
        if self.shape == shape {
            Ok(self)
        } else {
            Err(self.wrong(format_args!("shape {shape:?}"), &self.shape))
        }
    }

    /// The bytes of a tensor that has no gaps.
    pub fn dense(&self) -> PyResult<&[u8]> {
        let dense = row_major(&self.shape);
        if self.span > 0
            && (0..dense.len())
                .any(|axis| self.shape[axis] > 1 && self.strides[axis] != dense[axis])
        {
            return Err(self.wrong(format_args!("contiguous strides {dense:?}"), &self.strides));
        } else if !self.start().addr().is_multiple_of(self.dtype.size()) {
            return Err(self.wrong("aligned elements", self.start()));
        }
        Ok(self.bytes())
    }

    pub fn floats(&self) -> PyResult<Floats<'_>> {
        Floats::from_bytes(self.dtype, self.dense()?)
            .ok_or_else(|| self.wrong_type("F32, BF16 or F16"))
    }

    /// The bytes of an output, which must not overlap any of `others`.
    #[allow(clippy::mut_from_ref)]
    pub fn output(&self, others: &[&Self]) -> PyResult<&mut [u8]> {
        self.dense()?;
        if !self.writable {
            return Err(self.wrong("a writable tensor", format_args!("a read-only one")));
        }
        if let Some(other) = others.iter().find(|other| {
            self.address.max(other.address)
                < (self.address + self.span).min(other.address + other.span)
        }) {
            return Err(self.wrong("memory of its own", format_args!("that of {}", other.name)));
        }
        // SAFETY: as in `bytes`; and callers list every other tensor that they hold a slice of.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start(), self.span) })
    }

    pub fn floats_mut(&self, others: &[&Self]) -> PyResult<FloatsMut<'_>> {
        FloatsMut::from_bytes(self.dtype, self.output(others)?)
            .ok_or_else(|| self.wrong_type("F32, BF16 or F16"))
    }

    pub fn to_f32(&self) -> PyResult<Vec<f32>> {
        match self.span {
            _ if !self.dtype.is_float() => Err(self.wrong_type("floats")),
            0 => Ok(Vec::new()),
            _ => self.tensor()?.to_f32().raise(),
        }
    }

    pub fn to_i64(&self) -> PyResult<Vec<i64>> {
        match self.span {
            _ if !self.dtype.is_integer() => Err(self.wrong_type("integers")),
            0 => Ok(Vec::new()),
            _ => self.tensor()?.to_i64().raise(),
        }
    }
}
