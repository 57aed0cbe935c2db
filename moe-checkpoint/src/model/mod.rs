//! A whole model: where its experts are, and for a known family what each layer computes.

mod description;
mod inventory;

pub use description::Description;
pub use inventory::Inventory;
