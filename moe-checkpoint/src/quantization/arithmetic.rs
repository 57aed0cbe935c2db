//! The one list of settings that change what a model's weights compute, in ways that we do not follow.
//!
//! Their tensors can have the usual names and shapes, so only the setting shows them. It is checked before any
//! projection is given out, of floats too.

use super::quantization_config;
use crate::files::Settings;
use moe_core::{Error, Result};
use serde_json::Value;

/// Keys of GGUF that start so say that some weights expect rotated inputs.
const ROTATED_GGUF: &str = "prism.hadamard.";

/// A key of a `quantization_config`, what it stands for, and whether a value of it is in force.
type Row = (&'static str, &'static str, fn(&Value) -> bool);

const ROWS: [Row; 6] = [
    // compressed-tensors
    (
        "transform_config",
        "a transform of inputs or outputs",
        transforms_at_run_time,
    ),
    // auto-round
    ("rotation_config", "a rotation of the inputs", has_members),
    ("hadamard_config", "a rotation of the inputs", has_members),
    // Quark
    (
        "algo_config",
        "a rotation of the inputs (r4 or online_r1_rotation)",
        rotates_at_run_time,
    ),
    // compressed-tensors' sparse storage, such as bitmasks
    (
        "sparsity_config",
        "a sparse form of the weights",
        is_stored_sparsely,
    ),
    // MoNE, as vLLM reads it
    (
        "moe_sparsity_config",
        "constants in the place of some experts",
        has_members,
    ),
];

fn has_members(value: &Value) -> bool {
    value.as_object().is_some_and(|members| !members.is_empty())
}

/// A transform whose `location` starts with `weight_` has been folded into the weights.
fn transforms_at_run_time(config: &Value) -> bool {
    let is_folded = |step: &Value| {
        step["location"]
            .as_str()
            .is_some_and(|it| it.starts_with("weight_"))
    };
    let is_all_folded = |group: &Value| {
        group["apply"]
            .as_array()
            .is_some_and(|it| it.iter().all(is_folded))
    };
    match config["config_groups"].as_object() {
        Some(groups) => !groups.values().all(is_all_folded),
        None => has_members(config),
    }
}

/// Quark's other rotations are folded into the weights.
fn rotates_at_run_time(algorithms: &Value) -> bool {
    let is_set = |flag: &Value| *flag == true || *flag == 1;
    let mut algorithms = algorithms.as_array().into_iter().flatten();
    algorithms.any(|it| is_set(&it["r4"]) || is_set(&it["online_r1_rotation"]))
}

fn is_stored_sparsely(config: &Value) -> bool {
    config["format"]
        .as_str()
        .is_some_and(|format| format != "dense")
}

/// `keys` are a whole config, or the keys of a GGUF file.
pub fn refuse_unknown(keys: Settings) -> Result<()> {
    let refuse = |key: &str, meaning: &str| {
        let message = format!("{key} asks for {meaning}, which is not supported");
        Err(keys.blame(Error::unsupported(message)))
    };
    if let Some(key) = keys.top_keys().find(|key| key.starts_with(ROTATED_GGUF)) {
        return refuse(key, "a Hadamard rotation of the inputs");
    }
    let Some(config) = quantization_config(keys) else {
        return Ok(());
    };
    match ROWS
        .iter()
        .find(|(key, _, is_in_force)| config.get(key).is_some_and(is_in_force))
    {
        Some((key, meaning, _)) => refuse(key, meaning),
        None => Ok(()),
    }
}
