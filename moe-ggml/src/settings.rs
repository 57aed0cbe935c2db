//! What users can set, all through the environment.

use moe_core::host::{Divider, choose};
use moe_core::{Error, Isa, Precision, Result};

/// Which experts of a long batch a GPU gets.
#[derive(Clone, Copy)]
enum GpuShare {
    Measured,
    Fixed(f64),
    Stock,
}

pub struct Settings {
    pub precision: Precision,
    pub isa: Isa,
    /// Whether to take dense weights. `None` is wherever that is faster.
    pub takes_dense: Option<bool>,
    pub is_verbose: bool,
    gpu_share: GpuShare,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        Ok(Self {
            precision: variable("MOE_PRECISION", str::parse)?.unwrap_or(Precision::Fast),
            isa: choose_isa(variable("MOE_ISA", str::parse)?)?,
            takes_dense: switch("MOE_DENSE")?,
            is_verbose: switch("MOE_VERBOSE")?.unwrap_or(false),
            gpu_share: variable("MOE_GPU_SHARE", gpu_share)?.unwrap_or(GpuShare::Measured),
        })
    }

    /// A new one, unless long batches are left to llama.cpp.
    pub fn divider(&self) -> Option<Divider> {
        match self.gpu_share {
            GpuShare::Measured => Some(Divider::default()),
            GpuShare::Fixed(share) => Divider::fixed(share).ok(),
            GpuShare::Stock => None,
        }
    }
}

fn gpu_share(text: &str) -> Result<GpuShare> {
    match text.parse() {
        Ok(share) => Divider::fixed(share).map(|_| GpuShare::Fixed(share)),
        Err(_) if text == "stock" => Ok(GpuShare::Stock),
        Err(_) => Err(Error::mismatch("value", "0 to 1, or stock", text)),
    }
}

fn choose_isa(wanted: Option<Isa>) -> Result<Isa> {
    let isa = wanted.unwrap_or_default().resolve()?;
    if isa == Isa::Portable && wanted != Some(Isa::Portable) {
        return Err(Error::unsupported(
            "this CPU lacks AVX2, and our portable kernels are slower than ggml's",
        ));
    }
    Ok(isa)
}

/// An empty variable counts as unset.
fn variable<T>(name: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
    let value = std::env::var_os(name).unwrap_or_default();
    match value.to_string_lossy().trim() {
        "" => Ok(None),
        text => parse(text).map(Some).map_err(|error| error.about(name)),
    }
}

fn switch(name: &str) -> Result<Option<bool>> {
    variable(name, |text| {
        choose("value", text, &[("0", false), ("1", true)])
    })
}
