//! Generated layers that take turns, and checked calls on them.

use super::measure::{Work, time};
use anyhow::{Error, Result, bail};
use moe_kernels::internal::Machine;
use moe_kernels::selftest::Rng;
use moe_kernels::selftest::reference::Errors;
use moe_kernels::selftest::sample::{SampleExperts, Subject};
use moe_kernels::{Activation, Batch, Config, Experts, Options, Precision, Workspace, bf16};
use std::collections::BTreeSet;

/// Bytes of weights in rotation, at least and at most.
const ROTATION: [usize; 2] = [1 << 30, 6 << 30];
/// Distinct experts that are generated. Each expert of a layer is a copy of one of them, in memory
/// of its own.
const DISTINCT: usize = 3;
/// Tokens of a call that are compared with the reference.
const CHECKED: usize = 4;

#[derive(Clone, Copy)]
pub struct Shape {
    pub experts: usize,
    pub top_k: usize,
    pub hidden: usize,
    pub width: usize,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Routing {
    /// Every expert is as likely as any other
    Uniform,
    /// A few experts, as many as a token uses, take half of the work
    Skewed,
    /// Every token takes the same experts, so each of them sees the whole batch
    #[value(skip)]
    Together,
}

pub struct Stack {
    pub shape: Shape,
    pub layers: Vec<Experts>,
    samples: SampleExperts,
    subject: Subject,
    expert_bytes: usize,
    workspace: Workspace,
    rng: Rng,
    turn: usize,
}

/// The hidden states of calls, and their last result.
pub struct Tokens {
    hidden: Vec<bf16>,
    output: Vec<f32>,
    routing: Routing,
    routed: (Vec<i32>, Vec<f32>),
}

impl Stack {
    /// Has fewer experts than `shape` where memory demands it.
    pub fn new(mut shape: Shape, subject: Subject) -> Result<Self> {
        let samples =
            SampleExperts::new(&subject.variants[0], 1, DISTINCT, shape.hidden, shape.width);
        let expert_bytes = Config::new(1, 1, shape.hidden, shape.width)
            .plan()?
            .check(subject.backend, &samples.weights(Activation::Silu))?
            .source_bytes();
        let room = Machine::host()
            .free_memory()
            .map_or(usize::MAX, |(free, _)| free as usize / 2)
            .min(ROTATION[1]);
        shape.experts = shape.experts.min(room / expert_bytes);
        if shape.experts < 2 * shape.top_k {
            bail!(
                "there is memory for only {} experts of this shape",
                shape.experts
            );
        }
        Ok(Self {
            shape,
            layers: Vec::new(),
            samples,
            subject,
            expert_bytes,
            workspace: Workspace::new(),
            rng: Rng(2),
            turn: 0,
        })
    }

    pub fn load(&mut self, options: Options) -> Result<()> {
        let Shape {
            experts,
            top_k,
            hidden,
            width,
        } = self.shape;
        let plan = Config::new(experts, top_k, hidden, width)
            .options(options)
            .plan()?;
        self.layers.clear();
        while self.bytes() < ROTATION[0] {
            self.layers.push(
                plan.check(
                    self.subject.backend,
                    &self.samples.weights(Activation::Silu),
                )?
                .load()?,
            );
        }
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.layers.len() * self.shape.experts * self.expert_bytes
    }

    pub fn tokens(&mut self, count: usize, routing: Routing, outliers: bool) -> Tokens {
        let width = self.shape.hidden;
        let gain = |at: usize| {
            if outliers && [7, width / 3, width - 20].contains(&(at % width)) {
                300.0
            } else {
                1.0
            }
        };
        let hidden = (0..count * width)
            .map(|at| bf16::from_f32(self.rng.normal() * gain(at)))
            .collect();
        Tokens {
            hidden,
            output: vec![0.0; count * width],
            routing,
            routed: Default::default(),
        }
    }

    /// Routes afresh and times one call on the next layer.
    pub fn call(&mut self, tokens: &mut Tokens) -> Result<(f64, Work)> {
        let Shape {
            experts,
            top_k,
            hidden,
            width,
        } = self.shape;
        let count = tokens.hidden.len() / hidden;
        let (mut ids, weights) = self.rng.routing(count, experts, top_k);
        let favoured = self.rng.routing(1, experts, top_k).0;
        for ids in ids
            .chunks_mut(top_k)
            .filter(|_| tokens.routing != Routing::Uniform)
        {
            for (slot, &expert) in favoured.iter().enumerate() {
                if tokens.routing == Routing::Together
                    || (self.rng.below(2) == 0 && !ids.contains(&expert))
                {
                    ids[slot] = expert;
                }
            }
        }
        self.turn = (self.turn + 1) % self.layers.len();
        let batch = Batch::new(&tokens.hidden, &ids, &weights);
        let seconds = time(|| {
            self.layers[self.turn].forward(&mut self.workspace, batch, &mut tokens.output)
        })?;
        let bytes = ids.iter().collect::<BTreeSet<_>>().len() * self.expert_bytes;
        tokens.routed = (ids, weights);
        Ok((
            seconds,
            Work {
                bytes: bytes as f64,
                flop: (6 * count * top_k * hidden * width) as f64,
            },
        ))
    }

    /// Compares some tokens of the last call, spread over the batch, with the reference.
    pub fn check(&self, tokens: &Tokens, precision: Precision) -> Result<Errors> {
        let Shape { top_k, hidden, .. } = self.shape;
        let count = tokens.hidden.len() / hidden;
        let mut found = Vec::new();
        let mut expected = Vec::new();
        for token in (0..count).rev().step_by(count.div_ceil(CHECKED)) {
            let input: Vec<_> = tokens.hidden[token * hidden..][..hidden]
                .iter()
                .map(|value| value.to_f32())
                .collect();
            // Copies of one expert give one result, so their weights can be added.
            let mut weights = [0.0; DISTINCT];
            (token * top_k..(token + 1) * top_k).for_each(|pair| {
                weights[tokens.routed.0[pair] as usize % DISTINCT] += tokens.routed.1[pair]
            });
            expected.extend(self.samples.expected(
                Activation::Silu,
                &input,
                &std::array::from_fn::<_, DISTINCT, _>(|id| id as i32),
                &weights,
            ));
            found.extend(&tokens.output[token * hidden..][..hidden]);
        }
        Errors::of(&found, &expected, hidden)
            .within(precision)
            .map_err(Error::msg)
    }
}
