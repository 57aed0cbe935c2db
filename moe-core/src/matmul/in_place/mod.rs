//! Weights that stay in their owner's memory, row by row.
//!
//! A product *stages* them: it transposes and decodes a few hundred columns of an N tile into the first-level
//! cache, where they are panels like any others, and runs a kernel on those. Nothing is kept.

mod columns;
mod inputs_first;
mod multiply;
mod rows;

pub(super) use columns::StoredColumns;
pub(super) use inputs_first::ColumnProduct;
pub(super) use multiply::STAGING_BYTES;
pub(super) use rows::StoredRows;
