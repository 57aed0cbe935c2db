//! All that the plug-in says. It goes to stderr, since hosts silence ggml's own log.

use log::{LevelFilter, Log, Metadata, Record};
use moe_core::host::{Escaped, FALLBACKS, Times};
use std::fmt::{self, Display};
use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// Every layer of a model may have the same warning to give.
const MOST_WARNINGS: usize = 3;

pub fn say(message: impl Display) {
    let line = format!("moe-ggml: {}\n", Escaped(&message.to_string()));
    // A closed stderr is no reason to stop the host.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// From now on, the warnings of this workspace's crates are said: all of them, or the first few.
pub fn say_warnings(is_verbose: bool) {
    let warnings = Warnings {
        is_verbose,
        count: AtomicUsize::new(0),
    };
    if log::set_logger(Box::leak(Box::new(warnings))).is_ok() {
        log::set_max_level(LevelFilter::Warn);
    }
}

struct Warnings {
    is_verbose: bool,
    count: AtomicUsize,
}

impl Log for Warnings {
    /// In any real model, a few tokens or rows take a wider kernel. Users can do nothing about that.
    fn enabled(&self, metadata: &Metadata) -> bool {
        self.is_verbose || metadata.target() != FALLBACKS
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let earlier = self.count.fetch_add(1, Relaxed);
        if self.is_verbose || earlier < MOST_WARNINGS {
            say(format_args!("warning: {}", record.args()));
        } else if earlier == MOST_WARNINGS {
            say("MOE_VERBOSE=1 shows further warnings");
        }
    }

    fn flush(&self) {}
}

/// Lets `moe exec` know that the plug-in speaks for itself.
pub fn tell_launcher() {
    let Some(name) = std::env::var_os("MOE_EXEC_SOCKET") else {
        return;
    };
    let send = || {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.send_to_addr(&[], &SocketAddr::from_abstract_name(name.as_bytes())?)
    };
    // The launcher stops listening once any process has told it.
    let _ = send();
}

/// What a backend has run on our kernels.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Counts {
    pub blocks: usize,
    /// The blocks that ended in their sum.
    pub sums: usize,
    pub expert_products: usize,
    pub dense_products: usize,
    pub dense_calls: usize,
    /// The graphs that were not known from an earlier run.
    pub matched_graphs: usize,
}

impl Display for Counts {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        write!(
            to,
            "ran {} fused blocks ({} with their sum), {} lone products of experts, and {} dense products \
             in {} calls; matched {} graphs",
            self.blocks,
            self.sums,
            self.expert_products,
            self.dense_products,
            self.dense_calls,
            self.matched_graphs
        )
    }
}

/// What a GPU's backend has done with the blocks whose experts llama.cpp would upload.
#[derive(Default)]
pub struct Divisions {
    pub blocks: usize,
    /// The blocks that ran as stock, since dividing them would not have gained.
    pub undivided: usize,
    // The experts of the divided blocks.
    pub uploaded: usize,
    /// Those among the uploaded ones that went before their block began.
    pub ahead: usize,
    pub cached: usize,
    pub of_cpu: usize,
    pub uploaded_bytes: usize,
    pub cpu_pairs: usize,
    pub cpu_operations: usize,
    /// The sums over the divided blocks.
    pub times: Times,
}

impl Divisions {
    pub fn is_empty(&self) -> bool {
        self.blocks + self.undivided == 0
    }

    pub fn add_times(&mut self, times: Times) {
        self.times.cpu += times.cpu;
        self.times.staging += times.staging;
        self.times.uploads += times.uploads;
        self.times.gpu += times.gpu;
        self.times.total += times.total;
    }
}

impl Display for Divisions {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        let Self { times, .. } = self;
        let rate = |work: usize, time: Duration| work as f64 / time.as_secs_f64().max(1e-9);
        let [total, uploads, gpu, cpu, staging] = [
            times.total,
            times.uploads,
            times.gpu,
            times.cpu,
            times.staging,
        ]
        .map(|time| time.as_secs_f64() * 1e3 / self.blocks.max(1) as f64);
        write!(
            to,
            "divided {} blocks and left {} as stock; {} experts uploaded ({} ahead), {} from the cache and {} on \
             the CPU; a block took {total:.2} ms: uploads {uploads:.2} at {:.1} GB/s, GPU {gpu:.2}, staging {staging:.2}, \
             CPU {cpu:.2} at {:.2} TOP/s and {:.1} tokens an expert",
            self.blocks,
            self.undivided,
            self.uploaded,
            self.ahead,
            self.cached,
            self.of_cpu,
            rate(self.uploaded_bytes, times.uploads) / 1e9,
            rate(self.cpu_operations, times.cpu) / 1e12,
            self.cpu_pairs as f64 / self.of_cpu.max(1) as f64,
        )
    }
}
