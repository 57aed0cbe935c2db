//! What can be seen only from a process that does nothing else. It has one test, so that nothing runs beside it.
#![cfg(all(target_os = "linux", feature = "bf16", feature = "k2"))]
#![allow(unsafe_code)]

use moe_kernels::internal::Machine;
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
        // SAFETY: the caller's duty.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's duty.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn status(task: &str, field: &str) -> String {
    fs::read_to_string(format!("/proc/{task}/status"))
        .unwrap()
        .lines()
        .find_map(|line| Some(line.strip_prefix(field)?.trim().to_owned()))
        .unwrap()
}

fn resident(field: &str) -> usize {
    status("self", field)
        .trim_end_matches(" kB")
        .parse::<usize>()
        .unwrap()
        << 10
}

fn major_faults() -> String {
    fs::read_to_string("/proc/self/stat")
        .unwrap()
        .rsplit(") ")
        .next()
        .unwrap()
        .split(' ')
        .nth(9)
        .unwrap()
        .into()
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
    let faults = major_faults();
    call(100);
    assert_eq!(major_faults(), faults);
    (0..20).for_each(|_| _ = call(100));
    let allocations = ALLOCATIONS.load(Relaxed);
    let first = [100, 7, 1].map(&mut call)[2];
    assert_eq!(ALLOCATIONS.load(Relaxed), allocations);

    // Idle workers sleep without ever waking, and the caller's own affinity is untouched.
    std::thread::sleep(Duration::from_millis(300));
    let states = || {
        Vec::from_iter(workers().iter().map(|task| {
            [
                status(task, "State:"),
                status(task, "voluntary_ctxt_switches:"),
            ]
        }))
    };
    let idle = states();
    std::thread::sleep(Duration::from_millis(200));
    assert!(
        idle.len() == 2 && idle == states() && idle.iter().all(|[state, _]| state.starts_with('S')),
        "{idle:?}"
    );
    assert_eq!(status("thread-self", "Cpus_allowed:"), mask);

    // SAFETY: the child makes one call and exits at once.
    unsafe {
        let (child, mut outcome) = (libc::fork(), -1);
        if child == 0 {
            libc::alarm(20);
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
    std::thread::sleep(Duration::from_millis(300));
    assert!(workers().is_empty());

    placement(folder.path());
}

/// On two nodes, workers stay within their node's share of the affinity mask, and only the weights prefer a node.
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
    let experts = plan
        .check(&AnyFormat::new(), &samples.weights(Activation::Silu))
        .unwrap()
        .load()
        .unwrap();
    std::thread::sleep(Duration::from_millis(300));
    assert_eq!(
        Vec::from_iter(
            workers()
                .iter()
                .map(|task| status(task, "Cpus_allowed_list:"))
        ),
        [cpu.to_string(), cpu.to_string()]
    );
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
}
