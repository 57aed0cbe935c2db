//! The `moe` command.

mod bench;
mod demo;
mod hub;
mod report;
mod run;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use moe_kernels::internal::Escaped;
use moe_kernels::{Isa, Options, Precision, Threads};
use std::{io, path::Path, process::ExitCode};

/// Mixture-of-Experts layers of open LLMs on CPUs.
///
/// Without a command, it fetches a small released model (2.5 GiB), runs one of its layers and checks the result.
#[derive(Parser)]
#[command(name = "moe", version)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Run one MoE layer of a model on hidden states from a file
    Run(run::Run),
    /// Describe a model without loading its weights
    Inspect {
        /// A folder, or a Hugging Face model id
        model: String,
    },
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

/// The flags that `run` and `bench` share.
#[derive(Args, Default)]
struct Compute {
    /// Threads to use [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// accurate, or fast for 8-bit activations with integer weights
    #[arg(long, default_value_t)]
    precision: Precision,
    /// auto, portable, avx2, avx-vnni, avx512 or amx
    #[arg(long, default_value_t)]
    isa: Isa,
    /// Cut each expert into N parts [default: one for each NUMA node]
    #[arg(long, value_name = "N")]
    parts: Option<usize>,
}

impl Compute {
    fn options(&self) -> Result<Options> {
        let threads = self.threads.map(Threads::new).transpose()?.unwrap_or_default();
        let options = Options::new().isa(self.isa.resolve()?).precision(self.precision).threads(threads);
        Ok(self.parts.into_iter().fold(options, Options::parts))
    }
}

/// A progress bar for bytes. It is drawn only on a terminal.
fn progress_bar(what: &'static str, bytes: u64) -> indicatif::ProgressBar {
    let style = indicatif::ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
    indicatif::ProgressBar::new(bytes)
        .with_style(style.expect("a valid template"))
        .with_message(what)
        .with_finish(indicatif::ProgressFinish::AndClear)
}

/// Writes beside `path` and then renames, so the file appears whole or not at all.
fn save_whole(path: &Path, mut contents: impl io::Read) -> io::Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut file = tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path))?;
    io::copy(&mut contents, &mut file)?;
    file.as_file().sync_all()?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}

fn main() -> ExitCode {
    let out = &mut io::stdout();
    let outcome = match Cli::parse().command {
        None => demo::demo(out),
        Some(Command::Run(run)) => run.run(),
        Some(Command::Inspect { model }) => report::inspect(out, &model),
        Some(Command::Info) => report::info(out),
        Some(Command::Bench(bench)) => bench.run(out),
        Some(Command::Selftest { require }) => report::selftest(out, &require),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", Escaped(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}
