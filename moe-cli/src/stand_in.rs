//! A checkpoint of random weights with the shape of the demo's model, for when that cannot be
//! fetched.

use anyhow::Result;
use moe_kernels::bf16;
use moe_kernels::selftest::Rng;
use safetensors::{Dtype, tensor::TensorView};
use std::path::Path;

const EXPERTS: usize = 32;
const TOP_K: usize = 8;
const HIDDEN: usize = 1024;
const WIDTH: usize = 512;

/// Writes a model into `folder` that has the tensors of just one layer.
pub fn save(folder: &Path, layer: usize) -> Result<()> {
    let config = serde_json::json!({
        "model_type": "granitemoe",
        "num_hidden_layers": layer + 1,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
        "hidden_size": HIDDEN,
        "intermediate_size": WIDTH,
    });
    std::fs::write(folder.join("config.json"), config.to_string())?;
    let shapes = [
        ("router.layer", vec![EXPERTS, HIDDEN]),
        ("input_linear", vec![EXPERTS, 2 * WIDTH, HIDDEN]),
        ("output_linear", vec![EXPERTS, HIDDEN, WIDTH]),
    ];
    let mut rng = Rng(7);
    let weights = shapes
        .each_ref()
        .map(|(_, shape)| random_weights(&mut rng, shape));
    let mut tensors = Vec::new();
    for ((name, shape), values) in shapes.into_iter().zip(&weights) {
        let view = TensorView::new(Dtype::BF16, shape, bytemuck::cast_slice(values))?;
        tensors.push((
            format!("model.layers.{layer}.block_sparse_moe.{name}.weight"),
            view,
        ));
    }
    Ok(safetensors::serialize_to_file(
        tensors,
        None,
        &folder.join("model.safetensors"),
    )?)
}

/// Random weights, whose outputs are about as large as their inputs.
fn random_weights(rng: &mut Rng, shape: &[usize]) -> Vec<bf16> {
    let size = (shape[shape.len() - 1] as f32).sqrt().recip();
    (0..shape.iter().product::<usize>())
        .map(|_| bf16::from_f32(size * rng.normal()))
        .collect()
}
