//! The flags that `run` and `bench` share.

use anyhow::Result;
use moe_kernels::internal::{limits, within};
use moe_kernels::{Isa, Options, Precision, Threads};

#[derive(clap::Args)]
pub struct Compute {
    /// Threads to use [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Pin each thread to a core
    #[arg(long)]
    pin_threads: bool,
    /// accurate, or fast for 8-bit activations with integer weights
    #[arg(long, default_value_t)]
    pub precision: Precision,
    /// auto, portable, avx2, avx-vnni, avx512 or amx
    #[arg(long, default_value_t)]
    pub isa: Isa,
    /// Cut each expert into N parts [default: one for each NUMA node]
    #[arg(long, value_name = "N")]
    parts: Option<usize>,
    /// Cut long batches into chunks whose buffers fit in N MiB [default: 240]
    #[arg(long, value_name = "N")]
    scratch_budget_mib: Option<usize>,
}

impl Compute {
    pub fn options(&self) -> Result<Options> {
        let threads = match (self.pin_threads, self.threads) {
            (true, count) => Threads::pinned(count)?,
            (false, Some(count)) => Threads::new(count)?,
            (false, None) => Threads::default(),
        };
        let mut options = Options::new()
            .isa(self.isa.resolve()?)
            .precision(self.precision)
            .threads(threads);
        if let Some(parts) = self.parts {
            options = options.parts(parts);
        }
        if let Some(mib) = self.scratch_budget_mib {
            let mib = within("--scratch-budget-mib", mib, limits::SCRATCH_BYTES >> 20)?;
            options = options.scratch_budget(mib << 20);
        }
        Ok(options)
    }
}
