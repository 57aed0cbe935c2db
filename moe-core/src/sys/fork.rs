//! Telling a process from a forked copy of it, without a system call.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// A number that is larger in any child that is forked from now on.
pub fn fork_generation() -> u32 {
    #[cfg(unix)]
    {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Relaxed);
        }
        static REGISTER: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handler touches one atomic, which a forked child may do.
        REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) });
    }
    FORKS.load(Relaxed)
}
