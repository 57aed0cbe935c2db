//! Generated checkpoints of every family, with their function in f64. None of it uses the loader's tables.

pub mod fuzz;
mod generated;
mod maker;
mod oracle;

pub use crate::backends::subjects;
pub use generated::{FAMILIES, Generated};
pub use moe_core::testing::*;
pub use oracle::{Oracle, Routing};

/// Every way of storing weights that this build reads.
pub fn variants() -> Vec<&'static sample::Variant> {
    subjects()
        .into_iter()
        .flat_map(|subject| subject.variants)
        .collect()
}

/// The variant of this name, or the first of the backend of this name.
pub fn variant(name: &str) -> &'static sample::Variant {
    let first = subjects()
        .into_iter()
        .find(|subject| subject.name == name)
        .map(|subject| &subject.variants[0]);
    first
        .or(variants().into_iter().find(|variant| variant.name == name))
        .expect("a variant of this build")
}
