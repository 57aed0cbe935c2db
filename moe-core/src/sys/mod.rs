//! What the system offers: its topology and quotas, memory, files and threads.

mod affinity;
mod disjoint;
mod files;
mod float_mode;
mod machine;
mod memory;
mod pool;
mod protocol;
mod queue;
mod quotas;
mod sync;
mod threads;

pub(crate) use disjoint::{DisjointBytes, atomics};
pub(crate) use files::{open_file, read_at};
pub use float_mode::with_default_float_mode;
pub use machine::Machine;
pub(crate) use memory::take;
pub use memory::{Buffer, reserve};
pub(crate) use queue::Queue;
pub(crate) use threads::catch_panic;
pub use threads::{Executor, Threads, Work};
