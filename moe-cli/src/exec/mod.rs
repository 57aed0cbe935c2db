//! `moe exec`: runs a host with the plug-in for llama.cpp loaded, and with our `kt_kernel`.
//!
//! The command takes the place of this process, so its signals and exit status are its own.

mod inherited;
mod installation;
mod plugin;
mod shim;
mod variables;
mod watch;

pub use watch::Watch;

use crate::output::Output;
use anyhow::{Result, ensure};
use serde::Serialize;
use std::ffi::OsString;
use std::fmt::{self, Display};
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, Command};
use watch::Watcher;

#[derive(clap::Args)]
pub struct Exec {
    /// Print the path of the plug-in, and run nothing
    #[arg(long, conflicts_with = "command")]
    print_plugin: bool,
    /// The program and its arguments, such as llama-server -m model.gguf
    #[arg(required_unless_present = "print_plugin", trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Serialize)]
struct Found {
    plugin: PathBuf,
}

impl Display for Found {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.plugin.display())
    }
}

impl Exec {
    pub fn run(self, output: Output) -> Result<()> {
        let plugin = plugin::find()?;
        let Some((program, arguments)) = self.command.split_first() else {
            return output.print(&Found { plugin });
        };
        ensure!(
            !output.is_json,
            "--json: the output of {program:?} is its own"
        );
        let mut host = Command::new(program);
        host.args(arguments);
        plugin::load_in(&mut host, &plugin)?;
        shim::put_on_path(&mut host)?;
        inherited::keep_sigpipe(&mut host);
        let watcher = Watcher::start(&mut host)?;

        let cause = host.exec();
        if let Some(watcher) = watcher {
            watcher.dismiss();
        }
        eprintln!("error: cannot run {program:?}: {cause}");
        // As a shell reports the two cases.
        process::exit(match cause.kind() {
            ErrorKind::NotFound => 127,
            _ => 126,
        })
    }
}
