//! Model files for moe-kernels: safetensors and GGUF, their configs, the names of their tensors, and the
//! families of models. Opening a model reads no weights.
//!
//! With any one backend, this crate loads the routed experts of a layer:
//!
//! ```no_run
//! use moe_checkpoint::Description;
//!
//! let model = Description::open("Kimi-K2-Thinking")?;
//! let module = model.module(1)?;
//! let experts = module.config().plan()?.check(&moe_k2::K2, &module.routed()?)?.load()?;
//! # Ok::<(), moe_k2::Error>(())
//! ```
//!
//! | Type | What it knows | What it needs |
//! |---|---|---|
//! | [`Checkpoint`] | Settings, tensors and quantized projections, by name | Any model's files |
//! | [`Inventory`] | Where each layer's experts are | Tensors that are named in a usual way |
//! | [`Description`], [`MoeModule`] | A layer's sizes, routing and other tensors | A known family |
//! | [`Outline`] | What the model will take in memory | The config or the headers alone |

// Each module imports only from the groups above it, which `cargo xtask lint` checks.
mod files;

mod quantization;

mod checkpoint;

mod family;

mod naming;

mod model;

mod outline;

pub use checkpoint::Checkpoint;
pub use family::{ExpertFunction, LayerSettings, RouterSettings, Shape};
pub use files::{
    CONFIG, INDEX, SINGLE, Settings, Shard, choose_gguf, gguf_files_in, has_whole_gguf_header,
};
pub use model::{Description, Inventory};
pub use naming::{Arrangement, MoeModule, Parameter};
pub use outline::Outline;
