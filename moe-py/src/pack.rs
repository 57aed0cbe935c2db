//! Loading from tensors.

use crate::errors::Raise;
use crate::experts::Experts;
use crate::loan::Loan;
use crate::options::Options;
use crate::spec::{Function, Matrix, Spec};
use moe_kernels::checkpoint::{ExpertFunction, Inventory};
use moe_kernels::{Error, Mlp, Projection, Weights};
use pyo3::prelude::*;
use std::path::PathBuf;

/// `projections` end with down. With two of them, `order` says what the first is.
pub fn mlp_of<'a>(order: &str, projections: Vec<Projection<'a>>) -> PyResult<Mlp<'a>> {
    let count = projections.len();
    let mut projections = projections.into_iter();
    let mut next = || projections.next().expect("they have been counted");
    Ok(match (order, count) {
        ("separate", 3) => Mlp::separate(next(), next(), next()),
        ("halves", 2) => Mlp::halves(next(), next()),
        ("interleaved", 2) => Mlp::interleaved(next(), next()),
        ("ungated", 2) => Mlp::ungated(next(), next()),
        _ => return Err(Error::mismatch("order", "halves or interleaved", order)).raise(),
    })
}

/// Packs stacked tensors. See [`mlp_of`]. `folder` may have the model's config.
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
    let loan = Loan::default();
    let projections = matrices.iter().map(|matrix| matrix.projection(&loan));
    let mlp = mlp_of(order, projections.collect::<PyResult<_>>()?)?;
    let experts = matrices[0].weight.get().shape.first().copied().unwrap_or(0);
    let stated = folder.map(|folder| Inventory::function_in(&folder, spec.layer));
    let function = match stated.transpose().raise()?.flatten() {
        // kt-kernel defines its experts from bare tensors as SiLU.
        None | Some(ExpertFunction::Unstated(_)) => Function::default(),
        Some(stated) => spec.function(stated).raise()?,
    };
    let plan = spec
        .config(experts, function)
        .and_then(|config| config.options(options.options.clone()).plan())
        .raise()?;
    loan.run(py, || {
        Experts::load(
            plan.check(&options.backend, &Weights::stacked(mlp))?,
            options,
        )
    })
}
