//! Whole layers from a checkpoint.

use crate::arguments::{array, create, input_and_output, optional_path, required};
use crate::options::{MoeOptions, MoeSettings};
use crate::status::{MoeStatus, status_of};
use crate::workspace::MoeWorkspace;
use moe_kernels::{Layer, Model, Result};
use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

/// A checkpoint of a known family, before any weight is read.
pub struct MoeModel(Model);

/// A model's whole MoE module: its router, its experts and any shared expert.
pub struct MoeLayer(Layer);

/// The sizes of a model's first layer with experts.
#[repr(C)]
pub struct MoeModelShape {
    /// Dense ones included.
    pub layers: usize,
    pub experts: usize,
    pub top_k: usize,
    pub hidden_size: usize,
    pub expert_width: usize,
}

/// Opens a model's folder, a GGUF file, or any file of a split set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moe_model_open(
    path: *const c_char,
    model: Option<&mut MaybeUninit<*mut MoeModel>>,
) -> MoeStatus {
    // SAFETY: `path` is null or a string.
    let path = unsafe { optional_path(path) };
    create(model, || Model::open(required("path", path)?).map(MoeModel))
}

#[unsafe(no_mangle)]
pub extern "C" fn moe_model_shape(
    model: Option<&MoeModel>,
    shape: Option<&mut MaybeUninit<MoeModelShape>>,
) -> MoeStatus {
    status_of(|| {
        let MoeModel(model) = required("model", model)?;
        required("shape", shape)?.write(MoeModelShape {
            layers: model.layer_count(),
            experts: model.expert_count(),
            top_k: model.top_k(),
            hidden_size: model.hidden_size(),
            expert_width: model.expert_width(),
        });
        Ok(())
    })
}

/// Whether a layer, counted from 0, has experts. It is false for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn moe_model_has_experts(model: Option<&MoeModel>, index: usize) -> bool {
    model.is_some_and(|MoeModel(model)| {
        model.moe_layers().contains(&index) || model.mtp_layers().contains(&index)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn moe_model_free(model: Option<Box<MoeModel>>) {
    drop(model)
}

/// Reads and packs a layer, counted from 0. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moe_layer_load(
    model: Option<&MoeModel>,
    index: usize,
    options: Option<&MoeOptions>,
    layer: Option<&mut MaybeUninit<*mut MoeLayer>>,
) -> MoeStatus {
    create(layer, || {
        // SAFETY: the pointers in `options` are as the header says.
        load(model, index, &unsafe { MoeSettings::new(options) }?)
    })
}

/// As `moe_layer_load`, with settings in place of options.
#[unsafe(no_mangle)]
pub extern "C" fn moe_layer_load_with(
    model: Option<&MoeModel>,
    index: usize,
    settings: Option<&MoeSettings>,
    layer: Option<&mut MaybeUninit<*mut MoeLayer>>,
) -> MoeStatus {
    create(layer, || {
        load(model, index, required("settings", settings)?)
    })
}

fn load(model: Option<&MoeModel>, index: usize, settings: &MoeSettings) -> Result<MoeLayer> {
    let MoeModel(model) = required("model", model)?;
    let builder = model.layer(index).options(settings.options.clone());
    builder.backend(settings.backend).load().map(MoeLayer)
}

/// Overwrites `output` with the layer's result for `hidden`.
///
/// Both are [tokens, hidden_size], and `dtype` is "F32", "BF16" or "F16". `input_ids` is [tokens]
/// with each token's id in the vocabulary. It may be NULL unless the layer routes by it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moe_layer_forward(
    layer: Option<&MoeLayer>,
    workspace: Option<&mut MoeWorkspace>,
    tokens: usize,
    dtype: *const c_char,
    hidden: *const c_void,
    input_ids: *const i64,
    output: *mut c_void,
) -> MoeStatus {
    status_of(|| {
        let MoeLayer(layer) = required("layer", layer)?;
        let MoeWorkspace(workspace) = required("workspace", workspace)?;
        let shape = [tokens, layer.hidden_size()];
        // SAFETY: the arrays are as the comment says.
        unsafe {
            let (hidden, output) = input_and_output(dtype, shape, hidden, output)?;
            let input_ids =
                (!input_ids.is_null()).then(|| array("input_ids", input_ids, &[tokens]));
            let batch = moe_kernels::LayerBatch::erased(hidden, input_ids.transpose()?);
            layer.forward_erased(workspace, batch, output)
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn moe_layer_free(layer: Option<Box<MoeLayer>>) {
    drop(layer)
}
