//! The tests of the C library, and of the plug-in on real builds of llama.cpp.

use crate::shell::{Environment, command, python_environment, run, target};
use anyhow::Result;
use std::path::{Path, PathBuf};
use std::process::Command;

const CONDA_PACKAGE: &str = "llama.cpp=9222=cpu*";

/// Installs conda-forge's llama.cpp, and gives its prefix, unless there is nothing to install it with.
pub fn install_from_conda() -> Result<Option<PathBuf>> {
    if command("micromamba --version").output().is_err() {
        return Ok(None);
    }
    let prefix = target().join("llama.cpp");
    if !prefix.join("bin/llama-bench").exists() {
        let create = "micromamba create --quiet --yes --override-channels --channel conda-forge";
        run(command(create)
            .args([CONDA_PACKAGE, "--prefix"])
            .arg(&prefix))?;
    }
    Ok(Some(prefix))
}

/// Tests the libraries that lie beside `moe`.
pub fn test_libraries(python: &Environment, moe: &Path, host: Option<&Path>) -> Result<()> {
    let mut of_c = python.command("pytest --quiet moe-c/tests");
    run(of_c.env("MOE_COMMAND", moe))?;
    match host {
        Some(prefix) => run(plugin_tests(python, prefix).env("MOE_COMMAND", moe)),
        None => {
            eprintln!("SKIPPED the plug-in's tests, which need micromamba to install llama.cpp");
            Ok(())
        }
    }
}

/// Tests the wheel's plug-in on the newer llama.cpp that llama-cpp-python compiles as it installs.
pub fn test_under_python(wheel: &Path) -> Result<()> {
    let python = python_environment("llama")?;
    python.install_alone(wheel)?;
    let prefix = python.packages()?;
    run(plugin_tests(&python, &prefix).env("MOE_COMMAND", python.program("moe")))
}

fn plugin_tests(python: &Environment, prefix: &Path) -> Command {
    let mut pytest = python.command("pytest --quiet moe-ggml/tests");
    pytest.env("MOE_LLAMA_PREFIX", prefix);
    pytest
}
