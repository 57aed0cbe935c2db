//! The planner that divides a prompt's experts between the CPU and a GPU.

use crate::errors::Raise;
use moe_kernels::host::{self, Demand, HostsWay, Times, Way};
use pyo3::prelude::*;
use std::time::Duration;

#[pyclass]
pub struct Divider(host::Divider);

/// If a batch is better left undivided, the CPU runs all of its experts.
#[pyclass(frozen)]
pub struct Division(host::Division, Way);

#[pymethods]
impl Divider {
    /// With a `share`, the GPU always gets that share of the experts.
    #[new]
    fn new(share: Option<f64>) -> PyResult<Self> {
        let measured = || Ok(host::Divider::new(HostsWay::Cpu));
        share
            .map_or_else(measured, host::Divider::fixed)
            .map(Self)
            .raise()
    }

    /// Whether the next batch is to run on the CPU without being divided. `batch_bytes` is the size of its tokens.
    fn skips(&mut self, batch_bytes: usize) -> bool {
        self.0.skips(batch_bytes)
    }

    fn divide(&mut self, loads: Vec<usize>, expert_bytes: usize, batch_bytes: usize) -> Division {
        let division = self.0.divide(Demand {
            loads: &loads,
            is_cached: &[],
            is_ahead: &[],
            expert_bytes,
            input_bytes: batch_bytes,
            output_bytes: batch_bytes,
        });
        let way = self.0.way(&division);
        Division(division, way)
    }

    /// Takes the seconds of `decoding` the GPU's experts, those until the `gpu` had their result, those of the `cpu`'s
    /// own experts, which followed the decoding, and those of the whole batch.
    fn learn(&mut self, division: &Division, decoding: f64, gpu: f64, cpu: f64, total: f64) {
        let seconds = |count: f64| Duration::try_from_secs_f64(count).unwrap_or_default();
        let times = Times {
            cpu: seconds(cpu),
            staging: seconds(decoding),
            uploads: seconds(gpu),
            // The products follow each upload on one stream, and so count as part of it.
            gpu: Duration::ZERO,
            total: seconds(total),
        };
        match division.1 {
            Way::Divided => self.0.learn(&division.0, times),
            _ => self.0.learn_undivided(&division.0, times.total),
        }
    }
}

#[pymethods]
impl Division {
    #[getter]
    fn of_gpu(&self) -> Vec<usize> {
        match self.1 {
            Way::Divided => self.0.of_gpu().to_vec(),
            _ => Vec::new(),
        }
    }

    #[getter]
    fn has_cpu_share(&self) -> bool {
        self.1 != Way::Divided || self.0.cpu_experts() > 0
    }
}
