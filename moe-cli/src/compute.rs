//! The flags that several commands share: how to compute, and how to hold the weights.

use anyhow::Result;
use moe_kernels::host::{Machine, limits, within};
use moe_kernels::{AnyFormat, Isa, Options, Precision, Quantize, Threads};

#[derive(clap::Args)]
pub struct Compute {
    /// Threads to use [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Pin each thread to a core
    #[arg(long)]
    pin_threads: bool,
    /// accurate, or fast for 8-bit activations with integer weights [default: accurate]
    #[arg(long)]
    pub precision: Option<Precision>,
    /// auto, portable, avx2, avx-vnni, avx512 or amx
    #[arg(long, default_value_t)]
    pub isa: Isa,
    /// Cut each expert into N parts [default: one for each NUMA node]
    #[arg(long, value_name = "N")]
    pub parts: Option<usize>,
    /// Cut long batches into chunks whose buffers fit in N MiB [default: 240]
    #[arg(long, value_name = "N")]
    scratch_budget_mib: Option<usize>,
}

impl Compute {
    pub fn precision(&self) -> Precision {
        self.precision.unwrap_or_default()
    }

    /// The threads that [`Self::options`] starts.
    pub fn thread_count(&self) -> usize {
        self.threads
            .unwrap_or_else(|| Machine::host().default_threads())
    }

    pub fn options(&self) -> Result<Options> {
        let threads = match (self.pin_threads, self.threads) {
            (true, count) => Threads::pinned(count)?,
            (false, Some(count)) => Threads::new(count)?,
            (false, None) => Threads::default(),
        };
        let mut options = Options::new()
            .isa(self.isa.resolve()?)
            .precision(self.precision())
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

#[derive(Clone, Copy, clap::Args)]
pub struct Holding {
    /// Quantize float, FP8 or FP4 experts as they load: int8 or int4
    #[arg(long, value_name = "FORMAT")]
    pub quantize: Option<Quantize>,
    /// Hold GGUF's IQ1, IQ2 and IQ3 types in 4.3 or 4.6 bits, which is faster
    #[arg(long)]
    pub widen_codebooks: bool,
}

impl Holding {
    pub fn backend(self) -> AnyFormat {
        let backend = AnyFormat::new().quantize(self.quantize);
        backend.widen_codebooks(self.widen_codebooks)
    }
}
