//! Size limits, far above any released model. `docs/formats.md` states them.

/// Experts in a layer.
pub const EXPERTS: usize = 1 << 16;
/// The hidden size, and the width of an expert.
pub const WIDTH: usize = 1 << 18;
/// Experts per token.
pub const TOP_K: usize = 256;
/// Layers in a model.
pub const LAYERS: usize = 1 << 12;
/// Parts that an expert is cut into.
pub const PARTS: usize = 64;
/// Threads in a pool.
pub const THREADS: usize = 1 << 11;
/// Bytes of `config.json`.
pub const CONFIG_BYTES: u64 = 32 << 20;
/// Bytes of a shard index, or of the header of one safetensors file.
pub const INDEX_BYTES: u64 = 128 << 20;
