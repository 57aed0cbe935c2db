//! From C's pointers to Rust's values. Each error names its argument.

use crate::status::{MoeStatus, status_of};
use moe_kernels::host::{FloatSlice, FloatSliceMut};
use moe_kernels::{Dtype, Error, Result};
use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::path::Path;
use std::slice;

pub fn required<T>(name: &str, argument: Option<T>) -> Result<T> {
    argument.ok_or_else(|| Error::mismatch(name, "a pointer", "NULL"))
}

/// Runs the body of a function that makes an object.
pub fn create<T>(
    place: Option<&mut MaybeUninit<*mut T>>,
    make: impl FnOnce() -> Result<T>,
) -> MoeStatus {
    status_of(|| {
        let place = required("the last argument", place)?.write(std::ptr::null_mut());
        *place = Box::into_raw(Box::new(make()?));
        Ok(())
    })
}

/// # Safety
/// `text` must be null or a string.
pub unsafe fn optional_text<'a>(name: &str, text: *const c_char) -> Result<Option<&'a str>> {
    if text.is_null() {
        return Ok(None);
    }
    // SAFETY: the string is null or ends in a zero byte, and outlives this call.
    let text = unsafe { CStr::from_ptr(text) };
    let not_text = |_| Error::mismatch(name, "UTF-8", format_args!("{text:?}"));
    text.to_str().map(Some).map_err(not_text)
}

/// # Safety
/// `path` must be null or a string.
pub unsafe fn optional_path<'a>(path: *const c_char) -> Option<&'a Path> {
    use std::os::unix::ffi::OsStrExt;
    // SAFETY: `path` is not null here, so it is a string that ends in a zero byte.
    let bytes = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }.to_bytes());
    bytes.map(|bytes| Path::new(std::ffi::OsStr::from_bytes(bytes)))
}

/// The start and length of an array of `shape`, if there can be one there.
fn checked<T>(name: &str, start: *const T, shape: &[usize]) -> Result<(*mut T, usize)> {
    let len = shape.iter().fold(1usize, |len, &n| len.saturating_mul(n));
    if len == 0 {
        // Aligned for any type, since bytes may be cast to floats.
        return Ok((std::ptr::dangling_mut::<u64>().cast(), 0));
    }
    if len > isize::MAX as usize / size_of::<T>() {
        let found = format!("{shape:?}");
        return Err(Error::mismatch(name, "a size that memory can have", found));
    }
    required(name, (!start.is_null()).then_some(()))?;
    if !start.is_aligned() {
        let found = format!("{start:p}");
        return Err(Error::mismatch(name, "an aligned pointer", found));
    }
    Ok((start.cast_mut(), len))
}

/// # Safety
/// `start` must be null or an array of `shape`.
pub unsafe fn array<'a, T>(name: &str, start: *const T, shape: &[usize]) -> Result<&'a [T]> {
    let (start, len) = checked(name, start, shape)?;
    // SAFETY: `start` is aligned and not null, as checked above, and `len` values can be read there.
    Ok(unsafe { slice::from_raw_parts(start, len) })
}

/// # Safety
/// `start` must be null or have the values that `shape` gives, and nothing else may reach those values meanwhile.
pub unsafe fn array_mut<'a, T>(name: &str, start: *mut T, shape: &[usize]) -> Result<&'a mut [T]> {
    let (start, len) = checked(name, start, shape)?;
    // SAFETY: `start` is aligned and not null, as checked above, and only this call reaches the `len` values there.
    Ok(unsafe { slice::from_raw_parts_mut(start, len) })
}

/// The input and the output of a layer, both of `shape` and of the type named.
///
/// # Safety
/// `dtype` must be null or a string, and the other two null or such arrays.
pub unsafe fn input_and_output<'a>(
    dtype: *const c_char,
    [tokens, width]: [usize; 2],
    hidden: *const c_void,
    output: *mut c_void,
) -> Result<(FloatSlice<'a>, FloatSliceMut<'a>)> {
    // SAFETY: `dtype` is null or a string.
    let dtype: Dtype = required("dtype", unsafe { optional_text("dtype", dtype) }?)?.parse()?;
    if !matches!(dtype, Dtype::F32 | Dtype::BF16 | Dtype::F16) {
        return Err(Error::mismatch("dtype", "F32, BF16 or F16", dtype));
    }
    let shape = [tokens, width, dtype.size()];
    let (_, len) = checked("hidden", hidden.cast::<u8>(), &shape)?;
    if hidden.addr().abs_diff(output.addr()) < len {
        return Err(Error::invalid("output overlaps hidden"));
    }
    // SAFETY: each array has the size that its shape gives, and the two do not overlap, as checked above.
    let (hidden, output) = unsafe {
        (
            array("hidden", hidden.cast(), &shape)?,
            array_mut("output", output.cast(), &shape)?,
        )
    };
    let both = FloatSlice::from_bytes(dtype, hidden).zip(FloatSliceMut::from_bytes(dtype, output));
    both.ok_or_else(|| Error::invalid(format_args!("hidden or output is not aligned for {dtype}")))
}
