//! Layers that take turns, and checked calls on them.

use super::measure::{Cost, time};
use super::supply::Supply;
use anyhow::{Error, Result};
use moe_kernels::checkpoint::Shape;
use moe_kernels::host::{ExpertSet, FloatSliceMut};
use moe_kernels::progress::ProgressBar;
use moe_kernels::selftest::Buffer;
use moe_kernels::selftest::Rng;
use moe_kernels::selftest::reference::Errors;
use moe_kernels::{Batch, Options, Precision, Workspace, bf16};
use std::collections::BTreeSet;

/// With so many bytes of weights in rotation, they come from DRAM.
pub const ROTATION_BYTES: usize = 1 << 30;
/// A toy's layer would take thousands of copies to reach that.
const MOST_COPIES: usize = 128;
/// Tokens of a call that are compared with the reference.
const CHECKED: usize = 4;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum RoutingMode {
    /// Every expert is as likely as any other
    Uniform,
    /// A few experts, as many as a token uses, take half of the work
    Skewed,
    /// Every token takes the same experts, so each of them sees the whole batch
    #[value(skip)]
    Together,
}

pub struct Stack<'a> {
    /// With the experts that it has.
    pub shape: Shape,
    pub layers: Vec<ExpertSet<'a>>,
    supply: &'a dyn Supply,
    /// For layers that run in place, the weights of each.
    stored: &'a [Buffer],
    expert_bytes: usize,
    workspace: Workspace,
    rng: Rng,
    turn: usize,
}

/// The hidden states of calls, and their last result.
pub struct Tokens {
    pub count: usize,
    hidden: Vec<bf16>,
    output: Vec<f32>,
    routing: RoutingMode,
    routed: (Vec<i32>, Vec<f32>),
}

impl<'a> Stack<'a> {
    /// A stack whose layers have as many of the experts as fit in `most_bytes`, but at least twice as many as a token
    /// uses.
    pub fn new(supply: &'a dyn Supply, most_bytes: usize) -> Result<Self> {
        let mut shape = supply.shape();
        let expert_bytes = supply.expert_bytes()?;
        shape.experts = shape
            .experts
            .min((most_bytes / expert_bytes).max(2 * shape.top_k));
        Ok(Self {
            shape,
            layers: Vec::new(),
            supply,
            stored: &[],
            expert_bytes,
            workspace: Workspace::new(),
            rng: Rng(2),
            turn: 0,
        })
    }

    /// The copies of the layer that have `least_bytes` in all.
    fn copies(&self, least_bytes: usize) -> usize {
        let layer_bytes = self.shape.experts * self.expert_bytes;
        least_bytes.div_ceil(layer_bytes).clamp(1, MOST_COPIES)
    }

    /// Makes the layers run in place, on copies of the stored weights that this puts in `room`.
    pub fn store_in(&mut self, room: &'a mut Vec<Buffer>, least_bytes: usize) -> Result<()> {
        for _ in 0..self.copies(least_bytes) {
            room.push(self.supply.store(self.shape.experts)?);
        }
        self.stored = room;
        Ok(())
    }

    /// Loads copies of the layer, to have `least_bytes` in all. `bar` follows their packed bytes.
    pub fn load(&mut self, options: &Options, least_bytes: usize, bar: &ProgressBar) -> Result<()> {
        self.layers.clear();
        if !self.stored.is_empty() {
            return self.load_in_place(options);
        }
        let copies = self.copies(least_bytes);
        for copy in 0..copies {
            let checked = self.supply.check(self.shape.experts, options.clone())?;
            let bytes = checked.weight_bytes();
            bar.set_length((copies * bytes) as u64);
            let show = |done: usize| bar.set_position((copy * bytes + done) as u64);
            self.layers.push(checked.load_with(&show)?.into_host());
        }
        Ok(())
    }

    /// Each expert is used once, since its first use makes the tables that loading would.
    fn load_in_place(&mut self, options: &Options) -> Result<()> {
        let Shape {
            experts,
            top_k,
            hidden,
            ..
        } = self.shape;
        let tokens = experts.div_ceil(top_k);
        let ids = Vec::from_iter((0..tokens * top_k).map(|pair| (pair % experts) as i32));
        let weights = vec![1.0; ids.len()];
        let mut output = vec![0f32; tokens * hidden];
        let states = self.rng.normals(output.len());
        for stored in self.stored {
            let layer = self.supply.in_place(stored, options.clone())?;
            let batch = Batch::new(&states, &ids, &weights);
            layer.forward(&mut self.workspace, batch, FloatSliceMut::new(&mut output))?;
            self.layers.push(layer);
        }
        Ok(())
    }

    /// The tokens so far that have needed a second pass.
    pub fn second_passes(&self) -> u64 {
        self.layers.iter().map(ExpertSet::second_passes).sum()
    }

    pub fn bytes(&self) -> usize {
        self.layers.len() * self.shape.experts * self.expert_bytes
    }

    pub fn tokens(&mut self, count: usize, routing: RoutingMode, outliers: bool) -> Tokens {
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
            count,
            hidden,
            output: vec![0.0; count * width],
            routing,
            routed: Default::default(),
        }
    }

    /// Routes afresh and times one call on the next layer.
    pub fn call(&mut self, tokens: &mut Tokens) -> Result<(f64, Cost)> {
        let Shape { experts, top_k, .. } = self.shape;
        let count = tokens.count;
        let (mut ids, weights) = self.rng.routing(count, experts, top_k);
        let favoured = self.rng.routing(1, experts, top_k).0;
        for ids in ids
            .chunks_mut(top_k)
            .filter(|_| tokens.routing != RoutingMode::Uniform)
        {
            for (slot, &expert) in favoured.iter().enumerate() {
                if tokens.routing == RoutingMode::Together
                    || (self.rng.below(2) == 0 && !ids.contains(&expert))
                {
                    ids[slot] = expert;
                }
            }
        }
        self.turn = (self.turn + 1) % self.layers.len();
        let batch = Batch::new(&tokens.hidden, &ids, &weights);
        let seconds = time(|| {
            let output = FloatSliceMut::new(&mut tokens.output);
            self.layers[self.turn].forward(&mut self.workspace, batch, output)
        })?;
        let bytes = ids.iter().collect::<BTreeSet<_>>().len() * self.expert_bytes;
        tokens.routed = (ids, weights);
        Ok((seconds, Cost::of(self.shape, count, bytes)))
    }

    /// Compares some tokens of the last call, spread over the batch, with the reference.
    pub fn check(&self, tokens: &Tokens, precision: Precision) -> Result<Errors> {
        let Shape { top_k, hidden, .. } = self.shape;
        let count = tokens.count;
        let mut found = Vec::new();
        let mut expected = Vec::new();
        for token in (0..count).rev().step_by(count.div_ceil(CHECKED)) {
            let input: Vec<_> = tokens.hidden[token * hidden..][..hidden]
                .iter()
                .map(|value| value.to_f32())
                .collect();
            let pairs = token * top_k..(token + 1) * top_k;
            let (ids, weights) = (&tokens.routed.0[pairs.clone()], &tokens.routed.1[pairs]);
            expected.extend(
                self.supply
                    .expected(&self.layers[0], &input, ids, weights)?,
            );
            found.extend(&tokens.output[token * hidden..][..hidden]);
        }
        Errors::of(&found, &expected, hidden)
            .within(precision)
            .map_err(Error::msg)
    }
}
