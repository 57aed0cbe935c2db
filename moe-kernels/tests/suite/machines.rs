//! Topologies and limits from a made-up `/sys` and `/proc`, and threads that share a layer.

use crate::*;
use moe_kernels::host::Machine;
use std::sync::Arc;

fn machine(cpus: usize, files: &[(&str, &str)]) -> (TempDir, Arc<Machine>) {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = root.path().join(
            name.replace("NODES", "sys/devices/system/node")
                .replace("CGROUP", "sys/fs/cgroup"),
        );
        std::fs::create_dir_all(path.parent().unwrap())
            .and_then(|()| std::fs::write(path, text))
            .unwrap();
    }
    let machine = Arc::new(Machine::at(root.path(), (0..cpus).collect()));
    (root, machine)
}

#[test]
fn any_topology_runs_with_a_part_for_each_usable_node() {
    let fixture = Fixture::new("k2", [2, 2, 64, 256]);
    // This machine has no node 2 or 900, so binding memory to them is refused, as are CPUs that it
    // lacks.
    for (files, nodes) in [
        (&[][..], &[][..]),
        (
            &[
                ("NODES/node0/cpulist", "0\n"),
                ("NODES/node2/cpulist", "1-3\n"),
                ("NODES/online", "0,2"),
            ],
            &[0, 2],
        ),
        (
            &[
                ("NODES/node0/cpulist", "\n"),
                ("NODES/node1/cpulist", "0-1,3"),
            ],
            &[1],
        ),
        (
            &[
                ("NODES/node0/cpulist", "64-127"),
                ("NODES/node10/cpulist", "0"),
                ("NODES/node900/cpulist", "3"),
            ],
            &[10, 900],
        ),
    ] {
        let (_root, machine) = machine(4, files);
        let cache = tempfile::tempdir().unwrap();
        assert_eq!(
            Vec::from_iter(machine.nodes().iter().map(|node| node.id)),
            nodes
        );
        let options = Options::new().threads(Threads::on(machine, 4).unwrap());
        assert_eq!(
            fixture
                .load(options.clone().cache(cache.path()))
                .cache_notes()
                .len(),
            nodes.len().max(1)
        );
        for options in [options.clone(), options.parts(5)] {
            assert_accurate(fixture.run(&fixture.load(options), &[0, 1]).1, nodes);
        }
    }
}

#[test]
fn workers_take_turns_at_the_nodes_and_pinned_ones_fill_the_cores_first() {
    let siblings =
        |cpu: usize| format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    let files = [
        ("NODES/node0/cpulist", "0-3"),
        ("NODES/node1/cpulist", "4-5"),
        (&siblings(0), "0-1"),
        (&siblings(1), "0-1"),
        (&siblings(2), "2-3"),
        (&siblings(3), "2-3"),
    ];
    let (_root, two_nodes) = machine(6, &files);
    let cpus = |machine: &Machine, count, is_pinned| -> Vec<Vec<usize>> {
        machine
            .places(count, is_pinned)
            .into_iter()
            .flatten()
            .collect()
    };
    assert_eq!(
        cpus(&two_nodes, 3, false),
        [&[0, 1, 2, 3][..], &[4, 5], &[0, 1, 2, 3]]
    );
    assert_eq!(cpus(&two_nodes, 7, true).concat(), [0, 4, 2, 5, 1, 4, 3]);
    let (_root, one_node) = machine(4, &files[2..]);
    assert!(cpus(&one_node, 3, false).is_empty());
    assert_eq!(cpus(&one_node, 5, true).concat(), [0, 2, 1, 3, 0]);
}

#[test]
fn default_threads_follow_cores_masks_and_quotas() {
    let siblings =
        |cpu: usize| format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    for (files, threads) in [
        (&[][..], 8),
        (
            &[
                (siblings(0).as_str(), "0,4"),
                (&siblings(4), "0,4"),
                (&siblings(7), "7,15"),
            ],
            7,
        ),
        (
            &[
                (
                    "proc/self/limits",
                    "Max address space  1073741824  unlimited",
                ),
                ("proc/self/status", "VmSize: 9 kB"),
            ],
            4,
        ),
    ] {
        let (_root, machine) = machine(8, files);
        assert_eq!(machine.default_threads(), threads, "{files:?}");
        assert_eq!(
            Machine::clone(&machine).with_cpu_quota(3).default_threads(),
            3
        );
    }
    let nodes = [
        ("NODES/node0/cpulist", "0-4"),
        ("NODES/node1/cpulist", "5-7"),
    ];
    let (_root, both) = machine(8, &nodes);
    assert_eq!(both.with_nodes(&[1]).unwrap().default_threads(), 3);
    assert!(Threads::default().count() <= std::thread::available_parallelism().unwrap().get());
}

#[test]
fn weights_that_would_not_fit_are_refused_with_both_figures() {
    let fixture = Fixture::new("bf16", [4, 1, 256, 256]);
    let load = |files: &[(&str, &str)]| {
        let (_root, machine) = machine(1, files);
        fixture
            .checked(Options::new().threads(Threads::on(machine, 1)?))?
            .load()
    };
    let limited = [
        ("proc/self/cgroup", "0::/\n"),
        ("CGROUP/memory.max", "4194304\n"),
        ("CGROUP/memory.current", "3145728\n"),
    ];
    assert_refused(load(&limited), &["1.51 MiB", "cgroup", "1.00 MiB"]);
    assert!(
        load(
            &[
                &limited[..],
                &[("CGROUP/memory.stat", "anon 5\ninactive_file 2097152\n")]
            ]
            .concat()
        )
        .is_ok()
    );
    assert_refused(
        load(&[
            ("proc/self/cgroup", "3:memory:/"),
            ("CGROUP/memory/memory.limit_in_bytes", "1024"),
        ]),
        &["1.00 KiB"],
    );
    let throttled = [
        limited[0],
        ("CGROUP/memory.max", "max\n"),
        ("CGROUP/memory.high", "2048\n"),
    ];
    assert_refused(
        load(&throttled),
        &["cgroup", "2.00 KiB", "MOE_SKIP_MEMORY_CHECK=1"],
    );
    let on_zfs = |size: usize| {
        let statistics = format!(
            "name type data\nc_min     4    1048576\nsize      4    {size}\nhdr_size 4 9\n"
        );
        load(&[
            ("proc/meminfo", "MemAvailable: 100 kB\n"),
            ("proc/spl/kstat/zfs/arcstats", &statistics),
        ])
    };
    assert_refused(on_zfs(2 << 20), &["1.51 MiB", "the system", "1.10 MiB"]);
    assert!(on_zfs(3 << 20).is_ok());
    let capped = [
        (
            "proc/self/limits",
            "Max stack size  8388608  unlimited  bytes\nMax address space  3145728  unlimited  bytes\n",
        ),
        ("proc/self/status", "VmPeak:  9999 kB\nVmSize:  2048 kB\n"),
    ];
    assert_refused(load(&capped), &["1.51 MiB", "address space", "1.00 MiB"]);
    assert!(
        load(&[(
            "proc/self/limits",
            "Max address space  unlimited  unlimited  bytes\n"
        )])
        .is_ok()
    );
    assert_eq!(
        load(&[("proc/meminfo", "MemAvailable:   100 kB\n")])
            .unwrap_err()
            .kind(),
        ErrorKind::OutOfMemory
    );
}

#[test]
fn a_panic_while_loading_is_an_error_and_the_pool_lives_on() {
    let fixture = Fixture::new("bf16", [4, 2, 64, 64]);
    for threads in [Threads::new(4).unwrap(), Threads::rayon()] {
        let error = fixture
            .checked(Options::new().threads(threads.clone()))
            .unwrap()
            .load_with(&|_| panic!("on purpose"))
            .unwrap_err();
        assert!(error.kind() == ErrorKind::Internal && error.to_string().contains("on purpose"));
        assert_accurate(
            fixture
                .run(&fixture.load(Options::new().threads(threads)), &[0, 3])
                .1,
            "after a panic",
        );
    }
}

#[test]
fn loaded_layers_can_be_shared() {
    fn shared<T: Send + Sync>(_: &T) {}
    let layer = load(&saved(&Generated::small("qwen2_moe", "bf16"))).unwrap();
    shared(&(&layer, Workspace::new(), Rule::new(1, 1).build()));
    let first = output(&layer);
    std::thread::scope(|scope| {
        (0..4).for_each(|_| {
            _ = scope.spawn(|| (0..50).for_each(|_| assert_eq!(output(&layer), first)))
        })
    });
}
