//! How much memory the system grants this process.

use super::machine::{Machine, text};
use crate::base::{Error, ErrorKind, Result, Size};
use std::path::{Path, PathBuf};

/// The variable that turns the check off, for a system whose figures mislead.
const OVERRIDE: &str = "MOE_SKIP_MEMORY_CHECK";

impl Machine {
    /// The threads that leave most of a limited address space free. glibc reserves 64 MiB of it for
    /// each.
    pub(super) fn room_for_threads(&self) -> Option<usize> {
        self.address_space()
            .map(|room| 1 + (room / (256 << 20)) as usize)
    }

    /// Bytes of address space that are left, if it is limited.
    fn address_space(&self) -> Option<u64> {
        let limit = field(
            &text(&self.root.join("proc/self/limits")),
            "Max address space",
        )?;
        Some(limit.saturating_sub(self.kib("proc/self/status", "VmSize:").unwrap_or(0)))
    }

    /// The bytes in a field that counts KiB.
    fn kib(&self, file: &str, name: &str) -> Option<u64> {
        field(&text(&self.root.join(file)), name).map(|count| count.saturating_mul(1024))
    }

    /// Bytes that the system has free or can reclaim. Linux leaves out ZFS's cache, which gives way
    /// down to its minimum.
    fn available(&self) -> Option<u64> {
        let zfs = text(&self.root.join("proc/spl/kstat/zfs/arcstats"));
        // Each line has a name, a type and a value.
        let statistic = |name: &str| {
            let line = zfs
                .lines()
                .find(|line| line.split(' ').next() == Some(name))?;
            line.split_whitespace().nth(2)?.parse::<u64>().ok()
        };
        let cached = statistic("size").unwrap_or(0);
        let reclaimable = cached.saturating_sub(statistic("c_min").unwrap_or(0));
        Some(
            self.kib("proc/meminfo", "MemAvailable:")?
                .saturating_add(reclaimable),
        )
    }

    /// Bytes that can still be allocated, and what sets that limit.
    pub fn free_memory(&self) -> Option<(u64, &'static str)> {
        let rooms = [
            (self.available(), "the system"),
            (
                self.memory_cgroups()
                    .iter()
                    .filter_map(|folder| room_in(folder))
                    .min(),
                "the cgroup's memory limit",
            ),
            (self.address_space(), "the limit on address space"),
        ];
        rooms
            .into_iter()
            .filter_map(|(room, limit)| Some((room?, limit)))
            .min()
    }

    /// Refuses to go on if `bytes` more, for `what`, would not fit.
    pub fn check_memory(&self, what: &str, bytes: usize) -> Result<()> {
        if std::env::var_os(OVERRIDE).is_some_and(|value| value == "1") {
            return Ok(());
        }
        match self.free_memory() {
            Some((free, limit)) if bytes as u64 > free => Err(Error::new(
                ErrorKind::OutOfMemory,
                format_args!(
                    "{what} need {}, but {limit} leaves {}; {OVERRIDE}=1 tries all the same",
                    Size(bytes as u64),
                    Size(free)
                ),
            )),
            _ => Ok(()),
        }
    }

    /// This process's memory cgroups, with their ancestors, in version 1 or 2.
    fn memory_cgroups(&self) -> Vec<PathBuf> {
        let mut folders = Vec::new();
        for line in text(&self.root.join("proc/self/cgroup")).lines() {
            let [_, names, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
                continue;
            };
            // Version 2 names no controllers.
            if names.is_empty() || names.split(',').any(|name| name == "memory") {
                let mount = self.root.join("sys/fs/cgroup").join(names);
                folders.extend(
                    Path::new(path.trim_start_matches('/'))
                        .ancestors()
                        .map(|path| mount.join(path)),
                );
            }
        }
        folders
    }
}

/// Bytes left under one cgroup's memory limit, if it has one.
fn room_in(cgroup: &Path) -> Option<u64> {
    let number = |name: &str| text(&cgroup.join(name)).trim().parse::<u64>().ok();
    // Above `memory.high` a process is not killed, but throttled until it all but stands still.
    let limits = ["memory.max", "memory.high", "memory.limit_in_bytes"].map(number);
    let limit = limits.into_iter().flatten().min()?;
    let used = number("memory.current")
        .or(number("memory.usage_in_bytes"))
        .unwrap_or(0);
    // Cached files count as used, but give way.
    let stat = text(&cgroup.join("memory.stat"));
    let cached = |name| {
        field(&stat, &format!("total_{name}"))
            .or(field(&stat, name))
            .unwrap_or(0)
    };
    let held = used
        .saturating_sub(cached("active_file"))
        .saturating_sub(cached("inactive_file"));
    Some(limit.saturating_sub(held))
}

/// The first number on the line that starts with `name`.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        line.strip_prefix(name)?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    })
}
