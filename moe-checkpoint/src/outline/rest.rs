//! The bytes of all that a language model has beside its routed experts.

use super::forms::{self, Module};
use super::mixers::{self, Kind, Sizes};
use crate::family::{Sparse, Wrapper};
use crate::model::Description;
use crate::naming::is_of_a_tower;
use moe_core::Result;
use std::collections::BTreeSet;

/// The stored bytes of the rest. Hosts load multi-token-prediction layers only on request, so
/// those are left out, as are the stacks for images and sound.
pub fn from_headers(model: &Description) -> Result<u64> {
    let checkpoint = model.checkpoint();
    let mut left_out = BTreeSet::new();
    for layer in model.moe_layers() {
        let module = model.module(layer)?;
        let start = format!("{}.", &*module.prefixes.experts);
        let is_routed = |name: &str| module.naming.is_routed(module.prefixes, name);
        let within = checkpoint.names_under(&start);
        let routed = within.filter(|name| is_routed(&name[start.len()..]));
        left_out.extend(routed.map(String::from));
    }
    for layer in model.mtp_layers() {
        let start = format!("{}.", &*model.module(layer)?.prefixes.layer);
        left_out.extend(checkpoint.names_under(&start).map(String::from));
    }
    let counts = |name: &&str| !left_out.contains(*name) && !is_of_a_tower(name);
    let mut bytes = 0u64;
    for name in checkpoint.names().filter(counts) {
        bytes = bytes.saturating_add(checkpoint.stored_bytes(name)?);
    }
    Ok(bytes)
}

/// An estimate from the sizes in the config. A size that it lacks counts as nothing.
pub fn from_config(model: &Description) -> Result<u64> {
    let checkpoint = model.checkpoint();
    let sizes = Sizes(checkpoint.settings());
    let hidden = model.hidden_size() as f64;
    let sparse = model.moe_layers();
    let matrices = if model.activation().is_gated() {
        3.0
    } else {
        2.0
    };
    let dense_width = sizes.of(&[
        "dense_intermediate_size",
        "intermediate_size_mlp",
        "intermediate_size",
    ]);
    // Nemotron-H has one kind of block in each layer, where others have a mixer and an MLP.
    let has_single_blocks = matches!(model.family.sparse, Sparse::Pattern);

    // Weights that no quantizer touches: the tables, the routers and the norms.
    let mut floats = tables(sizes, hidden)? + hidden;
    let mut bytes = 0.0;
    for layer in 0..model.layer_count() {
        let mut add = |module, weights: f64| {
            bytes += weights * forms::of(checkpoint, module, layer)?.bytes_per_weight();
            Result::<()>::Ok(())
        };
        let kind = Kind::of(sizes, layer);
        add(Module::Attention, mixers::weights(sizes, kind, hidden))?;
        floats += hidden * if has_single_blocks { 1.0 } else { 2.0 };
        let is_sparse = sparse.binary_search(&layer).is_ok();
        if is_sparse {
            let settings = model.settings(layer)?;
            floats += hidden * settings.experts as f64;
            add(
                Module::SharedExpert,
                matrices * hidden * settings.shared_width as f64,
            )?;
            add(
                Module::DenseMlp,
                2.0 * hidden * settings.latent.unwrap_or(0) as f64,
            )?;
        }
        let has_dense_mlp = match has_single_blocks {
            true => kind == Kind::Mlp,
            // Gemma-4 has one beside its experts.
            false => !is_sparse || model.family.wrapper == Wrapper::Norms,
        };
        if has_dense_mlp {
            add(Module::DenseMlp, matrices * hidden * dense_width)?;
        }
    }
    Ok((bytes + floats * forms::floats(checkpoint)?.bytes_per_weight()) as u64)
}

/// The weights of the embeddings and the output head, and of Qwen4's tables of n-grams.
fn tables(sizes: Sizes, hidden: f64) -> Result<f64> {
    let is_tied = sizes.0.flag("tie_word_embeddings")? == Some(true);
    let of_tokens = sizes.of(&["vocab_size"]) * hidden * if is_tied { 1.0 } else { 2.0 };
    let layers = sizes.0.get("ple_layer_ids").and_then(|it| it.as_array());
    let of_ngrams = sizes.of(&["ngram_vocab_size_base"]) * sizes.or(&["ple_embed_dim"], hidden);
    Ok(of_tokens + layers.map_or(0, Vec::len) as f64 * of_ngrams)
}
