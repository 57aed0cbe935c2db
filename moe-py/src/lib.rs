//! `moe_cpu._native`. The Python package around it is the public interface; `_native.pyi` describes
//! this one.
//!
//! ```python
//! import moe_cpu, numpy as np
//!
//! gate_up, down = np.full((8, 2 * 32, 64), 1 / 64, "float32"), np.full((8, 64, 32), 1 / 32, "float32")
//! experts = moe_cpu.Experts(gate_up=gate_up, down=down, layout="ENK", hidden_size=64, intermediate_size=32, top_k=2)
//! output = experts(np.ones((1, 64), "float32"), np.array([[3, 5]]), np.array([[0.6, 0.4]]))
//! assert abs(output[0, 0] - 0.731) < 3e-3  # silu(1) * 1
//! ```

// Each module imports only from the groups above it, which `cargo xtask lint` checks.
mod errors;
mod joined;
mod openmp;
mod scratch;

mod array;
mod divider;

mod torch;
mod work;

mod loan;
mod threads;

mod options;
mod router;
mod spec;

mod experts;

mod handoff;
mod layer;
mod linear;
mod pack;

mod in_place;
mod model;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        array::Array,
        divider::{Divider, Division},
        experts::Experts,
        handoff::{
            Carry, CpuLayer, Mask, Registration, callbacks, drain, stop, submit_export,
            sync_exports,
        },
        in_place::InPlace,
        layer::Layer,
        linear::Linear,
        model::{Model, choose_gguf},
        options::Options,
        pack::pack,
        router::{grouped_topk, grouped_topk_of_plain},
        threads::{Threads, default_threads},
        torch::run_operator,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::work::collect_warnings();
        Ok(())
    }
}
