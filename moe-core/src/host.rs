//! The interface for hosts: engines that have their own tensors, threads and graphs. Our plug-ins for llama.cpp,
//! PyTorch, vLLM and SGLang use nothing else of this crate that users cannot, apart from the planner that divides
//! a batch with a GPU.
//!
//! | A host wants to | It uses |
//! |---|---|
//! | Run on its own weights, with no copy | [`Plan::in_place`](crate::Plan::in_place), [`LinearConfig::in_place`](crate::LinearConfig::in_place) |
//! | Pass floats whose type it knows only at run time | [`FloatSlice`] and [`FloatSliceMut`], with [`ExpertSet`] or [`AnyLinear`] |
//! | Run on its own threads | [`Executor`], with [`Threads::external`](crate::Threads::external) |
//! | Multiply q, k and v in one call, or by ids | [`AnyLinear::forward_each`], [`AnyLinear::forward_by_ids`] |
//! | Put an adapter between the experts' projections | [`ExpertSet::project`] |
//! | Change its weights between calls | [`Guarantee::Unrounded`] |
//! | Read packed weights back, or send them to a GPU | [`ExpertSet::decode`], [`ExpertSet::export`], [`AnyLinear::decode_rows`] |
//! | Let a user interrupt long work | [`interruptible`] |
//! | Read a container of its own | [`TensorFile`] |
//!
//! `docs/rust.md` has an example, and `examples/candle` is a whole adapter.
//!
//! A host's threads need not be pooled in any particular way, as long as they keep the contract:
//!
//! ```
//! use moe_core::host::{Executor, Work};
//!
//! struct Scoped(usize);
//!
//! // SAFETY: each number goes to one thread, and the scope waits for all of them.
//! unsafe impl Executor for Scoped {
//!     fn count(&self) -> usize {
//!         self.0
//!     }
//!
//!     fn broadcast(&self, workers: usize, work: &Work) {
//!         std::thread::scope(|scope| (0..workers).for_each(|worker| _ = scope.spawn(move || work(worker))));
//!     }
//! }
//!
//! assert_eq!(moe_core::Threads::external(Scoped(4)).count(), 4);
//! ```

// Layers, and the arguments of their calls.
pub use crate::base::{FloatSlice, FloatSliceMut};
pub use crate::matmul::{Guarantee, QuantizedScales, ScratchSize, dequantize};
pub use crate::moe::{AnyLinear, ExpertSet, Export, ExportForm, Rotation, Routed, Share};

// Dividing a batch with a GPU. It changes along with what our own plug-ins measure.
#[doc(hidden)]
pub use crate::moe::{Demand, Divider, Division, HostsWay, Times, Way};

// Threads, and the process.
pub use crate::sys::{
    Executor, Machine, Work, fork_generation, interruptible, leave_openmp_binding,
    with_default_float_mode,
};

// Files.
pub use crate::sys::open_file;
pub use crate::tensor::{OpenFile, Prefix, TensorFile};

// Checks and messages, worded as the library's own are.
pub use crate::base::{Escaped, Size, choose, limits, within};
pub use crate::matmul::FALLBACKS;
pub use crate::moe::{require_count, require_ids, tokens_in};
pub use crate::sys::reserve;
