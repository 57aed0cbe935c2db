//! The folder that gives Python our `kt_kernel`, in the host and in every process that it starts.

use super::variables::prepend;
use anyhow::{Context, Result, ensure};
use std::env;
use std::process::Command;

/// From the folder above the program's: where the wheel installs it, and where a clone has it.
const PLACES: [&str; 2] = ["lib/moe-kernels/python", "../moe-py/python/moe_cpu/_shim"];

/// Puts it first on Python's path. A `moe` that was installed without it still serves llama.cpp.
pub fn put_on_path(host: &mut Command) -> Result<()> {
    let program = env::current_exe().context("cannot tell where moe is installed")?;
    let prefix = program.ancestors().nth(2).unwrap_or(&program);
    let mut places = PLACES.iter().map(|place| prefix.join(place));
    if let Some(folder) = places.find(|folder| folder.join("kt_kernel").is_dir()) {
        ensure!(
            !folder.as_os_str().as_encoded_bytes().contains(&b':'),
            "{}: a path with a colon cannot be in PYTHONPATH",
            folder.display()
        );
        prepend(host, "PYTHONPATH", folder.as_os_str());
    }
    Ok(())
}
