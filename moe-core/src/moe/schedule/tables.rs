//! The memory of a schedule, which comes from the call's scratch.

use super::{Assignment, Job};
use crate::moe::layout::LayerLayout;
use crate::simd::LINE;
use crate::sys::{Segment, take};

/// A count, on a cache line of its own.
pub(super) type Counter = [u32; LINE / size_of::<u32>()];

/// Entries that each table needs at most.
#[derive(Clone, Copy)]
pub struct TableLengths {
    /// Also of jobs, since each assignment may be a job of its own.
    assignments: usize,
    /// One for each part and job.
    job_parts: usize,
}

/// Room for the fields of these names in [`Schedule`](super::Schedule).
pub(super) struct Tables<'a> {
    pub assignments: &'a mut [Assignment],
    /// For sorting them.
    pub unsorted: &'a mut [Assignment],
    pub places: &'a mut [u32],
    pub jobs: &'a mut [Job],
}

/// Room for one [`Stage`](super::Stage) after another.
pub struct StageTables<'a> {
    pub(super) segments: &'a mut [Segment],
    pub(super) counters: &'a mut [Counter],
}

impl TableLengths {
    pub fn new(layout: &LayerLayout, tokens: usize) -> Self {
        let assignments = tokens * layout.choices();
        Self {
            assignments,
            job_parts: assignments * layout.parts,
        }
    }

    /// The bytes that each further token adds.
    pub fn token_bytes(layout: &LayerLayout) -> usize {
        Self::new(layout, LINE).bytes() / LINE
    }

    pub fn bytes(self) -> usize {
        2 * table_bytes::<Assignment>(self.assignments)
            + table_bytes::<u32>(self.assignments)
            + table_bytes::<Job>(self.assignments)
            + table_bytes::<Segment>(self.job_parts)
            + table_bytes::<Counter>(self.job_parts)
    }

    pub(super) fn take<'a>(self, memory: &mut &'a mut [u8]) -> (Tables<'a>, StageTables<'a>) {
        let tables = Tables {
            assignments: take_table(memory, self.assignments),
            unsorted: take_table(memory, self.assignments),
            places: take_table(memory, self.assignments),
            jobs: take_table(memory, self.assignments),
        };
        let stage_tables = StageTables {
            segments: take_table(memory, self.job_parts),
            counters: take_table(memory, self.job_parts),
        };
        (tables, stage_tables)
    }
}

fn table_bytes<T>(entries: usize) -> usize {
    (entries * size_of::<T>()).next_multiple_of(LINE)
}

fn take_table<'a, T: bytemuck::Pod>(memory: &mut &'a mut [u8], entries: usize) -> &'a mut [T] {
    let mut lines = take::<u8>(memory, table_bytes::<T>(entries));
    take(&mut lines, entries * size_of::<T>())
}
