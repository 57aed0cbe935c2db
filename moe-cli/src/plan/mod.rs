//! `moe plan`: whether a model fits this machine, and how fast its experts run. `docs/planning.md`
//! gives the method.

mod hosts;
mod report;
mod sizes;
mod speed;
mod twins;

use crate::bench;
use crate::compute::{Compute, Holding};
use crate::hub;
use crate::info::Memory;
use crate::output::Output;
use anyhow::Result;
use moe_kernels::checkpoint::Outline;
use moe_kernels::host::{Machine, within};
use moe_kernels::{GgmlType, Options, Precision, Quantize};
use report::{Choice, Report, WouldFit};
use sizes::Sizes;
use speed::Trial;

const AS_STORED: Holding = Holding {
    quantize: None,
    widen_codebooks: false,
};

/// The other ways to hold the experts, with their flags. Those that lose least come first.
const ALTERNATIVES: [(&str, Holding); 3] = [
    (
        "--widen-codebooks",
        Holding {
            widen_codebooks: true,
            ..AS_STORED
        },
    ),
    (
        "--quantize int8",
        Holding {
            quantize: Some(Quantize::Int8),
            ..AS_STORED
        },
    ),
    (
        "--quantize int4",
        Holding {
            quantize: Some(Quantize::Int4),
            ..AS_STORED
        },
    ),
];

#[derive(clap::Args)]
#[command(mut_arg("precision", |flag| flag.help(
    "accurate or fast [default: fast for GGUF, as under llama.cpp, and otherwise accurate]"
)))]
pub struct Plan {
    #[command(flatten)]
    source: hub::Source,
    /// Seconds of calls for each format. With 0, nothing is timed
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,
    /// The length of the prompts to plan for
    #[arg(long, value_name = "N", default_value_t = 512)]
    prompt_tokens: usize,
    #[command(flatten)]
    compute: Compute,
}

impl Plan {
    pub fn run(mut self, output: Output) -> Result<()> {
        bench::require_seconds(self.seconds)?;
        within("--prompt-tokens", self.prompt_tokens, 1 << 16)?;
        // This comes before the threads and the timing take any.
        let memory = Memory::of_this_machine();
        let (outline, _headers) = self.source.outline()?;
        let model = outline.model();
        if model.checkpoint().is_gguf() {
            self.compute.precision.get_or_insert(Precision::Fast);
        }
        let nodes = Machine::host().default_parts();
        let options = self.compute.options()?;
        let mut choices = self.choices(&outline, &options, memory)?;
        let stored = choices.remove(0);
        let mut report = Report {
            model: self.source.model.clone(),
            family: model.family(),
            from_headers: outline.has_headers(),
            layers: model.layer_count(),
            moe_layer_count: model.moe_layers().len(),
            experts: model.expert_count(),
            top_k: model.top_k(),
            hidden_size: model.hidden_size(),
            expert_width: model.expert_width(),
            memory,
            isa: self.compute.isa.resolve()?.to_string(),
            precision: self.compute.precision().to_string(),
            threads: self.compute.thread_count(),
            parts: self.compute.parts.unwrap_or(nodes),
            numa_nodes: nodes,
            prompt_tokens: self.prompt_tokens,
            would_fit: memory
                .filter(|_| !stored.fits)
                .map(|it| would_fit(&stored, it)),
            stored,
            alternatives: choices,
            hosts: Vec::new(),
            unsuited_hosts: Vec::new(),
            leaves_out: report::LEFT_OUT,
        };
        (report.hosts, report.unsuited_hosts) = hosts::all(&self.source, &outline, &report)?;
        output.print(&report)
    }

    /// The experts as they are stored, and then in each other way that applies to them.
    fn choices(
        &self,
        outline: &Outline,
        options: &Options,
        memory: Option<Memory>,
    ) -> Result<Vec<Choice>> {
        let mut all = vec![(None, AS_STORED, Sizes::of(outline, AS_STORED, options)?)];
        for (flags, holding) in ALTERNATIVES {
            // The checks have passed as stored, so an error says that these weights cannot be held so.
            if let Ok(sizes) = Sizes::of(outline, holding, options)
                && sizes.formats != all[0].2.formats
            {
                all.push((Some(flags), holding, sizes));
            }
        }
        let rest_bytes = outline.rest_bytes()?;
        let trial = Trial {
            options,
            precision: self.compute.precision(),
            activation: outline.model().activation(),
            seconds: self.seconds,
            prompt_tokens: self.prompt_tokens,
        };
        // Where the system does not tell its memory, nothing is refused for want of it.
        let fits = |bytes: u64| memory.is_none_or(|memory| bytes <= memory.free_bytes);
        let choice = |(flags, holding, sizes): (_, _, Sizes)| {
            let without_rest = sizes.experts_bytes().saturating_add(sizes.scratch_bytes);
            let total_bytes = without_rest.saturating_add(rest_bytes);
            Ok(Choice {
                flags,
                holding,
                experts_bytes: sizes.experts_bytes(),
                rest_bytes,
                scratch_bytes: sizes.scratch_bytes,
                total_bytes,
                bits_per_weight: 8.0 * sizes.experts_bytes() as f64 / sizes.weights(),
                fits: fits(total_bytes),
                fits_beside_gpu: fits(without_rest),
                speed: trial.speed(&sizes)?,
                formats: sizes.formats,
            })
        };
        all.into_iter().map(choice).collect()
    }
}

/// What would let the experts fit in `memory`, beside this much of the rest.
fn would_fit(stored: &Choice, memory: Memory) -> WouldFit {
    let others = stored.total_bytes - stored.experts_bytes;
    let room = memory.free_bytes.saturating_sub(others);
    let bits_per_weight = stored.bits_per_weight * room as f64 / stored.experts_bytes as f64;
    // Packing adds up to a 27th to a file's bytes.
    let bits_of = |it: &GgmlType| 1.04 * 8.0 * it.block_bytes() as f64 / it.block_weights() as f64;
    let small_enough = GgmlType::all().filter(|it| bits_of(it) <= bits_per_weight);
    let widest = small_enough.max_by(|a, b| bits_of(a).total_cmp(&bits_of(b)));
    // Ranks share all weights out, but each has its own scratch.
    let for_weights = memory.free_bytes.saturating_sub(stored.scratch_bytes);
    let weights = stored.total_bytes - stored.scratch_bytes;
    WouldFit {
        bits_per_weight,
        gguf_type: widest.map(|it| it.to_string()),
        machines: (for_weights > 0).then(|| weights.div_ceil(for_weights)),
    }
}
