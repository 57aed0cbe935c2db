//! What a backend implements: a block's bytes, how to pack it, and how to decode it.
//!
//! A format is a [`Format`], which decodes packed blocks, and a [`Storage`], which makes them from
//! a checkpoint's tensors. Two kinds of storage are ready made: [`BlockFormat`] for checkpoints
//! that hold whole blocks, and [`GroupedMatrix`] for those that hold codes and scales in tensors of
//! their own.

mod blocks;
mod cursor;
mod decoded;
mod decoder;
mod grouped;
mod layout;
mod lines;
mod part;
pub mod signed_bytes;
mod storage;
mod transposed;
mod view;

pub use blocks::BlockFormat;
pub(crate) use cursor::Cursor;
pub(crate) use decoded::{Centred, DECODED_K_TILES, Decoded, decoded_layout, scale_and_minimum};
#[cfg(x86_kernels)]
pub(crate) use decoder::kept_values;
pub use decoder::{Block, ByteFormat, Format, Group, KTile, WHOLE_BLOCK};
pub(crate) use decoder::{group_columns, has_long_decoder, starts_group, unshifted, weights};
pub use grouped::{
    AnyScales, Code, E2m1, FloatCode, Grouped, GroupedMatrix, IntegerCode, PowersOfTwo, Quantizer,
    Scales, Zeros, bare_nibbles, nibbles,
};
pub(crate) use grouped::{Grouping, Loss};
pub(crate) use layout::ROW_SCALE_BYTES;
pub use layout::{K_TILE, Layout, N_TILE};
pub(crate) use lines::{Lines, Narrowed};
pub use part::{ColumnOrder, IndexMap, MatrixPart};
pub use storage::{Storage, StoredMatrix};
pub use transposed::{InPlaceFormat, Transposed};
pub use view::View;
