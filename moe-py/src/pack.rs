//! Loading from tensors.

use crate::options::Options;
use crate::spec::{Function, Matrix, Spec};
use crate::work::detached;
use crate::{Raise, experts::Experts};
use moe_kernels::{Error, ExpertFunction, Mlp, Weights};
use pyo3::prelude::*;
use std::path::PathBuf;

/// Packs stacked tensors. `matrices` ends with down; with two of them, `order` says what the first
/// is. `folder` may have the model's config.
#[pyfunction]
#[pyo3(signature = (matrices, order, spec, options, folder = None))]
pub fn pack(
    py: Python,
    matrices: Vec<Matrix>,
    order: &str,
    spec: Spec,
    options: &Options,
    folder: Option<PathBuf>,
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
    let stated = folder.map(|folder| ExpertFunction::in_folder(&folder, spec.layer));
    let function = match stated.transpose().raise()?.flatten() {
        // kt-kernel defines its experts from bare tensors as SiLU.
        None | Some(ExpertFunction::Unstated(_)) => Function::default(),
        Some(stated) => spec.function(stated).raise()?,
    };
    let plan = spec
        .config(experts, function)
        .and_then(|config| config.options(options.options.clone()).plan())
        .raise()?;
    detached(py, || {
        Experts::load(
            plan.check(&options.backend, &Weights::stacked(mlp))?,
            options,
        )
    })
}
