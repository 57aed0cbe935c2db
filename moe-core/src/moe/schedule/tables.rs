//! The memory of a schedule, which comes from the call's scratch.

use super::{Assignment, Job};
use crate::simd::LINE;
use crate::sys::{Segment, take};

/// A count, on a cache line of its own.
pub(super) type Counter = [u32; LINE / size_of::<u32>()];

/// Entries that each table needs at most.
#[derive(Clone, Copy)]
pub struct TableLengths {
    /// This is also the most jobs, since each assignment may be a job of its own.
    assignments: usize,
    /// One for each part and job.
    job_parts: usize,
}

/// The memory of [`Jobs`](super::Jobs).
pub struct JobTables<'a> {
    pub(super) assignments: &'a mut [Assignment],
    pub(super) unsorted: &'a mut [Assignment],
    pub(super) jobs: &'a mut [Job],
}

/// The memory of one [`GemmPlan`](super::GemmPlan) after another.
pub struct PlanTables<'a> {
    pub(super) segments: &'a mut [Segment],
    pub(super) counters: &'a mut [Counter],
}

impl TableLengths {
    pub fn new(assignments: usize, parts: usize) -> Self {
        Self {
            assignments,
            job_parts: assignments * parts,
        }
    }

    pub fn bytes(self) -> usize {
        2 * table_bytes::<Assignment>(self.assignments)
            + table_bytes::<u32>(self.assignments)
            + table_bytes::<Job>(self.assignments)
            + table_bytes::<Segment>(self.job_parts)
            + table_bytes::<Counter>(self.job_parts)
    }

    /// Takes the tables off `memory`. The last has an index for each assignment.
    pub fn take<'a>(
        self,
        memory: &mut &'a mut [u8],
    ) -> (JobTables<'a>, PlanTables<'a>, &'a mut [u32]) {
        let of_jobs = JobTables {
            assignments: take_table(memory, self.assignments),
            unsorted: take_table(memory, self.assignments),
            jobs: take_table(memory, self.assignments),
        };
        let of_plans = PlanTables {
            segments: take_table(memory, self.job_parts),
            counters: take_table(memory, self.job_parts),
        };
        (of_jobs, of_plans, take_table(memory, self.assignments))
    }
}

fn table_bytes<T>(entries: usize) -> usize {
    (entries * size_of::<T>()).next_multiple_of(LINE)
}

fn take_table<'a, T: bytemuck::Pod>(memory: &mut &'a mut [u8], entries: usize) -> &'a mut [T] {
    let mut lines = take::<u8>(memory, table_bytes::<T>(entries));
    take(&mut lines, entries * size_of::<T>())
}
