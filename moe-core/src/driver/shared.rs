//! Scratch that the tasks of a round reach at the same time.
#![allow(unsafe_code)]

use bytemuck::Pod;
use std::marker::PhantomData;
use std::sync::atomic::AtomicU32;

/// Bytes that several threads write, each in places of its own. Bounds and alignment are checked; overlap is not.
#[derive(Clone, Copy)]
pub(super) struct Shared<'a> {
    start: *mut u8,
    len: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: every access goes through the unsafe methods below, whose callers rule out races.
unsafe impl Sync for Shared<'_> {}

impl<'a> Shared<'a> {
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self {
            start: bytes.as_mut_ptr(),
            len: bytes.len(),
            borrow: PhantomData,
        }
    }

    #[inline]
    fn locate<T>(self, offset: usize, count: usize) -> *mut T {
        let start = self.start.wrapping_add(offset).cast::<T>();
        assert!(
            offset <= self.len
                && count <= (self.len - offset) / size_of::<T>()
                && start.is_aligned()
        );
        start
    }

    /// # Safety
    /// Nothing may write these bytes while the slice lives.
    #[inline]
    pub unsafe fn read<T: Pod>(self, offset: usize, count: usize) -> &'a [T] {
        // SAFETY: `locate` checks the range, and the rest is the caller's duty.
        unsafe { std::slice::from_raw_parts(self.locate(offset, count), count) }
    }

    /// # Safety
    /// Nothing else may reach these bytes while the slice lives.
    #[inline]
    pub unsafe fn write<T: Pod>(self, offset: usize, count: usize) -> &'a mut [T] {
        // SAFETY: likewise.
        unsafe { std::slice::from_raw_parts_mut(self.locate(offset, count), count) }
    }
}

/// Lets threads count on plain integers.
pub(super) fn atomics(values: &mut [u32]) -> &[AtomicU32] {
    // SAFETY: the two types have one layout, and the borrow is exclusive.
    unsafe { std::slice::from_raw_parts(values.as_mut_ptr().cast(), values.len()) }
}
