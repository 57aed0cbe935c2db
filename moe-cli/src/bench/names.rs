//! The shapes and formats that `moe bench` generates, by their names.

use anyhow::Result;
use moe_kernels::backend::MatrixPlan;
use moe_kernels::checkpoint::Shape;
use moe_kernels::host::choose;
use moe_kernels::selftest::sample::Subject;
use moe_kernels::selftest::{ggml_subjects, subjects};
use serde::Serialize;
use std::fmt::{self, Display};

/// Experts, experts for a token, the hidden size and the width.
const SHAPES: [(&str, [usize; 4]); 6] = [
    ("qwen3-30b", [128, 8, 2048, 768]),
    ("deepseek-v3", [256, 8, 7168, 2048]),
    ("kimi-k2", [384, 8, 7168, 2048]),
    ("granite-1b", [32, 8, 1024, 512]),
    ("gpt-oss-20b", [32, 4, 2880, 2880]),
    ("glm-4.5-air", [128, 8, 4096, 1408]),
];
/// Other names by which users know the formats.
const ALIASES: [(&str, &str); 2] = [("int4", "k2"), ("gptq", "awq")];
/// Formats that are not the first of their backend's variants.
const LATER_VARIANTS: [&str; 3] = ["mxfp8", "f16", "f32"];

/// Each backend's usual format. The [later ones](LATER_VARIANTS) and ggml's types come as if they were
/// backends too.
fn benchmarked() -> Vec<Subject> {
    let mut all = subjects();
    let of_ggml = ggml_subjects().into_iter().map(|subject| (subject, true));
    for (subject, takes_all) in subjects().into_iter().map(|it| (it, false)).chain(of_ggml) {
        for (index, variant) in subject.variants.iter().enumerate() {
            if takes_all || LATER_VARIANTS.contains(&variant.name) {
                all.push(Subject {
                    name: variant.name,
                    variants: &subject.variants[index..],
                    ..subject.clone()
                });
            }
        }
    }
    all
}

/// The names of the formats, without their aliases.
#[derive(Serialize)]
pub struct Formats {
    formats: Vec<&'static str>,
    /// The formats that can run in place.
    in_place: Vec<&'static str>,
}

impl Formats {
    pub fn all() -> Self {
        let all = benchmarked();
        let runs_in_place = |subject: &&Subject| {
            let shape = [1, subject.input_multiple.max(32)];
            let has_kernels = |plan: &MatrixPlan| plan.table_in_place().is_some();
            // Widening is a way to pack.
            !subject.name.ends_with("-wide")
                && subject.inspect(&subject.variants[0], shape, has_kernels)
        };
        Self {
            formats: all.iter().map(|subject| subject.name).collect(),
            in_place: all.iter().filter(runs_in_place).map(|it| it.name).collect(),
        }
    }
}

impl Display for Formats {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.formats.join(" "))
    }
}

pub fn shape(name: &str) -> Result<Shape> {
    let [experts, top_k, hidden, width] = choose("shape", name, &SHAPES)?;
    Ok(Shape {
        experts,
        top_k,
        hidden,
        width,
        is_gated: true,
    })
}

/// The subject whose first variant is the format of this name.
pub fn format(name: &str) -> Result<Subject> {
    let all = benchmarked();
    let mut formats = Vec::from_iter(all.iter().map(|subject| (subject.name, subject)));
    for (alias, name) in ALIASES {
        formats.push((alias, choose("format", name, &formats)?));
    }
    Ok(choose("format", name, &formats)?.clone())
}
