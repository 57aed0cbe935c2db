//! A layer's input in the forms that its kernels read, and the phase that encodes it.
//!
//! A token is encoded once in each form, and all of its matrices share that record. A matrix that
//! cannot use the shared records has each task make its own, a few at a time.

use crate::base::{FloatSlice, Result};
use crate::format::ColumnOrder;
use crate::matmul::{
    Encode, Encoding, MOST_TOKENS, Multiplier, Residuals, Staging, TOKENS_PER_ENCODING_TASK,
};
use crate::moe::schedule::{Assignment, Job, Jobs};
use crate::moe::scratch::WorkerSizes;
use crate::simd::{Isa, dispatch};
use crate::sys::{Claim, Crew, DisjointBytes, Segment, TaskPlan};
use std::ops::Range;

/// How the shared records are made.
pub(super) struct TokenForm<'a> {
    pub isa: Isa,
    /// Values in a token.
    pub width: usize,
    pub steps: usize,
    pub residuals: Residuals,
    /// The order of the inputs, for a call with one matrix that has an order of its own.
    pub order: Option<&'a ColumnOrder>,
    /// The bytes of a record in each encoding, or 0 for an encoding that has no shared records.
    pub record_bytes: [usize; Encoding::ALL.len()],
}

impl TokenForm<'_> {
    /// A matrix has records of its own if it alone reorders its inputs, or has fallen back to a kernel whose
    /// encoding has no shared ones.
    pub fn is_read_by(&self, kernel: Multiplier) -> bool {
        kernel.matrix.form.order.is_some() == self.order.is_some()
            && self.record_bytes[kernel.encoding() as usize] > 0
    }
}

pub(super) struct Inputs<'a> {
    pub form: TokenForm<'a>,
    tokens: FloatSlice<'a>,
    /// For each token, the set of encodings that its matrices read.
    wanted: &'a [u16],
    /// For each encoding, a record for each token.
    records: DisjointBytes<'a>,
    /// Where each encoding's records start.
    starts: [usize; Encoding::ALL.len()],
}

impl<'a> Inputs<'a> {
    /// `kernels_of` gives the kernels that read a job's tokens. `wanted` and `records` are scratch.
    pub fn new<'k, K: Iterator<Item = Multiplier<'k>>>(
        form: TokenForm<'a>,
        tokens: FloatSlice<'a>,
        jobs: &Jobs,
        kernels_of: impl Fn(&Job) -> K,
        wanted: &'a mut [u16],
        records: DisjointBytes<'a>,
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
            std::array::from_fn(|index| count * form.record_bytes[..index].iter().sum::<usize>());
        Self {
            form,
            tokens,
            wanted,
            records,
            starts,
        }
    }

    pub fn token(&self, token: usize) -> FloatSlice<'a> {
        self.tokens
            .slice(token * self.form.width..(token + 1) * self.form.width)
    }

    fn record_at(&self, encoding: Encoding, token: usize) -> Range<usize> {
        let bytes = self.form.record_bytes[encoding as usize];
        let start = self.starts[encoding as usize] + token * bytes;
        start..start + bytes
    }

    /// A token's shared record.
    ///
    /// # Safety
    /// Encoding must have ended, and nothing may write the records while the result lives.
    #[inline]
    pub unsafe fn record(&self, encoding: Encoding, token: usize) -> &'a [u8] {
        // SAFETY: the caller rules out writers.
        unsafe { self.records.read(self.record_at(encoding, token)) }
    }

    /// The first phase: encodes each token in each form that one of its matrices reads.
    ///
    /// # Safety
    /// Nothing else may reach the records meanwhile.
    pub unsafe fn encode(&self, crew: &mut Crew, sizes: WorkerSizes) -> Result<()> {
        let (form, tokens) = (&self.form, self.wanted.len());
        let segments = [Segment::of(tokens.div_ceil(TOKENS_PER_ENCODING_TASK))];
        let edge = |unit: usize| tokens.min(unit * TOKENS_PER_ENCODING_TASK);
        crew.run(TaskPlan::new(&segments, 1), |own, claims| {
            let mut staging = sizes.of_worker(own).staging;
            for token in
                claims.flat_map(|Claim { task, .. }| edge(task.units.start)..edge(task.units.end))
            {
                for encoding in Encoding::ALL {
                    if self.wanted[token] & encoding.bit() == 0 {
                        continue;
                    }
                    let encode = Encode {
                        encoding,
                        values: staging.load(form.isa, self.token(token), form.order, form.steps),
                        residuals: form.residuals,
                        // SAFETY: this task alone has this token.
                        record: unsafe { self.records.write(self.record_at(encoding, token)) },
                    };
                    dispatch(form.isa, encode);
                }
            }
        })
    }

    /// Calls `visit` with the records of a job's `assignments` as `kernel` needs them, and with the
    /// place of the first. Records of its own are made in `room`, and may take several calls.
    ///
    /// # Safety
    /// Encoding must have ended, and nothing may write the shared records meanwhile.
    pub unsafe fn with_records(
        &self,
        assignments: &[Assignment],
        kernel: Multiplier,
        room: &mut [u8],
        staging: &mut Staging,
        mut visit: impl FnMut(usize, &[&[u8]]),
    ) {
        if self.form.is_read_by(kernel) {
            // SAFETY: encoding has ended, and the caller rules out writers.
            let record =
                |one: &Assignment| unsafe { self.record(kernel.encoding(), one.token as usize) };
            let records = assignments.iter().map(record);
            return with_list(records, |records| visit(0, records));
        }
        let pitch = kernel.record_bytes();
        let at_once = room.len() / pitch;
        for (first, run) in (0..).step_by(at_once).zip(assignments.chunks(at_once)) {
            let room = &mut room[..run.len() * pitch];
            for (one, record) in run.iter().zip(room.chunks_exact_mut(pitch)) {
                kernel.encode(self.token(one.token as usize), staging, record);
            }
            with_list(room.chunks_exact(pitch), |records| visit(first, records));
        }
    }
}

/// Calls `visit` with a job's `records` in a list.
pub(super) fn with_list<'a>(
    records: impl ExactSizeIterator<Item = &'a [u8]>,
    visit: impl FnOnce(&[&[u8]]),
) {
    let count = records.len();
    let mut list: [&[u8]; MOST_TOKENS] = [&[]; MOST_TOKENS];
    for (slot, record) in list.iter_mut().zip(records) {
        *slot = record;
    }
    visit(&list[..count])
}
