//! Whether the host lays its structs out as [`abi`](super::abi) does. ggml's own number for its ABI misses
//! changes that matter to us, and counts others that do not, so we measure.

use super::abi::{Backend, Buffer, Device, Graph, Registry, Tensor};
use super::functions::Functions;
use super::{Context, Library};
use moe_core::{Error, Result};
use std::ffi::{CStr, c_char, c_void};
use std::mem::offset_of;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// Older versions have other slots in their tables, and some as many.
const OLDEST: [u32; 2] = [0, 11];
/// What `ggml_tensor_overhead` adds to the size of a tensor.
const OBJECT_BYTES: usize = 32;
const TOO_NEW: &str = "this ggml is newer than any that moe-kernels knows, so update moe-kernels";

pub fn version(library: &Library) -> Result<()> {
    // SAFETY: in every version that has it, it takes nothing and gives a static string.
    let text = unsafe {
        let get = library.function::<unsafe extern "C" fn() -> *const c_char>("ggml_version");
        get.map_or("one too old to say".into(), |get| {
            CStr::from_ptr(get()).to_string_lossy()
        })
    };
    let mut numbers = text.split('.').map(|number| number.parse().unwrap_or(0));
    if [(); 2].map(|()| numbers.next().unwrap_or(0)) >= OLDEST {
        return Ok(());
    }
    let [major, minor] = OLDEST;
    Err(Error::mismatch(
        "ggml's version",
        format_args!("{major}.{minor} or newer"),
        format_args!("{text}; update the host to one with a llama.cpp of May 2026 or later"),
    ))
}

/// Says what to do about a difference that only a later version can have.
pub fn as_too_new(difference: Error) -> Error {
    Error::unsupported(format_args!("{difference}; {TOO_NEW}"))
}

/// Measures where the host keeps the field that follows each table of functions.
///
/// Its getters are given a probe in which each word holds its own offset, so they return the offset
/// of their field.
pub fn layouts(functions: &Functions) -> Result<()> {
    let mut words: [usize; 128] = std::array::from_fn(|index| index * size_of::<usize>());
    let probe = words.as_mut_ptr();
    // SAFETY: each of these reads at most one field, and the probe is larger than any such struct.
    let measures = unsafe {
        [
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
    if let Some((field, ours, theirs)) = measures.iter().find(|(_, ours, theirs)| ours != theirs) {
        let what = format_args!("ggml's ABI: the offset of {field}");
        return Err(Error::mismatch(what, ours, theirs));
    }
    registry_slot(functions)?;
    buffer_slot(functions)?;
    writing_slots(functions)?;
    transfer_slots(functions)
}

fn moved(slot: &str) -> Error {
    Error::unsupported(format_args!("ggml's ABI: {slot} is not in its slot"))
}

/// A registry has no getter, so this asks one that has only that slot.
fn registry_slot(functions: &Functions) -> Result<()> {
    extern "C" fn echo(_: *mut Registry, name: *const c_char) -> *const c_void {
        name.cast()
    }
    let mut probe = Registry {
        api_version: 0,
        get_name: None,
        get_device_count: None,
        get_device: 0,
        get_proc_address: Some(echo),
        context_and_room: [0; 8],
    };
    let name = c"probe".as_ptr();
    // SAFETY: the slot is optional, so ggml does not call one that is null.
    let answer = unsafe { (functions.backend_reg_get_proc_address)(&mut probe, name) };
    (answer == name.cast())
        .then_some(())
        .ok_or_else(|| moved("get_proc_address"))
}

/// A buffer that borrows its memory differs from one that owns it only in having nothing to free.
fn buffer_slot(functions: &Functions) -> Result<()> {
    #[repr(align(64))]
    struct Memory([u8; 64]);
    let mut memory = Memory([0; 64]);
    // SAFETY: the memory is aligned as ggml wants, and outlives its buffer. Each buffer has a first word.
    let can_free = unsafe {
        [
            (functions.backend_cpu_buffer_from_ptr)(memory.0.as_mut_ptr().cast(), 64),
            (functions.backend_buft_alloc_buffer)((functions.backend_cpu_buffer_type)(), 64),
        ]
        .map(|buffer| {
            let can_free = buffer.as_ref().map(|it| it.free.is_some());
            (functions.backend_buffer_free)(buffer);
            can_free
        })
    };
    (can_free == [Some(false), Some(true)])
        .then_some(())
        .ok_or_else(|| moved("free_buffer"))
}

/// Writes to a buffer through each of ggml's calls, while its slots have functions that only leave a mark.
fn writing_slots(functions: &Functions) -> Result<()> {
    static MARKS: AtomicU8 = AtomicU8::new(0);
    extern "C" fn memset(_: *mut Buffer, _: *mut Tensor, _: u8, _: usize, _: usize) {
        MARKS.fetch_or(1, Relaxed);
    }
    extern "C" fn set(_: *mut Buffer, _: *mut Tensor, _: *const c_void, _: usize, _: usize) {
        MARKS.fetch_or(2, Relaxed);
    }
    extern "C" fn clear(_: *mut Buffer, _: u8) {
        MARKS.fetch_or(4, Relaxed);
    }
    #[repr(align(64))]
    struct Memory([u8; 64]);
    let mut memory = Memory([0; 64]);
    let data = memory.0.as_mut_ptr();
    // SAFETY: the memory is aligned and outlives its buffer, whose table is longer than ours in every version.
    // The tensor is one F32 in that buffer, and its other fields may be zero.
    let marks = unsafe {
        let buffer = (functions.backend_cpu_buffer_from_ptr)(data.cast(), 64);
        let stock = buffer.read();
        buffer.write(Buffer {
            memset_tensor: Some(memset),
            set_tensor: Some(set),
            clear: Some(clear),
            ..stock
        });
        let mut tensor = Tensor {
            buffer,
            shape: [1; 4],
            strides: [size_of::<f32>(); 4],
            data,
            ..std::mem::zeroed()
        };
        let taken = || MARKS.swap(0, Relaxed);
        (functions.backend_tensor_memset)(&mut tensor, 0, 0, 4);
        let of_memset = taken();
        (functions.backend_tensor_set)(&mut tensor, [0u8; 4].as_ptr().cast(), 0, 4);
        let of_set = taken();
        (functions.backend_buffer_clear)(buffer, 0);
        buffer.write(stock);
        (functions.backend_buffer_free)(buffer);
        [of_memset, of_set, taken()]
    };
    (marks == [1, 2, 4])
        .then_some(())
        .ok_or_else(|| moved("a function that writes to a buffer"))
}

/// Uploads and copies through a backend whose other slots are empty. ggml then falls back on the tensors' buffer, if
/// it looks for these functions anywhere else.
fn transfer_slots(functions: &Functions) -> Result<()> {
    static MARKS: AtomicU8 = AtomicU8::new(0);
    extern "C" fn upload(_: *mut Backend, _: *mut Tensor, _: *const c_void, _: usize, _: usize) {
        MARKS.fetch_or(1, Relaxed);
    }
    extern "C" fn copy(_: *mut Backend, _: *mut Backend, _: *mut Tensor, _: *mut Tensor) -> bool {
        MARKS.fetch_or(2, Relaxed);
        true
    }
    let mut words = [0usize; 64];
    let backend: *mut Backend = words.as_mut_ptr().cast();
    // SAFETY: the words have room for a backend, and these calls use only slots that may be empty. Each tensor is one
    // F32 in the buffer, and its other fields may be zero.
    unsafe {
        (&raw mut (*backend).set_tensor_async).write(Some(upload));
        (&raw mut (*backend).cpy_tensor_async).write(Some(copy));
        let buffer =
            (functions.backend_buft_alloc_buffer)((functions.backend_cpu_buffer_type)(), 64);
        let [mut from, mut to] = [0, 4].map(|offset| Tensor {
            buffer,
            shape: [1; 4],
            strides: [size_of::<f32>(); 4],
            data: (functions.backend_buffer_get_base)(buffer).add(offset),
            ..std::mem::zeroed()
        });
        (functions.backend_tensor_set_async)(backend, &mut from, [0u8; 4].as_ptr().cast(), 0, 4);
        (functions.backend_tensor_copy_async)(backend, backend, &mut from, &mut to);
        (functions.backend_buffer_free)(buffer);
    }
    (MARKS.swap(0, Relaxed) == 3)
        .then_some(())
        .ok_or_else(|| moved("a function that uploads to a backend"))
}

/// Whether graphs are as [`Graph`] says, and so end with their `uid`. A new graph's list of nodes follows its struct.
pub fn graphs_have_uids(functions: &'static Functions) -> Result<bool> {
    let context = Context::new(functions, 0, 1)?;
    let graph = context.new_graph();
    // SAFETY: the graph is new, and its `uid` is read only if the struct is as long as ours.
    unsafe {
        let nodes = (functions.graph_nodes)(graph);
        Ok(nodes.addr() - graph.addr() == size_of::<Graph>()
            && ((*graph).capacity, (*graph).nodes, (*graph).uid) == (1, nodes, 0))
    }
}
