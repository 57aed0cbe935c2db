//! Large buffers, and allocation that fails with an error.
#![allow(unsafe_code)]

use super::{Machine, numa};
use crate::base::{Error, ErrorKind, Result};
use memmap2::MmapMut;
use std::fmt::Display;
use std::ops::{Deref, DerefMut, Range};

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

/// Makes room for `count` more values, with an error where `Vec` would abort or the system would
/// kill the process.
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
    map: Option<MmapMut>,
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
            map: Some(map),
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

    /// Asks that the untouched pages of `bytes` come from a NUMA node.
    pub(crate) fn prefer_node(&self, bytes: Range<usize>, node: usize) {
        assert!(bytes.end <= self.len());
        if let Some(map) = &self.map {
            let start = (self.range.start + bytes.start) / PAGE * PAGE;
            numa::prefer_node(&map[start..self.range.start + bytes.end], node);
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.map {
            Some(map) => &map[self.range.clone()],
            // Even without bytes it must be aligned, or it could not be cast.
            None => bytemuck::cast_slice::<u128, u8>(&[]),
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.map {
            Some(map) => &mut map[self.range.clone()],
            None => bytemuck::cast_slice_mut::<u128, u8>(&mut []),
        }
    }
}
