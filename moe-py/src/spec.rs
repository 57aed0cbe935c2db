//! What the package says of a layer: its shape and its matrices.

use crate::array::Array;
use crate::errors::Raise;
use crate::loan::Loan;
use moe_kernels::checkpoint::ExpertFunction;
use moe_kernels::host::choose;
use moe_kernels::{Activation, Config, Error, GgmlType, Orientation, Packing, Projection};
use pyo3::prelude::*;
use std::collections::BTreeMap;

/// What a model's experts compute, which a [`Spec`] keeps unless it says otherwise.
#[derive(Default)]
pub struct Function {
    pub activation: Activation,
    pub weighs_input: bool,
}

/// `moe_cpu._spec.Spec`.
#[derive(Clone, FromPyObject)]
pub struct Spec {
    pub top_k: usize,
    hidden_size: usize,
    intermediate_size: usize,
    activation: Option<String>,
    parameters: BTreeMap<String, f32>,
    clamp: Option<f32>,
    swiglu_alpha: Option<f32>,
    swiglu_limit: Option<f32>,
    weight_on_input: Option<bool>,
    pub expert_map: Option<Vec<Option<usize>>>,
    pub layer: usize,
}

impl Spec {
    /// The hidden size and the width.
    pub fn sizes(&self) -> [usize; 2] {
        [self.hidden_size, self.intermediate_size]
    }

    pub fn named_activation(&self) -> Result<Option<Activation>, Error> {
        self.activation.as_deref().map(str::parse).transpose()
    }

    /// What to start from. For an unknown family, kt-kernel's arguments come before the config.
    pub fn function(&self, stated: ExpertFunction) -> Result<Function, Error> {
        let has_arguments = self.swiglu_alpha.is_some() || self.swiglu_limit.is_some();
        let (activation, weighs_input) = match stated {
            ExpertFunction::Known {
                activation,
                weighs_input,
            } => (activation, weighs_input),
            _ if has_arguments => (Activation::Silu, false),
            ExpertFunction::Named(activation) => (activation?, false),
            ExpertFunction::Unstated(error) => return Err(error),
        };
        Ok(Function {
            activation,
            weighs_input,
        })
    }

    /// Applies kt-kernel's two arguments to an activation, and keeps all else of it.
    fn with_swiglu(&mut self, activation: Activation) -> Activation {
        use Activation::*;
        match (activation, self.swiglu_alpha, self.swiglu_limit) {
            (SwigluOai { alpha, limit }, new_alpha, new_limit) => SwigluOai {
                alpha: new_alpha.unwrap_or(alpha),
                limit: new_limit.unwrap_or(limit),
            },
            // An alpha is how kt-kernel's callers ask for this one.
            (_, Some(alpha), limit) => SwigluOai {
                alpha,
                limit: limit.unwrap_or(f32::INFINITY),
            },
            (_, None, None) => activation,
            (Silu | ClampedSwiglu { .. }, None, Some(limit)) => ClampedSwiglu { limit },
            (SwigluStep { .. }, None, Some(limit)) => SwigluStep { limit },
            (_, None, Some(limit)) => {
                self.clamp = Some(limit);
                activation
            }
        }
    }

    pub fn config(mut self, experts: usize, model: Function) -> Result<Config, Error> {
        let named = self.named_activation()?;
        let mut activation = self.with_swiglu(named.unwrap_or(model.activation));
        let mut set =
            |name: &str, value: &mut f32| *value = self.parameters.remove(name).unwrap_or(*value);
        match &mut activation {
            Activation::ClampedSwiglu { limit } | Activation::SwigluStep { limit } => {
                set("limit", limit)
            }
            Activation::SwigluOai { alpha, limit } => {
                set("alpha", alpha);
                set("limit", limit);
            }
            Activation::Situ { beta, linear_beta } => {
                set("beta", beta);
                set("linear_beta", linear_beta);
            }
            _ => {}
        }
        if let Some(name) = self.parameters.keys().next() {
            return Err(Error::mismatch(
                "activation_parameters",
                format_args!("those of {activation:?}"),
                name,
            ));
        }
        let config = Config::new(
            experts,
            self.top_k,
            self.hidden_size,
            self.intermediate_size,
        )
        .activation(activation)
        .layer(self.layer);
        let config = config
            .weight_on_input(self.weight_on_input.unwrap_or(model.weighs_input))
            .clamp(self.clamp.unwrap_or(f32::INFINITY));
        Ok(if let Some(map) = self.expert_map {
            config.expert_map(map)
        } else {
            config
        })
    }
}

/// `moe_cpu._spec.Matrix`.
#[derive(FromPyObject)]
pub struct Matrix {
    pub weight: Py<Array>,
    /// Scales, zero points, group index, bias, global scale and global divisor. The last ones may
    /// be left out.
    extras: Vec<Option<Py<Array>>>,
    inputs_first: bool,
    packing: String,
    group_size: Option<usize>,
    block: Option<[usize; 2]>,
    /// Bits in a code, and whether it is a float, where the caller has said.
    code: Option<(usize, bool)>,
    ggml_type: Option<NameOrId>,
    /// Whether a config says that any zero points are in the middle of their range.
    is_symmetric: bool,
}

#[derive(FromPyObject)]
enum NameOrId {
    Name(String),
    Id(u32),
}

impl Matrix {
    pub fn projection<'l, 'a>(&'a self, loan: &'l Loan<'a>) -> PyResult<Projection<'l>> {
        let mut weight = loan.tensor(self.weight.get())?;
        if let Some(stated) = &self.ggml_type {
            let ggml_type = match stated {
                NameOrId::Name(name) => name.parse(),
                NameOrId::Id(id) => GgmlType::from_id(*id),
            };
            weight = ggml_type.and_then(|it| weight.holding(it)).raise()?;
        }
        let packing = choose("packing", &self.packing, &Packing::NAMED).raise()?;
        let mut projection = Projection::new(weight).packing(packing);
        for (array, add) in self.extras.iter().zip([
            Projection::scales,
            Projection::zeros,
            Projection::group_index,
            Projection::bias,
            Projection::global_scale,
            Projection::global_divisor,
        ]) {
            if let Some(array) = array {
                projection = add(projection, loan.tensor(array.get())?);
            }
        }
        let orientation = if self.inputs_first {
            Orientation::InputsFirst
        } else {
            Orientation::OutputsFirst
        };
        Ok(projection.orientation(orientation).stating(|stated| {
            (stated.group, stated.block) = (self.group_size, self.block);
            (stated.bits, stated.float) = self.code.unzip();
            stated.zero_point = self.is_symmetric.then_some(false);
            stated.format = self.ggml_type.as_ref().map(|_| "gguf");
        }))
    }
}
