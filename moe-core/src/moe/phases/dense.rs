//! One pass of a dense call: a single grouped GEMM, whose epilogue writes the output.
//!
//! A *pair* is a token with one of the matrices that it goes through: the only one, each of several, or those
//! that its ids name. Each pair is held to the error budget by itself.

use super::gemm::Gemm;
use super::inputs::{Inputs, TokenForm};
use crate::base::{Dtype, FloatSlice, Result};
use crate::format::N_TILE;
use crate::matmul::{
    Encoding, Estimate, Matrix, Multiplier, Review, Staging, Tier, find_row_scales,
};
use crate::moe::driver::Pass;
use crate::moe::layout::WeightSize;
use crate::moe::schedule::{Assignment, GemmPlan, Job, JobPart, Jobs, Product};
use crate::moe::scratch::{Scratch, WorkerScratch};
use crate::simd::narrow;
use crate::sys::{DisjointBytes, Team, Threads, take};
use std::iter::once;
use std::ops::Range;

/// Each job reads its whole matrix. A matrix of up to this size, such as a router's, stays in cache, so its jobs
/// may be shorter.
const CACHED_BYTES: usize = 4 << 20;
/// Jobs of up to so many tokens are not cut further: for matrices that stay in cache, and for others.
const SHORT_JOBS: [usize; 2] = [8, 64];

#[derive(Clone, Copy)]
pub struct Output<'a> {
    pub dtype: Dtype,
    pub bytes: DisjointBytes<'a>,
}

/// The arguments of a dense call, which have been checked.
pub struct DenseCall<'a> {
    pub matrices: &'a [&'a Matrix<'a>],
    /// One for each pair. Without ids, each token goes through every matrix.
    pub ids: Option<&'a [i32]>,
    /// The pairs of a token.
    pub per_token: usize,
    pub input: FloatSlice<'a>,
    /// With ids there is one, which has a row for each pair. Otherwise each matrix has its own.
    pub outputs: &'a [Output<'a>],
}

impl<'a> DenseCall<'a> {
    /// The index of a pair's matrix, unless its id is -1.
    #[inline]
    fn matrix_of(&self, token: usize, choice: usize) -> Option<usize> {
        match self.ids {
            Some(ids) => usize::try_from(ids[token * self.per_token + choice]).ok(),
            None => Some(choice),
        }
    }

    /// A pair's output, and the bytes of some of its rows there. No two pairs share a byte.
    #[inline]
    fn output_of(
        &self,
        token: usize,
        choice: usize,
        rows: Range<usize>,
    ) -> (Output<'a>, Range<usize>) {
        let (matrix, index) = match self.ids {
            Some(_) => (0, token * self.per_token + choice),
            None => (choice, token),
        };
        let (output, outputs) = (self.outputs[matrix], self.matrices[matrix].form.outputs);
        let edge = |row: usize| (index * outputs + row.min(outputs)) * output.dtype.size();
        (output, edge(rows.start)..edge(rows.end))
    }

    /// The assignment of a pending pair of a chunk. A pair whose id is -1 gets its zeros instead, and is done.
    fn assign(&self, chunk: &Range<usize>, pair: usize, pending: &mut u8) -> Option<Assignment> {
        let (token, choice) = (pair / self.per_token, pair % self.per_token);
        let Some(matrix) = self.matrix_of(chunk.start + token, choice) else {
            let (output, bytes) = self.output_of(chunk.start + token, choice, 0..usize::MAX);
            // SAFETY: the call has its outputs to itself, and no phase is running.
            unsafe { output.bytes.write::<u8>(bytes) }.fill(0);
            *pending = 0;
            return None;
        };
        let [token, expert, choice] = [token, matrix, choice].map(|it| it as u32);
        Some(Assignment {
            token,
            expert,
            choice,
            weight: 1.0,
        })
    }

    /// Multiplies the pending pairs of a chunk. If any error is estimated it reviews them, and says so.
    pub fn run(
        &self,
        pass: Pass,
        scratch: &Scratch,
        parts: usize,
        threads: &Threads,
    ) -> Result<bool> {
        let Pass {
            chunk,
            tier,
            pending,
            mut memory,
            team,
        } = pass;
        let (job_tables, mut plan_tables, _) = scratch.tables.take(&mut memory);
        let pairs = pending
            .iter_mut()
            .enumerate()
            .filter(|(_, flag)| **flag != 0);
        let assignments = pairs.filter_map(|(pair, flag)| self.assign(&chunk, pair, flag));
        let mut jobs = Jobs::new(assignments, self.matrices.len(), job_tables);
        if jobs.list().is_empty() {
            return Ok(false);
        }
        let kernel_of = |job: &Job| self.matrices[job.expert].multiplier(tier, job.expert_tokens);
        prepare(threads, jobs.list().iter().map(kernel_of))?;

        let mut encoded_bytes = [0; Encoding::ALL.len()];
        let (mut is_estimated, mut is_cached) = (false, true);
        for kernel in jobs.list().iter().map(kernel_of) {
            encoded_bytes[kernel.encoding() as usize] = kernel.encoded_bytes();
            is_estimated |= kernel.is_estimated();
            is_cached &= kernel.matrix.form.bytes() <= CACHED_BYTES;
        }
        let matrix = &|index: usize| {
            let matrix = self.matrices[index];
            (matrix.form.n_tiles(), WeightSize::of(once(matrix)))
        };
        let most_tokens = scratch.worker.most_job_tokens(tier, self.input.dtype);
        let lengths = [SHORT_JOBS[usize::from(!is_cached)], most_tokens];
        jobs.fit(
            lengths,
            &[Product::Dense { matrix, parts }],
            scratch.workers,
        );
        let plan = GemmPlan::new(
            &jobs,
            Product::Dense { matrix, parts },
            1,
            scratch,
            &mut plan_tables,
        );

        let first = &self.matrices[0].form;
        let form = TokenForm {
            isa: first.isa(),
            width: first.inputs,
            k_tiles: first.layout.k_tiles,
            residuals: first.residuals(),
            order: first.order.as_ref(),
            encoded_bytes,
        };
        let tokens = self
            .input
            .slice(chunk.start * first.inputs..chunk.end * first.inputs);
        let wanted = take(&mut memory, scratch.wanted);
        let inputs = Inputs::new(
            form,
            tokens,
            &jobs,
            |job| once(kernel_of(job)),
            wanted,
            DisjointBytes::new(memory),
        );
        let gemm = Dense {
            call: self,
            first_token: chunk.start,
            tier,
            jobs: &jobs,
            inputs,
        };
        // SAFETY: the call has its scratch and its outputs to itself, and each phase ends before the next starts.
        unsafe {
            gemm.inputs.encode(team, scratch.worker)?;
            // Without scratch for shared N tiles, the plan shares none.
            gemm.run(&plan, DisjointBytes::new(&mut []), scratch.worker, team)?;
            if is_estimated {
                gemm.review(team, pending)?;
            }
        }
        Ok(is_estimated)
    }
}

/// Measures the row scales and the statistics of any matrices in place for which this pass is the first to need them.
fn prepare<'a>(threads: &Threads, kernels: impl Iterator<Item = Multiplier<'a>>) -> Result<()> {
    let (mut unmeasured, mut without_row_scales) = (Vec::new(), Vec::new());
    for kernel in kernels {
        if kernel.is_estimated() && kernel.matrix.stats.get().is_none() {
            unmeasured.push(kernel.matrix);
        } else if kernel.lacks_row_scales() {
            without_row_scales.push(kernel.matrix);
        }
    }
    if unmeasured.is_empty() && without_row_scales.is_empty() {
        return Ok(());
    }
    Matrix::measure_each(threads, &unmeasured)?;
    find_row_scales(threads, &without_row_scales)
}

struct Dense<'a> {
    call: &'a DenseCall<'a>,
    /// Where in the call the chunk starts.
    first_token: usize,
    tier: Tier,
    jobs: &'a Jobs<'a>,
    inputs: Inputs<'a>,
}

impl Dense<'_> {
    /// Leaves `pending` only the pairs whose error may exceed the budget.
    ///
    /// # Safety
    /// The GEMM must have ended, and nothing may write the encoded tokens or the outputs meanwhile.
    unsafe fn review(&self, team: &mut Team, pending: &mut [u8]) -> Result<()> {
        let (call, jobs) = (self.call, self.jobs.list());
        let review = Review {
            isa: self.inputs.form.isa,
            precision: call.matrices[0].form.kernels.precision(),
        };
        let values = |pair: usize| {
            let (token, choice) = (pair / call.per_token, pair % call.per_token);
            let (Output { dtype, bytes }, row) =
                call.output_of(self.first_token + token, choice, 0..usize::MAX);
            // SAFETY: the caller rules out writers of the outputs.
            let bytes = unsafe { bytes.read(row) };
            [self.inputs.token(token), FloatSlice { dtype, bytes }]
        };
        review.run(team, pending, values, |pair, squares| {
            let token = pair / call.per_token;
            let matrix = call.matrix_of(self.first_token + token, pair % call.per_token)?;
            let job = jobs.get(jobs.partition_point(|job| job.expert < matrix))?;
            let kernel = call.matrices[matrix].multiplier(self.tier, job.expert_tokens);
            kernel.is_estimated().then(|| {
                // SAFETY: the caller rules out writers of the encoded tokens.
                let noise = kernel.noise(unsafe { self.inputs.encoded(kernel.encoding(), token) });
                Estimate::of_product(kernel.matrix.stats(), noise, squares)
            })
        })
    }
}

impl Gemm for Dense<'_> {
    fn multiplier(&self, work: &JobPart, _: usize) -> Multiplier<'_> {
        self.call.matrices[work.job.expert].multiplier(self.tier, work.job.expert_tokens)
    }

    unsafe fn with_encoded_tokens(
        &self,
        work: &JobPart,
        kernel: Multiplier,
        (buffer, staging): (&mut [u8], &mut Staging),
        visit: impl FnMut(usize, &[&[u8]]),
    ) {
        let assignments = self.jobs.assignments_of(work.job);
        // SAFETY: encoding has ended, and nothing else writes the encoded tokens.
        unsafe { (self.inputs).with_encoded_tokens(assignments, kernel, buffer, staging, visit) }
    }

    unsafe fn epilogue(&self, work: &JobPart, n_tiles: &Range<usize>, scratch: &mut WorkerScratch) {
        let bias = self.call.matrices[work.job.expert]
            .bias(n_tiles)
            .unwrap_or(&[]);
        let products = scratch.results[0]
            .products
            .chunks_exact_mut(n_tiles.len() * N_TILE);
        for (one, products) in self.jobs.assignments_of(work.job).iter().zip(products) {
            for (product, bias) in products.iter_mut().zip(bias) {
                *product += bias;
            }
            let (token, rows) = (
                self.first_token + one.token as usize,
                n_tiles.start * N_TILE..n_tiles.end * N_TILE,
            );
            let (output, bytes) = self.call.output_of(token, one.choice as usize, rows);
            // SAFETY: a pair is in one job, and only this epilogue has these N tiles of that job.
            let out = unsafe { output.bytes.write(bytes) };
            narrow(self.inputs.form.isa, products, output.dtype, out);
        }
    }
}
