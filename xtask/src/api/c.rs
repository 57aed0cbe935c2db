//! The C header: generating it, and its lines in the record.

use super::Lines;
use crate::shell::root;
use anyhow::{Result, anyhow, ensure};
use std::fs;

const HEADER: &str = "moe-c/include/moe.h";

/// Fails if the header is not what the source gives, unless it is to be `rewritten`.
pub fn lines(rewritten: bool) -> Result<Lines> {
    let folder = root().join("moe-c");
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml"));
    let bindings = cbindgen::Builder::new()
        .with_config(config.map_err(|why| anyhow!(why))?)
        .with_src(folder.join("src/lib.rs"))
        .generate()?;
    let mut header = Vec::new();
    bindings.write(&mut header);
    let header = String::from_utf8(header)?;
    if rewritten {
        fs::write(root().join(HEADER), &header)?;
    }
    ensure!(
        fs::read_to_string(root().join(HEADER))? == header,
        "{HEADER} is out of date; run `cargo xtask record-api`"
    );
    Ok(declarations(&header))
}

/// One line for each. A struct is a single line, since callers allocate it and so it cannot grow.
/// Each constant of an enum has its own, since more may come.
fn declarations(header: &str) -> Lines {
    let is_code = |line: &&str| {
        let is_linkage = line.contains("extern \"C\"");
        !is_linkage && !line.starts_with(['#', '/'])
    };
    let code = header.lines().map(str::trim).filter(is_code);
    let mut lines = Lines::new();
    let mut open = Vec::new();
    let mut is_in_braces = false;
    for line in code.filter(|line| !line.is_empty()) {
        if line.starts_with("MOE_") {
            lines.insert(line.to_owned());
            continue;
        }
        open.push(line);
        is_in_braces = (is_in_braces || line.ends_with('{')) && !line.starts_with('}');
        if line.ends_with(';') && !is_in_braces {
            lines.insert(std::mem::take(&mut open).join(" "));
        }
    }
    lines
}

#[test]
fn a_struct_is_one_line_and_an_enum_several() {
    let header = "#include <a.h>\n// No;\ntypedef enum E {\n  MOE_A = 0,\n} E;\n\ntypedef struct S {\n  \
                  // One.\n  int a;\n  int b;\n} S;\nextern \"C\" {\nvoid f(int a,\n    int b);\n";
    assert_eq!(
        Vec::from_iter(declarations(header)),
        [
            "MOE_A = 0,",
            "typedef enum E { } E;",
            "typedef struct S { int a; int b; } S;",
            "void f(int a, int b);",
        ]
    );
}
