//! The planner that divides a prompt's experts between the CPU and a GPU.

use crate::errors::Raise;
use moe_kernels::host::{self, Demand, Times};
use pyo3::prelude::*;
use std::time::Duration;

#[pyclass]
pub struct Divider(host::Divider);

#[pyclass(frozen)]
pub struct Division(host::Division);

#[pymethods]
impl Divider {
    /// With a `share`, the GPU always gets that share of the experts.
    #[new]
    fn new(share: Option<f64>) -> PyResult<Self> {
        let divider = share.map(host::Divider::fixed).transpose().raise()?;
        Ok(Self(divider.unwrap_or_default()))
    }

    /// `batch_bytes` is the size of the tokens, and of their result.
    fn divide(&mut self, loads: Vec<usize>, expert_bytes: usize, batch_bytes: usize) -> Division {
        Division(self.0.divide(Demand {
            loads: &loads,
            is_cached: &[],
            is_ahead: &[],
            expert_bytes,
            input_bytes: batch_bytes,
            output_bytes: batch_bytes,
        }))
    }

    /// Takes the seconds of `decoding` the GPU's experts, those until the `gpu` had their result, and those of the
    /// `cpu`'s own experts, which followed the decoding.
    fn learn(&mut self, division: &Division, decoding: f64, gpu: f64, cpu: f64) {
        let seconds = |count: f64| Duration::try_from_secs_f64(count).unwrap_or_default();
        let times = Times {
            cpu: seconds(cpu),
            staging: seconds(decoding),
            uploads: seconds(gpu),
            // The products follow each upload on one stream, and so count as part of it.
            gpu: Duration::ZERO,
            total: seconds(gpu.max(decoding + cpu)),
        };
        self.0.learn(&division.0, times)
    }
}

#[pymethods]
impl Division {
    #[getter]
    fn of_gpu(&self) -> Vec<usize> {
        self.0.of_gpu().to_vec()
    }

    #[getter]
    fn cpu_experts(&self) -> usize {
        self.0.cpu_experts()
    }
}
