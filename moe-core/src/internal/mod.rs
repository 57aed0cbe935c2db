//! For the other crates of this workspace. It is not for users, and changes without notice.

#[cfg(any(test, feature = "selftest"))]
#[allow(missing_docs)]
pub mod selftest;

pub use crate::base::{Escaped, FloatSlice, FloatSliceMut, Size, choose, limits, within};
pub use crate::matmul::{
    Forced, Guarantee, Kernel, KernelChoice, Matrix, MatrixPlan, QuantizedScales, Routed,
    ScratchSize, Selection, multiply_by_ids, multiply_each, require_ids,
};
pub use crate::moe::{ExpertSet, Export, ExportForm, Rotation, require_count, tokens_in};
pub use crate::simd::{Method, Routine, Target, dispatch, math, widen};
pub use crate::sys::{
    Buffer, Executor, Machine, OpenMp, Work, fork_generation, interruptible, leave_openmp_binding,
    reserve, with_default_float_mode,
};
pub use crate::tensor::{
    CONFIG, INDEX, Prefix, SINGLE, Shard, choose_gguf, gguf_files_in, has_whole_gguf_header,
};
