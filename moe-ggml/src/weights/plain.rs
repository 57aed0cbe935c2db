//! Memory that the host has pointers into. It takes no room until it is written.
#![allow(unsafe_code)]

use memmap2::{MmapOptions, MmapRaw};
use moe_kernels::{Error, ErrorKind, Result};
use std::ops::Range;

/// As with any of ggml's buffers, it is the host's duty that no byte is read while it is written.
pub struct Plain(MmapRaw);

impl Plain {
    pub fn new(bytes: usize) -> Result<Self> {
        let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
        map.map(|map| Self(map.into())).map_err(|cause| {
            let message = format!("cannot map {bytes} bytes: {cause}");
            Error::new(ErrorKind::OutOfMemory, message)
        })
    }

    pub fn base(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    pub fn addresses(&self) -> Range<usize> {
        self.base().addr()..self.base().addr() + self.0.len()
    }

    /// A pointer to `len` bytes of this memory.
    fn at(&self, address: usize, len: usize) -> *mut u8 {
        let all = self.addresses();
        assert!(all.start <= address && address + len <= all.end);
        self.base().with_addr(address)
    }

    pub fn read(&self, address: usize, to: &mut [u8]) {
        // SAFETY: `at` has checked the range.
        unsafe {
            self.at(address, to.len())
                .copy_to(to.as_mut_ptr(), to.len())
        }
    }

    pub fn write(&self, address: usize, from: &[u8]) {
        // SAFETY: `at` has checked the range.
        unsafe {
            self.at(address, from.len())
                .copy_from(from.as_ptr(), from.len())
        }
    }

    pub fn fill(&self, addresses: Range<usize>, byte: u8) {
        let len = addresses.len();
        // SAFETY: `at` has checked the range.
        unsafe { self.at(addresses.start, len).write_bytes(byte, len) }
    }
}
