//! What `moe` checks itself with: generated weights in every format, and whole layers in f64.

mod oracle;

pub use crate::backends::{ggml_subjects, subjects};
pub use moe_core::selftest::*;
#[cfg(feature = "gguf")]
pub use moe_gguf::samples::{
    sample as ggml_sample, set_scale as set_ggml_scale, weights as ggml_weights,
};
pub use oracle::{Oracle, Routing};

/// Every backend of this build.
pub fn all_subjects() -> Vec<sample::Subject> {
    [subjects(), ggml_subjects()].concat()
}

/// Every way of storing weights in safetensors that this build reads.
pub fn variants() -> Vec<&'static sample::Variant> {
    subjects()
        .into_iter()
        .flat_map(|subject| subject.variants)
        .collect()
}

/// The variant of this name, or the first of the backend of this name.
pub fn variant(name: &str) -> &'static sample::Variant {
    let all = all_subjects();
    let named = all.iter().find(|subject| subject.name == name);
    let mut variants = all.iter().flat_map(|subject| subject.variants);
    named
        .map(|subject| &subject.variants[0])
        .or(variants.find(|variant| variant.name == name))
        .expect("a variant of this build")
}
