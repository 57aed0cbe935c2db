//! Building the wheel, and checking what it needs of a system.

use crate::shell::{Environment, read, run, target};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::{Path, PathBuf};

/// Builds the wheel, and returns its path.
pub fn build(python: &Environment) -> Result<PathBuf> {
    let folder = target().join("wheels");
    let _ = fs::remove_dir_all(&folder);
    let mut hatchling = python.command("hatchling build --target wheel --directory");
    run(hatchling.arg(&folder))?;
    let mut wheels = folder.read_dir()?;
    let wheel = wheels.next().context("hatchling built no wheel")??.path();
    if cfg!(target_os = "linux") {
        audit(python, &wheel)?;
    }
    Ok(wheel)
}

/// auditwheel names the oldest manylinux that the contents allow, and the tag must be no older.
fn audit(python: &Environment, wheel: &Path) -> Result<()> {
    let report = read(python.command("auditwheel show").arg(wheel))?;
    let allowed = report.split('"').nth(1).and_then(glibc_of);
    let claimed = glibc_of(&wheel.file_name().unwrap_or_default().to_string_lossy());
    ensure!(
        allowed.is_some() && allowed <= claimed,
        "the wheel's tag is wrong:\n{report}"
    );
    Ok(())
}

/// The minor version in `manylinux_2_34_x86_64`.
fn glibc_of(text: &str) -> Option<u32> {
    let (_, version) = text.split_once("manylinux_2_")?;
    version.split('_').next()?.parse().ok()
}
