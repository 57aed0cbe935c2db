//! The record of the public API in `api/`: one line for each item, flag or parameter. Lines are
//! added, never removed, except that a parameter may gain a default.
//!
//! The fields of `--json`, and the names that options take, are pinned by tests.

mod c;
mod rust;

use crate::shell::{command, read, root, target};
use anyhow::{Result, ensure};
use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

const COMMANDS: &str = "plan exec run inspect info bench selftest completions";

type Lines = BTreeSet<String>;

/// Fails if a line is gone. New lines fail too, unless they are to be `record`ed.
pub fn compare(record: bool) -> Result<()> {
    let python = lines_of(&read(&mut command("python3 xtask/python_api.py"))?);
    for (file, current) in [
        ("rust.txt", rust::lines()?),
        ("flags.txt", flags()?),
        ("python.txt", python),
        ("c.txt", c::lines(record)?),
    ] {
        let path = root().join("api").join(file);
        let recorded = lines_of(&fs::read_to_string(&path)?);
        let gone = gone(&recorded, &current);
        ensure!(
            gone.is_empty(),
            "these parts of api/{file} are gone or changed, which breaks users: {gone:#?}"
        );
        if record {
            fs::write(
                &path,
                String::from_iter(current.iter().map(|line| format!("{line}\n"))),
            )?;
        } else {
            let new = Vec::from_iter(current.difference(&recorded));
            ensure!(
                new.is_empty(),
                "these are new; make them private, or run `cargo xtask record-api`: {new:#?}"
            );
        }
    }
    Ok(())
}

fn lines_of(text: &str) -> Lines {
    text.lines().map(String::from).collect()
}

/// The recorded lines that users can no longer rely on.
fn gone<'a>(recorded: &'a Lines, current: &'a Lines) -> Vec<&'a String> {
    let has_gained_default = |line: &str| {
        // A Python parameter is `f(0: name)` or `f(0: name=1)`, and a flag `--name <N>` or
        // `--name <N> = 1`.
        let with_default = match line.strip_suffix(')') {
            Some(start) => format!("{start}="),
            None => format!("{line} = "),
        };
        current.iter().any(|line| line.starts_with(&with_default))
    };
    recorded
        .difference(current)
        .filter(|line| !has_gained_default(line))
        .collect()
}

fn flags() -> Result<Lines> {
    crate::test::build()?;
    let mut lines = Lines::new();
    for name in COMMANDS.split(' ') {
        let help = read(Command::new(target().join("debug/moe")).args([name, "-h"]))?;
        lines.insert(format!("moe {name}"));
        for line in help
            .lines()
            .map(str::trim)
            .filter(|line| line.starts_with(['-', '<', '[']) && !line.starts_with("-h,"))
        {
            let usage = line.split("  ").next().unwrap_or_default();
            let default = line
                .split_once(" [default: ")
                .and_then(|(_, rest)| rest.split(']').next());
            // A default in words describes behaviour, and may be reworded.
            let default = default
                .filter(|value| !value.contains(' '))
                .map(|value| format!(" = {value}"));
            lines.insert(format!("moe {name} {usage}{}", default.unwrap_or_default()));
        }
    }
    Ok(lines)
}

#[test]
fn a_default_may_be_gained_but_not_changed_or_lost() {
    let recorded = lines_of("f(0: a)\nf(1: b=1)\nf(2: c=1)\nf(3: d)\nmoe run --n <N>");
    let current = lines_of("f(0: a=2)\nf(1: b=2)\nf(2: c)\nf(3: dd=1)\nmoe run --n <N> = 1");
    assert_eq!(
        gone(&recorded, &current),
        ["f(1: b=1)", "f(2: c=1)", "f(3: d)"]
    );
}
