//! `cargo xtask lint`.

use crate::shell::{beside, cargo, python_environment, run, target};
use anyhow::Result;

/// The packages that are built on their own.
const OUTSIDE_THE_WORKSPACE: [&str; 2] = ["fuzz/Cargo.toml", "examples/candle/Cargo.toml"];

pub fn lint() -> Result<()> {
    beside(python, rust)
}

fn python() -> Result<()> {
    let python = python_environment("dev")?;
    for line in ["ruff format --check", "ruff check", "mypy"] {
        run(&mut python.command(line))?;
    }
    Ok(())
}

fn rust() -> Result<()> {
    crate::layers::check()?;
    for manifest in ["Cargo.toml"].into_iter().chain(OUTSIDE_THE_WORKSPACE) {
        run(&mut cargo(&format!(
            "fmt --all --check --manifest-path {manifest}"
        )))?;
        let clippy = format!(
            "clippy --locked --workspace --all-targets --manifest-path {manifest} -- -D warnings"
        );
        run(cargo(&clippy).env("CARGO_TARGET_DIR", target()))?;
    }
    // Alone, the command has no test code, and a build for another architecture no x86 module.
    run(&mut cargo("clippy --locked -p moe-cli -- -D warnings"))?;
    run(&mut cargo(
        "clippy --locked -p moe-kernels --features no-x86 -- -D warnings",
    ))?;
    crate::api::compare(false)
}
