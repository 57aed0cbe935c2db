//! `cargo xtask test`. The quick tests all share one build, since compiling is most of their time.

use crate::llama::Hosts;
use crate::sglang;
use crate::shell::{
    Environment, beside, cargo, command, python_environment, read, root, run, target,
};
use anyhow::{Context, Result, bail, ensure};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{env, fs, thread};

#[derive(clap::Args)]
pub struct Test {
    /// Also run the slow checks: other feature sets, the release build, the wheel, vLLM and the installs
    #[arg(long)]
    all: bool,
    /// Also test the kernels under a runner, which must offer these targets: "amx,avx512=sde -spr
    /// --"
    #[arg(long, value_name = "TARGETS=COMMAND")]
    runner: Vec<String>,
}

/// Builds the command, the Python module and every test. One call keeps their features the same.
pub fn build() -> Result<()> {
    run(&mut cargo(
        "build --locked --workspace --lib --bins --tests --examples",
    ))
}

impl Test {
    pub fn run(self) -> Result<()> {
        let install = || {
            let python = python_environment("dev")?;
            let of_sglang = sglang::wheels(&python)?;
            anyhow::Ok((python, of_sglang, Hosts::install()?))
        };
        let (python, of_sglang, hosts) = beside(install, build)?;
        let suite = binary("--workspace", "suite")?;
        // An emulator uses one core, and takes longer than all else.
        let emulated = || self.under_runners(&suite, "every_cpu", usize::MAX);
        beside(emulated, || both_languages(&python, &of_sglang, &hosts))?;
        if self.runner.is_empty() {
            eprintln!(
                "SKIPPED the kernels that this CPU lacks, as listed above; --runner can run them on an emulator"
            );
        }
        if !self.all {
            eprintln!("SKIPPED the slow checks; --all runs them");
            return Ok(());
        }
        self.slow_checks(&python, &of_sglang, &hosts)
    }

    /// Compiling takes all cores only at times, so checks that take one go on beside it.
    fn slow_checks(&self, python: &Environment, of_sglang: &Path, hosts: &Hosts) -> Result<()> {
        let pool_model = binary("--workspace", "pool_model")?;
        let deep_model = || run(Command::new(pool_model).env("MOE_DEEP", "1"));
        let suite = beside(|| binary("--release -p moe-kernels", "suite"), deep_model)?;
        beside(|| self.release_kernels(&suite), other_features)?;
        run(&mut cargo(
            "run --release -p moe-kernels --example soak 100000",
        ))?;
        crate::asm::check(false)?;

        let wheel = crate::wheel::build(python)?;
        python.install_alone(&wheel)?;
        let on_the_wheel = || {
            run(package_tests(python, of_sglang).env("MOE_SLOW", "1"))?;
            hosts.test_wheel(&wheel)
        };
        beside(on_the_wheel, || crate::install::all(&wheel))?;
        crate::vllm::test(&wheel)
    }

    /// Runs the tests that match `filter` under each of the first `count` runners.
    fn under_runners(&self, suite: &Path, filter: &str, count: usize) -> Result<()> {
        for runner in self.runner.iter().take(count) {
            let (targets, line) = runner
                .split_once('=')
                .context("a runner is TARGETS=COMMAND")?;
            run(command(line)
                .arg(suite)
                .args([filter, "--test-threads=1"])
                .env("MOE_REQUIRE", targets))?;
        }
        Ok(())
    }

    /// Checks the kernels that users run, and makes a wide search for errors over budget.
    fn release_kernels(&self, suite: &Path) -> Result<()> {
        run(Command::new(suite).arg("every_cpu"))?;
        // The estimate's constants were fitted on the fixed seeds, so only fresh ones can confirm them.
        let seed = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
        eprintln!("the wide search has MOE_CASES=300 MOE_SEED={seed}");
        run(Command::new(suite)
            .arg("a_search_among_hard")
            .env("MOE_CASES", "300")
            .env("MOE_SEED", seed.to_string()))?;
        if command("valgrind --version").output().is_ok() {
            run(
                command("valgrind --quiet --error-exitcode=1 --fair-sched=yes")
                    .arg(suite)
                    .arg("every_cpu"),
            )?;
        } else {
            eprintln!("SKIPPED the kernels under valgrind, which is not installed");
        }
        self.under_runners(suite, "every_cpu", usize::MAX)?;
        self.under_runners(suite, "gguf::every_kernel_in_full", 1)
    }
}

fn package_tests(python: &Environment, of_sglang: &Path) -> Command {
    let mut pytest = python.command("pytest --quiet");
    pytest.env("MOE_HOST_WHEELS", of_sglang);
    pytest
}

/// Runs the Python package's tests beside all others, since they mostly use one core.
fn both_languages(python: &Environment, of_sglang: &Path, hosts: &Hosts) -> Result<()> {
    let moe = target().join("debug/moe");
    let mut pytest = package_tests(python, of_sglang);
    let package = python_package()?;
    pytest.env("PYTHONPATH", &package);
    pytest.env("MOE_COMMAND", &moe);
    let pytest = thread::spawn(move || pytest.output());
    let of_rust = run(&mut cargo("test --locked --workspace"));
    let of_libraries = hosts.test_libraries(python, &moe, &package);
    let done = pytest.join().expect("waiting does not panic")?;
    eprintln!(
        "$ pytest --quiet\n{}",
        String::from_utf8_lossy(&[done.stdout, done.stderr].concat())
    );
    of_rust?;
    of_libraries?;
    ensure!(done.status.success(), "pytest failed: {}", done.status);
    Ok(())
}

/// Each backend alone, on the release build's kernels, and all of them without the x86 modules.
fn other_features() -> Result<()> {
    for feature in ["bf16", "fp8", "awq", "k2", "mxfp4", "nvfp4", "int8", "gguf"] {
        run(&mut cargo(&format!(
            "test --release -p moe-kernels --no-default-features --features {feature} --test features"
        )))?;
    }
    run(&mut cargo(
        "test -p moe-kernels --features no-x86 --test suite",
    ))
}

/// The binary of the tests of this name, built with these flags.
fn binary(flags: &str, name: &str) -> Result<PathBuf> {
    let messages = read(&mut cargo(&format!(
        "test --locked {flags} --test {name} --no-run --message-format json"
    )))?;
    for line in messages.lines() {
        let message: serde_json::Value = serde_json::from_str(line)?;
        if let (true, Some(path)) = (
            message["target"]["name"] == name,
            message["executable"].as_str(),
        ) {
            return Ok(path.into());
        }
    }
    bail!("cargo named no test binary")
}

/// A folder that holds the Python package, with the module that [`build`] made.
fn python_package() -> Result<PathBuf> {
    let folder = target().join("python/package");
    let _ = fs::remove_dir_all(&folder);
    run(command("cp -R")
        .arg(root().join("moe-py/python"))
        .arg(&folder))?;
    let module = format!(
        "debug/{}moe_py{}",
        env::consts::DLL_PREFIX,
        env::consts::DLL_SUFFIX
    );
    fs::copy(
        target().join(module),
        folder.join("moe_cpu/_native.abi3.so"),
    )?;
    Ok(folder)
}
