//! `cargo xtask installs`: the project, used from outside the checkout.

use crate::shell::{Environment, cargo, command, root, run, target};
use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

pub fn all(wheel: &Path) -> Result<()> {
    let outside = Outside {
        folder: env::temp_dir().join(format!("moe-installs-{}", std::process::id())),
        wheel: wheel.into(),
    };
    fs::create_dir_all(&outside.folder)?;
    let steps = [
        Outside::commit,
        Outside::by_git,
        Outside::by_package,
        Outside::wheels,
    ];
    let outcome = steps.iter().try_for_each(|step| step(&outside));
    fs::remove_dir_all(&outside.folder)?;
    outcome?;
    run(
        cargo("run --release --locked --manifest-path examples/candle/Cargo.toml")
            .env("CARGO_TARGET_DIR", target()),
    )
}

/// A folder away from the checkout's own settings.
struct Outside {
    folder: PathBuf,
    wheel: PathBuf,
}

impl Outside {
    /// Runs `command` in `folder`. Offline, `moe` does its main job on a generated model.
    fn run(&self, folder: &Path, command: &mut Command) -> Result<()> {
        run(command
            .current_dir(folder)
            .env("CARGO_TARGET_DIR", self.folder.join("target"))
            .env("HF_HUB_OFFLINE", "1"))
    }

    fn url(&self) -> String {
        format!("file://{}/repository", self.folder.display())
    }

    /// Commits the working tree to a repository of its own, so that changes not yet committed are
    /// installed too.
    fn commit(&self) -> Result<()> {
        self.run(
            &self.folder,
            &mut command("git init --quiet --bare repository"),
        )?;
        for line in [
            "git add --all",
            "git -c user.name=xtask -c user.email= commit --quiet --no-gpg-sign --message copy",
        ] {
            self.run(
                root(),
                command(line)
                    .env("GIT_DIR", self.folder.join("repository"))
                    .env("GIT_WORK_TREE", root()),
            )?;
        }
        Ok(())
    }

    fn by_git(&self) -> Result<()> {
        self.run(
            &self.folder,
            cargo("install --locked --root . moe-cli --git").arg(self.url()),
        )?;
        self.run(&self.folder, &mut Command::new(self.folder.join("bin/moe")))?;
        self.new_crate(
            "by-git",
            &format!("moe-bf16 = {{ git = \"{}\" }}\n", self.url()),
        )
    }

    fn by_package(&self) -> Result<()> {
        self.run(
            root(),
            &mut cargo("package --quiet --workspace --exclude xtask --no-verify --allow-dirty"),
        )?;
        let mut patches = String::from("\n[patch.crates-io]\n");
        for entry in self.folder.join("target/package").read_dir()? {
            let archive = entry?.path();
            let file = archive.file_name().unwrap_or_default().to_string_lossy();
            let Some(stem) = file.strip_suffix(".crate") else {
                continue;
            };
            let name = stem.split('-').take(2).collect::<Vec<_>>().join("-");
            let unpacked = self.folder.join(&name);
            fs::create_dir(&unpacked)?;
            self.run(
                &unpacked,
                command("tar --strip-components=1 -xf").arg(&archive),
            )?;
            if !matches!(name.as_str(), "moe-c" | "moe-cli" | "moe-ggml" | "moe-py") {
                patches += &format!("{name} = {{ path = \"../{name}\" }}\n");
            }
        }
        let cli = self.folder.join("moe-cli");
        fs::write(
            cli.join("Cargo.toml"),
            fs::read_to_string(cli.join("Cargo.toml"))? + &patches,
        )?;
        self.run(&cli, &mut cargo("run --release"))?;
        none_from_a_registry(&cli)?;
        self.new_crate("by-package", &format!("moe-bf16 = \"*\"\n{patches}"))
    }

    /// Runs the manual's first Rust example in a new crate, unoptimised as a first try is.
    fn new_crate(&self, name: &str, dependencies: &str) -> Result<()> {
        let page = fs::read_to_string(root().join("docs/rust.md"))?;
        let example = page
            .split("```rust\n")
            .nth(1)
            .and_then(|rest| rest.split("```").next());
        let example = example.context("docs/rust.md has no example")?;
        let folder = self.folder.join(name);
        fs::create_dir_all(folder.join("src"))?;
        let manifest = format!(
            "[package]\nname = \"{name}\"\nedition = \"2024\"\n[dependencies]\n{dependencies}"
        );
        fs::write(folder.join("Cargo.toml"), manifest)?;
        fs::write(folder.join("src/main.rs"), example)?;
        self.run(&folder, &mut cargo("run"))?;
        none_from_a_registry(&folder)
    }

    /// With NumPy alone. `cargo xtask test` runs the same wheel beside PyTorch.
    fn wheels(&self) -> Result<()> {
        for (name, source) in [
            ("by-file", self.wheel.clone().into_os_string()),
            ("by-url", format!("git+{}", self.url()).into()),
        ] {
            let clean = Environment::at(self.folder.join(name))?;
            self.run(
                &self.folder,
                clean.command("pip install --quiet").arg(source),
            )?;
            self.run(
                &self.folder,
                clean
                    .command("python")
                    .arg(root().join("examples/numpy_experts.py")),
            )?;
            self.run(&self.folder, &mut clean.command("moe exec --print-plugin"))?;
        }
        Ok(())
    }
}

/// The `moe-core` on crates.io is an unrelated crate.
fn none_from_a_registry(folder: &Path) -> Result<()> {
    let lock = fs::read_to_string(folder.join("Cargo.lock"))?;
    let ours: Vec<_> = lock
        .split("\n\n")
        .filter(|entry| entry.contains("\nname = \"moe-"))
        .collect();
    ensure!(
        ours.iter()
            .any(|entry| entry.contains("name = \"moe-core\"")),
        "{} lacks moe-core",
        folder.display()
    );
    let foreign = ours
        .iter()
        .find(|entry| entry.contains("source = \"registry+"));
    ensure!(
        foreign.is_none(),
        "this came from a registry:\n{}",
        foreign.unwrap_or(&"")
    );
    Ok(())
}
