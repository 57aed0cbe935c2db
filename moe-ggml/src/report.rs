//! All that the plug-in says. It goes to stderr, since hosts silence ggml's own log.

use log::{LevelFilter, Log, Metadata, Record};
use moe_kernels::internal::{Escaped, Size};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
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

/// From now on, the first few warnings of this workspace's crates are said.
pub fn say_warnings() {
    static WARNINGS: Warnings = Warnings(AtomicUsize::new(0));
    if log::set_logger(&WARNINGS).is_ok() {
        log::set_max_level(LevelFilter::Warn);
    }
}

/// Counts them.
struct Warnings(AtomicUsize);

impl Log for Warnings {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        match self.0.fetch_add(1, Relaxed) {
            ..MOST_WARNINGS => say(format_args!("warning: {}", record.args())),
            MOST_WARNINGS => say("further warnings are not shown"),
            _ => {}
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
