//! Tensors imported through DLPack. A [`Loan`](crate::loan::Loan) gives their memory.

use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDeviceType};
use dlpark::python::{ImportedDlpack, from_dlpack};
use dlpark::{DlpackFlags, TensorRef};
use moe_kernels::Dtype;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

#[pyclass(frozen)]
pub struct Array {
    /// Keeps the memory alive.
    _imported: ImportedDlpack,
    /// PyTorch's own tensor, whose `resize_` frees that memory all the same.
    pub of_torch: Option<Py<PyAny>>,
    pub name: Arc<str>,
    pub dtype: Dtype,
    #[pyo3(get)]
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
    address: usize,
    /// Bytes from the first element to the end of the last.
    pub span: usize,
    pub writable: bool,
}

#[pymethods]
impl Array {
    /// `dtype` names the true type of a tensor that its library can export only as integers.
    /// `read_only` is for one whose capsule does not say so. `of_torch` is the tensor, if it is PyTorch's.
    #[new]
    #[pyo3(signature = (capsule, name, dtype, read_only = false, of_torch = None))]
    fn new(
        capsule: Bound<PyAny>,
        name: &str,
        dtype: Option<&str>,
        read_only: bool,
        of_torch: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let mut array = Self::import(&capsule, name, dtype, of_torch).map_err(|error| {
            let py = capsule.py();
            PyErr::from_type(error.get_type(py), format!("{name}: {}", error.value(py)))
        })?;
        array.writable &= !read_only;
        Ok(array)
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

/// The type of a tensor's elements, or the `stated` one of the same size.
fn element_type(stored: DLDataType, stated: Option<&str>) -> PyResult<Dtype> {
    // Every call of a layer has these, so they do without the text below.
    match (stored.code, stored.bits, stored.lanes, stated) {
        (DLDataTypeCode::BFLOAT, 16, 1, None) => return Ok(Dtype::BF16),
        (DLDataTypeCode::FLOAT, 16, 1, None) => return Ok(Dtype::F16),
        (DLDataTypeCode::FLOAT, 32, 1, None) => return Ok(Dtype::F32),
        (DLDataTypeCode::INT, 32, 1, None) => return Ok(Dtype::I32),
        (DLDataTypeCode::INT, 64, 1, None) => return Ok(Dtype::I64),
        _ => {}
    }
    let kind = match stored.code {
        DLDataTypeCode::INT => "I",
        DLDataTypeCode::UINT | DLDataTypeCode::BOOL => "U",
        DLDataTypeCode::FLOAT => "F",
        DLDataTypeCode::BFLOAT => "BF",
        DLDataTypeCode::COMPLEX => "complex",
        _ => "?",
    };
    let stored = format!(
        "{kind}{}",
        usize::from(stored.bits) * usize::from(stored.lanes)
    );
    match (
        stored.parse::<Dtype>(),
        stated.unwrap_or(&stored).parse::<Dtype>(),
    ) {
        (Ok(stored), Ok(stated)) if stored.size() == stated.size() => Ok(stated),
        _ => Err(PyTypeError::new_err(format!(
            "expected floats or integers, found {stored}"
        ))),
    }
}

/// In elements. The stride of a dimension that has one index means nothing, and may be anything.
fn strides_of(tensor: &TensorRef, shape: &[usize]) -> PyResult<Vec<usize>> {
    let Some(strides) = tensor.strides().filter(|_| tensor.num_elements() > 0) else {
        return Ok(row_major(shape));
    };
    let stride = |(&len, &stride): (&usize, &i64)| {
        if len == 1 {
            Ok(0)
        } else {
            usize::try_from(stride)
        }
    };
    let strides: Result<_, _> = shape.iter().zip(strides).map(stride).collect();
    strides
        .map_err(|_| PyValueError::new_err("expected strides of 0 or more, found a negative one"))
}

impl Array {
    pub fn import(
        capsule: &Bound<PyAny>,
        name: &str,
        dtype: Option<&str>,
        of_torch: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let imported = from_dlpack(capsule.as_borrowed(), None, None)?;
        let tensor = imported
            .validate()
            .map_err(|cause| PyValueError::new_err(cause.to_string()))?;
        let device = tensor.device().device_type;
        if ![DLDeviceType::CPU, DLDeviceType::CUDAHOST].contains(&device) {
            let message = format!(
                "expected a CPU tensor, found DLPack device type {}",
                device.0
            );
            return Err(PyValueError::new_err(message));
        }
        let is_empty = tensor.num_elements() == 0;
        if !is_empty && tensor.data_ptr().is_null() {
            return Err(PyValueError::new_err("the tensor has no memory"));
        }
        let dtype = element_type(tensor.dtype(), dtype)?;
        let shape: Vec<_> = tensor.shape().iter().map(|&len| len as usize).collect();
        let strides = strides_of(&tensor, &shape)?;
        let offsets = shape
            .iter()
            .zip(&strides)
            .map(|(len, stride)| len.saturating_sub(1) * stride);
        let span = if is_empty {
            0
        } else {
            (offsets.sum::<usize>() + 1) * dtype.size()
        };
        Ok(Self {
            name: name.into(),
            dtype,
            shape,
            strides,
            address: tensor.data_ptr().expose_provenance() + tensor.byte_offset() as usize,
            span,
            // What is written to a copy would be lost.
            writable: !imported
                .flags()
                .intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED),
            _imported: imported,
            of_torch,
        })
    }

    pub fn wrong(&self, expected: impl Display, found: impl std::fmt::Debug) -> PyErr {
        PyValueError::new_err(format!(
            "{}: expected {expected}, found {found:?}",
            self.name
        ))
    }

    pub fn wrong_type(&self, expected: &str) -> PyErr {
        PyTypeError::new_err(format!(
            "{}: expected {expected}, found {}",
            self.name, self.dtype
        ))
    }

    /// From the first element to the end of the last. An empty tensor may have no address, so it is given
    /// an aligned one.
    pub fn addresses(&self) -> Range<usize> {
        let start = if self.span == 0 { 64 } else { self.address };
        start..start + self.span
    }

    pub fn require_shape(&self, shape: &[usize]) -> PyResult<&Self> {
        if self.shape == shape {
            Ok(self)
        } else {
            Err(self.wrong(format_args!("shape {shape:?}"), &self.shape))
        }
    }

    fn is_row_major(&self) -> bool {
        let mut elements = 1;
        for (&len, &stride) in self.shape.iter().zip(&self.strides).rev() {
            if len > 1 && stride != elements {
                return false;
            }
            elements *= len;
        }
        true
    }

    /// Refuses a tensor that has gaps, or whose elements are not aligned.
    pub fn require_dense(&self) -> PyResult<&Self> {
        let start = self.addresses().start;
        if self.span > 0 && !self.is_row_major() {
            let dense = row_major(&self.shape);
            return Err(self.wrong(format_args!("contiguous strides {dense:?}"), &self.strides));
        } else if !start.is_multiple_of(self.dtype.size()) {
            return Err(self.wrong("aligned elements", format_args!("{start:#x}")));
        }
        Ok(self)
    }
}
