//! Routed experts from borrowed tensors, for an engine that has its own loader and router.

use crate::arguments::{array, create, input_and_output, optional_text, required};
use crate::options::{MoeOptions, MoeSettings};
use crate::status::{MoeStatus, status_of};
use crate::tensor::MoeProjection;
use crate::workspace::MoeWorkspace;
use moe_kernels::host::ExpertSet;
use moe_kernels::{Activation, Batch, Config, Error, Mlp, Result, Weights};
use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

/// The routed experts of one layer, packed or in place.
pub struct MoeExperts(ExpertSet<'static>);

/// The shape and function of a layer's experts.
#[repr(C)]
pub struct MoeExpertsConfig {
    pub experts: usize,
    pub top_k: usize,
    pub hidden_size: usize,
    pub expert_width: usize,
    /// "silu", which is the default, "gelu", "gelu_tanh", "relu", "clamped_swiglu", "swiglustep",
    /// "swigluoai" or "situ"; or, without a gate, "relu_no_mul", "relu2_no_mul", "silu_no_mul" or
    /// "gelu_tanh_no_mul".
    pub activation: *const c_char,
    /// The limit of "clamped_swiglu" (10) or "swiglustep" (7); alpha (1.702) and the limit (7) of
    /// "swigluoai"; or beta (4) and linear_beta (25) of "situ".
    pub activation_parameters: [f32; 2],
    /// Whether a routing weight multiplies an expert's input, as in Llama-4, rather than its output.
    pub weight_on_input: bool,
    /// The layer's index, which names it in warnings and in the cache.
    pub layer: usize,
}

/// The projections of the experts. Give `down`, with `gate` and `up`, or `gate_up`, or `up` alone
/// for an activation that has no gate. The others are NULL.
#[repr(C)]
pub struct MoeExpertsWeights {
    pub gate: *const MoeProjection,
    pub up: *const MoeProjection,
    /// All of gate's outputs, then all of up's.
    pub gate_up: *const MoeProjection,
    pub down: *const MoeProjection,
    /// Whether `gate_up` has an output of gate and one of up in turn instead.
    pub interleaved: bool,
}

/// Sets an activation's parameters, in the order of the header. Zeros leave them as they are.
fn with_parameters(mut activation: Activation, given: [f32; 2]) -> Result<Activation> {
    use Activation::*;
    let parameters = match &mut activation {
        ClampedSwiglu { limit } | SwigluStep { limit } => vec![limit],
        SwigluOai { alpha, limit } => vec![alpha, limit],
        Situ { beta, linear_beta } => vec![beta, linear_beta],
        _ => Vec::new(),
    };
    let count = parameters.len();
    if given[count..].iter().any(|&value| value != 0.0) {
        let found = format!("{given:?}");
        return Err(Error::mismatch("activation_parameters", count, found));
    }
    for (parameter, value) in parameters.into_iter().zip(given) {
        if value != 0.0 {
            *parameter = value;
        }
    }
    Ok(activation)
}

impl MoeExpertsConfig {
    /// # Safety
    /// `activation` must be null or a string.
    unsafe fn config(&self) -> Result<Config> {
        // SAFETY: the string is null or ends in a zero byte, and outlives this call.
        let name = unsafe { optional_text("activation", self.activation) }?;
        let activation = name.map_or(Ok(Activation::Silu), str::parse)?;
        let config = Config::new(
            self.experts,
            self.top_k,
            self.hidden_size,
            self.expert_width,
        );
        Ok(config
            .activation(with_parameters(activation, self.activation_parameters)?)
            .weight_on_input(self.weight_on_input)
            .layer(self.layer))
    }
}

impl MoeExpertsWeights {
    /// # Safety
    /// Each pointer that it leads to must be null or what its field says, and the data must last for `'a`.
    unsafe fn mlp<'a>(&self) -> Result<Mlp<'a>> {
        // SAFETY: each projection is null or valid, with tensors that outlive the call.
        let view = |name, projection: *const MoeProjection| unsafe {
            projection.as_ref().map(|it| it.view(name)).transpose()
        };
        let gate = view("gate", self.gate)?;
        let up = view("up", self.up)?;
        let gate_up = view("gate_up", self.gate_up)?;
        let down = required("down", view("down", self.down)?)?;
        match (gate, up, gate_up, self.interleaved) {
            (Some(gate), Some(up), None, false) => Ok(Mlp::separate(gate, up, down)),
            (None, Some(up), None, false) => Ok(Mlp::ungated(up, down)),
            (None, None, Some(both), false) => Ok(Mlp::halves(both, down)),
            (None, None, Some(both), true) => Ok(Mlp::interleaved(both, down)),
            _ => Err(Error::invalid(
                "weights: give gate and up, or up alone, or gate_up, which alone can be interleaved",
            )),
        }
    }
}

/// # Safety
/// The pointers in `config` and `weights` must be as the header says. The data must last for this call, or if
/// the experts are `in_place`, for as long as those.
unsafe fn experts_of(
    config: Option<&MoeExpertsConfig>,
    weights: Option<&MoeExpertsWeights>,
    settings: &MoeSettings,
    in_place: bool,
) -> Result<MoeExperts> {
    // SAFETY: the pointers are as the header says, and packed experts keep no reference to the data.
    let (config, mlp) = unsafe {
        (
            required("config", config)?.config()?,
            required("weights", weights)?.mlp()?,
        )
    };
    let (plan, weights) = (
        config.options(settings.options.clone()).plan()?,
        Weights::stacked(mlp),
    );
    Ok(MoeExperts(match in_place {
        true => plan.in_place(&settings.backend, &weights)?.into_host(),
        false => plan.check(&settings.backend, &weights)?.load()?.into_host(),
    }))
}

/// Packs the weights into memory of its own. They are only read, and may be freed afterwards.
/// `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moe_experts_load(
    config: Option<&MoeExpertsConfig>,
    weights: Option<&MoeExpertsWeights>,
    options: Option<&MoeOptions>,
    experts: Option<&mut MaybeUninit<*mut MoeExperts>>,
) -> MoeStatus {
    // SAFETY: the pointers and the data are as the header says.
    create(experts, || unsafe {
        experts_of(config, weights, &MoeSettings::new(options)?, false)
    })
}

/// As `moe_experts_load`, with settings in place of options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moe_experts_load_with(
    config: Option<&MoeExpertsConfig>,
    weights: Option<&MoeExpertsWeights>,
    settings: Option<&MoeSettings>,
    experts: Option<&mut MaybeUninit<*mut MoeExperts>>,
) -> MoeStatus {
    // SAFETY: the pointers and the data are as the header says.
    create(experts, || unsafe {
        experts_of(config, weights, required("settings", settings)?, false)
    })
}

/// As `moe_experts_load`, but the experts run on the weights' own bytes, with no copy. Those must stay as
/// they are until `moe_experts_free`; the structs that describe them need not. No weight is read before a
/// token needs it.
///
/// The weights must be floats or ggml's blocks, with the inputs of each output side by side. The options
/// for parts and for the cache do not apply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moe_experts_in_place(
    config: Option<&MoeExpertsConfig>,
    weights: Option<&MoeExpertsWeights>,
    options: Option<&MoeOptions>,
    experts: Option<&mut MaybeUninit<*mut MoeExperts>>,
) -> MoeStatus {
    // SAFETY: the pointers and the data are as the header says.
    create(experts, || unsafe {
        experts_of(config, weights, &MoeSettings::new(options)?, true)
    })
}

/// As `moe_experts_in_place`, with settings in place of options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moe_experts_in_place_with(
    config: Option<&MoeExpertsConfig>,
    weights: Option<&MoeExpertsWeights>,
    settings: Option<&MoeSettings>,
    experts: Option<&mut MaybeUninit<*mut MoeExperts>>,
) -> MoeStatus {
    // SAFETY: the pointers and the data are as the header says.
    create(experts, || unsafe {
        experts_of(config, weights, required("settings", settings)?, true)
    })
}

/// Overwrites `output` with each token's weighted sum of its experts.
///
/// `hidden` and `output` are [tokens, hidden_size], and `dtype` is "F32", "BF16" or "F16". `ids` and
/// `weights` are [tokens, top_k]. An id of -1 adds nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moe_experts_forward(
    experts: Option<&MoeExperts>,
    workspace: Option<&mut MoeWorkspace>,
    tokens: usize,
    dtype: *const c_char,
    hidden: *const c_void,
    ids: *const i32,
    weights: *const f32,
    output: *mut c_void,
) -> MoeStatus {
    status_of(|| {
        let MoeExperts(experts) = required("experts", experts)?;
        let MoeWorkspace(workspace) = required("workspace", workspace)?;
        let shape = [tokens, experts.hidden_size()];
        let choices = [tokens, experts.top_k()];
        // SAFETY: the arrays are as the comment says.
        unsafe {
            let (hidden, output) = input_and_output(dtype, shape, hidden, output)?;
            let ids = array("ids", ids, &choices)?;
            let weights = array("weights", weights, &choices)?;
            experts.forward(workspace, Batch::erased(hidden, ids, weights), output)
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn moe_experts_free(experts: Option<Box<MoeExperts>>) {
    drop(experts)
}
