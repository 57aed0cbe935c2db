//! The CPUs of a process whose threads an OpenMP runtime has bound.
//!
//! Under `OMP_PROC_BIND` and its kin the runtime pins the main thread to one CPU, and every new
//! thread inherits that. The CPUs that the process was given survive only as the runtime's *places*.
#![allow(unsafe_code)]

use super::affinity;
use std::collections::BTreeSet;

/// The variables that can make a runtime bind threads.
const VARIABLES: [&str; 4] = [
    "OMP_PROC_BIND",
    "OMP_PLACES",
    "GOMP_CPU_AFFINITY",
    "KMP_AFFINITY",
];

/// The process's own CPUs together with the places of every loaded runtime, if there are any.
pub(super) fn bound_cpus() -> Option<Vec<usize>> {
    // Asking a runtime can start it, so none is asked without cause.
    if VARIABLES
        .iter()
        .all(|name| std::env::var_os(name).is_none())
    {
        return None;
    }
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let paths = maps
        .lines()
        .filter_map(|line| Some(&line[line.find('/')?..]));
    let runtimes: BTreeSet<&str> = paths.filter(|path| is_runtime(path)).collect();
    let mut cpus: BTreeSet<usize> = runtimes.into_iter().flat_map(places).collect();
    if cpus.is_empty() {
        return None;
    }
    cpus.extend(affinity::allowed());
    Some(cpus.into_iter().collect())
}

/// Lets a thread that we have started run on all of the process's CPUs, if OpenMP had bound the
/// one that started it.
pub fn leave_openmp_binding() {
    if let Some(cpus) = bound_cpus() {
        affinity::confine(&cpus);
    }
}

/// Wheels add a hash to these names.
fn is_runtime(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    ["libgomp", "libiomp", "libomp"]
        .iter()
        .any(|start| name.starts_with(start))
}

/// The CPUs in the places of the runtime at `path`.
#[cfg(target_os = "linux")]
fn places(path: &str) -> Vec<usize> {
    use std::ffi::{CString, c_int, c_void};
    use std::mem::transmute;

    type Count = unsafe extern "C" fn() -> c_int;
    type Size = unsafe extern "C" fn(c_int) -> c_int;
    type List = unsafe extern "C" fn(c_int, *mut c_int);

    let path = CString::new(path).unwrap_or_default();
    // SAFETY: the path ends in a zero, and with `RTLD_NOLOAD` no library's code starts. The handle
    // is never closed, which keeps the functions below in memory.
    let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    if library.is_null() {
        return Vec::new();
    }
    let names = [
        c"omp_get_num_places",
        c"omp_get_place_num_procs",
        c"omp_get_place_proc_ids",
    ];
    // SAFETY: the handle is open, and each name ends in a zero.
    let found = names.map(|name| unsafe { libc::dlsym(library, name.as_ptr()) });
    if found.iter().any(|function| function.is_null()) {
        return Vec::new();
    }
    // SAFETY: OpenMP 4.5 gives the three functions these types.
    let (count, size, list) = unsafe {
        (
            transmute::<*mut c_void, Count>(found[0]),
            transmute::<*mut c_void, Size>(found[1]),
            transmute::<*mut c_void, List>(found[2]),
        )
    };
    let mut cpus = Vec::new();
    // SAFETY: the places are those that the runtime counts, and each list has the size it states.
    unsafe {
        for place in 0..count() {
            let mut ids = vec![0; size(place) as usize];
            list(place, ids.as_mut_ptr());
            cpus.extend(ids.into_iter().map(|id| id as usize));
        }
    }
    cpus
}

#[cfg(not(target_os = "linux"))]
fn places(_: &str) -> Vec<usize> {
    Vec::new()
}
