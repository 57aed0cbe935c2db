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
/// Shards that an index names.
pub const SHARDS: usize = 1 << 14;
/// Different quantization schemes in one config.
pub const SCHEMES: usize = 64;

/// The size of a JSON text. A parsed value can take a hundred times the memory of its text, so values are counted too.
#[derive(Clone, Copy)]
pub struct Json {
    /// Bytes of text.
    pub bytes: u64,
    /// Members of objects and arrays, at any depth.
    pub values: usize,
}

/// `config.json`.
pub const CONFIG: Json = Json {
    bytes: 32 << 20,
    values: 1 << 19,
};
/// A shard index, or the header of one safetensors file.
pub const INDEX: Json = Json {
    bytes: 128 << 20,
    values: 1 << 20,
};
/// Bytes of one string in any of them.
pub const STRING_BYTES: usize = 8 << 20;
