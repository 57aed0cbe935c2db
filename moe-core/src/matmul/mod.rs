//! A matrix times some tokens: encodings, kernels, and the choice among them.
//!
//! A [`Backend`] turns a projection into a [`Source`]. A [`MatrixPlan`] sizes some of that, and gives
//! a [`Matrix`]: packed, or on the stored rows [in place](in_place).

mod budget;
mod call;
mod consistency;
mod decode;
mod encode;
mod encoding;
mod export;
mod in_place;
mod k_splits;
mod kernels;
mod matrix;
mod multiplier;
mod odd_panels;
mod packing;
mod plan;
mod row_scales;
mod selection;
mod sizing;
mod source;
mod table;
mod tile_order;
mod workspace;

pub use budget::FALLBACKS;
pub(crate) use budget::{
    Estimate, NTileErrors, Noise, Position, Review, RowStats, SecondPasses, WeightStats,
    add_square, measure_all, weighted_norm,
};
pub(crate) use call::MOST_TOKENS;
pub use decode::QuantizedScales;
pub(crate) use encode::{Staging, TOKENS_PER_ENCODING_TASK, encode};
pub(crate) use encoding::{Encoding, Residuals};
pub(crate) use export::{Panel, PanelRows, RowWriter};
pub(crate) use k_splits::KSplits;
pub use matrix::Matrix;
pub(crate) use matrix::{Arena, MatrixForm, Memory, report_odd_panels};
pub(crate) use multiplier::{Multiplier, NTileProduct};
pub use packing::dequantize;
pub(crate) use packing::{check_sources, pack_all};
pub use plan::MatrixPlan;
pub(crate) use row_scales::find_row_scales;
pub(crate) use selection::Tier;
pub use selection::{Forced, Guarantee, KernelChoice, Selection};
pub(crate) use sizing::{
    CallLimits, UNITS_PER_WORKER, kernel_scratch_bytes, n_tile_cost, worthwhile_n_tiles,
};
pub(crate) use source::CheckedSource;
pub use source::{Backend, GroupedTables, QuantizeInto, Source};
pub use table::{Kernel, KernelTable, TableBuilder};
pub(crate) use tile_order::TileBuffer;
pub(crate) use workspace::DEFAULT_SCRATCH_BUDGET;
pub use workspace::{ScratchSize, Workspace};
