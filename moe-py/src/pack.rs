//! Loading from tensors.

use crate::spec::{Matrix, Options, Spec};
use crate::{Raise, run::Experts};
use moe_kernels::{Activation, AnyFormat, Error, Mlp, Weights};
use pyo3::prelude::*;

/// Packs stacked tensors. `matrices` ends with down; with two of them, `order` says what the first
/// is.
#[pyfunction]
pub fn pack(
    py: Python,
    matrices: Vec<Matrix>,
    order: &str,
    spec: Spec,
    options: &Options,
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
        .config(experts, Activation::Silu)
        .and_then(|config| config.options(options.options.clone()).plan())
        .raise()?;
    py.detach(|| {
        Experts::load(plan.check(
            &AnyFormat::new().quantize(options.quantize),
            &Weights::stacked(mlp),
        )?)
    })
    .raise()
}
