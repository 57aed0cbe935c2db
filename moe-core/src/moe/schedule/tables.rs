//! The memory of a schedule, which comes from the call's scratch.

use super::{Assignment, Job};
use crate::moe::layout::LayerLayout;
use crate::simd::LINE;
use crate::sys::take;

/// Entries that each table needs at most.
#[derive(Clone, Copy)]
pub struct TableLengths {
    /// Also of jobs, since each assignment may be a job of its own.
    assignments: usize,
    /// One for each part and job.
    job_parts: usize,
    hidden_strips: usize,
}

/// Room for the fields of these names in [`Schedule`](super::Schedule).
pub(super) struct Tables<'a> {
    pub assignments: &'a mut [Assignment],
    pub jobs: &'a mut [Job],
    pub up_ends: &'a mut [u32],
    pub up_pending: &'a mut [u32],
    pub down_pending: &'a mut [u32],
}

impl TableLengths {
    pub fn new(layout: &LayerLayout, tokens: usize) -> Self {
        let assignments = tokens * layout.choices();
        Self {
            assignments,
            job_parts: assignments * layout.parts,
            hidden_strips: layout.hidden_strips(),
        }
    }

    /// The bytes that each further token adds.
    pub fn token_bytes(layout: &LayerLayout) -> usize {
        let one = Self::new(layout, 1);
        one.assignments * (size_of::<Assignment>() + size_of::<Job>())
            + 2 * one.job_parts * size_of::<u32>()
    }

    pub fn bytes(self) -> usize {
        table_bytes::<Assignment>(self.assignments)
            + table_bytes::<Job>(self.assignments)
            + 2 * table_bytes::<u32>(self.job_parts)
            + table_bytes::<u32>(self.hidden_strips)
    }

    pub(super) fn take<'a>(self, memory: &mut &'a mut [u8]) -> Tables<'a> {
        Tables {
            assignments: take_table(memory, self.assignments),
            jobs: take_table(memory, self.assignments),
            up_ends: take_table(memory, self.job_parts),
            up_pending: take_table(memory, self.job_parts),
            down_pending: take_table(memory, self.hidden_strips),
        }
    }
}

fn table_bytes<T>(entries: usize) -> usize {
    (entries * size_of::<T>()).next_multiple_of(LINE)
}

fn take_table<'a, T: bytemuck::Pod>(memory: &mut &'a mut [u8], entries: usize) -> &'a mut [T] {
    let mut lines = take::<u8>(memory, table_bytes::<T>(entries));
    take(&mut lines, entries * size_of::<T>())
}
