//! What `moe` checks itself with: generated weights in every format, and whole layers in f64.

mod oracle;

pub use crate::backends::subjects;
pub use moe_core::internal::selftest::*;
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
