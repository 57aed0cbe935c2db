//! The CPUs that a thread may run on.
#![allow(unsafe_code)]

/// Room for 8192 CPUs, the most that Linux supports.
#[cfg(target_os = "linux")]
type Mask = [u64; 128];

/// The CPUs in the process's affinity mask.
pub fn allowed() -> Vec<usize> {
    #[cfg(target_os = "linux")]
    {
        let mut mask: Mask = [0; _];
        // SAFETY: the call writes at most the size given.
        let status = unsafe {
            libc::sched_getaffinity(libc::getpid(), size_of::<Mask>(), mask.as_mut_ptr().cast())
        };
        if status == 0 {
            let is_set = |cpu: &usize| mask[cpu / 64] >> (cpu % 64) & 1 == 1;
            return (0..64 * mask.len()).filter(is_set).collect();
        }
    }
    (0..std::thread::available_parallelism().map_or(1, usize::from)).collect()
}

/// Keeps the calling thread on `cpus`. If the system refuses, the thread keeps the mask that it
/// has, and that is reported once.
pub fn confine(cpus: &[usize]) {
    #[cfg(target_os = "linux")]
    {
        use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

        let mut mask: Mask = [0; _];
        for cpu in cpus {
            if let Some(word) = mask.get_mut(cpu / 64) {
                *word |= 1 << (cpu % 64);
            }
        }
        // SAFETY: the call reads at most the size given.
        let status = unsafe { libc::sched_setaffinity(0, size_of::<Mask>(), mask.as_ptr().cast()) };
        if status != 0 {
            static REPORTED: AtomicBool = AtomicBool::new(false);
            let cause = std::io::Error::last_os_error();
            if !REPORTED.swap(true, Relaxed) {
                log::warn!("threads cannot be kept on their NUMA nodes or CPUs: {cause}");
            }
        }
    }
    let _ = cpus;
}
