//! The machinery that every backend of moe-kernels shares. Depend on a backend, such as `moe-bf16`, or on
//! `moe-kernels` for whole layers; both re-export what is here.
//!
//! A layer is built in phases, and each gives the only value that the next can start from:
//!
//! 1. [`Config::plan`] checks the shape and the options.
//! 2. [`Plan::check`] has a [`Backend`] check the [`Weights`]. Sizes are then exact.
//! 3. [`Checked::load`] packs them into [`Experts`].
//!
//! ```
//! use moe_core::{Activation, Config, Isa, Options};
//!
//! let config = Config::new(128, 8, 2048, 768).activation("gelu".parse::<Activation>()?);
//! config.options(Options::new().isa(Isa::Portable)).plan()?;
//!
//! let error = Config::new(128, 8, 0, 768).plan().unwrap_err();
//! assert_eq!(error.to_string(), "hidden size: expected 1 to 262144, found 0");
//! # Ok::<(), moe_core::Error>(())
//! ```

#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("moe-kernels needs a little-endian 64-bit target");

mod activation;
mod backend;
mod cache;
mod check;
mod checkpoint;
mod config;
mod cpu;
mod display;
mod driver;
mod dtype;
mod error;
mod experts;
mod floats;
mod kernel;
mod limits;
mod linear;
mod load;
mod machine;
mod memory;
mod pack;
mod precision;
mod projection;
mod simd;
mod tensor;
#[cfg(any(test, feature = "testing"))]
#[doc(hidden)]
#[allow(missing_docs)]
pub mod testing;
mod threads;
mod weights;
mod workspace;

pub use activation::Activation;
pub use backend::Backend;
pub use checkpoint::Checkpoint;
pub use config::{Config, Options, Plan};
pub use cpu::Isa;
pub use dtype::{Dtype, Element};
pub use error::{Error, ErrorKind, Result};
pub use experts::{Batch, Experts};
pub use floats::Float;
pub use half::{bf16, f16};
pub use load::Checked;
pub use precision::Precision;
pub use projection::{Orientation, Packing, Projection};
pub use tensor::Tensor;
pub use threads::Threads;
pub use weights::{Mlp, Weights};
pub use workspace::Workspace;

/// For the other crates of this workspace. Not for users: it changes without notice.
#[doc(hidden)]
pub mod internal {
    pub use crate::backend::View;
    pub use crate::checkpoint::{
        CONFIG, INDEX, SINGLE, prefix::Prefix, settings::Settings, shard::Shard,
    };
    pub use crate::cpu::Target;
    pub use crate::display::{Escaped, Size};
    pub use crate::driver::vector::widen;
    pub use crate::error::{choose, within};
    pub use crate::floats::{Floats, FloatsMut};
    pub use crate::kernel::format::{Format, Integer, bare_nibbles, nibbles};
    pub use crate::kernel::switch::{Method, Selection};
    pub use crate::kernel::table::Codec;
    pub use crate::linear::{FEW_TOKENS, Linear};
    pub use crate::machine::Machine;
    pub use crate::memory::{Buffer, reserve};
    pub use crate::pack::dequantize::dequantize;
    pub use crate::pack::grid::{Along, Grid};
    pub use crate::pack::quantize::Quantizer;
    pub use crate::pack::source::{Source, Zeros};
    pub use crate::projection::Stated;
    pub use crate::simd::{LANES, Routine, Simd, dispatch, math};
    pub use crate::threads::{Executor, Work};

    pub mod limits {
        pub use crate::limits::*;
    }
}

/// Re-exports everything that users need, so that a backend can be their only dependency.
#[doc(hidden)]
#[macro_export]
macro_rules! export_api {
    () => {
        pub use $crate::{
            Activation, Backend, Batch, Checked, Checkpoint, Config, Dtype, Element, Error,
            ErrorKind, Experts, Float, Isa, Mlp, Options, Orientation, Packing, Plan, Precision,
            Projection, Result, Tensor, Threads, Weights, Workspace, bf16, f16,
        };
    };
}
