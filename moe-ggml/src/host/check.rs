//! Whether the host's ABI is the one that we know. ggml's own number for it misses changes.

use super::Library;
use super::abi::{self, Backend, Buffer, BufferType, Device, Registry, Tensor};
use super::functions::Functions;
use moe_kernels::{Error, Result};
use std::ffi::{CStr, c_char};
use std::mem::offset_of;

/// The major and minor versions whose sources we know.
const OLDEST: [u32; 2] = [0, 11];
const NEWEST: [u32; 2] = [0, 25];
/// What `ggml_tensor_overhead` adds to the size of a tensor.
const OBJECT_BYTES: usize = 32;

pub fn version(library: &Library, accepts_newer: bool) -> Result<()> {
    // SAFETY: in every version that has it, it takes nothing and gives a static string.
    let text = unsafe {
        let get = library.function::<unsafe extern "C" fn() -> *const c_char>("ggml_version")?;
        CStr::from_ptr(get()).to_string_lossy()
    };
    let mut numbers = text.split('.').map(|number| number.parse().unwrap_or(0));
    let found = [(); 2].map(|()| numbers.next().unwrap_or(0));
    let remark = match found {
        _ if found < OLDEST => "",
        _ if found > NEWEST && !accepts_newer => "; MOE_NEWER_GGML=1 tries it if its structs match",
        _ => return Ok(()),
    };
    Err(Error::mismatch(
        "ggml's version",
        format_args!("{}.{} to {}.{}", OLDEST[0], OLDEST[1], NEWEST[0], NEWEST[1]),
        format_args!("{text}{remark}"),
    ))
}

/// Measures where the host keeps the field that follows each table of functions.
///
/// Its getters are given a probe in which each word holds its own offset, so they return the offset
/// of their field.
pub fn layouts(functions: &Functions) -> Result<()> {
    let words: [usize; 128] = std::array::from_fn(|index| index * size_of::<usize>());
    let probe = words.as_ptr();
    // SAFETY: each of these reads at most one field, and the probe is larger than any such struct.
    let measures = unsafe {
        [
            (
                "a buffer type's device",
                offset_of!(BufferType, device),
                (functions.backend_buft_get_device)(probe.cast()).addr(),
            ),
            (
                "a buffer's type",
                offset_of!(Buffer, buffer_type),
                (functions.backend_buffer_get_type)(probe.cast()).addr(),
            ),
            (
                "a backend's device",
                offset_of!(Backend, device),
                (functions.backend_get_device)(probe.cast()).addr(),
            ),
            (
                "a device's registry",
                offset_of!(Device, registry),
                (functions.backend_dev_backend_reg)(probe.cast()).addr(),
            ),
            (
                "a tensor's data",
                offset_of!(Tensor, data),
                (functions.get_data)(probe.cast()).addr(),
            ),
            (
                "a tensor's name",
                offset_of!(Tensor, name),
                (functions.get_name)(probe.cast())
                    .addr()
                    .wrapping_sub(probe.addr()),
            ),
            (
                "a tensor's end",
                size_of::<Tensor>(),
                (functions.tensor_overhead)().wrapping_sub(OBJECT_BYTES),
            ),
        ]
    };
    match measures.iter().find(|(_, ours, theirs)| ours != theirs) {
        Some((field, ours, theirs)) => Err(Error::mismatch(
            format_args!("ggml's ABI: the offset of {field}"),
            ours,
            theirs,
        )),
        None => Ok(()),
    }
}

pub fn api_version(of_cpu: &Registry) -> Result<()> {
    match of_cpu.api_version {
        abi::API_VERSION => Ok(()),
        other => Err(Error::mismatch(
            "ggml's ABI: api_version",
            abi::API_VERSION,
            other,
        )),
    }
}
