//! Where `moe` is installed, since the plug-in and our `kt_kernel` lie near it.

use anyhow::{Context, Result};
use std::env;
use std::path::PathBuf;

pub struct Installation {
    /// The program's own folder.
    pub folder: PathBuf,
    /// The folder above that.
    pub prefix: PathBuf,
}

impl Installation {
    pub fn find() -> Result<Self> {
        let program = env::current_exe().context("cannot tell where moe is installed")?;
        let folder = program.parent().unwrap_or(&program);
        let prefix = folder.parent().unwrap_or(folder);
        Ok(Self {
            folder: folder.into(),
            prefix: prefix.into(),
        })
    }

    /// Where the wheel installs all that is not a program or a Python package.
    pub fn libraries(&self) -> PathBuf {
        self.prefix.join("lib/moe-kernels")
    }
}
