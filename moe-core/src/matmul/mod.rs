//! A matrix times some tokens: encodings, kernels, and the choice among them.
//!
//! A [`Backend`] turns a projection into a [`Source`]. A [`MatrixPlan`] sizes some of that, and gives
//! a [`Matrix`]: packed, or on the stored rows [in place](in_place).

mod agreement;
mod budget;
mod call;
mod decode;
mod encode;
mod encoding;
mod export;
mod in_place;
mod kernels;
mod matrix;
mod multiplier;
mod odd_panels;
mod packing;
mod pieces;
mod plan;
mod row_gains;
mod selection;
mod sizing;
mod source;
mod table;
mod tile_order;
mod workspace;

pub use budget::FALLBACKS;
pub(crate) use budget::{
    Estimate, Noise, Position, Profile, Review, Rows, SecondPasses, StripErrors, add_square,
    survey_all, weighted_norm,
};
pub(crate) use call::MOST_TOKENS;
pub use decode::QuantizedScales;
pub(crate) use encode::{Encode, Staging, TOKENS_PER_ENCODING_TASK};
pub(crate) use encoding::{Encoding, Residuals};
pub(crate) use export::{Panel, PanelRows, RowWriter};
pub use matrix::Matrix;
pub(crate) use matrix::{MatrixForm, Memory, Room, report_odd_panels};
pub(crate) use multiplier::{Multiplier, StripProduct};
pub use packing::dequantize;
pub(crate) use packing::{check_sources, pack_all};
pub(crate) use pieces::Pieces;
pub use plan::MatrixPlan;
pub(crate) use row_gains::find_gains;
pub(crate) use selection::Tier;
pub use selection::{Forced, Guarantee, KernelChoice, Selection};
pub(crate) use sizing::{
    CallRoom, UNITS_PER_WORKER, kernel_scratch_bytes, strip_cost, worthwhile_strips,
};
pub(crate) use source::CheckedSource;
pub use source::{Backend, GroupedTables, QuantizeInto, Source};
pub use table::{Kernel, KernelTable, TableBuilder};
pub(crate) use tile_order::TileRoom;
pub(crate) use workspace::DEFAULT_SCRATCH_BUDGET;
pub use workspace::{ScratchSize, Workspace};
