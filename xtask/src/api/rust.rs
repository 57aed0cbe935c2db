//! The lines of `api/rust.txt`, from what the `public-api` crate finds in rustdoc's JSON.

use super::Lines;
use crate::shell::{cargo, run, target};
use anyhow::{Context, Result};
use public_api::{PublicApi, PublicItem, tokens::Token};

const CRATES: [&str; 11] = [
    "moe_core",
    "moe_router",
    "moe_bf16",
    "moe_fp8",
    "moe_awq",
    "moe_k2",
    "moe_mxfp4",
    "moe_nvfp4",
    "moe_int8",
    "moe_gguf",
    "moe_kernels",
];
/// These automatic traits follow from private fields, and are not promised.
const UNPROMISED: [&str; 5] = ["Freeze", "Unpin", "UnwindSafe", "StructuralPartialEq", "!"];

/// Every name that a crate exports, and every declaration of those that it defines.
pub fn lines() -> Result<Lines> {
    let packages = CRATES
        .map(|name| format!("-p {}", name.replace('_', "-")))
        .join(" ");
    let mut rustdoc = cargo(&format!("doc --locked --no-deps {packages}"));
    // The JSON output is unstable. A folder of its own keeps this setting from rebuilding
    // everything else.
    let folder = target().join("api");
    rustdoc
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_TARGET_DIR", &folder);
    run(rustdoc.env(
        "RUSTDOCFLAGS",
        "-D warnings -Z unstable-options --output-format json",
    ))?;
    let mut lines = Lines::new();
    for name in CRATES {
        let builder =
            public_api::Builder::from_rustdoc_json(folder.join(format!("doc/{name}.json")));
        let api = builder
            .omit_blanket_impls(true)
            .include_function_parameter_names(true)
            .build();
        let api = api.context("public-api cannot read this toolchain's rustdoc; update it")?;
        let root = api
            .items()
            .find(|item| item.parent_id().is_none())
            .context("no crate root")?;
        for item in children(&api, root) {
            describe(&api, name, item, &mut lines);
        }
    }
    Ok(lines)
}

fn children<'a>(
    api: &'a PublicApi,
    parent: &'a PublicItem,
) -> impl Iterator<Item = &'a PublicItem> {
    api.items()
        .filter(|item| item.parent_id() == Some(parent.id()))
}

/// Adds the lines for one item of a crate's root.
fn describe(api: &PublicApi, owner: &str, item: &PublicItem, lines: &mut Lines) {
    let declaration = text(item);
    let mut words = declaration
        .split([' ', '<', ':', '('])
        .skip_while(|&word| word != "pub")
        .skip(1);
    let (Some(kind), Some(name)) = (words.next(), words.next()) else {
        return;
    };
    // `backend` is documented for this workspace's own crates, and is no promise to users.
    if name == "backend" {
        return;
    }
    lines.insert(format!("{owner}::{name}"));
    let mut add = |line: &str| lines.insert(format!("{owner} {kind}.{name}: {line}"));
    // The record names the variants of an aliased `Result`.
    if kind == "type" && declaration.ends_with("= Result<T, E>") {
        add("Ok(T)");
        add("Err(E)");
    }
    for member in children(api, item) {
        let header = text(member);
        let inner = children(api, member).map(text);
        if !header.starts_with("impl") {
            // A variant, a field, or an item of a trait.
            let header = header.trim_start_matches("pub ");
            add(header);
            for field in inner {
                let field = field
                    .trim_start_matches("pub ")
                    .split(':')
                    .next()
                    .unwrap_or_default();
                add(&format!("{header}.field.{field}"));
            }
        } else if !UNPROMISED.iter().any(|word| header.contains(word)) {
            add(&header);
            // A trait fixes its own methods.
            if !header.contains(" for ") {
                inner.for_each(|method| _ = add(&method));
            }
        }
    }
}

/// An item as it is declared, with each path cut down to its last name.
fn text(item: &PublicItem) -> String {
    let mut tokens: Vec<&str> = Vec::new();
    for token in item.tokens().map(Token::text) {
        if token != "::" {
            tokens.push(token);
            continue;
        }
        // Drop the name before the `::`, with any generic arguments.
        let mut depth = 0;
        while let Some(last) = tokens.pop() {
            depth += i32::from(last == ">") - i32::from(last == "<");
            if depth == 0 && last != "<" {
                break;
            }
        }
    }
    tokens.concat()
}
