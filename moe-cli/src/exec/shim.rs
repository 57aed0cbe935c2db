//! The folder that gives Python our `kt_kernel`, in the host and in every process that it starts.

use super::installation::Installation;
use super::variables::prepend;
use anyhow::{Result, ensure};
use std::process::Command;

/// Puts it first on Python's path. A `moe` that was installed without it still serves llama.cpp.
pub fn put_on_path(host: &mut Command) -> Result<()> {
    let installation = Installation::find()?;
    // Where the wheel installs it, and where a clone has it.
    let places = [
        installation.libraries().join("python"),
        installation.prefix.join("../moe-py/python/moe_cpu/_shim"),
    ];
    if let Some(folder) = places
        .iter()
        .find(|folder| folder.join("kt_kernel").is_dir())
    {
        ensure!(
            !folder.as_os_str().as_encoded_bytes().contains(&b':'),
            "{}: a path with a colon cannot be in PYTHONPATH",
            folder.display()
        );
        prepend(host, "PYTHONPATH", folder.as_os_str());
    }
    Ok(())
}
