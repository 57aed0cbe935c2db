//! Whole Mixture-of-Experts layers (router, experts and shared expert) from checkpoints as they
//! were released.
//!
//! ```
//! use moe_kernels::{Model, Workspace};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # moe_kernels::testing::Generated::small("qwen3_moe", "bf16").save(folder.path()).unwrap();
//! # let path = folder.path();
//! let model = Model::open(path)?;
//! let layer = model.layer(1).load()?;
//!
//! let hidden = vec![0.5f32; 3 * model.hidden_size()]; // three tokens
//! let mut output = vec![0f32; hidden.len()];
//! layer.forward(&mut Workspace::new(), &hidden, &mut output)?;
//! assert!(output.iter().any(|&value| value != 0.0));
//! # Ok::<(), moe_kernels::Error>(())
//! ```
//!
//! Each backend is a feature: `bf16`, `fp8`, `awq`, `k2`, `mxfp4`, `nvfp4`, `int8` and `gguf`. All
//! are on by default. For weights in memory, use [`Config`] with [`AnyFormat`].

// Each module imports only from the groups above it, which `cargo xtask lint` checks.
mod backends;

mod routing;

mod wrapper;

mod layer;

#[cfg(feature = "progress")]
#[doc(hidden)]
pub mod progress;

#[cfg(feature = "selftest")]
#[doc(hidden)]
#[allow(missing_docs)]
pub mod selftest;

#[cfg(feature = "testing")]
#[doc(hidden)]
#[allow(missing_docs)]
pub mod testing;

pub use backends::{AnyFormat, Quantize};
pub use layer::{CheckedLayer, Layer, LayerBatch, LayerBuilder, Model};
pub use moe_checkpoint::{self as checkpoint, Checkpoint};
pub use moe_core::{Scoring, backend};
pub use moe_router::{Router, Rule};

moe_core::export_api!();

/// The examples of the manual are tests too.
#[cfg(doctest)]
#[doc = include_str!("../../docs/rust.md")]
struct Manual;
