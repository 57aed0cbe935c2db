//! The hidden states in the forms that gate and up read, and the phase that encodes them.
//!
//! A token is encoded once in each form, and vector kernels read that record where it is. Tiles need
//! a job's records at one pitch, so a worker *lines them up* in its own scratch, and keeps them for
//! all of its tasks in that job. A matrix that cannot use the shared records has its own made there.

use crate::base::{Dtype, FloatSlice, Result};
use crate::matmul::{Encode, Encoding, MOST_TOKENS, Multiplier, Staging, TOKENS_PER_ENCODING_TASK};
use crate::moe::ExpertSet;
use crate::moe::expert::Slice;
use crate::moe::schedule::{Assignment, PassTokens, Schedule};
use crate::moe::scratch::{self, WorkerSizes};
use crate::simd::{Isa, LINE, Routine, Simd, dispatch};
use crate::sys::{Claim, Crew, DisjointBytes, Segment, TaskPlan};
use std::ops::Range;

pub(super) struct Inputs<'a> {
    isa: Isa,
    hidden: FloatSlice<'a>,
    width: usize,
    steps: usize,
    /// For each token, the set of encodings that its experts read.
    wanted: &'a [u16],
    /// For each encoding, a record for each token.
    records: DisjointBytes<'a>,
    record_bytes: [usize; Encoding::ALL.len()],
    /// Where each encoding's records start.
    starts: [usize; Encoding::ALL.len()],
}

/// What a worker has lined up.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct LinedUp {
    /// The address of the job's first assignment.
    assignments: usize,
    encoding: Encoding,
    /// The address of the matrix, if the records are its own.
    owner: Option<usize>,
}

/// The scratch in which a worker lines records up.
pub(super) struct LineUp<'a, 'b> {
    pub room: &'a mut [u8],
    pub staging: &'a mut Staging<'b>,
    pub held: &'a mut Option<LinedUp>,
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
                        keep_residuals: true,
                        // SAFETY: this task alone has this token.
                        record: unsafe { self.records.write(self.record_at(encoding, token)) },
                    };
                    dispatch(self.isa, encode);
                }
            }
        })
    }

    /// Calls `visit` with the records of a job's `assignments` as `reader` needs them, and with the
    /// place of the first. It takes several calls if they must be lined up and do not all fit.
    ///
    /// # Safety
    /// Encoding must have ended, and down must not have begun.
    pub unsafe fn with_records(
        &self,
        assignments: &[Assignment],
        reader: Multiplier,
        line_up: LineUp,
        mut visit: impl FnMut(usize, &[&[u8]]),
    ) {
        let encoding = reader.encoding();
        // SAFETY: nothing writes the records between encoding and down.
        let shared = |one: &Assignment| unsafe {
            self.records
                .read(self.record_at(encoding, one.token as usize))
        };
        let is_shared = shares_records(&self.record_bytes, reader);
        if is_shared && !reader.uses_tiles() {
            return with_list(assignments.iter().map(shared), |records| visit(0, records));
        }
        let is_bf16 = is_shared && self.hidden.dtype == Dtype::BF16;
        let pitch = encoding.record_bytes_of(reader.matrix.form.layout.steps, is_bf16);
        let at_once = line_up.room.len() / pitch;
        for (first, run) in (0..).step_by(at_once).zip(assignments.chunks(at_once)) {
            let room = &mut line_up.room[..run.len() * pitch];
            let wanted = Some(LinedUp {
                assignments: run.as_ptr().addr(),
                encoding,
                owner: (!is_shared).then(|| std::ptr::from_ref(reader.matrix).addr()),
            });
            if std::mem::replace(line_up.held, wanted) != wanted {
                for (index, to) in room.chunks_exact_mut(pitch).enumerate() {
                    if is_shared {
                        let from = encoding.in_use(shared(&run[index]), self.steps, is_bf16);
                        let next = run.get(index + 1).map_or(from, shared).as_ptr();
                        dispatch(self.isa, CopyRecord { from, next, to });
                    } else {
                        reader.encode(self.token(run[index].token as usize), line_up.staging, to);
                    }
                }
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

/// Copies a record, and meanwhile prefetches the next.
struct CopyRecord<'a> {
    from: &'a [u8],
    next: *const u8,
    to: &'a mut [u8],
}

impl Routine for CopyRecord<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (from, rest) = self.from.as_chunks::<LINE>();
        let (to, last) = self.to[..self.from.len()].as_chunks_mut::<LINE>();
        for (index, (from, to)) in from.iter().zip(to).enumerate() {
            s.prefetch_far(self.next.wrapping_add(index * LINE));
            *to = s.to_bytes(s.load_bytes(from));
        }
        last.copy_from_slice(rest);
    }
}
