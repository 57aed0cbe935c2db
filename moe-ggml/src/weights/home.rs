//! Where a tensor lies.
#![allow(unsafe_code)]

use super::Store;
use crate::host::Node;
use crate::interface::BUFFER_TYPE;

pub enum Home<'g> {
    /// It has no buffer yet.
    Undecided,
    /// It has an empty buffer of our type, which is how llama.cpp asks whether we want a weight.
    Offered,
    Ours(&'g Store),
    Elsewhere,
}

impl<'g> Home<'g> {
    pub fn of(node: Node<'g>) -> Self {
        let Some(buffer) = node.buffer() else {
            return Self::Undecided;
        };
        if !std::ptr::eq(buffer.buffer_type, &BUFFER_TYPE) {
            return Self::Elsewhere;
        }
        // SAFETY: ggml makes the empty buffers, without a context. We give the others a store, which
        // lasts as long as they do.
        let store = unsafe { buffer.context.cast::<Store>().as_ref() };
        store.map_or(Self::Offered, Self::Ours)
    }
}
