//! From a checkpoint's layout to the packed one.

mod codes;
pub(crate) mod cut;
pub mod dequantize;
pub mod grid;
pub(crate) mod layout;
mod panels;
pub mod quantize;
pub mod source;
pub(crate) mod survey;
