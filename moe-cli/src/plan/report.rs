//! What `moe plan` reports.

use super::hosts::{Launch, Unsuited};
use super::speed::Speed;
use crate::compute::Holding;
use crate::info::Memory;
use moe_kernels::host::{Escaped, Size};
use serde::Serialize;
use std::fmt::{self, Display};

pub const LEFT_OUT: [&str; 3] = [
    "Time for attention, dense layers, any shared expert and the host's code, so a host gives fewer tokens/s",
    "Memory for the host and its attention cache, and up to 2% more of the experts' for the error estimate",
    "Multi-token-prediction layers, and any stacks for images or sound",
];

#[derive(Serialize)]
pub struct Report {
    pub model: String,
    pub family: &'static str,
    /// Otherwise only a config is known, and the rest is an estimate.
    pub from_headers: bool,
    pub layers: usize,
    pub moe_layer_count: usize,
    pub experts: usize,
    pub top_k: usize,
    pub hidden_size: usize,
    pub expert_width: usize,
    pub memory: Option<Memory>,
    pub isa: String,
    pub precision: String,
    pub threads: usize,
    pub parts: usize,
    pub numa_nodes: usize,
    pub prompt_tokens: usize,
    #[serde(flatten)]
    pub stored: Choice,
    pub alternatives: Vec<Choice>,
    /// Only if the model does not fit as it is stored.
    pub would_fit: Option<WouldFit>,
    pub hosts: Vec<Launch>,
    pub unsuited_hosts: Vec<Unsuited>,
    pub leaves_out: [&'static str; 3],
}

/// One way to hold the routed experts.
#[derive(Serialize)]
pub struct Choice {
    /// The flags of `moe run` that ask for this choice.
    pub flags: Option<&'static str>,
    #[serde(skip)]
    pub holding: Holding,
    pub formats: Vec<&'static str>,
    pub experts_bytes: u64,
    pub rest_bytes: u64,
    pub scratch_bytes: u64,
    pub total_bytes: u64,
    pub bits_per_weight: f64,
    pub fits: bool,
    /// With the rest on a GPU.
    pub fits_beside_gpu: bool,
    pub speed: Option<Speed>,
}

#[derive(Serialize)]
pub struct WouldFit {
    /// The most that the experts may take, beside the rest as it is.
    pub bits_per_weight: f64,
    /// The widest within that.
    pub gguf_type: Option<String>,
    /// So many machines like this one hold the model as it is stored.
    pub machines: Option<u64>,
}

impl Report {
    pub fn choices(&self) -> impl Iterator<Item = &Choice> {
        [&self.stored].into_iter().chain(&self.alternatives)
    }

    fn write_model(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            family,
            layers,
            moe_layer_count,
            experts,
            top_k,
            hidden_size,
            expert_width,
            ..
        } = self;
        writeln!(
            f,
            "model    {}: {family}, with experts in {}",
            Escaped(&self.model),
            self.stored.formats.join(" and ")
        )?;
        writeln!(
            f,
            "experts  {top_k} of {experts} for a token, in {moe_layer_count} of {layers} layers; hidden size \
             {hidden_size}, width {expert_width}"
        )?;
        match self.memory {
            Some(memory) => writeln!(f, "memory   {memory}")?,
            None => writeln!(f, "memory   unknown, so all is taken to fit")?,
        }
        let Self {
            isa,
            precision,
            threads,
            parts,
            numa_nodes,
            ..
        } = self;
        writeln!(f, "kernels  {isa}, {precision}")?;
        writeln!(
            f,
            "use      --threads {threads} --parts {parts} (NUMA nodes: {numa_nodes})"
        )
    }

    fn write_memory(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(
            f,
            "Memory                  experts        rest     scratch       total  fits"
        )?;
        for choice in self.choices() {
            write!(f, "  {:<17}", choice.name())?;
            for bytes in [
                choice.experts_bytes,
                choice.rest_bytes,
                choice.scratch_bytes,
                choice.total_bytes,
            ] {
                write!(f, "{:>12}", Size(bytes).to_string())?;
            }
            match (choice.fits, choice.fits_beside_gpu) {
                (true, _) => writeln!(f, "  yes")?,
                (false, true) => writeln!(f, "  only with the rest on a GPU")?,
                (false, false) => writeln!(f, "  no")?,
            }
        }
        if !self.from_headers {
            writeln!(
                f,
                "  These follow from the config alone, and the rest is an estimate."
            )?;
        }
        Ok(())
    }

    fn write_speed(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.choices().all(|choice| choice.speed.is_none()) {
            return writeln!(f, "The experts were not timed.");
        }
        let prompt = format!("prompts of {}", self.prompt_tokens);
        writeln!(f, "Experts' time      {:>27}{prompt:>27}", "decoding")?;
        writeln!(f, "{:19}{}", "", "  ms a token  most tokens/s".repeat(2))?;
        for choice in self.choices() {
            write!(f, "  {:<17}", choice.name())?;
            match choice.speed {
                Some(speed) => writeln!(
                    f,
                    "{:>12.2}{:>15.1}{:>12.3}{:>15.1}",
                    speed.decode_ms_per_token,
                    speed.decode_tokens_per_second,
                    speed.prompt_ms_per_token,
                    speed.prompt_tokens_per_second
                )?,
                None => writeln!(f, "   not timed")?,
            }
        }
        Ok(())
    }

    fn write_verdict(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some(would_fit) = &self.would_fit else {
            return writeln!(f, "The model fits as it is stored.");
        };
        writeln!(f, "The model does not fit as it is stored. What would fit:")?;
        let is_no_larger = |choice: &&Choice| choice.total_bytes <= self.stored.total_bytes;
        for choice in self.choices().filter(is_no_larger) {
            let (name, total, rest) = (
                choice.name(),
                Size(choice.total_bytes),
                Size(choice.rest_bytes),
            );
            match (choice.fits, choice.fits_beside_gpu) {
                (true, _) => writeln!(f, "  {name}, on this machine")?,
                (false, true) => {
                    writeln!(f, "  {name}, beside a GPU with {rest} free for the rest")?
                }
                (false, false) => writeln!(f, "  {name}, on a machine with {total} free")?,
            }
        }
        if let Some(gguf_type) = &would_fit.gguf_type {
            let bits = would_fit.bits_per_weight;
            writeln!(
                f,
                "  a release whose experts take up to {bits:.1} bits a weight, as GGUF's {gguf_type} does"
            )?;
        }
        if let (Some(machines), true) = (
            would_fit.machines,
            self.hosts.iter().any(Launch::can_spread),
        ) {
            writeln!(
                f,
                "  as stored, spread by vLLM over {machines} or more machines like this one"
            )?;
        }
        Ok(())
    }
}

impl Choice {
    fn name(&self) -> &'static str {
        self.flags.unwrap_or("as stored")
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for section in [
            Self::write_model,
            Self::write_memory,
            Self::write_speed,
            Self::write_verdict,
        ] {
            section(self, f)?;
            writeln!(f)?;
        }
        writeln!(f, "To run it")?;
        self.hosts.iter().try_for_each(|host| host.fmt(f))?;
        self.unsuited_hosts
            .iter()
            .try_for_each(|host| host.fmt(f))?;
        writeln!(f, "\nLeft out")?;
        self.leaves_out
            .iter()
            .try_for_each(|line| writeln!(f, "  {line}"))
    }
}
