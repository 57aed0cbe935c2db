//! Placing memory on NUMA nodes.
#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Asks that the untouched ones of some whole `pages` come from a node, unless the user has set a
/// policy of their own, as with `numactl`. A full node leaves them to the usual policy, and so does
/// a refusal, which is reported once.
pub(super) fn prefer_node(pages: &[u8], node: usize) {
    static REPORTED: AtomicBool = AtomicBool::new(false);
    if let Err(cause) = try_to_prefer(pages, node)
        && !REPORTED.swap(true, Relaxed)
    {
        log::warn!(
            "memory cannot be placed on NUMA node {node}, so threads may read remote memory; mbind \
             was refused: {cause}. Under Docker, add --cap-add SYS_NICE"
        );
    }
}

#[cfg(target_os = "linux")]
fn try_to_prefer(pages: &[u8], node: usize) -> io::Result<()> {
    const MPOL_DEFAULT: libc::c_int = 0;
    const MPOL_PREFERRED: libc::c_long = 1;
    const NONE: usize = 0;

    let mut policy = MPOL_DEFAULT;
    // SAFETY: without a mask, an address or flags, this writes just the thread's policy. If it is
    // refused, `policy` stays as it is.
    unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut policy,
            NONE,
            NONE,
            NONE,
            NONE,
        )
    };
    if policy != MPOL_DEFAULT {
        return Ok(());
    }
    // Linux ignores the last bit of the mask, hence a spare word.
    let mut mask = vec![0u64; node / 64 + 2];
    mask[node / 64] = 1 << (node % 64);
    // SAFETY: a policy changes no byte of `pages`, and no more bits are read than `mask` has.
    let status = unsafe {
        libc::syscall(
            libc::SYS_mbind,
            pages.as_ptr(),
            pages.len(),
            MPOL_PREFERRED,
            mask.as_ptr(),
            64 * mask.len(),
            NONE,
        )
    };
    match status {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(not(target_os = "linux"))]
fn try_to_prefer(_: &[u8], _: usize) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
