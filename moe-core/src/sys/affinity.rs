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
/// has.
pub fn confine(cpus: &[usize]) {
    #[cfg(target_os = "linux")]
    {
        let mut mask: Mask = [0; _];
        for cpu in cpus {
            if let Some(word) = mask.get_mut(cpu / 64) {
                *word |= 1 << (cpu % 64);
            }
        }
        // SAFETY: the call reads at most the size given.
        unsafe { libc::sched_setaffinity(0, size_of::<Mask>(), mask.as_ptr().cast()) };
    }
    let _ = cpus;
}
