//! Limits on the sizes of model files, far above any released model. `docs/formats.md` states them.

pub use moe_core::host::limits::{EXPERTS, TOP_K, WIDTH};

/// Layers in a model.
pub const LAYERS: usize = 1 << 12;
/// Shards that an index names.
pub const SHARDS: usize = 1 << 14;
/// Different quantization schemes in one config.
pub const SCHEMES: usize = 64;
/// Regular expressions that give modules schemes of their own, in one config.
pub const PATTERNS: usize = 1 << 12;
/// Bytes in one such expression.
pub const PATTERN_BYTES: usize = 1 << 12;

/// The size of a JSON text.
#[derive(Clone, Copy)]
pub struct Json {
    /// Bytes of text.
    pub bytes: u64,
    /// Commas and opening brackets, of which each member of an object or array has one.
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

/// Bytes in the header of a GGUF file, with its tokenizer.
pub const GGUF_HEADER_BYTES: u64 = 256 << 20;
/// Keys in the header of a GGUF file.
pub const GGUF_KEYS: usize = 1 << 14;
/// Bytes in the name of a key or a tensor in GGUF.
pub const GGUF_NAME_BYTES: usize = 1 << 10;
/// Tensors in all files of a GGUF model.
pub const GGUF_TENSORS: usize = 1 << 17;
