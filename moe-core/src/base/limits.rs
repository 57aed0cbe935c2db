//! Size limits, far above any released model. `docs/formats.md` states them.

/// Experts in a layer.
pub const EXPERTS: usize = 1 << 16;
/// The hidden size, the width of an expert, and the inputs of a dense layer.
pub const WIDTH: usize = 1 << 18;
/// Outputs of a dense layer, which may be a whole vocabulary.
pub const OUTPUTS: usize = 1 << 24;
/// Experts per token.
pub const TOP_K: usize = 256;
/// Parts that an expert is cut into.
pub const PARTS: usize = 64;
/// Threads in a pool.
pub const THREADS: usize = 1 << 11;
/// Bytes in a budget for scratch.
pub const SCRATCH_BYTES: usize = 1 << 40;
