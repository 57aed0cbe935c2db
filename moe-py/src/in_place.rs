//! Float experts that run on the caller's own tensors. Each call reads those afresh, and nothing that follows
//! from a weight outlasts it, so the caller may change them in any way between calls.

use crate::array::Array;
use crate::errors::Raise;
use crate::experts::{narrowed, routing};
use crate::loan::Loan;
use crate::options::Options;
use crate::pack::mlp_of;
use crate::scratch::with_workspace;
use crate::spec::{Function, Spec};
use crate::torch;
use moe_kernels::host::Guarantee;
use moe_kernels::{AnyFormat, Batch, Orientation, Projection, Weights};
use pyo3::prelude::*;

/// Gate with up, and down; then a bias for each, or `None`.
const NAMES: [&str; 4] = ["gate_up", "down", "gate_up.bias", "down.bias"];

/// All that a layer computes, apart from its tensors.
#[pyclass(frozen)]
pub struct InPlace {
    spec: Spec,
    order: String,
    orientation: Orientation,
    /// Whether an id that is out of range is skipped rather than refused.
    is_lenient: bool,
    options: moe_kernels::Options,
}

impl InPlace {
    fn run(
        &self,
        py: Python,
        [hidden, ids, weights]: [&Array; 3],
        stacks: [&Array; 2],
        biases: [Option<&Array>; 2],
        output: &Array,
    ) -> PyResult<()> {
        let mut spec = self.spec.clone();
        let experts = stacks[0].shape.first().copied().unwrap_or(0);
        let (wide_ids, weights) = routing([spec.sizes()[0], spec.top_k], hidden, ids, weights)?;
        let count = spec.expert_map.as_ref().map_or(experts, Vec::len);
        let ids = narrowed(ids, wide_ids, count, self.is_lenient)?;
        // Only the experts that the batch uses are looked at.
        let mut used = vec![None; count];
        for id in ids.iter().filter_map(|&id| usize::try_from(id).ok()) {
            used[id] = spec.expert_map.as_ref().map_or(Some(id), |map| map[id]);
        }
        spec.expert_map = Some(used);

        let loan = Loan::default();
        let mut projections = Vec::with_capacity(2);
        for (stack, bias) in stacks.into_iter().zip(biases) {
            let projection = Projection::new(loan.tensor(stack)?).orientation(self.orientation);
            projections.push(match bias {
                Some(bias) => projection.bias(loan.tensor(bias)?),
                None => projection,
            });
        }
        let stacked = Weights::stacked(mlp_of(&self.order, projections)?);
        let batch = Batch::erased(loan.floats(hidden)?, &ids, &weights);
        let output = loan.floats_mut(output.require_shape(&hidden.shape)?)?;
        loan.run(py, || {
            let config = spec.config(experts, Function::default())?;
            let plan = config.options(self.options.clone()).plan()?;
            let set = plan.in_place(&AnyFormat::new(), &stacked)?.into_host();
            with_workspace(|workspace| set.forward(workspace, batch, output))
        })
    }
}

#[pymethods]
impl InPlace {
    #[new]
    fn new(
        order: String,
        inputs_first: bool,
        spec: Spec,
        is_lenient: bool,
        options: &Options,
    ) -> PyResult<Self> {
        // An activation that is not known is refused now.
        spec.clone().config(1, Function::default()).raise()?;
        Ok(Self {
            spec,
            order,
            orientation: match inputs_first {
                true => Orientation::InputsFirst,
                false => Orientation::OutputsFirst,
            },
            is_lenient,
            options: options
                .options
                .clone()
                .parts(1)
                .guarantee(Guarantee::Unrounded),
        })
    }

    /// `batch` is the hidden states, ids and routing weights. `stacks` are gate with up, and down. One of
    /// the last two dimensions of each must have neighbouring elements.
    fn forward(
        &self,
        py: Python,
        batch: [PyRef<Array>; 3],
        stacks: [PyRef<Array>; 2],
        biases: [Option<PyRef<Array>>; 2],
        output: &Array,
    ) -> PyResult<()> {
        let (batch, stacks) = (
            batch.each_ref().map(|it| &**it),
            stacks.each_ref().map(|it| &**it),
        );
        self.run(
            py,
            batch,
            stacks,
            biases.each_ref().map(Option::as_deref),
            output,
        )
    }

    /// The result for [plain](torch::plain) tensors of the batch and PyTorch's own `tensors`, which are as
    /// in [`NAMES`]. Otherwise it is `None`.
    fn call<'py>(
        &self,
        states: &Bound<'py, PyAny>,
        ids: &Bound<PyAny>,
        weights: &Bound<PyAny>,
        tensors: [Option<Bound<PyAny>>; 4],
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let mut arrays = [const { None }; 4];
        for ((array, tensor), name) in arrays.iter_mut().zip(&tensors).zip(NAMES) {
            let Some(tensor) = tensor else { continue };
            *array = torch::strided(tensor, name).filter(|it| it.strides.contains(&1));
            if array.is_none() {
                return Ok(None);
            }
        }
        let (Some(hidden), Some(ids), Some(weights), [Some(first), Some(down), of_first, of_down]) = (
            torch::plain(states, "hidden_states"),
            torch::plain(ids, "topk_ids"),
            torch::plain(weights, "topk_weights"),
            &arrays,
        ) else {
            return Ok(None);
        };
        torch::filled(states, &hidden.shape, |output| {
            let biases = [of_first, of_down].map(Option::as_ref);
            self.run(
                states.py(),
                [&hidden, &ids, &weights],
                [first, down],
                biases,
                output,
            )
        })
    }
}
