//! All that the plug-in says. It goes to stderr, since hosts silence ggml's own log.

use log::{LevelFilter, Log, Metadata, Record};
use moe_kernels::internal::{Escaped, Size};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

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
        self.is_verbose || !metadata.target().starts_with("moe_core::matmul")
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
    // It stops listening once any process has told it.
    let _ = send();
}

/// How a backend has run its nodes.
#[derive(Default, PartialEq)]
pub struct Counts {
    pub blocks: usize,
    pub expert_products: usize,
    pub dense_products: usize,
    pub nodes_on_host: usize,
}

impl Display for Counts {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        write!(
            to,
            "ran {} fused blocks, {} lone products of experts and {} dense products, and handed {} \
             nodes back to ggml",
            self.blocks, self.expert_products, self.dense_products, self.nodes_on_host
        )
    }
}

#[derive(Clone, Copy, Default)]
struct Taken {
    tensors: usize,
    bytes: usize,
}

/// What has become of a model's weights.
#[derive(Default)]
pub struct Tally {
    experts: Taken,
    dense: Taken,
    /// The names of the expert tensors that stay with the host, by reason.
    left: BTreeMap<String, BTreeSet<String>>,
    /// Whether we have agreed to take a weight.
    has_agreed: bool,
    /// Whether anything has happened since the last summary.
    has_news: bool,
}

impl Tally {
    pub fn note_offer(&mut self, is_accepted: bool) {
        self.has_agreed |= is_accepted;
        self.has_news = true;
    }

    pub fn note_left(&mut self, tensor: &str, reason: impl Display) {
        let names = self.left.entry(reason.to_string()).or_default();
        names.insert(tensor.to_owned());
    }

    pub fn note_packed(&mut self, has_experts: bool, bytes: usize) {
        let taken = match has_experts {
            true => &mut self.experts,
            false => &mut self.dense,
        };
        taken.tensors += 1;
        taken.bytes += bytes;
    }

    /// Sums up a model that has just been loaded, if there is one, and starts anew.
    pub fn take_summary(&mut self) -> Option<String> {
        let has_packed = self.experts.tensors + self.dense.tensors > 0;
        // `--fit` first builds the model without its data.
        let is_rehearsal = self.has_agreed && !has_packed;
        let tally = std::mem::take(self);
        if !tally.has_news || is_rehearsal {
            return None;
        }
        let count = |kind: &str, Taken { tensors, bytes }| {
            format!("{tensors} {kind} tensors ({})", Size(bytes as u64))
        };
        let mut summary = format!(
            "took {} and {}",
            count("expert", tally.experts),
            count("dense", tally.dense)
        );
        for (reason, names) in tally.left {
            summary += &format!("; left {} expert tensors, as {reason}", names.len());
        }
        Some(summary)
    }
}
