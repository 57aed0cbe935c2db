//! Our buffer type and its buffers. ggml has checked each range against its tensor.

use super::device::DEVICE;
use super::{guarded, name};
use crate::host::Node;
use crate::host::abi::{self, Buffer, BufferFunctions, BufferType, Tensor};
use crate::plugin::{Plugin, lock};
use crate::weights::{Form, Store, Weight};
use moe_kernels::internal::Machine;
use moe_kernels::{GgmlType, Result};
use std::slice;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A cache line, as in the CPU's buffers.
const ALIGNMENT: usize = 64;

pub static BUFFER_TYPE: BufferType = BufferType {
    get_name: name,
    alloc_buffer: allocate,
    get_alignment: alignment,
    sizes_and_is_host: [0; 3],
    device: Some(&DEVICE),
    context: 0,
};

const FUNCTIONS: BufferFunctions = BufferFunctions {
    free: Some(free),
    get_base: Some(base),
    init_tensor: 0,
    memset_tensor: Some(fill_tensor),
    set_tensor: Some(set_tensor),
    get_tensor: Some(get_tensor),
    other_copies: [0; 3],
    clear: Some(clear),
    reset: 0,
};

/// ggml cannot be told that a copy failed, so every later graph does.
static HAS_LOST_DATA: AtomicBool = AtomicBool::new(false);

pub fn has_lost_data() -> bool {
    HAS_LOST_DATA.load(Relaxed)
}

/// Runs a copy on a buffer's store.
///
/// # Safety
/// The buffer must come from [`allocate`].
unsafe fn copy(buffer: &Buffer, body: impl FnOnce(&Store) -> Result<()>) {
    // SAFETY: then its context is a store.
    let store = unsafe { &*buffer.context.cast::<Store>() };
    if guarded(|| body(store)).is_none() {
        HAS_LOST_DATA.store(true, Relaxed);
    }
}

extern "C" fn alignment(_: *const BufferType) -> usize {
    ALIGNMENT
}

extern "C" fn allocate(_: *const BufferType, bytes: usize) -> *mut Buffer {
    let allocate = || {
        // Unlike a mapped file, packed weights cannot be dropped and read again.
        let what = "the weights, which stay in memory under this plug-in,";
        Machine::host().check_memory(what, bytes)?;
        let store = Box::into_raw(Box::new(Store::new(bytes)?));
        let init = Plugin::get().host.functions.backend_buffer_init;
        // SAFETY: the functions expect this context.
        Ok(unsafe { init(&BUFFER_TYPE, FUNCTIONS, store.cast(), bytes) })
    };
    guarded(allocate).unwrap_or_default()
}

unsafe extern "C" fn free(buffer: &Buffer) {
    guarded(|| {
        // SAFETY: `allocate` made the box, and ggml frees a buffer once.
        drop(unsafe { Box::from_raw(buffer.context.cast::<Store>()) });
        Ok(())
    });
}

unsafe extern "C" fn base(buffer: &Buffer) -> *mut u8 {
    // SAFETY: ggml passes one of our buffers.
    unsafe { &*buffer.context.cast::<Store>() }.base()
}

unsafe extern "C" fn clear(buffer: &Buffer, byte: u8) {
    // SAFETY: ggml passes one of our buffers.
    unsafe { copy(buffer, |store| store.clear(byte)) }
}

unsafe extern "C" fn fill_tensor(buffer: &Buffer, to: &Tensor, byte: u8, at: usize, len: usize) {
    let address = to.data.addr() + at;
    // SAFETY: ggml passes one of our buffers.
    unsafe { copy(buffer, |store| store.fill(address..address + len, byte)) }
}

unsafe extern "C" fn get_tensor(
    buffer: &Buffer,
    from: &Tensor,
    to: *mut u8,
    at: usize,
    len: usize,
) {
    // SAFETY: ggml passes one of our buffers, and room for `len` bytes, which are set first.
    unsafe {
        to.write_bytes(0, len);
        let to = slice::from_raw_parts_mut(to, len);
        copy(buffer, |store| store.read(from.data.addr() + at, to))
    }
}

unsafe extern "C" fn set_tensor(
    buffer: &Buffer,
    to: &Tensor,
    from: *const u8,
    at: usize,
    len: usize,
) {
    let plugin = Plugin::get();
    // SAFETY: ggml passes one of our buffers, a tensor in it, and `len` bytes.
    unsafe {
        let node = Node::new(&plugin.host.functions, to);
        let bytes = slice::from_raw_parts(from, len);
        copy(buffer, |store| match pack(plugin, buffer, node, bytes) {
            Some(weight) => store.insert(to.data.addr(), weight),
            None => store.write(to.data.addr() + at, bytes),
        })
    }
}

/// Packs a tensor that comes whole and seems to be a weight. ggml's kernels run any other.
fn pack(plugin: &Plugin, buffer: &Buffer, node: Node, bytes: &[u8]) -> Option<Weight> {
    let form = Form::of(node).ok()?;
    let is_weight = match buffer.usage {
        abi::WEIGHTS => true,
        abi::COMPUTE => false,
        _ => form.ggml_type != GgmlType::F32,
    };
    if !is_weight || bytes.len() != form.bytes() {
        return None;
    }
    // llama.cpp tells us its number of threads only once it has a context.
    let pack = || Weight::pack(plugin, &node.name(), form, bytes);
    let weight = plugin.host_threads.using(None, pack);
    let weight = weight
        .inspect_err(|why| log::warn!("{why}; it is left to ggml's kernels"))
        .ok()?;
    lock(&plugin.tally).note_packed(form.matrices > 1, weight.stack.bytes());
    Some(weight)
}
