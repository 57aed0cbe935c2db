//! Large buffers, and allocation that fails with an error.
#![allow(unsafe_code)]

use super::{DisjointBytes, Machine, numa};
use crate::base::{Error, ErrorKind, Result};
use memmap2::{MmapMut, MmapRaw};
use std::fmt::Display;
use std::ops::{Deref, DerefMut, Range};
use std::slice;

/// A multiple of the page size on every supported system.
const PAGE: usize = 64 << 10;
/// From this many bytes on, an allocation is worth reading the memory limits for.
const LARGE: usize = 64 << 20;

fn out_of_memory(bytes: usize, cause: impl Display) -> Error {
    Error::new(
        ErrorKind::OutOfMemory,
        format_args!("cannot allocate {bytes} bytes: {cause}"),
    )
}

/// Reserves space for `count` more values, with an error where `Vec` would abort or the system would kill the process.
///
/// The error names `subject`, the file or tensor that the values are for.
pub fn reserve<T>(values: &mut Vec<T>, count: usize, subject: impl Display) -> Result<()> {
    let bytes = count.saturating_mul(size_of::<T>());
    if bytes >= LARGE {
        Machine::host()
            .check_memory("the values", bytes)
            .map_err(|error| error.about(&subject))?;
    }
    values
        .try_reserve_exact(count)
        .map_err(|cause| out_of_memory(bytes, cause).about(subject))
}

/// Takes the first `len` bytes off `bytes`, as values that they are aligned for.
pub fn take<'a, T: bytemuck::Pod>(bytes: &mut &'a mut [u8], len: usize) -> &'a mut [T] {
    let taken = bytes
        .split_off_mut(..len)
        .expect("the scratch was sized for this");
    bytemuck::cast_slice_mut(taken)
}

/// Zeroed bytes that end at a guard page, so an overrun faults. The start is as aligned as the
/// length.
///
/// They come straight from the system: dropping a layer gives its memory back.
#[derive(Default)]
pub struct Buffer {
    map: Option<MmapRaw>,
    range: Range<usize>,
}

impl Buffer {
    /// Maps `len` bytes. No page is touched.
    pub fn new(len: usize) -> Result<Self> {
        if len == 0 {
            return Ok(Self::default());
        }
        let end = len.min(isize::MAX as usize).next_multiple_of(PAGE);
        let map = MmapMut::map_anon(end + PAGE)
            .map_err(|cause| out_of_memory(len, &cause).caused_by(cause))?;
        // Both are refinements, and the buffer works if the system refuses them.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, 0, end);
        #[cfg(unix)]
        // SAFETY: the guard lies in this mapping, and outside the range that is handed out.
        unsafe {
            libc::mprotect(
                map.as_ptr().add(end).cast_mut().cast(),
                PAGE,
                libc::PROT_NONE,
            )
        };
        Ok(Self {
            map: Some(map.into()),
            range: end - len..end,
        })
    }

    /// Grows to at least `len` bytes. The contents are not kept.
    pub fn grow(&mut self, len: usize) -> Result<()> {
        if self.len() < len {
            *self = Self::default();
            *self = Self::new(len)?;
        }
        Ok(())
    }

    /// The bytes, for several threads to write. They lie in a mapping, so `&self` does not make them
    /// immutable.
    ///
    /// # Safety
    /// Nothing else may borrow the bytes while the result is in use.
    pub(super) unsafe fn disjoint(&self) -> DisjointBytes<'_> {
        // SAFETY: these are the buffer's bytes, and the caller rules out other borrows.
        unsafe { DisjointBytes::from_raw_parts(self.start(), self.range.len()) }
    }

    fn start(&self) -> *mut u8 {
        match &self.map {
            Some(map) => map.as_mut_ptr().wrapping_add(self.range.start),
            // Even without bytes it must be aligned, or it could not be cast.
            None => std::ptr::dangling_mut::<u128>().cast(),
        }
    }

    /// Asks that the untouched pages of `bytes` come from a NUMA node.
    pub(crate) fn prefer_node(&self, bytes: Range<usize>, node: usize) {
        assert!(bytes.end <= self.len());
        if let Some(map) = &self.map {
            let start = (self.range.start + bytes.start) / PAGE * PAGE;
            let len = self.range.start + bytes.end - start;
            // SAFETY: the mapping is readable from its start to the end of the buffer.
            let pages = unsafe { slice::from_raw_parts(map.as_ptr().add(start), len) };
            numa::prefer_node(pages, node);
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the buffer owns these mapped bytes.
        unsafe { slice::from_raw_parts(self.start(), self.range.len()) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the buffer owns these mapped bytes, and is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start(), self.range.len()) }
    }
}
