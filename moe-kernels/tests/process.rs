//! What can be seen only from a process that does nothing else. It has one test, so that nothing
//! runs beside it.
#![cfg(all(target_os = "linux", feature = "bf16", feature = "k2"))]
#![allow(unsafe_code)]

#[path = "suite/warnings.rs"]
#[allow(dead_code)]
mod warnings;

use moe_kernels::host::Machine;
use moe_kernels::testing::sample::SampleExperts;
use moe_kernels::testing::{Generated, Rng, variant};
use moe_kernels::*;
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fs, io::Write, path::Path, time::Duration};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the layout is valid, as `GlobalAlloc` requires.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from `alloc` above, which took it from the system with this
        // layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// It is empty once the task has ended.
fn status(task: &str, field: &str) -> String {
    let text = fs::read_to_string(format!("/proc/{task}/status")).unwrap_or_default();
    let value = text.lines().find_map(|line| line.strip_prefix(field));
    value.unwrap_or_default().trim().to_owned()
}

fn resident(field: &str) -> usize {
    status("self", field)
        .trim_end_matches(" kB")
        .parse::<usize>()
        .unwrap()
        << 10
}

/// Waits for what other threads are bound to do. The limit only keeps a fault from hanging the
/// test.
#[track_caller]
fn eventually(what: &str, holds: impl Fn() -> bool) {
    for _ in 0..60_000 {
        if holds() {
            return;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    panic!("it never came true that {what}");
}

/// Whether the process maps any file of this folder.
fn maps_from(folder: &Path) -> bool {
    fs::read_to_string("/proc/self/maps")
        .unwrap()
        .contains(folder.to_str().unwrap())
}

fn workers() -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task")
        .unwrap()
        .map(|task| format!("self/task/{}", task.unwrap().file_name().display()));
    tasks
        .filter(|task| status(task, "Name:").starts_with("moe-"))
        .collect()
}

#[test]
fn memory_threads_and_forks() {
    let folder = tempfile::tempdir().unwrap();
    let threads = Threads::new(3).unwrap();
    Generated::new("qwen2_moe", variant("bf16"), [20, 4, 1024, 512])
        .save(folder.path())
        .unwrap();
    let model = Model::open(folder.path()).unwrap();
    let mask = status("thread-self", "Cpus_allowed:");
    let hidden = Rng(1).normals(100 * 1024);
    let mut output = vec![0f32; 100 * 1024];
    let mut workspace = Workspace::new();

    // Loading holds the packed weights, and only a few pieces of the file beside them.
    let before = resident("VmRSS:");
    fs::write("/proc/self/clear_refs", "5").unwrap();
    let layer = model
        .layer(1)
        .options(Options::new().threads(threads.clone()))
        .load()
        .unwrap();
    assert!(resident("VmHWM:") < before + layer.experts().weight_bytes() + (16 << 20));

    // The checkpoint is not needed any more, and warm calls allocate nothing.
    fs::write(folder.path().join("model.safetensors"), "").unwrap();
    let mut call = |tokens: usize| {
        layer
            .forward(
                &mut workspace,
                &hidden[..tokens * 1024],
                &mut output[..tokens * 1024],
            )
            .unwrap();
        output[0]
    };
    assert!(!maps_from(folder.path()));
    // A thread allocates as it starts, so each worker must have run before the count does.
    let all_three = std::sync::Barrier::new(3);
    threads.each(0..3, |_| Ok(_ = all_three.wait())).unwrap();
    call(100);
    let allocations = ALLOCATIONS.load(Relaxed);
    let first = [100, 7, 1].map(&mut call)[2];
    assert_eq!(ALLOCATIONS.load(Relaxed), allocations);

    // Idle workers sleep without waking, and the caller's own affinity is untouched.
    assert_eq!(workers().len(), 2);
    let is_asleep = |task: &String| status(task, "State:").starts_with('S');
    let wake_ups = || {
        Vec::from_iter(
            workers()
                .iter()
                .map(|task| status(task, "voluntary_ctxt_switches:")),
        )
    };
    eventually("idle workers stay asleep", || {
        let before = wake_ups();
        std::thread::sleep(Duration::from_millis(200));
        workers().iter().all(is_asleep) && wake_ups() == before
    });
    assert_eq!(status("thread-self", "Cpus_allowed:"), mask);

    // SAFETY: the child makes one call and exits at once.
    unsafe {
        let (child, mut outcome) = (libc::fork(), -1);
        if child == 0 {
            libc::alarm(600);
            libc::_exit(i32::from(
                call(1) != first || status("self", "Threads:") != "3",
            ));
        }
        assert!(
            libc::waitpid(child, &mut outcome, 0) == child && outcome == 0,
            "the forked child ended with {outcome}"
        );
    }

    // A pool's threads end with its last handle.
    drop((layer, threads));
    eventually("the workers end", || workers().is_empty());

    pinning();
    placement(folder.path());
}

/// Each pinned worker has one CPU, and only those that have tasks are woken.
fn pinning() {
    let mask = status("thread-self", "Cpus_allowed:");
    let threads = Threads::pinned(Some(4)).unwrap();
    let is_one_cpu = |task: &String| status(task, "Cpus_allowed_list:").parse::<usize>().is_ok();
    let is_asleep = |task: &String| status(task, "State:").starts_with('S');
    let sleeps = || {
        Vec::from_iter(
            workers()
                .iter()
                .map(|task| status(task, "voluntary_ctxt_switches:")),
        )
    };
    eventually("three workers pin themselves and sleep", || {
        let before = sleeps();
        std::thread::sleep(Duration::from_millis(200));
        let all = workers();
        all.len() == 3
            && all.iter().all(is_one_cpu)
            && all.iter().all(is_asleep)
            && sleeps() == before
    });
    let before = sleeps();
    let both = std::sync::Barrier::new(2);
    threads.each(0..2, |_| Ok(_ = both.wait())).unwrap();
    eventually("the one that was woken sleeps again", || sleeps() != before);
    let woken = sleeps()
        .into_iter()
        .zip(before)
        .filter(|(now, before)| now != before);
    assert_eq!(woken.count(), 1);
    assert_eq!(status("thread-self", "Cpus_allowed:"), mask);
    drop(threads);
    eventually("the workers end", || workers().is_empty());
}

/// On two nodes, workers stay within their node's share of the affinity mask, and only the weights
/// and the workers' scratch prefer a node.
fn placement(root: &Path) {
    let (id, cpu) = Machine::host()
        .nodes()
        .first()
        .map_or((0, 0), |node| (node.id, node.cpus[0]));
    // The system has no node 900, and refuses to bind memory to it.
    for node in [id, 900].map(|id| root.join(format!("sys/devices/system/node/node{id}"))) {
        fs::create_dir_all(&node)
            .and_then(|()| fs::write(node.join("cpulist"), "0-4095"))
            .unwrap();
    }
    let mask = status("thread-self", "Cpus_allowed:");
    let threads = Threads::on(Machine::at(root, vec![cpu]).into(), 3).unwrap();
    let samples = SampleExperts::new(variant("k2"), 1, 2, 64, 64);
    let plan = Config::new(2, 1, 64, 64)
        .options(Options::new().threads(threads))
        .plan()
        .unwrap();
    let weights = samples.weights(Activation::Silu);
    let load = || {
        plan.check(&AnyFormat::new(), &weights)
            .unwrap()
            .load()
            .unwrap()
    };
    let (experts, warned) = warnings::of(|| (load(), load()).0);
    assert!(
        warned.len() == 1 && warned[0].contains("mbind was refused"),
        "{warned:?}"
    );
    let allowed = || {
        Vec::from_iter(
            workers()
                .iter()
                .map(|task| status(task, "Cpus_allowed_list:")),
        )
    };
    eventually("both workers confine themselves", || {
        allowed() == [cpu.to_string(), cpu.to_string()]
    });
    assert_eq!(status("thread-self", "Cpus_allowed:"), mask);

    // A mapping without a policy of its own shows that of the thread.
    let policies = || fs::read_to_string("/proc/thread-self/numa_maps").unwrap_or_default();
    // SAFETY: a range of no bytes changes nothing.
    let refused = unsafe {
        libc::syscall(
            libc::SYS_mbind,
            0usize,
            0usize,
            0usize,
            0usize,
            0usize,
            0usize,
        )
    } != 0;
    if refused || policies().is_empty() {
        return std::io::stderr()
            .write_all(b"SKIPPED the test of memory policies, which this system refuses\n")
            .unwrap();
    }
    assert!(
        policies().contains(&format!("prefer:{id} ")),
        "{}",
        policies()
    );
    drop(experts);
    assert!(!policies().contains("prefer"), "{}", policies());

    // So does the scratch of that node's workers.
    let experts = load();
    let mut workspace = Workspace::new();
    experts
        .forward(
            &mut workspace,
            Batch::new(&[1f32; 64], &[0], &[1.0]),
            &mut [0f32; 64],
        )
        .unwrap();
    drop(experts);
    assert!(
        policies().contains(&format!("prefer:{id} ")),
        "{}",
        policies()
    );
    drop(workspace);
    assert!(!policies().contains("prefer"), "{}", policies());

    // A policy of the user's own, as `numactl --interleave` sets it, is left in force.
    const MPOL_INTERLEAVE: usize = 3;
    let nodes = [1u64 << id, 0];
    // SAFETY: this reads the 128 bits of `nodes`.
    let status = unsafe {
        libc::syscall(
            libc::SYS_set_mempolicy,
            MPOL_INTERLEAVE,
            nodes.as_ptr(),
            128usize,
        )
    };
    let _experts = load();
    assert!(
        status == 0 && !policies().contains("prefer"),
        "{}",
        policies()
    );
}
