//! Learning when a buffer of weights is freed, since another model or adapter may get its addresses.

use super::guarded;
use crate::host::Node;
use crate::host::abi::{Buffer, FreeBuffer};
use crate::plugin::{Plugin, lock};
use std::collections::BTreeMap;
use std::sync::Mutex;

/// By the address of each buffer that we watch, the function that ours has replaced.
static WATCHED: Mutex<BTreeMap<usize, Option<FreeBuffer>>> = Mutex::new(BTreeMap::new());

/// Gives the address of a constant tensor's buffer. All that we keep under it is forgotten as that is freed.
pub fn watch_buffer_of(tensor: Node) -> usize {
    let buffer = tensor.buffer().expect("a constant has one").as_ptr();
    // SAFETY: the buffer lasts, its first slot has been checked, and ggml reads that only to free it.
    let replace = || unsafe { (&raw mut (*buffer).free).replace(Some(free)) };
    lock(&WATCHED).entry(buffer.addr()).or_insert_with(replace);
    buffer.addr()
}

unsafe extern "C" fn free(buffer: *mut Buffer) {
    let stock = lock(&WATCHED).remove(&buffer.addr()).flatten();
    guarded(|| {
        let plugin = Plugin::get();
        plugin.layers.forget(buffer.addr());
        lock(&plugin.tally).forget(buffer.addr());
        Ok(())
    });
    if let Some(stock) = stock {
        // SAFETY: it is this buffer's own function, and ggml frees a buffer once.
        unsafe { stock(buffer) }
    }
}
