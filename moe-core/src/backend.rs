//! All that the author of a backend needs. It is not for users, and changes with the workspace.
//!
//! A backend implements [`Backend::read`](crate::Backend): it checks the [`View`] of one
//! projection, and returns a [`Source`], which pairs the stored tensors with the [`KernelTable`] of
//! their format.
//!
//! | The checkpoint holds | Implement | Table | Source |
//! |---|---|---|---|
//! | Whole blocks in each row | [`Format`], [`BlockFormat`] | `KernelTable::of::<F>` | [`View::blocks`] |
//! | Codes, and scales apart | [`Code`] or [`IntegerCode`] | `KernelTable::of::<Grouped<C>>` | [`GroupedMatrix`] |
//! | Anything else | [`Format`], [`Storage`] | `KernelTable::of::<F>` | [`StoredMatrix`] |
//!
//! [`Format::value`] alone runs on every instruction set. [`Format::group`] and [`ByteFormat`] make
//! a format faster, and [`TableBuilder`] adds the kernels that use them. A new `quant_method` or tensor
//! suffix is a row in `moe-checkpoint`.
//!
//! A format with whole blocks can also run in place, on the stored rows: implement [`InPlaceFormat`], and
//! give [`Source::in_place`] the table of [`KernelTable::in_place`].
//!
//! A grouped format whose scales have one type can read them with its own [`Scales`]. A factor of
//! the whole matrix is no part of a block: [`Source::times`] states it, and core applies it to the
//! products.
//!
//! This format has blocks of 32 weights, each a byte that counts sixteenths:
//!
//! ```
//! use moe_core::backend::{Block, BlockFormat, Format, Group, KernelTable, LINE, Simd, Source, KTile, View};
//! use moe_core::{Backend, LinearConfig, Result, Tensor, Workspace};
//! use std::sync::LazyLock;
//!
//! struct Sixteenths;
//!
//! impl Format for Sixteenths {
//!     const BLOCK: Block = Block::Fixed { columns: 32, header_bytes: 0 };
//!     const K_TILE_BYTES: usize = 8 * LINE; // a line has four columns of each of 16 rows
//!
//!     #[inline(always)]
//!     fn value<S: Simd>(s: S, k_tile: KTile, _: &Group<S>, column: usize) -> S::V {
//!         let shifted = s.shr(k_tile.line(s, column / 4), 8 * (column % 4) as u32);
//!         let code = s.and(shifted, s.splat_bits(0xff));
//!         s.mul(s.float_from_i32(code), s.splat(1.0 / 16.0))
//!     }
//! }
//!
//! fn place(lane: usize, column: usize) -> usize {
//!     column / 4 * LINE + lane * 4 + column % 4
//! }
//!
//! impl BlockFormat for Sixteenths {
//!     type Packed = Self;
//!     const STORED_BYTES: usize = 32;
//!
//!     fn pack(stored: &[u8], lane: usize, _: &mut [u8], k_tiles: &mut [u8]) {
//!         (0..32).for_each(|column| k_tiles[place(lane, column)] = stored[column]);
//!     }
//! }
//!
//! static TABLE: LazyLock<KernelTable> = LazyLock::new(|| KernelTable::of::<Sixteenths>("sixteenths").build());
//!
//! impl Backend for Sixteenths {
//!     fn read<'a>(&self, view: &View<'_, 'a>) -> Result<Source<'a>> {
//!         Ok(Source::new(&TABLE, view.blocks::<Self>()?))
//!     }
//! }
//!
//! let weight = Tensor::new(&[8u8; 32], &[1, 32])?;
//! let linear = LinearConfig::new(32, 1).check(&Sixteenths, weight)?.load()?;
//! let mut output = [0f32];
//! linear.forward(&mut Workspace::new(), &[1f32; 32], &mut output)?;
//! assert_eq!(output, [16.0]);
//! # Ok::<(), moe_core::Error>(())
//! ```

pub use crate::format::{
    AnyScales, Block, BlockFormat, ByteFormat, Code, ColumnOrder, E2m1, FloatCode, Format, Group,
    Grouped, GroupedMatrix, InPlaceFormat, IndexMap, IntegerCode, K_TILE, KTile, Layout,
    MatrixPart, N_TILE, PowersOfTwo, Quantizer, Scales, Storage, StoredMatrix, Transposed, View,
    WHOLE_BLOCK, Zeros, bare_nibbles, nibbles, signed_bytes,
};
pub use crate::matmul::{
    GroupedTables, Kernel, KernelChoice, KernelTable, MatrixPlan, QuantizeInto, Selection, Source,
    TableBuilder,
};
pub use crate::simd::{
    LANES, LINE, Method, Simd, Target, Vectors, ZERO_BYTE, dispatch, math, widen,
};
pub use crate::tensor::{Along, CodeView, QuantConfig, Role, Window};
