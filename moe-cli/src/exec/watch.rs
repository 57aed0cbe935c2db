//! A small second process, which warns if the command never loads the plug-in.
//!
//! It listens on a socket that the plug-in, or our `kt_kernel`, writes to as it starts. It is an orphan,
//! since a command that waits for all of its children must not find one that it never started.

use super::inherited;
use anyhow::{Context, Result};
use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io};

const VARIABLE: &str = "MOE_EXEC_SOCKET";
/// A server never ends, and llama.cpp loads its backends as it starts.
const PATIENCE: Duration = Duration::from_secs(30);
/// How often it looks whether the command has ended.
const INTERVAL: Duration = Duration::from_millis(10);

/// The name of a watcher's socket.
pub struct Watcher(String);

impl Watcher {
    /// Starts the watcher of a command that is about to take this process's place, if it can be an orphan.
    pub fn start(host: &mut Command) -> Result<Option<Self>> {
        // Under another `moe exec`, this one speaks for both.
        if let Some(outer) = env::var_os(VARIABLE) {
            dismiss(&outer);
        }
        if inherited::adopts_orphans() {
            return Ok(None);
        }
        // Containers may share their sockets' names, and have the same process ids.
        let name = format!("moe-exec-{:x}", RandomState::new().hash_one(process::id()));
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)
            .context("cannot open a socket for the plug-in")?;
        host.env(VARIABLE, &name);
        let mut parent = Watch::command(process::id(), &name)?;
        inherited::withhold_other_files(&mut parent);
        let mut parent = parent
            .arg("--detach")
            .stdin(OwnedFd::from(socket))
            .stdout(Stdio::null())
            // Ctrl-C is for the command alone.
            .process_group(0)
            .spawn()
            .context("cannot start the process that watches the command")?;
        // Where SIGCHLD is ignored, this waits all the same and then fails.
        let _ = parent.wait();
        Ok(Some(Self(name)))
    }

    /// Ends it without a warning.
    pub fn dismiss(self) {
        dismiss(self.0.as_ref());
    }
}

fn dismiss(name: &OsStr) {
    let send = || {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.send_to_addr(
            &[],
            &SocketAddr::from_abstract_name(name.as_encoded_bytes())?,
        )
    };
    // The watcher may have ended already.
    let _ = send();
}

#[derive(clap::Args)]
pub struct Watch {
    /// The command's process id
    host: u32,
    /// The socket's name
    name: String,
    /// Leave the watching to a child, and end at once
    #[arg(long)]
    detach: bool,
}

impl Watch {
    fn command(host: u32, name: &str) -> Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["watch-host", &host.to_string(), name]);
        Ok(command)
    }

    pub fn run(self) -> Result<()> {
        if self.detach {
            Self::command(self.host, &self.name)?.spawn()?;
        } else if let Some(fault) = self.wait_for_plugin()? {
            log::warn!(
                "the command {fault}. Use a llama.cpp with a shared libggml, such as an official \
                 release or a build with -DBUILD_SHARED_LIBS=ON. In llama-cpp-python, call \
                 moe_cpu.llama_cpp.install(). SGLang needs the moe that pip installs"
            );
        }
        Ok(())
    }

    /// What there is to warn of.
    fn wait_for_plugin(&self) -> Result<Option<&'static str>> {
        let socket = UnixDatagram::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.set_read_timeout(Some(INTERVAL))?;
        let start = Instant::now();
        let mut watched = self.host;
        let mut searches = 0;
        while start.elapsed() < PATIENCE {
            // This comes first, so that a message from just before the end is still read.
            let has_ended = !is_running(watched);
            if socket.recv(&mut []).is_ok() {
                return Ok(None);
            }
            // A process shows no environment for a moment during an exec, so one search is not enough.
            if searches == 2 {
                return Ok(Some("never loaded the plug-in, so it ran as stock"));
            }
            if has_ended {
                let descendants = self.descendants();
                match descendants.iter().find(|&&id| shares_stderr(id)) {
                    Some(&id) => (watched, searches) = (id, 0),
                    None if descendants.is_empty() => searches += 1,
                    // Waiting for a daemon would keep open a pipe that the command has closed.
                    None => return Ok(None),
                }
            }
        }
        Ok(Some(
            "has not loaded the plug-in so far, and until it does it runs as stock",
        ))
    }

    /// The processes that the command has left running, which still have our variable.
    fn descendants(&self) -> Vec<u32> {
        let wanted = format!("{VARIABLE}={}", self.name);
        let has_variable = |id: &u32| {
            let environment = fs::read(format!("/proc/{id}/environ")).unwrap_or_default();
            environment
                .split(|&byte| byte == 0)
                .any(|entry| entry == wanted.as_bytes())
        };
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        ids.filter(has_variable).collect()
    }
}

/// A zombie is not.
fn is_running(id: u32) -> bool {
    let status = fs::read(format!("/proc/{id}/status")).unwrap_or_default();
    let mut lines = status.split(|&byte| byte == b'\n');
    lines.any(|line| line.starts_with(b"State:") && !line.starts_with(b"State:\tZ"))
}

fn shares_stderr(id: u32) -> bool {
    fs::read_link(format!("/proc/{id}/fd/2")).ok() == fs::read_link("/proc/self/fd/2").ok()
}
