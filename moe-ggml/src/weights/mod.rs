//! The contents of our buffers.
//!
//! A buffer is plain memory, of which some ranges are held packed instead. Those pages are never
//! touched, so a weight is held once.

mod form;
mod home;
mod plain;
mod store;
mod weight;

pub use form::Form;
pub use home::Home;
pub use store::Store;
pub use weight::{BlockKey, Rows, Weight};
