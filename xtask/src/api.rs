//! The record of the public API: the files in `api/`, and the C header. Each is a tool's own output, so any
//! change to the API shows in review as a change to one of them.
//!
//! The fields of `--json`, and the names that options take, are pinned by tests.

use crate::shell::{cargo, python_environment, read, root, run, target};
use anyhow::{Context, Result, anyhow, ensure};
use std::fs;
use std::process::Command;

const CRATES: &str = "core checkpoint router bf16 fp8 awq k2 mxfp4 nvfp4 int8 gguf kernels";
const COMMANDS: &str = "plan exec run inspect info bench selftest completions";
/// The Python modules that define what the package exports.
const MODULES: &str = "__init__ _checkpoints _experts _fused _layer _linear _loaded _options _projection _topk distributed \
                       llama_cpp kt/__init__ kt/_wrapper transformers/__init__ transformers/_load";

/// Fails if the record is not what the source gives, unless it is to be `rewritten`.
pub fn compare(rewritten: bool) -> Result<()> {
    for (file, current) in [
        ("api/rust.txt", rust()?),
        ("api/flags.txt", flags()?),
        ("api/python.txt", python()?),
        ("moe-c/include/moe.h", c_header()?),
    ] {
        if rewritten {
            fs::write(file, &current)?;
        }
        ensure!(
            fs::read_to_string(file)? == current,
            "{file} is out of date; run `cargo xtask record-api`, and review the difference"
        );
    }
    Ok(())
}

/// What the `public-api` crate finds in rustdoc's JSON.
fn rust() -> Result<String> {
    let packages = String::from_iter(CRATES.split(' ').map(|name| format!(" -p moe-{name}")));
    // The JSON output is unstable. A folder of its own keeps this setting from rebuilding everything else.
    let folder = target().join("api");
    run(cargo(&format!("doc --locked --no-deps{packages}"))
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_TARGET_DIR", &folder)
        .env(
            "RUSTDOCFLAGS",
            "-D warnings -Z unstable-options --output-format json",
        ))?;
    let of_crate = |name| {
        let api =
            public_api::Builder::from_rustdoc_json(folder.join(format!("doc/moe_{name}.json")))
                .omit_blanket_impls(true)
                .omit_auto_trait_impls(true)
                .omit_auto_derived_impls(true)
                .build();
        Ok(api
            .context("public-api cannot read this toolchain's rustdoc; update it")?
            .to_string())
    };
    CRATES.split(' ').map(of_crate).collect()
}

/// The short help of each command.
fn flags() -> Result<String> {
    crate::test::build()?;
    let help = |name| read(Command::new(target().join("debug/moe")).args([name, "-h"]));
    COMMANDS.split(' ').map(help).collect()
}

/// The stubs that mypy's `stubgen` writes.
fn python() -> Result<String> {
    let folder = target().join("api/python");
    let mut stubgen = python_environment("dev")?.command("stubgen --quiet --parse-only --output");
    let sources = MODULES
        .split_whitespace()
        .map(|name| format!("moe-py/python/moe_cpu/{name}.py"));
    run(stubgen.arg(&folder).args(sources))?;
    let stub = |name| {
        let text = fs::read_to_string(folder.join(format!("moe_cpu/{name}.pyi")))?;
        Ok(format!("# {name}\n{text}"))
    };
    MODULES.split_whitespace().map(stub).collect()
}

fn c_header() -> Result<String> {
    let folder = root().join("moe-c");
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml"));
    let bindings = cbindgen::Builder::new()
        .with_config(config.map_err(|why| anyhow!(why))?)
        .with_src(folder.join("src/lib.rs"))
        .generate()?;
    let mut header = Vec::new();
    bindings.write(&mut header);
    Ok(String::from_utf8(header)?)
}
