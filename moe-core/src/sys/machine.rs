//! The NUMA nodes and the cores that this process may use.

use super::{affinity, openmp};
use crate::base::{Error, Result, limits};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

/// A NUMA node, with those of its CPUs that this process may use.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// The system's number for it.
    pub id: usize,
    /// The node's CPUs. There is at least one.
    pub cpus: Vec<usize>,
}

/// The topology and limits found under one root of `/sys` and `/proc`.
#[derive(Clone, Debug)]
pub struct Machine {
    pub(super) root: PathBuf,
    cpus: Vec<usize>,
    nodes: Vec<Node>,
    /// Whether threads and memory are to be tied to the nodes.
    placed: bool,
    /// The CPUs' worth of time that the process is granted.
    cpu_quota: usize,
}

impl Machine {
    /// This machine, as it was at first use.
    pub fn host() -> Arc<Self> {
        static HOST: LazyLock<Arc<Machine>> = LazyLock::new(|| {
            let (cpus, quota) = match openmp::bound_cpus() {
                Some(cpus) => (cpus.clone(), cpu_quota_on(cpus)),
                None => (affinity::allowed(), cpu_quota()),
            };
            Arc::new(Machine::at(Path::new("/"), cpus).with_cpu_quota(quota))
        });
        HOST.clone()
    }

    /// The machine described under `root`, for a process that may use `cpus`.
    pub fn at(root: &Path, cpus: Vec<usize>) -> Self {
        let entries = root
            .join("sys/devices/system/node")
            .read_dir()
            .into_iter()
            .flatten()
            .flatten();
        let node = |entry: std::fs::DirEntry| {
            let id = entry
                .file_name()
                .to_str()?
                .strip_prefix("node")?
                .parse()
                .ok()?;
            let cpus = listed(&text(&entry.path().join("cpulist")), &cpus);
            (!cpus.is_empty()).then_some(Node { id, cpus })
        };
        let mut nodes: Vec<_> = entries.filter_map(node).collect();
        nodes.sort_by_key(|node| node.id);
        Self {
            root: root.into(),
            placed: nodes.len() > 1,
            cpu_quota: usize::MAX,
            cpus,
            nodes,
        }
    }

    /// This machine as seen by a process that is granted `cpus` CPUs' worth of time.
    pub fn with_cpu_quota(self, cpus: usize) -> Self {
        Self {
            cpu_quota: cpus,
            ..self
        }
    }

    /// This machine with only these nodes, in this order.
    pub fn with_nodes(&self, ids: &[usize]) -> Result<Self> {
        let known: Vec<_> = self.nodes.iter().map(|node| node.id).collect();
        let find = |id: &usize| {
            let unknown = || Error::mismatch("NUMA node", format_args!("one of {known:?}"), id);
            self.nodes
                .iter()
                .find(|node| node.id == *id)
                .cloned()
                .ok_or_else(unknown)
        };
        let nodes = ids.iter().map(find).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            placed: self.placed && !nodes.is_empty(),
            nodes,
            ..self.clone()
        })
    }

    /// The nodes that have a usable CPU. It is empty where the system does not say.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub(super) fn cpus(&self) -> &[usize] {
        &self.cpus
    }

    /// The nodes that `count` threads or parts are tied to: all of them, or none.
    pub(crate) fn nodes_of(&self, count: usize) -> &[Node] {
        match self.placed && count >= self.nodes.len() {
            true => &self.nodes,
            false => &[],
        }
    }

    /// The node of one of `parts`, which are dealt to the nodes in runs.
    pub(crate) fn node_of_part(&self, part: usize, parts: usize) -> Option<&Node> {
        let nodes = self.nodes_of(parts);
        nodes.get(part * nodes.len() / parts)
    }

    /// The CPUs that each of `count` workers is kept on, if it is. They take turns at the nodes, so
    /// that the first few are spread evenly too. Pinned workers fill a node's cores before any core
    /// gets a second.
    pub fn places(&self, count: usize, is_pinned: bool) -> Vec<Option<Vec<usize>>> {
        let mut by_node: Vec<_> = self
            .nodes_of(count)
            .iter()
            .map(|node| node.cpus.clone())
            .collect();
        if by_node.is_empty() {
            if !is_pinned || self.cpus.is_empty() {
                return vec![None; count];
            }
            by_node.push(self.cpus.clone());
        }
        if is_pinned {
            for cpus in &mut by_node {
                cpus.sort_by_cached_key(|&cpu| self.core_of(cpu) != cpu);
            }
        }
        let place = |worker: usize| {
            let cpus = &by_node[worker % by_node.len()];
            match is_pinned {
                true => vec![cpus[worker / by_node.len() % cpus.len()]],
                false => cpus.clone(),
            }
        };
        (0..count).map(place).map(Some).collect()
    }

    /// One thread for each usable core of its nodes, within any cgroup quota and any limit on
    /// address space. It is a count that a pool accepts.
    pub fn default_threads(&self) -> usize {
        let is_on_a_node = |cpu: &&usize| {
            self.nodes.is_empty() || self.nodes.iter().any(|node| node.cpus.contains(cpu))
        };
        let cpus = self.cpus.iter().filter(is_on_a_node);
        let cores: BTreeSet<_> = cpus.map(|&cpu| self.core_of(cpu)).collect();
        let room = self.room_for_threads().unwrap_or(usize::MAX);
        let allowed = cores.len().min(self.cpu_quota).min(room);
        allowed.clamp(1, limits::THREADS)
    }

    /// One part for each NUMA node. It is a count that a layer accepts.
    pub fn default_parts(&self) -> usize {
        self.nodes.len().clamp(1, limits::PARTS)
    }

    /// A core goes by the first of its usable CPUs.
    fn core_of(&self, cpu: usize) -> usize {
        let path = format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        let siblings = listed(&text(&self.root.join(path)), &self.cpus);
        siblings.first().copied().unwrap_or(cpu)
    }
}

/// The standard library reads the cgroup's quota, and caps it at the calling thread's CPUs.
fn cpu_quota() -> usize {
    std::thread::available_parallelism().map_or(usize::MAX, usize::from)
}

/// [`cpu_quota`] as a thread on `cpus` sees it.
fn cpu_quota_on(cpus: Vec<usize>) -> usize {
    let asker = std::thread::Builder::new().spawn(move || {
        affinity::confine(&cpus);
        cpu_quota()
    });
    let answer = asker.ok().and_then(|asker| asker.join().ok());
    answer.unwrap_or_else(cpu_quota)
}

/// A file that is absent describes nothing.
pub(super) fn text(path: &Path) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// The members of `cpus` that are in a list such as `0-3,8`.
fn listed(list: &str, cpus: &[usize]) -> Vec<usize> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    let ranges: Vec<_> = list.trim().split(',').filter_map(range).collect();
    cpus.iter()
        .copied()
        .filter(|cpu| ranges.iter().any(|range| range.contains(cpu)))
        .collect()
}
