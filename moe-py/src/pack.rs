//! Loading from tensors.

use crate::spec::{Function, Matrix, Options, Spec};
use crate::work::detached;
use crate::{Raise, run::Experts};
use moe_kernels::{AnyFormat, Error, Mlp, Weights};
use pyo3::prelude::*;

/// Packs stacked tensors. `matrices` ends with down; with two of them, `order` says what the first
/// is. `function` is that of the model, if one is known.
#[pyfunction]
#[pyo3(signature = (matrices, order, spec, options, function = None))]
pub fn pack(
    py: Python,
    matrices: Vec<Matrix>,
    order: &str,
    spec: Spec,
    options: &Options,
    function: Option<Py<Function>>,
) -> PyResult<Experts> {
    let projections = matrices
        .iter()
        .map(Matrix::projection)
        .collect::<PyResult<Vec<_>>>()?;
    let mlp = match (order, &projections[..]) {
        ("separate", [gate, up, down]) => Mlp::separate(gate.clone(), up.clone(), down.clone()),
        ("halves", [both, down]) => Mlp::halves(both.clone(), down.clone()),
        ("interleaved", [both, down]) => Mlp::interleaved(both.clone(), down.clone()),
        ("ungated", [up, down]) => Mlp::ungated(up.clone(), down.clone()),
        _ => return Err(Error::mismatch("order", "halves or interleaved", order)).raise(),
    };
    let experts = matrices[0].weight.get().shape.first().copied().unwrap_or(0);
    let plan = spec
        .config(
            experts,
            function.map_or(Function::default(), |it| it.get().clone()),
        )
        .and_then(|config| config.options(options.options.clone()).plan())
        .raise()?;
    detached(py, || {
        Experts::load(plan.check(
            &AnyFormat::new().quantize(options.quantize),
            &Weights::stacked(mlp),
        )?)
    })
}
