//! The C interface. `cargo xtask record-api` generates `include/moe.h` from this crate, comments
//! included, and `cbindgen.toml` has the rules that hold for every function.
//!
//! Those rules are the callers' duty that each `unsafe` block here relies on.
#![cfg(unix)]
#![allow(unsafe_code, clippy::missing_safety_doc)]

mod arguments;
mod experts;
mod layer;
mod options;
mod router;
mod status;
mod tensor;
mod threads;
mod warnings;
mod workspace;
