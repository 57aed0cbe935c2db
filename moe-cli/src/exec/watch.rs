//! A small second process, which warns if the host never loads the plug-in.
//!
//! It is the host's child, and listens on a socket that the plug-in, or our `kt_kernel`, writes to
//! as it starts.

use anyhow::{Context, Result};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{self, Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io};

/// A server never ends, and llama.cpp loads its backends as it starts.
const PATIENCE: Duration = Duration::from_secs(30);
/// How often it looks whether the host has ended.
const INTERVAL: Duration = Duration::from_millis(10);

/// Starts the watcher of a host that is about to take this process's place.
pub fn start(host: &mut Command) -> Result<Child> {
    // Containers may share their sockets' names, and have the same process ids.
    let name = format!("moe-exec-{:x}", RandomState::new().hash_one(process::id()));
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)
        .context("cannot open a socket for the plug-in")?;
    host.env("MOE_EXEC_SOCKET", name);
    Command::new(env::current_exe()?)
        .arg("watch-host")
        .arg(process::id().to_string())
        .stdin(OwnedFd::from(socket))
        .stdout(Stdio::null())
        // Ctrl-C is for the host alone.
        .process_group(0)
        .spawn()
        .context("cannot start the process that watches the host")
}

#[derive(clap::Args)]
pub struct Watch {
    /// Its process id
    host: u32,
}

impl Watch {
    pub fn run(self) -> Result<()> {
        let socket = UnixDatagram::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.set_read_timeout(Some(INTERVAL))?;
        let start = Instant::now();
        let fault = loop {
            // This comes first, so that a message from just before the end is still read.
            let has_ended = parent_id() != self.host;
            if socket.recv(&mut []).is_ok() {
                return Ok(());
            }
            if has_ended {
                break "never loaded the plug-in, so it ran as stock";
            }
            if start.elapsed() > PATIENCE {
                break "has not loaded the plug-in so far, and until it does it runs as stock";
            }
        };
        log::warn!(
            "the command {fault}. It needs a llama.cpp with a shared libggml, or an SGLang that \
             imports kt_kernel under the moe that pip installed; in llama-cpp-python, call \
             moe_cpu.llama_cpp.install()"
        );
        Ok(())
    }
}
