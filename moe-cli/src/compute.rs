//! The flags that `run` and `bench` share.

use anyhow::Result;
use moe_kernels::{Isa, Options, Precision, Threads};

#[derive(clap::Args)]
pub struct Compute {
    /// Threads to use [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// accurate, or fast for 8-bit activations with integer weights
    #[arg(long, default_value_t)]
    pub precision: Precision,
    /// auto, portable, avx2, avx-vnni, avx512 or amx
    #[arg(long, default_value_t)]
    pub isa: Isa,
    /// Cut each expert into N parts [default: one for each NUMA node]
    #[arg(long, value_name = "N")]
    parts: Option<usize>,
}

impl Compute {
    pub fn options(&self) -> Result<Options> {
        let threads = self
            .threads
            .map(Threads::new)
            .transpose()?
            .unwrap_or_default();
        let options = Options::new()
            .isa(self.isa.resolve()?)
            .precision(self.precision)
            .threads(threads);
        Ok(if let Some(parts) = self.parts {
            options.parts(parts)
        } else {
            options
        })
    }
}
