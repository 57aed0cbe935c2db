//! `cargo xtask installs`: the committed project, used from outside the checkout.

use crate::shell::{Environment, cargo, python_environment, read, root, run, target};
use anyhow::{Context, Result, ensure};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

pub fn all() -> Result<()> {
    let outside = env::temp_dir().join(format!("moe-installs-{}", std::process::id()));
    let url = format!("file://{}", root().display());
    fs::create_dir_all(&outside)?;
    let outcome = rust(&outside, &url).and_then(|()| python(&outside, &url));
    fs::remove_dir_all(&outside)?;
    outcome?;
    run(cargo("run --release --locked --manifest-path examples/candle/Cargo.toml").env("CARGO_TARGET_DIR", target()))
}

fn rust(outside: &Path, url: &str) -> Result<()> {
    let cargo_in = |folder: &Path, line: &str| {
        let mut command = cargo(line);
        command.current_dir(folder).env("CARGO_TARGET_DIR", outside.join("target"));
        command
    };
    run(cargo_in(outside, "install --locked --root . moe-cli --git").arg(url))?;
    run(Command::new(outside.join("bin/moe")).env("HF_HUB_OFFLINE", "1"))?;

    // The README's first Rust example, in a new crate.
    let readme = fs::read_to_string("README.md")?;
    let example = readme
        .split("```rust\n")
        .nth(1)
        .and_then(|rest| rest.split("```").next())
        .context("the README has no Rust example")?;
    let user = |name: &str, dependencies: &str| {
        let folder = outside.join(name);
        fs::create_dir_all(folder.join("src"))?;
        fs::write(
            folder.join("Cargo.toml"),
            format!("[package]\nname = \"user\"\nedition = \"2024\"\n[dependencies]\n{dependencies}"),
        )?;
        fs::write(folder.join("src/main.rs"), format!("fn main() -> moe_bf16::Result<()> {{\n{example}Ok(())\n}}"))?;
        run(&mut cargo_in(&folder, "run --release"))?;
        let lock = fs::read_to_string(folder.join("Cargo.lock"))?;
        ensure!(
            !lock.split("[[package]]").any(|entry| entry.contains("name = \"moe-") && entry.contains("registry+")),
            "a moe crate came from a registry"
        );
        Ok(())
    };
    user("by-git", &format!("moe-bf16 = {{ git = \"{url}\" }}\n"))?;

    let crates = ["core", "router", "bf16", "fp8", "awq", "k2", "mxfp4", "int8", "kernels", "cli"]
        .map(|name| format!("moe-{name}"));
    run(cargo_in(root(), "package --no-verify --exclude-lockfile --allow-dirty")
        .args(crates.iter().flat_map(|name| ["-p", name])))?;
    let mut patches = String::from("[patch.crates-io]\n");
    for name in &crates {
        let is_archive = |path: &std::path::PathBuf| {
            path.file_name().is_some_and(|file| file.to_string_lossy().starts_with(&format!("{name}-")))
                && path.is_file()
        };
        let archive = outside
            .join("target/package")
            .read_dir()?
            .flatten()
            .map(|entry| entry.path())
            .find(is_archive)
            .context("no archive")?;
        fs::create_dir(outside.join(name))?;
        read(Command::new("tar").args(["--strip-components=1", "-xf"]).arg(archive).current_dir(outside.join(name)))?;
        patches += &format!("{name} = {{ path = \"../{name}\" }}\n");
    }
    user("by-package", &format!("moe-bf16 = \"*\"\nmoe-kernels = \"*\"\n{patches}"))
}

/// With NumPy alone. `cargo xtask test` runs the same wheel beside PyTorch.
fn python(outside: &Path, url: &str) -> Result<()> {
    let sources = [crate::checks::wheel(&python_environment("dev")?)?.into_os_string(), format!("git+{url}").into()];
    for (index, source) in sources.into_iter().enumerate() {
        let clean = Environment::at(outside.join(format!("python-{index}")))?;
        run(clean
            .command("pip install --quiet")
            .arg(source)
            .current_dir(outside)
            .env("CARGO_TARGET_DIR", outside.join("target")))?;
        run(clean.command("python").arg(root().join("examples/numpy_experts.py")).current_dir(outside))?;
    }
    Ok(())
}
