//! Mixture-of-Experts layers with weights in ggml's types, as GGUF files, candle and mistral.rs hold
//! them. The blocks are rearranged, but no weight changes.
//!
//! ```
//! use moe_gguf::{Batch, Config, GgmlType, Gguf, Mlp, Tensor, Weights, Workspace, f16};
//!
//! // Four experts, two a token, with H = I = 64. Every weight is 1/64.
//! let block = [&f16::from_f32(1.0 / 64.0).to_le_bytes()[..], &[1; 32]].concat();
//! let blocks = block.repeat(4 * 64 * 2);
//! let matrix = Tensor::from_ggml(&blocks, GgmlType::Q8_0, &[4, 64, 64])?;
//! let weights = Weights::stacked(Mlp::separate(matrix.clone(), matrix.clone(), matrix));
//! let experts = Config::new(4, 2, 64, 64).plan()?.check(&Gguf::new(), &weights)?.load()?;
//!
//! let mut output = [0f32; 64];
//! experts.forward(&mut Workspace::new(), Batch::new(&[1f32; 64], &[0, 3], &[0.5, 0.5]), &mut output)?;
//! assert!((output[0] - 0.731).abs() < 3e-3);
//! # Ok::<(), moe_gguf::Error>(())
//! ```

// Each module imports only from the groups above it, which `cargo xtask lint` checks.
mod fields;
mod grids;
mod levels;
mod words;

mod stored;

mod books;

mod packed;

mod repack;

mod tables;

mod backend;

#[cfg(feature = "selftest")]
#[doc(hidden)]
#[allow(missing_docs)]
pub mod samples;

pub use backend::Gguf;

moe_core::export_api!();
