//! The phases of a pass, whose tasks write to memory that they share.
#![allow(unsafe_code)]

use super::blocks::Blocks;
use super::pairs::Pairs;
use super::pass::Kernels;
use super::scratch::{Scratch, WorkerScratch};
use crate::base::{FloatSlice, Result};
use crate::format::STRIP;
use crate::matmul::{
    Encoding, Estimate, MOST_TOKENS, Multiplier, Pieces, Review, Staging, StripProduct,
    TOKENS_PER_ENCODING_TASK,
};
use crate::simd::narrow;
use crate::sys::{Claim, Crew, DisjointBytes, Segment, TaskPlan};
use std::ops::Range;

/// For each encoding that a pass reads, a record for each token.
pub struct Records<'a> {
    bytes: DisjointBytes<'a>,
    /// Where an encoding's records start, and the bytes of each.
    planes: [(usize, usize); Encoding::ALL.len()],
}

impl<'a> Records<'a> {
    pub fn new<'k>(
        kernels: impl Iterator<Item = Multiplier<'k>>,
        tokens: usize,
        room: &'a mut [u8],
    ) -> Self {
        let mut planes = [(0, 0); Encoding::ALL.len()];
        let mut end = 0;
        for kernel in kernels {
            let plane = &mut planes[kernel.encoding() as usize];
            if plane.1 == 0 {
                *plane = (end, kernel.record_bytes());
                end += tokens * kernel.record_bytes();
            }
        }
        Self {
            bytes: DisjointBytes::new(room),
            planes,
        }
    }

    #[inline]
    fn place(&self, encoding: Encoding, token: usize) -> Range<usize> {
        let (start, bytes) = self.planes[encoding as usize];
        start + token * bytes..start + (token + 1) * bytes
    }
}

/// Gives the `pending` pairs whose id is -1 their zeros, after which they are done.
pub fn clear_unrouted(pairs: &Pairs, pending: &mut [u8]) {
    for (pair, flag) in pending.iter_mut().enumerate() {
        if *flag != 0 && pairs.matrix_of(pair).is_none() {
            let (output, bytes) = pairs.output_of(pair, 0..usize::MAX);
            // SAFETY: no phase is running, so nothing else reaches the output.
            unsafe { output.bytes.write::<u8>(bytes) }.fill(0);
            *flag = 0;
        }
    }
}

/// One pass of a chunk through its matrices.
pub struct Phases<'a> {
    pub pairs: &'a Pairs<'a>,
    pub kernels: Kernels<'a>,
    /// The pairs that take part, in order of matrix. Blocks count places in this list.
    pub list: &'a [u32],
    pub blocks: Blocks<'a>,
    pub records: Records<'a>,
}

impl Phases<'_> {
    /// Encodes the tokens of the `pending` pairs, multiplies them, and reviews them if `is_estimated`.
    pub fn run(
        &self,
        crew: &mut Crew,
        scratch: &Scratch,
        pending: &mut [u8],
        is_estimated: bool,
    ) -> Result<()> {
        let tokens = self.pairs.tokens.len();
        let encoding = [Segment::of(tokens.div_ceil(TOKENS_PER_ENCODING_TASK))];
        let edge = |unit: usize| tokens.min(unit * TOKENS_PER_ENCODING_TASK);
        crew.run(TaskPlan::new(&encoding, 1), |own, claims| {
            let mut staging = scratch.of_worker(own).staging;
            for token in claims.flat_map(|it| edge(it.task.units.start)..edge(it.task.units.end)) {
                // SAFETY: each unit of the phase is in one task.
                unsafe { self.encode(&mut staging, token, pending) }
            }
        })?;
        crew.run(self.blocks.plan, |own, claims| {
            let mut own = scratch.of_worker(own);
            for claim in claims {
                // SAFETY: the same holds here, and the first phase has ended.
                unsafe { self.multiply(&mut own, &claim) }
            }
        })?;
        match is_estimated {
            // SAFETY: both phases have ended.
            true => unsafe { self.review(crew, pending) },
            false => Ok(()),
        }
    }

    /// Encodes a token in each form that one of its `pending` pairs reads.
    ///
    /// # Safety
    /// Only the encoding of other tokens may run meanwhile.
    unsafe fn encode(&self, staging: &mut Staging, token: usize, pending: &[u8]) {
        let per_token = self.pairs.per_token;
        let own = (token * per_token..(token + 1) * per_token).filter(|&it| pending[it] != 0);
        let mut done = 0;
        for matrix in own.filter_map(|pair| self.pairs.matrix_of(pair)) {
            let kernel = self.kernels.of(matrix);
            let encoding = kernel.encoding();
            if done & encoding.bit() == 0 {
                done |= encoding.bit();
                // SAFETY: this task alone has this token.
                let record =
                    unsafe { (self.records.bytes).write(self.records.place(encoding, token)) };
                kernel.encode(self.pairs.input_of(token), staging, record);
            }
        }
    }

    /// # Safety
    /// Encoding must have ended.
    #[inline]
    unsafe fn record_of(&self, pair: usize, encoding: Encoding) -> &[u8] {
        let place = self.records.place(encoding, self.pairs.token_of(pair));
        // SAFETY: only encoding writes records.
        unsafe { self.records.bytes.read(place) }
    }

    /// # Safety
    /// Only other multiplying tasks may run meanwhile.
    unsafe fn multiply(&self, scratch: &mut WorkerScratch, claim: &Claim) {
        let block = &self.blocks.blocks[claim.task.segment];
        let kernel = self.kernels.of(block.matrix);
        let strips = block.strips_of(&claim.task);
        let pairs = &self.list[block.places()];
        let next_task = claim.next.as_ref().unwrap_or(&claim.task);
        let next_block = &self.blocks.blocks[next_task.segment];
        let next_strips = next_block.strips_of(next_task);
        let mut records: [&[u8]; MOST_TOKENS] = [&[]; MOST_TOKENS];
        for (slot, &pair) in records.iter_mut().zip(pairs) {
            // SAFETY: encoding has ended.
            *slot = unsafe { self.record_of(pair as usize, kernel.encoding()) };
        }
        let pitch = strips.len() * STRIP;
        let products = &mut scratch.products[..pairs.len() * pitch];
        let product = StripProduct {
            strips: strips.clone(),
            pieces: Pieces::WHOLE,
            records: &records[..pairs.len()],
            tokens_key: Some(block.places().start),
            next: (self.kernels.of(next_block.matrix)).first_read(&next_strips, &Pieces::WHOLE),
            out: products,
            up: None,
            later_pieces: &mut [],
            scratch: scratch.kernel,
        };
        kernel.multiply_strips(product, &mut scratch.tiles);

        let matrix = kernel.matrix;
        for (&pair, products) in pairs.iter().zip(products.chunks_exact_mut(pitch)) {
            for (product, bias) in products.iter_mut().zip(matrix.bias(&strips).unwrap_or(&[])) {
                *product += bias;
            }
            let rows = strips.start * STRIP..strips.end * STRIP;
            let (output, bytes) = self.pairs.output_of(pair as usize, rows);
            // SAFETY: this task alone has these rows of this pair, as the test of `Blocks` checks.
            let out = unsafe { output.bytes.write(bytes) };
            narrow(matrix.form.isa(), products, output.dtype, out);
        }
    }

    /// Leaves `pending` only the pairs whose error may exceed the budget.
    ///
    /// # Safety
    /// Nothing may write the records or the outputs meanwhile.
    unsafe fn review(&self, crew: &mut Crew, pending: &mut [u8]) -> Result<()> {
        let form = &self.pairs.matrices[0].form;
        let review = Review {
            isa: form.isa(),
            precision: form.kernels.precision(),
        };
        let values = |pair: usize| {
            let (output, bytes) = self.pairs.output_of(pair, 0..usize::MAX);
            let output = FloatSlice {
                dtype: output.dtype,
                // SAFETY: the caller rules out writers.
                bytes: unsafe { output.bytes.read(bytes) },
            };
            [self.pairs.input_of(self.pairs.token_of(pair)), output]
        };
        review.run(crew, pending, values, |pair, squares| {
            let kernel = self.kernels.of(self.pairs.matrix_of(pair)?);
            kernel.is_estimated().then(|| {
                // SAFETY: encoding has ended.
                let noise = kernel.noise(unsafe { self.record_of(pair, kernel.encoding()) });
                Estimate::of_product(kernel.matrix.profile(), noise, squares)
            })
        })
    }
}
