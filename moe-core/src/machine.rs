//! What the system grants this process: NUMA nodes, CPUs and memory.

use crate::error::{Error, ErrorKind, Result};
use crate::threads::affinity;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

/// A NUMA node, with those of its CPUs that this process may use.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// The system's number for it.
    pub id: usize,
    /// Never empty.
    pub cpus: Vec<usize>,
}

/// The topology and limits found under one root of `/sys` and `/proc`.
#[derive(Clone, Debug)]
pub struct Machine {
    root: PathBuf,
    cpus: Vec<usize>,
    nodes: Vec<Node>,
    /// Whether threads and memory are to be tied to the nodes.
    pub(crate) placed: bool,
}

impl Machine {
    /// This machine, as it was at first use.
    pub fn host() -> Arc<Self> {
        static HOST: LazyLock<Arc<Machine>> =
            LazyLock::new(|| Arc::new(Machine::at(Path::new("/"), affinity::allowed())));
        HOST.clone()
    }

    /// The machine described under `root`, for a process that may use `cpus`.
    pub fn at(root: &Path, cpus: Vec<usize>) -> Self {
        let entries = root.join("sys/devices/system/node").read_dir().into_iter().flatten().flatten();
        let node = |entry: std::fs::DirEntry| {
            let id = entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
            let cpus = listed(&text(&entry.path().join("cpulist")), &cpus);
            (!cpus.is_empty()).then_some(Node { id, cpus })
        };
        let mut nodes: Vec<_> = entries.filter_map(node).collect();
        nodes.sort_by_key(|node| node.id);
        Self { root: root.into(), placed: nodes.len() > 1, cpus, nodes }
    }

    /// The same machine with only these nodes, in this order.
    pub fn with_nodes(&self, ids: &[usize]) -> Result<Self> {
        let known: Vec<_> = self.nodes.iter().map(|node| node.id).collect();
        let find = |id: &usize| {
            let unknown = || Error::mismatch("NUMA node", format_args!("one of {known:?}"), id);
            self.nodes.iter().find(|node| node.id == *id).cloned().ok_or_else(unknown)
        };
        let nodes = ids.iter().map(find).collect::<Result<Vec<_>>>()?;
        Ok(Self { placed: self.placed && !nodes.is_empty(), nodes, ..self.clone() })
    }

    /// The nodes that have a usable CPU. It is empty where the system does not say.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The node for item `index` of `count`, when items are dealt to nodes in runs.
    pub(crate) fn node_for(&self, index: usize, count: usize) -> Option<&Node> {
        (self.placed && count >= self.nodes.len()).then(|| &self.nodes[index * self.nodes.len() / count])
    }

    /// One thread for each usable core, within any cgroup quota.
    pub fn default_threads(&self) -> usize {
        let core = |&cpu: &usize| {
            let siblings = self.root.join(format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
            listed(&text(&siblings), &self.cpus).first().copied().unwrap_or(cpu)
        };
        let cores = self.cpus.iter().map(core).collect::<BTreeSet<_>>().len();
        let quota = |folder: PathBuf| {
            let both =
                ["cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"].map(|name| text(&folder.join(name))).join(" ");
            let mut numbers = both.split_whitespace().map(str::parse::<usize>);
            numbers.next()?.ok()?.checked_div(numbers.next()?.ok()?)
        };
        self.cgroups("cpu").filter_map(quota).fold(cores, usize::min).max(1)
    }

    /// Bytes that can still be allocated, and what sets that limit.
    pub fn free_memory(&self) -> Option<(u64, &'static str)> {
        let meminfo = text(&self.root.join("proc/meminfo"));
        let system = field(&meminfo, "MemAvailable:").map(|free| (free.saturating_mul(1024), "the system"));
        let room = |folder: PathBuf| {
            let number =
                |names: [&str; 2]| names.iter().find_map(|name| text(&folder.join(name)).trim().parse::<u64>().ok());
            let limit = number(["memory.max", "memory.limit_in_bytes"])?;
            let stat = text(&folder.join("memory.stat"));
            // Cached files count as used, but give way.
            let cached = |name| field(&stat, &format!("total_{name}")).or(field(&stat, name)).unwrap_or(0);
            let used = number(["memory.current", "memory.usage_in_bytes"]).unwrap_or(0);
            let held = used.saturating_sub(cached("active_file")).saturating_sub(cached("inactive_file"));
            Some((limit.saturating_sub(held), "the cgroup's memory limit"))
        };
        self.cgroups("memory").filter_map(room).chain(system).min()
    }

    /// Refuses to go on if `bytes` more would not fit.
    pub fn check_memory(&self, bytes: usize) -> Result<()> {
        match self.free_memory() {
            Some((free, limit)) if bytes as u64 > free => {
                let (needed, free) = (Size(bytes as u64), Size(free));
                Err(Error::new(
                    ErrorKind::OutOfMemory,
                    format_args!("the weights need {needed}, but {limit} leaves {free}"),
                ))
            }
            _ => Ok(()),
        }
    }

    /// This process's cgroup folders for a controller, with their ancestors, in version 1 or 2.
    fn cgroups(&self, controller: &str) -> impl Iterator<Item = PathBuf> {
        let (mount, mut folders) = (self.root.join("sys/fs/cgroup"), Vec::new());
        for line in text(&self.root.join("proc/self/cgroup")).lines() {
            let [_, names, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
            if names.is_empty() || names.split(',').any(|name| name == controller) {
                folders.extend(
                    Path::new(path.trim_start_matches('/')).ancestors().map(|path| mount.join(names).join(path)),
                );
            }
        }
        folders.into_iter()
    }
}

/// Prints a byte count in the largest binary unit that suits it.
pub struct Size(pub u64);

impl std::fmt::Display for Size {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0.max(1).ilog2() / 10 {
            0 => write!(f, "{} bytes", self.0),
            power => write!(
                f,
                "{:.2} {}iB",
                self.0 as f64 / (1u64 << (10 * power)) as f64,
                b"KMGTPE"[power as usize - 1] as char
            ),
        }
    }
}

/// A file that is absent describes nothing.
fn text(path: &Path) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// Those of `cpus` that are in a list such as `0-3,8`.
fn listed(list: &str, cpus: &[usize]) -> Vec<usize> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    let ranges: Vec<_> = list.trim().split(',').filter_map(range).collect();
    cpus.iter().copied().filter(|cpu| ranges.iter().any(|range| range.contains(cpu))).collect()
}
