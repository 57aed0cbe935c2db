//! `moe bench --switches`: both kernels on both sides of each switch between them.

use super::Bench;
use super::rounds::median_seconds;
use super::stack::{RoutingMode, Stack};
use crate::output::Output;
use anyhow::Result;
use moe_kernels::progress;
use serde::Serialize;
use std::fmt::{self, Display};

/// So many counts of tokens are timed on either side.
const REACH: usize = 3;

#[derive(Serialize)]
struct Switch {
    /// The count of tokens in an expert from which the second kernel runs.
    from_tokens: usize,
    tokens: Vec<usize>,
    kernels: Vec<Kernel>,
}

#[derive(Serialize)]
struct Kernel {
    method: String,
    target: String,
    /// For each count of tokens.
    ms: Vec<f64>,
}

impl Bench {
    /// `stack` has been loaded with the usual kernels.
    pub(super) fn time_switches(
        &self,
        output: Output,
        format: &str,
        stack: &mut Stack,
    ) -> Result<()> {
        let switches = stack.layers[0].switches();
        if let [(_, method, _)] = switches[..] {
            eprintln!(
                "{format} on {} runs {method} at every count",
                stack.layers[0].isa()
            );
        }
        for pair in switches.windows(2) {
            let from_tokens = pair[1].0;
            let counts =
                Vec::from_iter(from_tokens.saturating_sub(REACH).max(1)..=from_tokens + REACH);
            let mut kernels = Vec::new();
            for &(_, method, target) in pair {
                super::load(stack, &self.compute.options()?.force(method, target))?;
                let mut ms = Vec::new();
                for &count in progress::of_steps("timing", counts.len()).wrap_iter(counts.iter()) {
                    let mut tokens = stack.tokens(count, RoutingMode::Together, self.outliers);
                    ms.push(1e3 * median_seconds(stack, &mut tokens, self.seconds / 4.0)?);
                    stack.check(&tokens, self.compute.precision())?;
                }
                kernels.push(Kernel {
                    method: method.to_string(),
                    target: target.to_string(),
                    ms,
                });
            }
            output.print(&Switch {
                from_tokens,
                tokens: counts,
                kernels,
            })?;
        }
        Ok(())
    }
}

impl Display for Switch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (later, from) = (&self.kernels[1].method, self.from_tokens);
        writeln!(
            f,
            "{later} takes over at {from} tokens in an expert; ms at each count:"
        )?;
        let counts = String::from_iter(self.tokens.iter().map(|count| format!("{count:>8}")));
        writeln!(f, "{:<24}{counts}", "")?;
        for Kernel { method, target, ms } in &self.kernels {
            let times = String::from_iter(ms.iter().map(|ms| format!("{ms:>8.3}")));
            writeln!(f, "{:<24}{times}", format!("{method} ({target})"))?;
        }
        Ok(())
    }
}
