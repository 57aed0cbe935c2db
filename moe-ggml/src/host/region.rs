//! Some bytes of one of ggml's buffers, which may lie on a GPU.

use super::Host;
use super::abi::Buffer;
use std::ops::Range;
use std::ptr::NonNull;

/// Addresses mean something only within their buffer. Vulkan, for one, starts each buffer at the same address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Region {
    buffer: NonNull<Buffer>,
    start: usize,
    end: usize,
}

impl Region {
    /// # Safety
    /// The buffer must have these addresses, and last for as long as the result is used.
    pub unsafe fn new(buffer: NonNull<Buffer>, addresses: Range<usize>) -> Self {
        let Range { start, end } = addresses;
        Self { buffer, start, end }
    }

    pub(super) fn buffer(self) -> *mut Buffer {
        self.buffer.as_ptr()
    }

    /// It can be followed only in memory of the host's.
    pub fn address(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }

    pub fn len(self) -> usize {
        self.end - self.start
    }

    /// So many `bytes` from an `offset` on.
    pub fn part(self, offset: usize, bytes: usize) -> Self {
        assert!(offset + bytes <= self.len());
        let start = self.start + offset;
        let end = start + bytes;
        Self { start, end, ..self }
    }

    /// What the address of a tensor in this buffer must be a multiple of.
    pub fn alignment(self) -> usize {
        // SAFETY: the buffer lasts.
        unsafe { (Host::get().functions.backend_buffer_get_alignment)(self.buffer()) }
    }

    /// What is left from the first aligned address on.
    pub fn aligned(self) -> Self {
        let start = self.start.next_multiple_of(self.alignment()).min(self.end);
        Self { start, ..self }
    }

    /// One region for both, if they touch or overlap.
    pub fn union(self, other: Self) -> Option<Self> {
        let meet =
            self.buffer == other.buffer && self.start <= other.end && other.start <= self.end;
        let (start, end) = (self.start.min(other.start), self.end.max(other.end));
        meet.then_some(Self { start, end, ..self })
    }

    /// One region for both, if `next` starts where this one ends.
    pub fn followed_by(self, next: Self) -> Option<Self> {
        self.union(next).filter(|_| self.end == next.start)
    }

    /// What lies before `other`, and what lies after it. Either may be empty.
    pub fn without(self, other: Self) -> [Self; 2] {
        let [end, start] = match self.buffer == other.buffer {
            true => [other.start, other.end].map(|edge| edge.clamp(self.start, self.end)),
            false => [self.end; 2],
        };
        [Self { end, ..self }, Self { start, ..self }]
    }
}
