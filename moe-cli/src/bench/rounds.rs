//! Times calls in short rounds, each between two readings of the ceilings. A shared machine changes
//! speed within a second, so a time is compared only with the ceilings beside it.

use super::measure::{Ceilings, Cost, Gauge, median, quartiles};
use super::stack::{Stack, Tokens};
use anyhow::Result;
use moe_kernels::Precision;
use std::time::Instant;

const ROUND_SECONDS: f64 = 0.04;
const LEAST_ROUNDS: usize = 5;

/// The calls of one batch size.
pub struct Timing {
    /// The median call.
    pub seconds: f64,
    pub work: Cost,
    /// The median of each.
    pub ceilings: Ceilings,
    /// The quartiles, over the rounds, of the floor divided by the time.
    pub shares: [f64; 3],
    /// The share of the tokens that needed a second pass.
    pub second_passes: f64,
}

impl Timing {
    /// Calls for about `seconds` in all.
    pub fn take(
        stack: &mut Stack,
        tokens: &mut Tokens,
        gauge: &mut Gauge,
        seconds: f64,
        precision: Precision,
    ) -> Result<Self> {
        let mut calls: Vec<(f64, Cost)> = Vec::new();
        let mut ceilings = Vec::new();
        let mut shares = Vec::new();
        stack.call(tokens)?;
        let mut before = gauge.measure(&Vec::from_iter(&stack.layers))?;
        let mut spent = 0.0;
        let earlier_passes = stack.second_passes();
        while shares.len() < LEAST_ROUNDS || spent < seconds {
            let start = Instant::now();
            let round = repeat(
                stack,
                tokens,
                ROUND_SECONDS.min(seconds / LEAST_ROUNDS as f64),
            )?;
            spent += start.elapsed().as_secs_f64();
            let after = gauge.measure(&Vec::from_iter(&stack.layers))?;
            let beside = std::mem::replace(&mut before, after).best(after);
            let share = |&(seconds, work): &(f64, Cost)| beside.floor(work, precision) / seconds;
            shares.push(median(round.iter().map(share).collect()));
            ceilings.push(beside);
            calls.extend(round);
        }
        Ok(Self {
            seconds: median(calls.iter().map(|&(seconds, _)| seconds).collect()),
            work: Cost {
                bytes: median(calls.iter().map(|(_, work)| work.bytes).collect()),
                flop: calls[0].1.flop,
            },
            ceilings: Ceilings::typical(&ceilings),
            shares: quartiles(shares),
            second_passes: (stack.second_passes() - earlier_passes) as f64
                / (calls.len() * tokens.count) as f64,
        })
    }
}

/// The median call of those that [`repeat`] makes.
pub fn median_seconds(stack: &mut Stack, tokens: &mut Tokens, seconds: f64) -> Result<f64> {
    let calls = repeat(stack, tokens, seconds)?;
    Ok(median(
        calls.into_iter().map(|(seconds, _)| seconds).collect(),
    ))
}

/// Calls for `seconds`, and at least once.
fn repeat(stack: &mut Stack, tokens: &mut Tokens, seconds: f64) -> Result<Vec<(f64, Cost)>> {
    let (start, mut calls) = (Instant::now(), vec![stack.call(tokens)?]);
    while start.elapsed().as_secs_f64() < seconds {
        calls.push(stack.call(tokens)?);
    }
    Ok(calls)
}
