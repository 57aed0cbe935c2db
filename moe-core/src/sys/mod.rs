//! What the system offers: its topology and quotas, memory, files and threads.

mod affinity;
mod disjoint;
mod files;
mod float_mode;
mod fork;
mod interrupt;
mod items;
mod machine;
mod memory;
mod numa;
mod openmp;
mod panics;
mod pool;
mod protocol;
mod queue;
mod quotas;
mod sync;
mod tasks;
mod team;
mod threads;

pub(crate) use disjoint::{DisjointBytes, atomics};
pub use files::open_file;
pub(crate) use files::read_at;
pub use float_mode::with_default_float_mode;
pub use fork::fork_generation;
pub(crate) use interrupt::check_interrupt;
pub use interrupt::interruptible;
pub use machine::Machine;
pub(crate) use memory::take;
pub use memory::{Buffer, reserve};
pub use openmp::leave_openmp_binding;
pub(crate) use panics::catch_panic;
pub(crate) use queue::Claim;
pub(crate) use tasks::{Segment, Task, TaskPlan};
pub(crate) use team::{Team, TeamMemory};
pub use threads::{Executor, Threads, Work};
