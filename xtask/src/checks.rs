//! `cargo xtask test` and `cargo xtask lint`.

use crate::shell::{Environment, cargo, command, python_environment, read, run, target};
use anyhow::{Context, Result};
use std::path::PathBuf;

pub fn lint() -> Result<()> {
    for manifest in [
        "Cargo.toml",
        "fuzz/Cargo.toml",
        "examples/candle/Cargo.toml",
    ] {
        run(&mut cargo(&format!(
            "fmt --all --check --manifest-path {manifest}"
        )))?;
        let mut clippy = cargo(&format!(
            "clippy --locked --workspace --all-targets --manifest-path {manifest} -- -D warnings"
        ));
        run(clippy.env("CARGO_TARGET_DIR", target()))?;
    }
    run(&mut cargo(
        "clippy -p moe-kernels --features no-x86 -- -D warnings",
    ))?;
    let python = python_environment("dev")?;
    for line in ["ruff format --check", "ruff check", "mypy"] {
        run(&mut python.command(line))?;
    }
    crate::api::compare(false)
}

pub fn test(runners: &[String]) -> Result<()> {
    run(&mut cargo("test --locked --workspace"))?;
    for features in ["bf16", "fp8", "awq", "k2", "mxfp4", "int8"] {
        run(&mut cargo(&format!(
            "test -p moe-kernels --no-default-features --features {features} --test features"
        )))?;
    }
    run(&mut cargo(
        "test -p moe-kernels --features no-x86 --test suite",
    ))?;
    crate::asm::check(false)?;
    kernels_elsewhere(runners)?;
    run(&mut cargo(
        "run --release -p moe-kernels --example soak 100000",
    ))?;
    let python = python_environment("dev")?;
    run(python
        .command("pip install --quiet --force-reinstall --no-deps")
        .arg(wheel(&python)?))?;
    run(&mut python.command("pytest --quiet"))
}

/// Runs the release build's kernels natively, under valgrind, and under each runner.
fn kernels_elsewhere(runners: &[String]) -> Result<()> {
    let built = read(&mut cargo(
        "test --release -p moe-kernels --test suite --no-run --message-format json",
    ))?;
    let suite = built
        .rsplit_once(r#""executable":""#)
        .and_then(|(_, rest)| rest.split('"').next())
        .context("cargo named no test binary")?;
    run(std::process::Command::new(suite).arg("every_cpu"))?;
    if command("valgrind --version").output().is_ok() {
        run(
            command("valgrind --quiet --error-exitcode=1 --fair-sched=yes")
                .args([suite, "every_cpu"]),
        )?;
    } else {
        eprintln!("SKIPPED the kernels under valgrind, which is not installed");
    }
    for runner in runners {
        let (targets, line) = runner
            .split_once('=')
            .context("a runner is TARGETS=COMMAND")?;
        run(command(line)
            .args([suite, "every_cpu", "--test-threads=1"])
            .env("MOE_REQUIRE", targets))?;
    }
    if runners.is_empty() {
        eprintln!(
            "SKIPPED the kernels that this CPU lacks, as listed above; --runner can run them on an emulator"
        );
    }
    Ok(())
}

/// Builds the wheel, and returns its path.
pub fn wheel(python: &Environment) -> Result<PathBuf> {
    let folder = target().join("wheels");
    let _ = std::fs::remove_dir_all(&folder);
    run(python
        .command("maturin build --release --locked --out")
        .arg(&folder))?;
    Ok(folder
        .read_dir()?
        .next()
        .context("maturin built no wheel")??
        .path())
}
