//! Learning when a buffer of weights is written to, or is freed so that another model may get its addresses.

use super::{LAYERS, TALLY, guarded};
use crate::host::Node;
use crate::host::abi::{Buffer, Tensor};
use crate::plugin::lock;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Mutex;

/// By the address of each buffer that we watch, the functions that it had.
static WATCHED: Mutex<BTreeMap<usize, Buffer>> = Mutex::new(BTreeMap::new());

/// Gives the address of a constant tensor's buffer. All that we keep under it is forgotten as that changes.
pub fn watch_buffer_of(tensor: Node) -> usize {
    let buffer = tensor.buffer().expect("a constant has one").as_ptr();
    // SAFETY: the buffer lasts, and these slots have been checked. ggml reads them only to change or free
    // the buffer, which it must not do while a graph uses it.
    let replace = || unsafe {
        let stock = buffer.read();
        (*buffer).free = Some(free);
        (*buffer).memset_tensor = stock.memset_tensor.and(Some(memset_tensor));
        (*buffer).set_tensor = stock.set_tensor.and(Some(set_tensor));
        (*buffer).clear = stock.clear.and(Some(clear));
        stock
    };
    lock(&WATCHED).entry(buffer.addr()).or_insert_with(replace);
    buffer.addr()
}

/// Drops our layers on a watched buffer, and gives its own functions.
fn forget_layers(buffer: *mut Buffer) -> Option<Buffer> {
    guarded(|| {
        LAYERS.forget(buffer.addr());
        Ok(())
    });
    lock(&WATCHED).get(&buffer.addr()).copied()
}

unsafe extern "C" fn free(buffer: *mut Buffer) {
    let stock = forget_layers(buffer);
    lock(&WATCHED).remove(&buffer.addr());
    guarded(|| {
        lock(&TALLY).forget(buffer.addr());
        Ok(())
    });
    if let Some(stock) = stock.and_then(|it| it.free) {
        // SAFETY: `stock` is this buffer's own function, and ggml frees a buffer once.
        unsafe { stock(buffer) }
    }
}

unsafe extern "C" fn memset_tensor(
    buffer: *mut Buffer,
    tensor: *mut Tensor,
    value: u8,
    offset: usize,
    size: usize,
) {
    if let Some(stock) = forget_layers(buffer).and_then(|it| it.memset_tensor) {
        // SAFETY: `stock` is this buffer's own function, and gets the arguments that ggml meant for it.
        unsafe { stock(buffer, tensor, value, offset, size) }
    }
}

unsafe extern "C" fn set_tensor(
    buffer: *mut Buffer,
    tensor: *mut Tensor,
    bytes: *const c_void,
    offset: usize,
    size: usize,
) {
    if let Some(stock) = forget_layers(buffer).and_then(|it| it.set_tensor) {
        // SAFETY: `stock` is this buffer's own function, and gets the arguments that ggml meant for it.
        unsafe { stock(buffer, tensor, bytes, offset, size) }
    }
}

unsafe extern "C" fn clear(buffer: *mut Buffer, value: u8) {
    if let Some(stock) = forget_layers(buffer).and_then(|it| it.clear) {
        // SAFETY: `stock` is this buffer's own function, and gets the arguments that ggml meant for it.
        unsafe { stock(buffer, value) }
    }
}
