//! `cargo xtask lint`.

use crate::shell::{beside, cargo, python_environment, read, run, target};
use anyhow::{Result, ensure};
use std::collections::BTreeSet;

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
    wheel_shares_the_release_build()?;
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

/// A package with other features in the wheel than in `cargo build` would be compiled twice, with all that use it.
fn wheel_shares_the_release_build() -> Result<()> {
    let packages = |flags: &str| -> Result<BTreeSet<String>> {
        let tree = format!("tree --locked -e normal,build --prefix none -f {{p}}|{{f}} {flags}");
        let lines = read(&mut cargo(&tree))?.replace(" (*)", "");
        Ok(lines.lines().map(String::from).collect())
    };
    let (usual, wheel) = (packages("")?, packages("-p moe-cli -p moe-ggml -p moe-py")?);
    let other = Vec::from_iter(
        usual
            .difference(&wheel)
            .filter(|it| !it.starts_with("moe-c ")),
    );
    ensure!(
        other.is_empty(),
        "the wheel builds these with other features: {other:?}"
    );
    Ok(())
}
