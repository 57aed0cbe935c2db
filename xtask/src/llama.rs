//! The tests of the C library, and of the plug-in on real builds of llama.cpp.

use crate::shell::{Environment, command, python_environment_with, root, run, target};
use anyhow::Result;
use std::path::{Path, PathBuf};
use std::process::Command;

const CONDA_PACKAGE: &str = "llama.cpp=9222=cpu*";

/// One build of llama.cpp for each of the two ABIs.
pub struct Hosts {
    /// The prefix of conda-forge's, which has ggml 0.12, OpenMP, BLAS and Vulkan.
    older: Option<PathBuf>,
    /// The environment of llama-cpp-python's, which has ggml 1.0, RPC and no OpenMP.
    newer: Environment,
}

impl Hosts {
    pub fn install() -> Result<Self> {
        // The package compiles as it installs. The tests' models are tiny, so most of it need not be optimised.
        let libraries_only = root().join("xtask/libraries_only.cmake");
        let flags = format!(
            "-DLLAVA_BUILD=OFF;-DGGML_OPENMP=OFF;-DGGML_RPC=ON;-DCMAKE_C_FLAGS_RELEASE=-O1;-DCMAKE_CXX_FLAGS_RELEASE=-O0;\
             -DCMAKE_PROJECT_llama.cpp_INCLUDE={}",
            libraries_only.display()
        );
        // pip's cache would hand that build to other projects.
        let variables = [
            ("SKBUILD_CMAKE_ARGS", flags.as_str()),
            ("PIP_NO_CACHE_DIR", "1"),
        ];
        Ok(Self {
            older: install_from_conda()?,
            newer: python_environment_with("llama", &variables)?,
        })
    }

    /// Tests the libraries that lie beside `moe`. `package` is the folder of our Python package.
    pub fn test_libraries(&self, python: &Environment, moe: &Path, package: &Path) -> Result<()> {
        let mut of_c = python.command("pytest --quiet moe-c/tests");
        run(of_c.env("MOE_COMMAND", moe))?;
        match &self.older {
            Some(prefix) => run(plugin_tests(python, prefix).env("MOE_COMMAND", moe))?,
            None => eprintln!(
                "SKIPPED the plug-in's tests on the older llama.cpp, which needs micromamba"
            ),
        }
        let on_the_newer = || {
            let mut pytest = plugin_tests(&self.newer, &self.newer.packages()?);
            pytest
                .env("MOE_COMMAND", moe)
                .env("MOE_GGML_PLUGIN", moe.with_file_name("libmoe_ggml.so"))
                .env("PYTHONPATH", package);
            anyhow::Ok(pytest)
        };
        run(&mut on_the_newer()?)?;
        run(on_the_newer()?
            .args(["-k", "test_blocks.py or test_weights.py"])
            .env("MOE_TEST_PRECISION", "fast"))
    }

    /// Tests the wheel's plug-in on the newer one.
    pub fn test_wheel(&self, wheel: &Path) -> Result<()> {
        let python = &self.newer;
        python.install_alone(wheel)?;
        run(plugin_tests(python, &python.packages()?).env("MOE_COMMAND", python.program("moe")))
    }
}

/// Gives its prefix, unless there is nothing to install it with.
fn install_from_conda() -> Result<Option<PathBuf>> {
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

fn plugin_tests(python: &Environment, prefix: &Path) -> Command {
    let mut pytest = python.command("pytest --quiet moe-ggml/tests");
    pytest.env("MOE_LLAMA_PREFIX", prefix);
    pytest
}
