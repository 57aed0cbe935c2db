//! Scratch that the tasks of a phase reach at the same time.
#![allow(unsafe_code)]

use bytemuck::Pod;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::AtomicU32;

/// Bytes that several threads write, each in places of its own. Bounds and alignment are checked;
/// overlap is not.
#[derive(Clone, Copy)]
pub struct DisjointBytes<'a> {
    start: *mut u8,
    len: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: every access goes through the unsafe methods below, whose callers rule out races.
unsafe impl Sync for DisjointBytes<'_> {}

impl<'a> DisjointBytes<'a> {
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self {
            start: bytes.as_mut_ptr(),
            len: bytes.len(),
            borrow: PhantomData,
        }
    }

    /// # Safety
    /// The `len` bytes from `start` must be writable for `'a`, and reached only through such values.
    pub(super) unsafe fn from_raw_parts(start: *mut u8, len: usize) -> Self {
        Self {
            start,
            len,
            borrow: PhantomData,
        }
    }

    /// The whole, aligned values in `bytes`.
    #[inline]
    fn locate<T>(self, bytes: Range<usize>) -> *mut [T] {
        let start = self.start.wrapping_add(bytes.start).cast::<T>();
        assert!(bytes.start <= bytes.end && bytes.end <= self.len && start.is_aligned());
        std::ptr::slice_from_raw_parts_mut(start, bytes.len() / size_of::<T>())
    }

    /// # Safety
    /// Nothing may write these bytes while the slice lives.
    #[inline]
    pub unsafe fn read<T: Pod>(self, bytes: Range<usize>) -> &'a [T] {
        // SAFETY: `locate` keeps the slice within the borrow, any bytes are a valid `T`, and the
        // caller rules out writers.
        unsafe { &*self.locate(bytes) }
    }

    /// # Safety
    /// Nothing else may reach these bytes while the slice lives.
    #[inline]
    pub unsafe fn write<T: Pod>(self, bytes: Range<usize>) -> &'a mut [T] {
        // SAFETY: `locate` keeps the slice within the exclusive borrow, any bytes are a valid `T`,
        // and the caller rules out every other access.
        unsafe { &mut *self.locate(bytes) }
    }
}

/// Lets threads count on plain integers.
pub fn atomics(values: &mut [u32]) -> &[AtomicU32] {
    // SAFETY: the two types have one layout, and the borrow is exclusive.
    unsafe { std::slice::from_raw_parts(values.as_mut_ptr().cast(), values.len()) }
}
