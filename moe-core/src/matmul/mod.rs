//! A packed matrix times some tokens: encodings, kernels, and the choice among them.
//!
//! A [`Backend`] turns a projection into a [`Source`]. A [`MatrixPlan`] sizes and packs some of
//! that, and gives a [`PackedMatrix`].

mod call;
mod encoding;
mod kernels;
mod packed;
mod packing;
mod plan;
mod product;
mod row_gains;
mod selection;
mod source;
mod table;
mod workspace;

pub(crate) use call::{MOST_OUTPUTS, MOST_TOKENS, SCRATCH_BYTES, strips_per_task};
pub(crate) use encoding::{Encode, Encoding, Staging, TOKENS_PER_ENCODING_TASK};
pub use packed::PackedMatrix;
pub(crate) use packed::{MatrixForm, Memory, StripProduct};
pub(crate) use packing::{check_sources, pack_all};
pub use plan::MatrixPlan;
pub use selection::{Forced, KernelChoice, Selection};
pub(crate) use source::CheckedSource;
pub use source::{Backend, GroupedTables, QuantizeInto, Source};
pub use table::{Kernel, KernelTable, TableBuilder};
pub use workspace::Workspace;
