//! The storage of formats whose checkpoints hold each row as a run of whole blocks, as GGUF does.

use super::{Block, Format, Layout, MatrixPart, Storage, StoredMatrix, View};
use crate::base::{Dtype, Result};
use crate::simd::{Isa, LANES};
use crate::tensor::CodeView;
use std::marker::PhantomData;
use std::ops::Range;

/// Stored blocks that hold everything: codes, scales and minimums.
///
/// A packed block is the stored blocks of 16 rows, rearranged as the decoder likes. A stored block
/// of zero bytes must decode to zeros.
pub trait BlockFormat: 'static {
    /// The format that they are packed into. It must have a [`Block::Fixed`].
    type Packed: Format;
    /// What its decoder gets from [`KTile::variant`](super::KTile::variant).
    const VARIANT: u8 = 0;
    /// Bytes of one row's block in the checkpoint.
    const STORED_BYTES: usize;

    /// Puts a stored block into the places of `lane` in a packed block, which starts as zeros.
    fn pack(stored: &[u8], lane: usize, header: &mut [u8], k_tiles: &mut [u8]);
}

impl<'a> View<'_, 'a> {
    /// Reads the weight as U8 `[outputs, bytes]`, with whole blocks of `F` in each row.
    pub fn blocks<F: BlockFormat>(&self) -> Result<StoredMatrix<'a>> {
        let [rows, columns] = self.shape;
        let block_columns = Blocks::<F>::COLUMNS;
        if !columns.is_multiple_of(block_columns) {
            let expected = format!("whole blocks of {block_columns}");
            return Err(self.refuse("inputs", expected, columns));
        }
        if self.weight.dtype() != Dtype::U8 {
            return Err(self.weight.unexpected("blocks in U8"));
        }
        self.require_weight_alone("blocks")?;
        let row_bytes = columns / block_columns * F::STORED_BYTES;
        if self.transposed {
            return Err(self.refuse("orientation", "blocks along each output", "inputs first"));
        }
        if self.weight.shaped(&[rows, row_bytes]).is_none() {
            let expected = format!("{rows} outputs of {columns} inputs, in {row_bytes} bytes each");
            return Err(self.weight.unexpected(expected));
        }
        let bytes = CodeView::plain(self.weight, [rows, row_bytes], false)?;
        Ok(StoredMatrix::new(Blocks::<F>(PhantomData), bytes))
    }
}

struct Blocks<F>(PhantomData<fn() -> F>);

impl<F: BlockFormat> Blocks<F> {
    const SHAPE: (usize, usize) = match F::Packed::BLOCK {
        Block::Fixed {
            columns,
            header_bytes,
        } => (columns, header_bytes),
        Block::PerMatrix { .. } => panic!("stored blocks have a fixed size"),
    };
    const COLUMNS: usize = Self::SHAPE.0;
    const HEADER_BYTES: usize = Self::SHAPE.1;

    /// The bytes of a stored row that hold the part's columns.
    fn row_bytes(part: &MatrixPart) -> Range<usize> {
        let columns = part.columns.range();
        let byte = |column: usize| column / Self::COLUMNS * F::STORED_BYTES;
        byte(columns.start)..byte(columns.end)
    }
}

impl<F: BlockFormat> Storage for Blocks<F> {
    fn layout(&self, part: &MatrixPart) -> Layout {
        let columns = part.columns.range().len();
        Layout::new(
            columns,
            Self::COLUMNS,
            Self::HEADER_BYTES,
            F::Packed::K_TILE_BYTES,
        )
        .with_variant(F::VARIANT)
    }

    fn column_unit(&self) -> usize {
        Self::COLUMNS
    }

    fn pack(
        &self,
        _: Isa,
        views: &[CodeView],
        part: &MatrixPart,
        first_row: usize,
        panels: &mut [u8],
    ) -> Result<()> {
        let layout = self.layout(part);
        let rows = first_row..first_row + panels.len() / layout.panel_bytes * LANES;
        let window = views[0].window(part.rows.map(rows), Self::row_bytes(part).map(Some))?;
        panels.fill(0);
        let zeros = vec![0; Self::row_bytes(part).len()];
        for (index, panel) in panels.chunks_exact_mut(layout.panel_bytes).enumerate() {
            let rows: [_; LANES] =
                std::array::from_fn(|lane| window.row_of_bytes(index * LANES + lane));
            for block in 0..layout.blocks() {
                let (header, k_tiles) =
                    panel[layout.block_at(block)].split_at_mut(Self::HEADER_BYTES);
                for (lane, row) in rows.iter().enumerate() {
                    let row = row.as_deref().unwrap_or(&zeros);
                    let stored = &row[block * F::STORED_BYTES..][..F::STORED_BYTES];
                    F::pack(stored, lane, header, k_tiles);
                }
            }
        }
        Ok(())
    }
}
