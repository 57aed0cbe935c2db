//! The `moe` command. This runs layer 12 of a released model on the hidden states in a file:
//!
//! ```text
//! moe run ibm-granite/granite-3.1-1b-a400m-instruct --layer 12 --input in.safetensors --output out.safetensors
//! ```

// Each module imports only from the groups above it, which `cargo xtask lint` checks.
mod compute;
mod errors;
mod files;
mod output;
mod stand_in;

#[cfg(target_os = "linux")]
mod exec;
mod hub;
mod info;
mod selftest;

mod inspect;
mod run;

mod bench;

mod demo;
mod plan;

use anyhow::{Result, ensure};
use clap::{CommandFactory, Parser, Subcommand};
use output::Output;
use std::process::ExitCode;

/// What a shell reports for a program that wrote to a closed pipe.
const BROKEN_PIPE: u8 = 141;

/// Mixture-of-Experts layers of open LLMs on CPUs.
///
/// Without a command, it fetches a small released model (2.5 GiB), runs one of its layers and
/// checks the result.
#[derive(Parser)]
#[command(name = "moe", version)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// Print the report as JSON, and nothing else, on stdout
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Tell whether a model fits this machine and how fast it may run, without fetching its weights
    Plan(plan::Plan),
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
    /// Time routed experts of a model or on generated weights, against this machine's ceilings
    Bench(bench::Bench),
    /// Check every kernel that this CPU can run against the reference
    Selftest {
        /// Fail unless the CPU can run these targets, such as avx512,amx
        #[arg(long, value_name = "TARGETS", value_delimiter = ',')]
        require: Vec<String>,
    },
    /// Print a script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Plan(plan) => plan.run(output),
            #[cfg(target_os = "linux")]
            Self::Exec(exec) => exec.run(output),
            #[cfg(target_os = "linux")]
            Self::WatchHost(watch) => watch.run(),
            Self::Run(run) => run.run(output),
            Self::Inspect(source) => output.print(&inspect::inspect(&source)?),
            Self::Info => output.print(&info::info()?),
            Self::Bench(bench) => bench.run(output),
            Self::Selftest { require } => selftest::selftest(output, &require),
            Self::Completions { shell } => {
                ensure!(
                    !output.is_json,
                    "--json: completions are a script, not a report"
                );
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "moe", &mut script);
                output::write(&script)
            }
        }
    }
}

fn main() -> ExitCode {
    errors::print_warnings();
    let cli = Cli::parse();
    let output = Output { is_json: cli.json };
    let outcome = match cli.command {
        Some(command) => command.run(output),
        None => demo::demo().and_then(|report| output.print(&report)),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::Closed>() => BROKEN_PIPE.into(),
        Err(error) => {
            eprintln!("error: {}", errors::one_line(&error));
            ExitCode::FAILURE
        }
    }
}
