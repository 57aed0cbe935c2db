//! Generated checkpoints of every family, with their function in f64. None of it uses the loader's
//! tables.

pub mod files;
pub mod fuzz;
mod generated;
pub mod gguf;
mod maker;

pub use crate::selftest::*;
pub use generated::{FAMILIES, Generated};
