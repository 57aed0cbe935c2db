//! Cuts a pass into tasks, and gives each task the bytes that it may write.
//!
//! | Module | What it decides |
//! |---|---|
//! | `jobs` | Which tokens go through an expert together |
//! | `plan` | The tasks of one grouped GEMM over those jobs: gate and up, down, or a dense layer |
//! | `costs` | How finely both must be cut for all workers to end together |
//! | `experts` | Where a layer of experts keeps what lies between its GEMMs |
//!
//! The driver's `unsafe` rests on two facts, which `tests` checks: the tasks of a phase write
//! disjoint bytes, and exactly one task of a job and part is told that it is the last.
//!
//! Kernels and the order of every sum follow from the batch alone. Only the size of jobs and tasks
//! follows the number of threads, and no result depends on it.

#[cfg(test)]
mod balance;
mod costs;
mod experts;
mod jobs;
mod plan;
mod tables;
#[cfg(test)]
mod tests;

pub(super) use costs::MOST_K_SPLITS;
pub(super) use experts::{PassTokens, Schedule};
pub(super) use jobs::{Assignment, Job, Jobs};
pub(super) use plan::{GemmPlan, JobPart, KernelRun, Product};
pub(super) use tables::{PlanTables, TableLengths};
