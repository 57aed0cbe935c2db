//! A packed matrix times some tokens: encodings, kernels, and the choice among them.
//!
//! A [`Backend`] turns a projection into a [`Source`]. A [`MatrixPlan`] sizes and packs some of
//! that, and gives a [`PackedMatrix`].

mod budget;
mod call;
mod decode;
mod encode;
mod encoding;
mod export;
mod join;
mod kernels;
mod multiplier;
mod odd_panels;
mod packed;
mod packing;
mod pieces;
mod plan;
mod product;
mod row_gains;
mod selection;
mod sizing;
mod source;
mod stack;
mod table;
mod tile_order;
mod workspace;

pub(crate) use budget::{
    Estimate, Noise, Position, Profile, Review, Rows, SecondPasses, StripErrors, add_square,
    survey_all, weighted_norm,
};
pub(crate) use call::{MOST_TOKENS, SCRATCH_BYTES};
pub(crate) use encode::{Encode, Staging, TOKENS_PER_ENCODING_TASK};
pub(crate) use encoding::Encoding;
pub(crate) use export::{Panel, PanelRows, RowWriter};
pub(crate) use multiplier::{Multiplier, StripProduct};
pub use packed::PackedMatrix;
pub(crate) use packed::{MatrixForm, Memory, Room, report_odd_panels};
pub(crate) use packing::{check_sources, pack_all};
pub(crate) use pieces::Pieces;
pub use plan::MatrixPlan;
pub(crate) use product::ProductOptions;
pub(crate) use selection::Tier;
pub use selection::{Forced, KernelChoice, Selection};
pub(crate) use sizing::{CallRoom, UNITS_PER_WORKER, strip_cost, worthwhile_strips};
pub(crate) use source::CheckedSource;
pub use source::{Backend, GroupedTables, QuantizeInto, Source};
pub use stack::MatrixStack;
pub use table::{Kernel, KernelTable, TableBuilder};
pub(crate) use tile_order::TileRoom;
pub(crate) use workspace::DEFAULT_SCRATCH_BUDGET;
pub use workspace::{ScratchSize, Workspace};
