//! Checks that each folder of moe-core imports only those before it.

use crate::shell::root;
use anyhow::{Result, ensure};
use std::fs;
use std::path::Path;

/// The seven layers, then the two modules that gather their names for other crates.
const ORDER: [&str; 9] = [
    "base", "sys", "simd", "tensor", "format", "matmul", "moe", "backend", "internal",
];

pub fn check() -> Result<()> {
    let source = root().join("moe-core/src");
    let mut faults = Vec::new();
    check_folder(&source, Path::new(""), &mut faults)?;
    ensure!(
        faults.is_empty(),
        "moe-core's order is {}, but:\n{}",
        ORDER.join(", "),
        faults.join("\n")
    );
    Ok(())
}

fn check_folder(source: &Path, folder: &Path, faults: &mut Vec<String>) -> Result<()> {
    for entry in source.join(folder).read_dir()? {
        let entry = entry?;
        let path = folder.join(entry.file_name());
        if entry.path().is_dir() {
            check_folder(source, &path, faults)?;
        } else if path != Path::new("lib.rs") {
            faults.extend(faults_of(&path, &fs::read_to_string(entry.path())?));
        }
    }
    Ok(())
}

/// What is out of order in the file at `path`, relative to `src`.
fn faults_of(path: &Path, text: &str) -> Vec<String> {
    let name = path.display().to_string();
    let module = Vec::from_iter(
        name.trim_end_matches(".rs")
            .trim_end_matches("/mod")
            .split('/'),
    );
    let Some(rank) = ORDER.iter().position(|&layer| layer == module[0]) else {
        return vec![format!("{name} is in none of them")];
    };
    // Either would reach the root's re-exports, or another folder, without naming it.
    let escape = "super::".repeat(module.len());
    let is_out_of_order = |code: &str| {
        let mut targets = code
            .split("crate::")
            .skip(1)
            .map(|rest| rest.split(|c: char| !c.is_alphanumeric()).next());
        targets.any(|target| !ORDER[..=rank].contains(&target.unwrap_or_default()))
            || code.contains(&escape)
            || code.contains("#[path")
    };
    // The tests at the end of a file may use the reference, which is in `internal`.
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
    for (path, text, expected) in [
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
            faults_of(Path::new(path), text).len(),
            expected,
            "{path}: {text}"
        );
    }
}
