//! The wheels from which the package's tests read SGLang's wrapper classes and the `kt` command.
//! Nothing in them is installed.

use crate::shell::{Environment, run, target};
use anyhow::Result;
use std::path::PathBuf;

const WHEELS: [&str; 3] = ["kt-kernel==0.7.2", "sglang-kt==0.7.2", "sglang==1.0.1"];
/// Only their Python is read, so any build will do.
const BUILD: &str =
    "--python-version 3.12 --platform manylinux_2_34_x86_64 --platform manylinux_2_35_x86_64";

/// Downloads them, and gives their folder.
pub fn wheels(python: &Environment) -> Result<PathBuf> {
    let folder = target().join("python").join(WHEELS.join("+"));
    let download = format!("pip download --quiet --no-deps --only-binary=:all: {BUILD} --dest");
    run(python.command(&download).arg(&folder).args(WHEELS))?;
    Ok(folder)
}
