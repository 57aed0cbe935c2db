//! The record of the public API in `api/`: one line for each item, flag or parameter. Lines are added, never removed.
//!
//! The fields of `moe bench --json`, and the names that options take, are pinned by tests.

use crate::shell::{cargo, command, read, root, run, target};
use anyhow::{Result, ensure};
use std::collections::BTreeSet;
use std::fs;

const CRATES: [&str; 9] = [
    "core", "router", "bf16", "fp8", "awq", "k2", "mxfp4", "int8", "kernels",
];

pub fn compare(record: bool) -> Result<()> {
    let python = read(&mut command("python3 xtask/python_api.py"))?
        .lines()
        .map(String::from)
        .collect();
    for (file, current) in [
        ("rust.txt", rust()?),
        ("flags.txt", flags()?),
        ("python.txt", python),
    ] {
        let path = root().join("api").join(file);
        let recorded: BTreeSet<_> = fs::read_to_string(&path)?
            .lines()
            .map(String::from)
            .collect();
        let (gone, new): (Vec<_>, Vec<_>) = (
            recorded.difference(&current).collect(),
            current.difference(&recorded).collect(),
        );
        ensure!(
            gone.is_empty(),
            "these parts of api/{file} are gone or changed, which breaks users: {gone:#?}"
        );
        ensure!(
            new.is_empty() || record,
            "these are new; make them private, or run `cargo xtask record-api`: {new:#?}"
        );
        if record {
            fs::write(
                &path,
                current
                    .iter()
                    .map(|line| format!("{line}\n"))
                    .collect::<String>(),
            )?;
        }
    }
    Ok(())
}

fn flags() -> Result<BTreeSet<String>> {
    let mut lines = BTreeSet::new();
    for name in ["run", "inspect", "info", "bench", "selftest"] {
        let help = read(&mut cargo(&format!("run --quiet -- {name} -h")))?;
        lines.insert(format!("moe {name}"));
        for line in help
            .lines()
            .map(str::trim)
            .filter(|line| line.starts_with(['-', '<']) && !line.starts_with("-h,"))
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

/// Every name that a crate exports, and every declaration on its documentation pages.
fn rust() -> Result<BTreeSet<String>> {
    run(cargo("doc --locked --no-deps --workspace --exclude xtask")
        .env("RUSTDOCFLAGS", "-D warnings"))?;
    let mut lines = BTreeSet::new();
    for name in CRATES {
        let folder = target().join(format!("doc/moe_{name}"));
        let index = fs::read_to_string(folder.join("index.html"))?;
        let links = || {
            index
                .split("<dt")
                .skip(1)
                .filter_map(|entry| entry.split("</dt>").next())
        };
        lines.extend(links().map(|entry| {
            format!(
                "moe_{name}::{}",
                text(entry)
                    .trim_end_matches(';')
                    .rsplit("::")
                    .next()
                    .unwrap_or_default()
            )
        }));
        for page in links()
            .filter_map(|entry| entry.split("href=\"").nth(1)?.split('"').next())
            .filter(|page| !page.contains('/'))
        {
            // What a crate only re-exports is recorded under the crate that defines it.
            let is_in = |other: &str| {
                name != other
                    && target()
                        .join(format!("doc/moe_{other}"))
                        .join(page)
                        .exists()
            };
            if matches!(page, "struct.f16.html" | "struct.bf16.html")
                || is_in("core")
                || name == "kernels" && is_in("router")
            {
                continue;
            }
            let item = page.trim_end_matches(".html");
            let html = fs::read_to_string(folder.join(page))?;
            let own = html
                .split("id=\"blanket-implementations\"")
                .next()
                .unwrap_or_default();
            // The ids of a variant's fields are `variant.<variant>.field.<field>`.
            let fields = own
                .split("id=\"variant.")
                .skip(1)
                .filter_map(|rest| rest.split('"').next());
            lines.extend(
                fields
                    .filter(|id| id.contains(".field."))
                    .map(|id| format!("moe_{name} {item}: {id}")),
            );
            let mut section = String::new();
            for header in own
                .split("class=\"code-header\"")
                .skip(1)
                .filter_map(|rest| rest.split("</h").next())
                .map(text)
            {
                if header.starts_with("impl") {
                    section = header.clone();
                }
                // A trait fixes its own methods, and the other automatic traits follow from private fields.
                let automatic = ["Freeze", "Unpin", "UnwindSafe", "StructuralPartialEq", "!"]
                    .iter()
                    .any(|word| header.contains(word));
                if !automatic && (header == section || !section.contains(" for ")) {
                    lines.insert(format!("moe_{name} {item}: {header}"));
                }
            }
        }
    }
    Ok(lines)
}

/// The text of HTML that starts inside a tag, on one line.
fn text(html: &str) -> String {
    let plain: String = html
        .split('<')
        .filter_map(|piece| Some(piece.split_once('>')?.1))
        .collect();
    let plain = plain
        .replace("&lt;", "<")
        .replace("&gt;", ">")
        .replace("&#39;", "'")
        .replace("&amp;", "&");
    plain
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
        .replace("( ", "(")
        .replace(", )", ")")
}
