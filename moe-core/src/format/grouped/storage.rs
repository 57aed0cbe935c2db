//! The storage of the grouped formats: where each code, scale and zero point lies.

use super::{Grouping, ScaleKind, pack};
use crate::base::{Dtype, Error, Result};
use crate::format::{ColumnOrder, K_TILE, Layout, MatrixPart, Storage};
use crate::simd::{Isa, LANES, LINE};
use crate::tensor::CodeView;
use half::{bf16, f16};
use std::ops::Range;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ZeroPoints {
    None,
    /// A packed one is the stored one plus `added`.
    Stored {
        added: u8,
    },
    /// See [`Zeros::Carrying`](super::Zeros::Carrying).
    Carrying {
        element_bytes: usize,
    },
    Fixed(u8),
}

/// The storage of a grouped matrix. Its views are the codes, then any scales, then any zero points.
pub(super) struct GroupedStorage {
    pub bits: usize,
    /// The rows of the whole matrix, as stored.
    pub rows: usize,
    pub columns: usize,
    /// The bits to flip in each word of codes.
    pub flip: u32,
    pub scale_dtype: Option<Dtype>,
    pub rows_per_scale: usize,
    pub zero_points: ZeroPoints,
    /// Packed columns in a group: 8, 16 or a multiple of 32.
    pub group: usize,
    pub order: Option<ColumnOrder>,
    /// See [`GroupedMatrix::revised`](super::GroupedMatrix::revised).
    pub revision: Option<&'static str>,
}

/// The places in a panel of one group's header.
pub(super) struct GroupHeader {
    pub scales: Range<usize>,
    pub zero_points: Range<usize>,
}

impl GroupedStorage {
    fn packed_columns(&self) -> usize {
        self.order.as_ref().map_or(self.columns, ColumnOrder::len)
    }

    fn groups_per_block(&self) -> usize {
        K_TILE.div_ceil(self.group)
    }

    /// Scales keep their type, unless all rows of each panel have the same.
    pub fn scale_kind(&self, part: &MatrixPart) -> ScaleKind {
        let rows = &part.rows;
        let is_one_scale = self.rows_per_scale >= self.rows;
        let is_aligned =
            self.rows_per_scale.is_multiple_of(LANES) && rows.first.is_multiple_of(LANES);
        let is_in_order = rows.stride == 1 && rows.order.is_none();
        let is_per_panel = is_one_scale || (is_aligned && is_in_order);
        match self.scale_dtype {
            None => ScaleKind::None,
            Some(_) if is_per_panel && self.rows_per_scale > 1 => ScaleKind::PerPanel,
            Some(Dtype::BF16) => ScaleKind::Bf16,
            Some(Dtype::F16) => ScaleKind::F16,
            Some(Dtype::F8E8M0) => ScaleKind::E8m0,
            Some(Dtype::F8E4M3) => ScaleKind::E4m3,
            Some(_) => ScaleKind::F32,
        }
    }

    /// Whether the codes in rows of padding are cleared after flipping. Such a row has a scale of
    /// zero otherwise, but here it shares its panel's.
    pub fn clears_padding(&self, part: &MatrixPart) -> bool {
        self.flip != 0 && self.scale_kind(part) == ScaleKind::PerPanel
    }

    /// The stored group of each group in the part's panels. `None` is padding.
    pub fn groups(&self, part: &MatrixPart) -> impl Iterator<Item = Option<usize>> + Clone + use<> {
        let first = part.columns.range.start / self.group;
        let count = self.layout(part).blocks() * self.groups_per_block();
        let stored = self.packed_columns().div_ceil(self.group);
        (first..first + count).map(move |group| (group < stored).then_some(group))
    }

    /// The row of scales for each of these rows of the part.
    pub fn scale_rows(
        &self,
        part: &MatrixPart,
        rows: Range<usize>,
    ) -> impl Iterator<Item = Option<usize>> {
        part.rows
            .map(rows)
            .map(|row| Some(row? / self.rows_per_scale))
    }

    /// The header of each group in the part's panels.
    pub fn headers(&self, part: &MatrixPart) -> Vec<GroupHeader> {
        let layout = self.layout(part);
        let per_block = self.groups_per_block();
        let group_bytes = layout.header_bytes / per_block;
        let scale_bytes = self.scale_kind(part).bytes();
        let header = |group: usize| {
            let start = layout.block_at(group / per_block).start + group % per_block * group_bytes;
            GroupHeader {
                scales: start..start + scale_bytes,
                zero_points: start + scale_bytes..start + group_bytes,
            }
        };
        (0..layout.blocks() * per_block).map(header).collect()
    }
}

impl Storage for GroupedStorage {
    fn layout(&self, part: &MatrixPart) -> Layout {
        let scale_kind = self.scale_kind(part);
        let zero_point_bytes = if self.zero_points == ZeroPoints::None {
            0
        } else {
            LANES
        };
        let header_bytes = self.groups_per_block() * (scale_kind.bytes() + zero_point_bytes);
        let columns = part.columns.range.len();
        Layout::new(columns, self.group, header_bytes, self.bits * LINE)
            .with_variant(scale_kind as u8)
    }

    fn column_unit(&self) -> usize {
        // A lone group can be cut anywhere, since each part repeats its scale.
        if self.group >= self.packed_columns() {
            K_TILE
        } else {
            self.group.max(K_TILE)
        }
    }

    fn column_order(&self) -> Option<ColumnOrder> {
        self.order.clone()
    }

    /// Refuses a scale that is NaN or infinite as an f32, or a negative one in E4M3.
    fn check(&self, views: &[CodeView]) -> Result<()> {
        let Some(dtype) = self.scale_dtype else {
            return Ok(());
        };
        // Without their sign, the bits of floats are in the order of their values, with NaN last.
        let (magnitude, largest) = match dtype {
            Dtype::F8E8M0 => (0xff, 0xfe),
            // FP8 scales may have no sign.
            Dtype::F8E4M3 => (0xff, 0x7e),
            Dtype::BF16 => (0x7fff, bf16::MAX.to_bits().into()),
            Dtype::F16 => (0x7fff, f16::MAX.to_bits().into()),
            Dtype::F32 => (0x7fff_ffff, f32::MAX.to_bits().into()),
            _ => (u64::MAX >> 1, f64::from(f32::MAX).to_bits()),
        };
        let scales = &views[1];
        let mut tensor = scales.tensor().clone();
        if scales.is_column_major() {
            // Reading in the order of the bytes is several times faster.
            tensor = tensor.transposed();
        }
        let mut peak = 0;
        tensor.each(|bits| peak = peak.max(bits & magnitude))?;
        if peak > largest && dtype == Dtype::F8E4M3 {
            let expected = "finite scales without a sign";
            return Err(Error::mismatch(
                tensor.name(),
                expected,
                format_args!("{peak:#x}"),
            ));
        } else if peak > largest {
            let found = format!("{} ({peak:#x})", dtype.value(peak) as f32);
            return Err(Error::mismatch(tensor.name(), "finite scales", found));
        }
        Ok(())
    }

    fn pack(
        &self,
        isa: Isa,
        views: &[CodeView],
        part: &MatrixPart,
        first_row: usize,
        panels: &mut [u8],
    ) -> Result<()> {
        let count = panels.len() / self.layout(part).panel_bytes * LANES;
        let rows = first_row..first_row + count;
        pack::codes(self, isa, &views[0], part, rows.clone(), panels)?;
        if let Some(scales) = views.get(1) {
            pack::scales(self, scales, part, rows.clone(), panels)?;
        }
        pack::zero_points(self, views.get(2), part, rows, panels)
    }

    fn grouping(&self, part: &MatrixPart) -> Option<Grouping> {
        let is_plain = self.zero_points == ZeroPoints::None && self.order.is_none();
        // Gate or up may start in the middle of a block of a tensor that holds both.
        let rows = &part.rows;
        let has_own_blocks = self.rows_per_scale == 1
            || self.rows_per_scale >= self.rows
            || (rows.stride == 1 && rows.first.is_multiple_of(self.rows_per_scale));
        (is_plain && has_own_blocks).then_some(Grouping {
            bits: self.bits,
            block: [self.rows_per_scale, self.group],
            scale_dtype: self.scale_dtype,
            scale_kind: self.scale_kind(part),
        })
    }

    fn settings(&self) -> Vec<usize> {
        let zero_point = match self.zero_points {
            ZeroPoints::None => 0,
            // No constant is this large.
            ZeroPoints::Carrying { .. } => u8::MAX,
            ZeroPoints::Stored { added: constant } | ZeroPoints::Fixed(constant) => constant,
        };
        vec![
            self.flip as usize,
            self.rows_per_scale,
            self.group,
            zero_point.into(),
        ]
    }

    fn revision(&self, part: &MatrixPart) -> Option<String> {
        let padded_rows = part.rows.range.len().next_multiple_of(LANES);
        let has_padding = || part.rows.map(0..padded_rows).any(|row| row.is_none());
        if let Some(rule) = self.revision {
            Some(rule.into())
        } else if self.group < K_TILE {
            Some("small groups without padding".into())
        } else if self.clears_padding(part) && has_padding() {
            Some("rows of padding cleared".into())
        } else {
            None
        }
    }
}

/// The place in a panel of each K tile's codes, in order.
pub(super) fn k_tiles_at(layout: Layout) -> impl Iterator<Item = usize> {
    (0..layout.blocks()).flat_map(move |block| {
        let bytes = layout.block_at(block);
        (bytes.start + layout.header_bytes..bytes.end).step_by(layout.k_tile_bytes)
    })
}
