//! The `moe` command. This runs layer 12 of a released model on the hidden states in a file:
//!
//! ```text
//! moe run ibm-granite/granite-3.1-1b-a400m-instruct --layer 12 --input in.safetensors --output out.safetensors
//! ```

mod bench;
mod compute;
mod demo;
#[cfg(target_os = "linux")]
mod exec;
mod files;
mod hub;
mod info;
mod inspect;
mod report;
mod run;
mod selftest;
mod stand_in;

use clap::{Parser, Subcommand};
use std::{io, process::ExitCode};

/// Mixture-of-Experts layers of open LLMs on CPUs.
///
/// Without a command, it fetches a small released model (2.5 GiB), runs one of its layers and
/// checks the result.
#[derive(Parser)]
#[command(name = "moe", version)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Run SGLang, llama-server or any other program of llama.cpp on our kernels
    #[cfg(target_os = "linux")]
    Exec(exec::Exec),
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    WatchHost(exec::Watch),
    /// Run one MoE layer of a model on hidden states from a file
    Run(run::Run),
    /// Describe a model without loading its weights
    Inspect(hub::Source),
    /// Show the CPU's features, the kernels chosen and the threads
    Info,
    /// Time routed experts on generated weights, against this machine's ceilings
    Bench(bench::Bench),
    /// Check every kernel that this CPU can run against the reference
    Selftest {
        /// Fail unless the CPU can run these targets, such as avx512,amx
        #[arg(long, value_name = "TARGETS", value_delimiter = ',')]
        require: Vec<String>,
    },
}

fn main() -> ExitCode {
    report::print_warnings();
    let out = &mut io::stdout();
    let outcome = match Cli::parse().command {
        None => demo::demo(out),
        #[cfg(target_os = "linux")]
        Some(Command::Exec(exec)) => exec.run(out),
        #[cfg(target_os = "linux")]
        Some(Command::WatchHost(watch)) => watch.run(),
        Some(Command::Run(run)) => run.run(),
        Some(Command::Inspect(source)) => inspect::inspect(out, &source),
        Some(Command::Info) => info::info(out),
        Some(Command::Bench(bench)) => bench.run(out),
        Some(Command::Selftest { require }) => selftest::selftest(out, &require),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", report::one_line(&error));
            ExitCode::FAILURE
        }
    }
}
