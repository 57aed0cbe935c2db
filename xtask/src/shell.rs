//! Running commands.

use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask is in the workspace")
}

pub fn target() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// The release build of the command.
pub fn moe() -> PathBuf {
    target().join("release/moe")
}

/// A command from words that hold no spaces.
pub fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

pub fn cargo(line: &str) -> Command {
    command(&format!("cargo {line}"))
}

fn describe(command: &Command) -> String {
    let words: Vec<_> = [command.get_program()]
        .into_iter()
        .chain(command.get_args())
        .map(|word| word.to_string_lossy())
        .collect();
    words.join(" ")
}

pub fn run(command: &mut Command) -> Result<()> {
    eprintln!("$ {}", describe(command));
    let status = command
        .status()
        .with_context(|| format!("cannot run {}", describe(command)))?;
    ensure!(status.success(), "{} failed: {status}", describe(command));
    Ok(())
}

/// What a command prints on stdout.
pub fn read(command: &mut Command) -> Result<String> {
    let done = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run {}", describe(command)))?;
    ensure!(
        done.status.success(),
        "{} failed: {}",
        describe(command),
        done.status
    );
    Ok(String::from_utf8(done.stdout)?)
}

/// A Python virtual environment.
pub struct Environment(PathBuf);

impl Environment {
    pub fn at(folder: PathBuf) -> Result<Self> {
        if !folder.join("bin/pip").exists() {
            run(command("python3 -m venv").arg(&folder))?;
        }
        Ok(Self(folder))
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.0.join("bin").join(name)
    }

    /// The folder of its installed packages.
    pub fn packages(&self) -> Result<PathBuf> {
        let script = "import sysconfig; print(sysconfig.get_path('platlib'), end='')";
        read(self.command("python -c").arg(script)).map(PathBuf::from)
    }

    /// Installs a wheel afresh, without its dependencies.
    pub fn install_alone(&self, wheel: &Path) -> Result<()> {
        let mut pip = self.command("pip install --quiet --force-reinstall --no-deps");
        run(pip.arg(wheel))
    }

    /// As [`command`], for a program of this environment.
    pub fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(self.program(words.next().unwrap_or_default()));
        command
            .args(words)
            .env_remove("PYTHONPATH")
            // Without bytecode, each process that a test starts would compile PyTorch anew.
            .env_remove("PYTHONDONTWRITEBYTECODE")
            .env("PIP_DISABLE_PIP_VERSION_CHECK", "1");
        command
    }
}

/// The environment for one of the dependency groups in `pyproject.toml`.
pub fn python_environment(group: &str) -> Result<Environment> {
    python_environment_with(group, &[])
}

/// The environment of a dependency group, with some variables for pip.
pub fn python_environment_with(group: &str, variables: &[(&str, &str)]) -> Result<Environment> {
    let environment = Environment::at(target().join("python").join(group))?;
    run(&mut environment.command("pip install --quiet pip>=25.1"))?;
    // Compiling all of PyTorch's modules takes far longer than compiling those that are imported.
    let mut pip = environment.command(&format!("pip install --quiet --no-compile --group {group}"));
    run(pip.envs(variables.iter().copied()))?;
    Ok(environment)
}

/// Runs two jobs at once, for where one leaves a core idle. Both run to their end.
pub fn beside<T: Send>(
    first: impl FnOnce() -> Result<T> + Send,
    second: impl FnOnce() -> Result<()>,
) -> Result<T> {
    std::thread::scope(|scope| {
        let first = scope.spawn(first);
        let of_second = second();
        let of_first = first.join().expect("a job does not panic")?;
        of_second.map(|()| of_first)
    })
}
