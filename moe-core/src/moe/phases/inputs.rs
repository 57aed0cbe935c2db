//! A layer's input in the forms that its kernels read, and the phase that encodes it.
//!
//! A token is encoded once in each form, and all of its matrices share the result. For a matrix that cannot use it,
//! each task encodes its own tokens, a few at a time.

use crate::base::{FloatSlice, Result};
use crate::format::ColumnOrder;
use crate::matmul::{
    Encoding, MOST_TOKENS, Multiplier, Residuals, Staging, TOKENS_PER_ENCODING_TASK, encode,
};
use crate::moe::schedule::{Assignment, Job, Jobs};
use crate::moe::scratch::WorkerSizes;
use crate::simd::Isa;
use crate::sys::{Claim, DisjointBytes, Segment, TaskPlan, Team};
use std::ops::Range;

/// How the shared encoded tokens are made.
pub(super) struct TokenForm<'a> {
    pub isa: Isa,
    /// Values in a token.
    pub width: usize,
    pub k_tiles: usize,
    pub residuals: Residuals,
    /// The order of the inputs, for a call with one matrix that has an order of its own.
    pub order: Option<&'a ColumnOrder>,
    /// The size of a token in each encoding, or 0 for an encoding that is not shared.
    pub encoded_bytes: [usize; Encoding::ALL.len()],
}

impl TokenForm<'_> {
    /// Whether `kernel` reads the shared encoded tokens. It does not if its matrix alone reorders the inputs, or if it
    /// is a fallback whose encoding is not shared.
    pub fn is_read_by(&self, kernel: Multiplier) -> bool {
        kernel.matrix.form.order.is_some() == self.order.is_some()
            && self.encoded_bytes[kernel.encoding() as usize] > 0
    }
}

pub(super) struct Inputs<'a> {
    pub form: TokenForm<'a>,
    tokens: FloatSlice<'a>,
    /// For each token, the set of encodings that its matrices read.
    wanted: &'a [u16],
    /// All tokens, in each shared encoding.
    encoded_tokens: DisjointBytes<'a>,
    /// Where the tokens of each encoding start.
    starts: [usize; Encoding::ALL.len()],
}

impl<'a> Inputs<'a> {
    /// `kernels_of` gives the kernels that read a job's tokens. `wanted` and `encoded_tokens` are scratch.
    pub fn new<'k, K: Iterator<Item = Multiplier<'k>>>(
        form: TokenForm<'a>,
        tokens: FloatSlice<'a>,
        jobs: &Jobs,
        kernels_of: impl Fn(&Job) -> K,
        wanted: &'a mut [u16],
        encoded_tokens: DisjointBytes<'a>,
    ) -> Self {
        let count = tokens.count() / form.width;
        let wanted = &mut wanted[..count];
        wanted.fill(0);
        for job in jobs.list() {
            let sharing = kernels_of(job).filter(|kernel| form.is_read_by(*kernel));
            let encodings = sharing.fold(0, |set, kernel| set | kernel.encoding().bit());
            for assignment in jobs.assignments_of(job) {
                wanted[assignment.token as usize] |= encodings;
            }
        }
        let starts =
            std::array::from_fn(|index| count * form.encoded_bytes[..index].iter().sum::<usize>());
        Self {
            form,
            tokens,
            wanted,
            encoded_tokens,
            starts,
        }
    }

    pub fn token(&self, token: usize) -> FloatSlice<'a> {
        self.tokens
            .slice(token * self.form.width..(token + 1) * self.form.width)
    }

    fn encoded_at(&self, encoding: Encoding, token: usize) -> Range<usize> {
        let bytes = self.form.encoded_bytes[encoding as usize];
        let start = self.starts[encoding as usize] + token * bytes;
        start..start + bytes
    }

    /// One token in a shared encoding.
    ///
    /// # Safety
    /// Encoding must have ended, and nothing may write the encoded tokens while the result lives.
    #[inline]
    pub unsafe fn encoded(&self, encoding: Encoding, token: usize) -> &'a [u8] {
        // SAFETY: the caller rules out writers.
        unsafe { self.encoded_tokens.read(self.encoded_at(encoding, token)) }
    }

    /// The first phase: encodes each token in each form that one of its matrices reads.
    ///
    /// # Safety
    /// Nothing else may reach the encoded tokens meanwhile.
    pub unsafe fn encode(&self, team: &mut Team, sizes: WorkerSizes) -> Result<()> {
        let (form, tokens) = (&self.form, self.wanted.len());
        let segments = [Segment::of(tokens.div_ceil(TOKENS_PER_ENCODING_TASK))];
        let edge = |unit: usize| tokens.min(unit * TOKENS_PER_ENCODING_TASK);
        team.run(TaskPlan::new(&segments, 1), |own, claims| {
            let mut staging = sizes.of_worker(own).staging;
            for token in
                claims.flat_map(|Claim { task, .. }| edge(task.units.start)..edge(task.units.end))
            {
                for encoding in Encoding::ALL {
                    if self.wanted[token] & encoding.bit() == 0 {
                        continue;
                    }
                    let values =
                        staging.load(form.isa, self.token(token), form.order, form.k_tiles);
                    // SAFETY: this task alone has this token.
                    let encoded =
                        unsafe { self.encoded_tokens.write(self.encoded_at(encoding, token)) };
                    encode(form.isa, encoding, form.residuals, values, encoded);
                }
            }
        })
    }

    /// Calls `visit` with the encoded tokens of a job's `assignments` as `kernel` needs them, and with the place of the
    /// first. If those are not shared they are made in `buffer`, which may take several calls.
    ///
    /// # Safety
    /// Encoding must have ended, and nothing may write the shared encoded tokens meanwhile.
    pub unsafe fn with_encoded_tokens(
        &self,
        assignments: &[Assignment],
        kernel: Multiplier,
        buffer: &mut [u8],
        staging: &mut Staging,
        mut visit: impl FnMut(usize, &[&[u8]]),
    ) {
        if self.form.is_read_by(kernel) {
            // SAFETY: encoding has ended, and the caller rules out writers.
            let encoded =
                |one: &Assignment| unsafe { self.encoded(kernel.encoding(), one.token as usize) };
            let encoded_tokens = assignments.iter().map(encoded);
            return with_list(encoded_tokens, |encoded_tokens| visit(0, encoded_tokens));
        }
        let pitch = kernel.encoded_bytes();
        let at_once = buffer.len() / pitch;
        for (first, run) in (0..).step_by(at_once).zip(assignments.chunks(at_once)) {
            let buffer = &mut buffer[..run.len() * pitch];
            for (one, encoded) in run.iter().zip(buffer.chunks_exact_mut(pitch)) {
                kernel.encode(self.token(one.token as usize), staging, encoded);
            }
            with_list(buffer.chunks_exact(pitch), |encoded_tokens| {
                visit(first, encoded_tokens)
            });
        }
    }
}

/// Calls `visit` with a job's `encoded_tokens` in a list.
pub(super) fn with_list<'a>(
    encoded_tokens: impl ExactSizeIterator<Item = &'a [u8]>,
    visit: impl FnOnce(&[&[u8]]),
) {
    let count = encoded_tokens.len();
    let mut list: [&[u8]; MOST_TOKENS] = [&[]; MOST_TOKENS];
    for (slot, encoded) in list.iter_mut().zip(encoded_tokens) {
        *slot = encoded;
    }
    visit(&list[..count])
}
