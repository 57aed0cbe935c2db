//! What this process has inherited from its parent, and must pass on to the command as it was.
#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static IGNORED_SIGPIPE: AtomicBool = AtomicBool::new(false);

/// Rust's runtime ignores SIGPIPE before `main`, so the parent's choice has to be read earlier.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = note_sigpipe;

extern "C" fn note_sigpipe() {
    // SAFETY: zeros are a valid action, and without a new one the call only reads the present one.
    let action = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGPIPE, std::ptr::null(), &mut action);
        action
    };
    IGNORED_SIGPIPE.store(action.sa_sigaction == libc::SIG_IGN, Relaxed);
}

/// `Command` makes SIGPIPE fatal. This undoes that if the parent had it ignored, as systemd does.
pub fn keep_sigpipe(host: &mut Command) {
    if IGNORED_SIGPIPE.load(Relaxed) {
        // SAFETY: `signal` may be called between a fork and an exec.
        unsafe {
            host.pre_exec(|| {
                libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                Ok(())
            })
        };
    }
}

/// Whether orphans become children of this process, as they do of a container's first one.
pub fn adopts_orphans() -> bool {
    let mut is_subreaper: libc::c_int = 0;
    // SAFETY: the call writes one integer.
    unsafe { libc::prctl(libc::PR_GET_CHILD_SUBREAPER, &mut is_subreaper) };
    process::id() == 1 || is_subreaper != 0
}

/// Keeps a helper from holding the command's pipes and sockets open. It gets the three standard files only.
pub fn withhold_other_files(helper: &mut Command) {
    let withhold = || {
        // SAFETY: the call only marks files to be closed by the exec. Before Linux 5.11 it fails, and the files stay
        // open.
        unsafe {
            libc::syscall(
                libc::SYS_close_range,
                3,
                u32::MAX,
                libc::CLOSE_RANGE_CLOEXEC,
            )
        };
        Ok(())
    };
    // SAFETY: a system call may be made between a fork and an exec.
    unsafe { helper.pre_exec(withhold) };
}
