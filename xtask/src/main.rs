//! `cargo xtask`: everything that CI runs, and the benchmarks.

// Each module imports only from the groups above it, which `cargo xtask lint` checks.
mod shell;

mod asm;
mod guard;
mod install;
mod layers;
mod llama;
mod sglang;
mod vllm;
mod wheel;

mod test;

mod api;

mod lint;

use anyhow::Result;
use clap::Parser;
use shell::{cargo, python_environment, run};

#[derive(Parser)]
enum Task {
    /// Set up what the tests need, and run the quick ones
    Test(test::Test),
    /// Run rustfmt, clippy, rustdoc, ruff and mypy, and check the order of imports and the public API
    Lint,
    /// Run `moe bench` in every format, and the benchmarks of whole layers, threads and dense
    /// layers
    Bench {
        /// Instead, time kt-kernel, ONNX Runtime and PyTorch in turn with us, and draw the roofline
        /// plot
        #[arg(long, conflicts_with = "against")]
        peers: bool,
        #[command(flatten)]
        guard: guard::Guard,
        /// Passed on to `moe bench`, or to benchmarks/peers.py
        #[arg(last = true)]
        flags: Vec<String>,
    },
    /// Make many checked calls from several threads, and watch resident memory
    Soak {
        #[arg(default_value_t = 1_000_000)]
        calls: usize,
    },
    /// Check the hot loops in the release build's disassembly
    Asm {
        /// Print each loop's instructions, loads and spills
        #[arg(long)]
        counts: bool,
    },
    /// Generate the C header, and the record of the public API
    RecordApi,
    /// Install and run the project outside the checkout, in each way that users can
    Installs,
    /// Build the wheel, install vLLM beside it, and test its plug-in
    Vllm,
    /// Run each fuzz target
    Fuzz {
        #[arg(default_value_t = 600)]
        seconds: usize,
    },
}

fn bench(peers: bool, flags: &[String]) -> Result<()> {
    run(&mut cargo("build --release"))?;
    if peers {
        return run(python_environment("peers")?
            .command("python benchmarks/peers.py")
            .arg(shell::moe())
            .args(flags));
    }
    for format in [
        "bf16", "fp8", "int8", "awq", "k2", "mxfp4", "nvfp4", "mxfp8", "q4_k", "q6_k", "iq3_s",
    ] {
        run(std::process::Command::new(shell::moe())
            .args(["bench", "--format", format])
            .args(flags))?;
    }
    run(&mut cargo(
        "bench -p moe-kernels --bench layer --bench threads",
    ))?;
    let python = python_environment("dev")?;
    python.install_alone(&wheel::build(&python)?)?;
    run(&mut python.command("python benchmarks/linear.py"))
}

/// Sanitizers need a nightly compiler, so guard pages and debug assertions stand in for them.
fn fuzz(seconds: usize) -> Result<()> {
    if cargo("fuzz --version")
        .output()
        .is_ok_and(|done| !done.status.success())
    {
        run(&mut cargo("install --locked cargo-fuzz"))?;
    }
    for target in ["config", "tensors", "cache", "forward", "gguf"] {
        run(&mut cargo(&format!(
            "fuzz run --sanitizer none {target} -- -max_total_time={seconds} -max_len=256 -timeout=10"
        )))?;
    }
    Ok(())
}

fn main() -> Result<()> {
    std::env::set_current_dir(shell::root())?;
    match Task::parse() {
        Task::Test(test) => test.run(),
        Task::Lint => lint::lint(),
        Task::Bench {
            peers,
            guard,
            flags,
        } => match &guard.against {
            Some(commit) => guard.run(commit, &flags),
            None => bench(peers, &flags),
        },
        Task::Soak { calls } => run(&mut cargo(&format!(
            "run --release -p moe-kernels --example soak {calls}"
        ))),
        Task::Asm { counts } => asm::check(counts),
        Task::RecordApi => api::compare(true),
        Task::Installs => install::all(&wheel::build(&python_environment("dev")?)?),
        Task::Vllm => vllm::test(&wheel::build(&python_environment("dev")?)?),
        Task::Fuzz { seconds } => fuzz(seconds),
    }
}
