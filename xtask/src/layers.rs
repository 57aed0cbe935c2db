//! Checks the order of imports in each crate that has folders.
//!
//! A crate's root declares its modules in groups, with a blank line between them. A module may import only from
//! itself and from the groups above its own, so no crate has a cycle.

use crate::shell::root;
use anyhow::{Result, ensure};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// The number of each module's group.
type Ranks<'a> = BTreeMap<&'a str, usize>;

pub fn check() -> Result<()> {
    let mut faults = Vec::new();
    for entry in root().read_dir()? {
        let source = entry?.path().join("src");
        let Some(top) = ["lib.rs", "main.rs"]
            .into_iter()
            .find(|it| source.join(it).exists())
        else {
            continue;
        };
        let files = files_under(&source)?;
        if files.iter().all(|file| file.parent() == Some(&source)) {
            continue;
        }
        let declarations = fs::read_to_string(source.join(top))?;
        let ranks = ranks_in(&declarations);
        for file in files.iter().filter(|file| **file != source.join(top)) {
            let found = faults_of(
                &ranks,
                file.strip_prefix(&source)?,
                &fs::read_to_string(file)?,
            );
            faults.extend(
                found
                    .iter()
                    .map(|fault| format!("{}/{fault}", source.display())),
            );
        }
    }
    ensure!(
        faults.is_empty(),
        "a module may import only from the groups above it in its crate's root, but:\n{}",
        faults.join("\n")
    );
    Ok(())
}

fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in folder.read_dir()? {
        match entry?.path() {
            path if path.is_dir() => files.extend(files_under(&path)?),
            path => files.push(path),
        }
    }
    Ok(files)
}

fn ranks_in(root: &str) -> Ranks<'_> {
    let mut ranks = Ranks::new();
    for (rank, group) in root.split("\n\n").enumerate() {
        let lines = group.lines().map(|line| line.trim_start_matches("pub "));
        let names = lines.filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'));
        ranks.extend(names.map(|name| (name, rank)));
    }
    ranks
}

/// What is out of order in the file at `path`, relative to `src`.
fn faults_of(ranks: &Ranks, path: &Path, text: &str) -> Vec<String> {
    let name = path.display().to_string();
    let module = Vec::from_iter(
        name.trim_end_matches(".rs")
            .trim_end_matches("/mod")
            .split('/'),
    );
    let Some(own) = ranks.get(module[0]) else {
        return vec![format!("{name} is in no group")];
    };
    let is_allowed =
        |target: &str| target == module[0] || ranks.get(target).is_some_and(|rank| rank < own);
    // This would reach the root's re-exports, or another module, without naming it.
    let escape = "super::".repeat(module.len());
    let is_out_of_order = |code: &str| {
        // A macro's `$crate` paths are imports of whoever uses it.
        let code = code.replace("$crate::", "");
        let mut paths = code.split("crate::").skip(1);
        let is_in_name = |c: char| c.is_alphanumeric() || c == '_';
        paths.any(|path| !is_allowed(path.split(|c| !is_in_name(c)).next().unwrap_or_default()))
            || code.contains(&escape)
            || code.contains("#[path")
    };
    // The tests at the end of a file may use the reference, which is in `selftest`.
    let product = text
        .split("#[cfg(test)]\nmod tests {")
        .next()
        .unwrap_or_default();
    let code = product
        .lines()
        .map(|line| line.split("//").next().unwrap_or_default().trim());
    let faults = (1..).zip(code).filter(|(_, code)| is_out_of_order(code));
    faults
        .map(|(line, code)| format!("{name}:{line} has `{code}`"))
        .collect()
}

#[test]
fn each_way_of_importing_against_the_order_is_found() {
    let ranks = ranks_in("mod base;\n\nmod simd;\npub mod sys;\n\nmod tensor;\n");
    for (path, text, expected) in [
        ("simd/mod.rs", "use crate::sys::Threads;", 1),
        (
            "simd/x86/amx.rs",
            "use crate::base::Error; use super::super::Isa; // crate::moe",
            0,
        ),
        ("simd/mod.rs", "use crate::tensor::Tensor;", 1),
        ("simd/isa.rs", "let n = crate::base::f(crate::moe::g());", 1),
        (
            "simd/isa.rs",
            "use crate::Tensor;\nuse crate::{base, moe};",
            2,
        ),
        ("simd/isa.rs", "use super::super::tensor;", 1),
        ("simd/mod.rs", "use super::Tensor;", 1),
        ("extra.rs", "", 1),
    ] {
        assert_eq!(
            faults_of(&ranks, Path::new(path), text).len(),
            expected,
            "{path}: {text}"
        );
    }
}
