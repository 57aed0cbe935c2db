//! The machinery that every backend of moe-kernels shares. Depend on a backend, such as `moe-bf16`,
//! or on `moe-kernels` for whole layers; both re-export what is here.
//!
//! A layer is built in steps, and each gives the only value that the next can start from:
//!
//! 1. [`Config::plan`] checks the shape and the options.
//! 2. [`Plan::check`] has a [`Backend`] check the [`Weights`]. Sizes are then exact.
//! 3. [`Checked::load`] packs them into [`Experts`].
//!
//! [`Plan::in_place`] stands in for the last two, and runs on the caller's own bytes. A dense [`Linear`] is built
//! likewise, from a [`LinearConfig`].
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

// Each module imports only from the groups above it, which `cargo xtask lint` checks.
mod base;

mod sys;

mod simd;

mod tensor;

mod format;

mod matmul;

mod moe;

pub mod backend;

pub mod host;

#[cfg(any(test, feature = "selftest"))]
#[doc(hidden)]
#[allow(missing_docs)]
pub mod selftest;

pub use base::{Dtype, Element, Error, ErrorKind, Float, GgmlType, Precision, Result, Scoring};
pub use half::{bf16, f16};
pub use matmul::{Backend, Workspace};
pub use moe::{
    Activation, Batch, Checked, CheckedLinear, Config, Experts, InPlaceExperts, InPlaceLinear,
    Linear, LinearConfig, Mlp, Options, Plan, Weights,
};
pub use simd::Isa;
pub use sys::Threads;
pub use tensor::{Orientation, Packing, Projection, Tensor};

/// Re-exports everything that users need, so that a backend can be their only dependency.
#[doc(hidden)]
#[macro_export]
macro_rules! export_api {
    () => {
        pub use $crate::{
            Activation, Backend, Batch, Checked, CheckedLinear, Config, Dtype, Element, Error,
            ErrorKind, Experts, Float, GgmlType, InPlaceExperts, InPlaceLinear, Isa, Linear,
            LinearConfig, Mlp, Options, Orientation, Packing, Plan, Precision, Projection, Result,
            Tensor, Threads, Weights, Workspace, bf16, f16, host,
        };
    };
}
