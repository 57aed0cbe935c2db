//! The memory of the tensors that one call reads and writes.
#![allow(unsafe_code)]

use crate::array::Array;
use crate::errors::Raise;
use crate::work::{TensorAddress, detached_on};
use moe_kernels::Dtype;
use moe_kernels::host::{FloatSlice, FloatSliceMut};
use moe_kernels::{Element, Error, Tensor};
use pyo3::prelude::*;
use std::cell::RefCell;
use std::ptr::with_exposed_provenance_mut;
use std::slice;

/// Gives slices of arrays, and refuses one that would overlap a slice which is written. A call takes all
/// of its slices from one loan, and copies any other tensors before it takes an output.
#[derive(Default)]
pub struct Loan<'a> {
    /// Each with whether it is written.
    arrays: RefCell<Vec<(&'a Array, bool)>>,
}

#[allow(clippy::mut_from_ref)]
impl<'a> Loan<'a> {
    /// The start and length of an array's bytes.
    fn add(&self, array: &'a Array, is_written: bool) -> PyResult<(*mut u8, usize)> {
        let own = array.addresses();
        for &(other, is_other_written) in self.arrays.borrow().iter() {
            let theirs = other.addresses();
            if (is_written || is_other_written)
                && own.start.max(theirs.start) < own.end.min(theirs.end)
            {
                return Err(
                    array.wrong("memory of its own", format_args!("that of {}", other.name))
                );
            }
        }
        self.arrays.borrow_mut().push((array, is_written));
        Ok((with_exposed_provenance_mut(own.start), own.len()))
    }

    fn bytes(&self, array: &'a Array) -> PyResult<&[u8]> {
        let (start, len) = self.add(array, false)?;
        // SAFETY: the array keeps this memory alive, and no slice that is written has any of it. As with any
        // array library, the user must not change or resize a tensor from another thread during a call.
        Ok(unsafe { slice::from_raw_parts(start, len) })
    }

    /// A view with any strides.
    pub fn tensor(&self, array: &'a Array) -> PyResult<Tensor<'_>> {
        let view = Tensor::strided(
            self.bytes(array)?,
            array.dtype,
            &array.shape,
            &array.strides,
        );
        Ok(view
            .map_err(|error| error.about(&array.name))
            .raise()?
            .named(&array.name))
    }

    /// The bytes of a tensor that has no gaps.
    pub fn dense(&self, array: &'a Array) -> PyResult<&[u8]> {
        self.bytes(array.require_dense()?)
    }

    pub fn floats(&self, array: &'a Array) -> PyResult<FloatSlice<'_>> {
        FloatSlice::from_bytes(array.dtype, self.dense(array)?)
            .ok_or_else(|| array.wrong_type("F32, BF16 or F16"))
    }

    pub fn floats_mut(&self, array: &'a Array) -> PyResult<FloatSliceMut<'_>> {
        FloatSliceMut::from_bytes(array.dtype, self.output(array)?)
            .ok_or_else(|| array.wrong_type("F32, BF16 or F16"))
    }

    /// An output whose type must be `T`.
    pub fn elements_mut<T: Element + bytemuck::Pod>(&self, array: &'a Array) -> PyResult<&mut [T]> {
        if array.dtype != T::DTYPE {
            return Err(array.wrong_type(&T::DTYPE.to_string()));
        }
        Ok(bytemuck::cast_slice_mut(self.output(array)?))
    }

    fn output(&self, array: &'a Array) -> PyResult<&mut [u8]> {
        if !array.require_dense()?.writable {
            return Err(array.wrong("a writable tensor", format_args!("a read-only one")));
        }
        let (start, len) = self.add(array, true)?;
        // SAFETY: the array keeps this memory alive, it is writable, and no other slice has any of it.
        Ok(unsafe { slice::from_raw_parts_mut(start, len) })
    }

    /// Runs `work` on the slices without the GIL. It ends early if a signal handler frees one of them.
    pub fn run<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce() -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let arrays = self.arrays.borrow();
        detached_on(
            py,
            arrays
                .iter()
                .filter_map(|(array, _)| TensorAddress::of(py, array)),
            work,
        )
    }
}

/// Copies of small tensors, such as ids and routing weights.
impl Array {
    pub fn to_f32(&self) -> PyResult<Vec<f32>> {
        let loan = Loan::default();
        match self.span {
            _ if !self.dtype.is_float() => Err(self.wrong_type("floats")),
            0 => Ok(Vec::new()),
            _ => match loan.floats(self) {
                Ok(floats) => {
                    let mut values = vec![0.0; floats.count()];
                    floats.copy_to(&mut values);
                    Ok(values)
                }
                Err(_) => loan.tensor(self)?.to_f32().raise(),
            },
        }
    }

    pub fn to_i64(&self) -> PyResult<Vec<i64>> {
        let loan = Loan::default();
        match self.span {
            _ if !self.dtype.is_integer() => Err(self.wrong_type("integers")),
            0 => Ok(Vec::new()),
            // Ids come in these forms, and are converted on every call, under the GIL.
            _ => match (self.dtype, loan.dense(self)) {
                (Dtype::I64, Ok(bytes)) => Ok(bytemuck::cast_slice(bytes).to_vec()),
                (Dtype::I32, Ok(bytes)) => {
                    let values: &[i32] = bytemuck::cast_slice(bytes);
                    Ok(values.iter().map(|&value| value.into()).collect())
                }
                _ => loan.tensor(self)?.to_i64().raise(),
            },
        }
    }
}
