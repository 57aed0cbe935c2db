//! The hidden states in the forms that gate and up read, and the phase that encodes them.
//!
//! A token is encoded once in each form, and all of its experts share that record. A matrix that
//! cannot use those has each task make its own, a few at a time.

use crate::base::{FloatSlice, Result};
use crate::matmul::{
    Encode, Encoding, MOST_TOKENS, Multiplier, Residuals, Staging, TOKENS_PER_ENCODING_TASK,
};
use crate::moe::ExpertSet;
use crate::moe::expert::Slice;
use crate::moe::schedule::{Assignment, PassTokens, Schedule};
use crate::moe::scratch::{self, WorkerSizes};
use crate::simd::{Isa, dispatch};
use crate::sys::{Claim, Crew, DisjointBytes, Segment, TaskPlan};
use std::ops::Range;

pub(super) struct Inputs<'a> {
    isa: Isa,
    hidden: FloatSlice<'a>,
    width: usize,
    steps: usize,
    residuals: Residuals,
    /// For each token, the set of encodings that its experts read.
    wanted: &'a [u16],
    /// For each encoding, a record for each token.
    records: DisjointBytes<'a>,
    record_bytes: [usize; Encoding::ALL.len()],
    /// Where each encoding's records start.
    starts: [usize; Encoding::ALL.len()],
}

impl<'a> Inputs<'a> {
    pub fn new(
        set: &ExpertSet,
        schedule: &Schedule,
        tokens: PassTokens,
        hidden: FloatSlice<'a>,
        wanted: &'a mut [u16],
        records: DisjointBytes<'a>,
    ) -> Self {
        let count = tokens.pending.len();
        let wanted = &mut wanted[..count];
        wanted.fill(0);
        let record_bytes = scratch::record_bytes(&set.layout, tokens.tier);
        for job in schedule.jobs {
            let readers = set.experts[job.expert].iter().flat_map(Slice::readers);
            let readers = readers.map(|matrix| matrix.multiplier(tokens.tier, job.expert_tokens));
            let sharing = readers.filter(|reader| shares_records(&record_bytes, *reader));
            let encodings = sharing.fold(0, |set, reader| set | reader.encoding().bit());
            for assignment in schedule.assignments(job) {
                wanted[assignment.token as usize] |= encodings;
            }
        }
        Self {
            isa: set.plan.isa(),
            hidden,
            width: set.layout.hidden,
            steps: set.layout.hidden_strips(),
            residuals: set.layout.residuals,
            wanted,
            records,
            record_bytes,
            starts: std::array::from_fn(|index| {
                count * record_bytes[..index].iter().sum::<usize>()
            }),
        }
    }

    fn token(&self, token: usize) -> FloatSlice<'a> {
        self.hidden
            .slice(token * self.width..(token + 1) * self.width)
    }

    fn record_at(&self, encoding: Encoding, token: usize) -> Range<usize> {
        let bytes = self.record_bytes[encoding as usize];
        let start = self.starts[encoding as usize] + token * bytes;
        start..start + bytes
    }

    /// The first phase: encodes each token in each form that one of its experts reads.
    ///
    /// # Safety
    /// Nothing else may reach the records meanwhile.
    pub unsafe fn encode(&self, crew: &mut Crew, sizes: WorkerSizes) -> Result<()> {
        let tokens = self.wanted.len();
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
                        values: staging.load(self.isa, self.token(token), None, self.steps),
                        residuals: self.residuals,
                        // SAFETY: this task alone has this token.
                        record: unsafe { self.records.write(self.record_at(encoding, token)) },
                    };
                    dispatch(self.isa, encode);
                }
            }
        })
    }

    /// Whether `reader` reads the shared records.
    pub fn are_shared_with(&self, reader: Multiplier) -> bool {
        shares_records(&self.record_bytes, reader)
    }

    /// Calls `visit` with the records of a job's `assignments` as `reader` needs them, and with the
    /// place of the first. Records of its own are made in `room`, and may take several calls.
    ///
    /// # Safety
    /// Encoding must have ended, and down must not have begun.
    pub unsafe fn with_records(
        &self,
        assignments: &[Assignment],
        reader: Multiplier,
        room: &mut [u8],
        staging: &mut Staging,
        mut visit: impl FnMut(usize, &[&[u8]]),
    ) {
        if self.are_shared_with(reader) {
            let places = assignments
                .iter()
                .map(|one| self.record_at(reader.encoding(), one.token as usize));
            // SAFETY: nothing writes the records between encoding and down.
            let records = places.map(|bytes| unsafe { self.records.read(bytes) });
            return with_list(records, |records| visit(0, records));
        }
        let pitch = reader.record_bytes();
        let at_once = room.len() / pitch;
        for (first, run) in (0..).step_by(at_once).zip(assignments.chunks(at_once)) {
            let room = &mut room[..run.len() * pitch];
            for (one, record) in run.iter().zip(room.chunks_exact_mut(pitch)) {
                reader.encode(self.token(one.token as usize), staging, record);
            }
            with_list(room.chunks_exact(pitch), |records| visit(first, records));
        }
    }
}

/// A matrix has records of its own if it reorders its inputs, or has fallen back to a kernel whose
/// encoding has no room.
fn shares_records(record_bytes: &[usize], reader: Multiplier) -> bool {
    reader.matrix.form.order.is_none() && record_bytes[reader.encoding() as usize] > 0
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
