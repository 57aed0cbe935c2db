//! The two phases of a product, whose tasks write to memory that they share.
#![allow(unsafe_code)]

use super::blocks::Blocks;
use super::scratch::{Scratch, WorkerScratch};
use crate::base::{Dtype, FloatSlice, Result};
use crate::format::STRIP;
use crate::matmul::{
    MOST_TOKENS, Multiplier, Pieces, Staging, StripProduct, TOKENS_PER_ENCODING_TASK,
};
use crate::simd::narrow;
use crate::sys::{Claim, Crew, DisjointBytes, Segment, TaskPlan};
use std::ops::Range;

/// One pass of a chunk through a matrix.
pub struct Phases<'a> {
    pub multiplier: Multiplier<'a>,
    /// The chunk's tokens that take part, in order. Tasks count places in this list.
    pub tokens: &'a [u32],
    pub blocks: Blocks,
    pub input: FloatSlice<'a>,
    pub records: DisjointBytes<'a>,
    pub record_bytes: usize,
    pub output: DisjointBytes<'a>,
    pub output_dtype: Dtype,
}

impl Phases<'_> {
    /// Encodes the tokens, and then multiplies them by the `plan` of [`Self::blocks`].
    pub fn run(&self, crew: &mut Crew, scratch: &Scratch, plan: TaskPlan) -> Result<()> {
        let encoding = [Segment::of(
            self.tokens.len().div_ceil(TOKENS_PER_ENCODING_TASK),
        )];
        crew.run(TaskPlan::new(&encoding, 1), |own, claims| {
            let mut staging = scratch.of_worker(own).staging;
            for Claim { task, .. } in claims {
                // SAFETY: each unit of the phase is in one task.
                unsafe { self.encode(&mut staging, task.units) }
            }
        })?;
        crew.run(plan, |own, claims| {
            let mut own = scratch.of_worker(own);
            for claim in claims {
                // SAFETY: the same holds here, and the first phase has ended.
                unsafe { self.multiply(&mut own, &claim) }
            }
        })
    }

    fn tokens_at(&self, places: Range<usize>) -> impl Iterator<Item = usize> {
        self.tokens[places].iter().map(|&token| token as usize)
    }

    fn record_at(&self, token: usize) -> Range<usize> {
        token * self.record_bytes..(token + 1) * self.record_bytes
    }

    /// # Safety
    /// Only the encoding of other units may run meanwhile.
    unsafe fn encode(&self, staging: &mut Staging, units: Range<usize>) {
        let inputs = self.multiplier.matrix.form.inputs;
        let edge = |unit: usize| self.tokens.len().min(unit * TOKENS_PER_ENCODING_TASK);
        for token in self.tokens_at(edge(units.start)..edge(units.end)) {
            let values = self.input.slice(token * inputs..(token + 1) * inputs);
            // SAFETY: this task alone has this token.
            let record = unsafe { self.records.write(self.record_at(token)) };
            self.multiplier.encode(values, staging, record);
        }
    }

    /// # Safety
    /// Only other multiplying tasks may run meanwhile.
    unsafe fn multiply(&self, scratch: &mut WorkerScratch, claim: &Claim) {
        let matrix = self.multiplier.matrix;
        let tokens = self.blocks.tokens_of(&claim.task);
        let strips = self.blocks.strips_of(&claim.task);
        let next_strips = self
            .blocks
            .strips_of(claim.next.as_ref().unwrap_or(&claim.task));
        let mut records: [&[u8]; MOST_TOKENS] = [&[]; MOST_TOKENS];
        for (slot, token) in records.iter_mut().zip(self.tokens_at(tokens.clone())) {
            // SAFETY: no task of this phase writes records.
            *slot = unsafe { self.records.read(self.record_at(token)) };
        }
        let pitch = strips.len() * STRIP;
        let products = &mut scratch.products[..tokens.len() * pitch];
        let product = StripProduct {
            strips: strips.clone(),
            pieces: Pieces::WHOLE,
            records: &records[..tokens.len()],
            tokens_key: Some(tokens.start),
            next: self.multiplier.first_read(&next_strips, &Pieces::WHOLE),
            out: products,
            later_pieces: &mut [],
            scratch: scratch.kernel,
        };
        self.multiplier.multiply_strips(product, &mut scratch.tiles);

        let outputs = matrix.form.outputs;
        let rows = strips.start * STRIP..outputs.min(strips.end * STRIP);
        let size = self.output_dtype.size();
        for (token, products) in self.tokens_at(tokens).zip(products.chunks_exact_mut(pitch)) {
            for (product, bias) in products.iter_mut().zip(matrix.bias(&strips).unwrap_or(&[])) {
                *product += bias;
            }
            let start = (token * outputs + rows.start) * size;
            // SAFETY: this task alone has these rows of this token, as the test of `Blocks` checks.
            let out = unsafe { self.output.write(start..start + rows.len() * size) };
            narrow(matrix.form.isa(), products, self.output_dtype, out);
        }
    }
}
