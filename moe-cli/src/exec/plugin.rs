//! Finding the plug-in, and the variables that make a host load it.

use super::installation::Installation;
use super::variables::{append, variable};
use anyhow::{Context, Result, ensure};
use std::path::{self, Path, PathBuf};
use std::process::Command;

const FILE: &str = "libmoe_ggml.so";
const OVERRIDE: &str = "MOE_GGML_PLUGIN";

/// The plug-in's absolute path.
pub fn find() -> Result<PathBuf> {
    if let Some(named) = variable(OVERRIDE) {
        let named = path::absolute(named)?;
        ensure!(
            named.is_file(),
            "{OVERRIDE}: {} is no file",
            named.display()
        );
        return Ok(named);
    }
    let installation = Installation::find()?;
    // Where cargo builds it, and where the wheel installs it.
    let places = [
        installation.folder.join(FILE),
        installation.libraries().join(FILE),
    ];
    let found = places.iter().find(|place| place.is_file());
    found.cloned().with_context(|| {
        format!(
            "the plug-in is neither at {} nor at {}, since `cargo install` leaves libraries out. \
             In a clone, run `pip install .`, which installs moe with it; or run `cargo build \
             --release` and copy target/release/{FILE} to {}",
            places[0].display(),
            places[1].display(),
            installation.folder.display()
        )
    })
}

/// Official builds of llama.cpp load the file in `GGML_BACKEND_PATH`. Those of conda-forge and from
/// source mostly do not, and in them the preloaded plug-in registers itself.
pub fn load_in(host: &mut Command, plugin: &Path) -> Result<()> {
    match variable("GGML_BACKEND_PATH") {
        Some(other) if other != plugin => log::warn!(
            "GGML_BACKEND_PATH stays {other:?}; a host that loads its backends at run time takes \
             only that one"
        ),
        _ => _ = host.env("GGML_BACKEND_PATH", plugin),
    }
    let has = |byte| plugin.as_os_str().as_encoded_bytes().contains(byte);
    ensure!(
        !has(&b':'),
        "{}: a path with a colon cannot be preloaded",
        plugin.display()
    );
    match (has(&b' '), plugin.parent(), plugin.file_name()) {
        // A space ends an entry of `LD_PRELOAD`, but not one of the search path.
        (true, Some(folder), Some(file)) => {
            append(host, "LD_LIBRARY_PATH", folder.as_os_str());
            append(host, "LD_PRELOAD", file);
        }
        _ => append(host, "LD_PRELOAD", plugin.as_os_str()),
    }
    Ok(())
}
