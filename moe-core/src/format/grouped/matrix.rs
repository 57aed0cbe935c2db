//! A projection as the backend of a grouped format has understood it.

use super::storage::{GroupedStorage, ZeroPoints};
use crate::base::{Dtype, Error, Result};
use crate::format::{ColumnOrder, K_TILE, StoredMatrix};
use crate::tensor::{CodeView, Role, Tensor};

/// Where a format's zero points come from.
#[derive(Clone, Debug)]
pub enum Zeros<'a> {
    /// A value for each row and group, plus a constant, modulo 256.
    Stored(CodeView<'a>, u8),
    /// Values along the rows, with 1 added to each in one sum over its whole element. So the largest
    /// becomes 0, and carries into the next row.
    Carrying(CodeView<'a>),
    /// One zero point for all groups.
    Fixed(u8),
}

/// Where a matrix's codes, scales and zero points are.
pub struct GroupedMatrix<'a> {
    storage: GroupedStorage,
    codes: CodeView<'a>,
    scales: Option<CodeView<'a>>,
    zeros: Option<CodeView<'a>>,
    has_read_groups: bool,
}

impl<'a> GroupedMatrix<'a> {
    /// Codes without scales.
    pub fn new(codes: CodeView<'a>) -> Self {
        let [rows, columns] = codes.shape();
        let storage = GroupedStorage {
            bits: codes.bits(),
            rows,
            columns,
            flip: 0,
            scale_dtype: None,
            rows_per_scale: 1,
            zero_points: ZeroPoints::None,
            group: columns.next_multiple_of(K_TILE),
            order: None,
            revision: None,
        };
        Self {
            storage,
            codes,
            scales: None,
            zeros: None,
            has_read_groups: false,
        }
    }

    /// Flips `bits` in each 32 bits of codes.
    pub fn flipped(mut self, bits: u32) -> Self {
        self.storage.flip = bits;
        self
    }

    /// Adds zero points, in the same groups as the scales.
    pub fn with_zeros(mut self, zeros: Zeros<'a>) -> Self {
        match zeros {
            Zeros::Stored(view, added) => {
                self.storage.zero_points = ZeroPoints::Stored { added };
                self.zeros = Some(view);
            }
            Zeros::Carrying(view) => {
                let element_bytes = view.tensor().dtype().size();
                self.storage.zero_points = ZeroPoints::Carrying { element_bytes };
                self.zeros = Some(view);
            }
            Zeros::Fixed(zero) => self.storage.zero_points = ZeroPoints::Fixed(zero),
        }
        self
    }

    /// Names a rule by which these tensors are read, where a release has read them by another. It
    /// keeps that release's cache files from being used.
    pub fn revised(mut self, rule: &'static str) -> Self {
        self.storage.revision = Some(rule);
        self
    }

    /// Adds a scale for each `block` of `[rows, columns]`. `index` gives each column's group, if
    /// they may be scattered. Scales in E4M3 need a format with its own [`Scales`](super::Scales).
    pub fn scaled(
        mut self,
        scales: CodeView<'a>,
        block: [usize; 2],
        index: Option<&Tensor>,
    ) -> Result<Self> {
        let [rows, columns] = self.codes.shape();
        let group = block[1].min(columns);
        let groups = columns.div_ceil(group);
        assert_eq!(scales.shape(), [rows.div_ceil(block[0]), groups]);
        self.storage.rows_per_scale = block[0];
        self.storage.scale_dtype = Some(scale_dtype(scales.tensor())?);

        let scattered = index
            .map(|index| scattered_groups(index, columns, group))
            .transpose()?
            .flatten();
        self.storage.group = packed_group(group, groups);
        let needs_padding = groups > 1 && self.storage.group != group;
        if scattered.is_some() || needs_padding {
            let mut members = vec![Vec::new(); groups];
            for column in 0..columns {
                let owner = scattered
                    .as_ref()
                    .map_or(column / group, |owners| owners[column]);
                members[owner].push(column);
            }
            self.gather(&members, index.unwrap_or(scales.tensor()))?;
        }
        self.scales = Some(scales);
        self.has_read_groups = index.is_some();
        Ok(self)
    }

    /// Adds a scale for each row and `group` of columns, for a format that has kernels for that
    /// size alone. So a shorter row is padded to it.
    pub fn scaled_in_groups_of(self, group: usize, scales: CodeView<'a>) -> Result<Self> {
        let mut matrix = self.scaled(scales, [1, group], None)?;
        matrix.storage.group = group;
        Ok(matrix)
    }

    /// Orders the columns group by group, each padded to the size of the largest.
    fn gather(&mut self, members: &[Vec<usize>], blamed: &Tensor) -> Result<()> {
        let columns = self.storage.columns;
        let groups = members.len();
        let largest = members.iter().map(Vec::len).fold(1, usize::max);
        let group = packed_group(largest, groups);
        // Very uneven groups would be mostly padding.
        if largest * (groups - 1) > 4 * columns {
            let found = format!("one of {largest} columns among {groups} in {columns}");
            return Err(Error::mismatch(blamed.name(), "even groups", found));
        }
        let packed = (0..groups * group).map(|at| members[at / group].get(at % group).copied());
        self.storage.group = group;
        self.storage.order = Some(ColumnOrder::new(packed));
        Ok(())
    }

    /// Packed columns in a group: 8, 16 or a multiple of 32.
    pub(crate) fn group(&self) -> usize {
        self.storage.group
    }
}

impl<'a> From<GroupedMatrix<'a>> for StoredMatrix<'a> {
    fn from(matrix: GroupedMatrix<'a>) -> Self {
        let mut stored = Self::new(matrix.storage, matrix.codes);
        stored.has_read_groups = matrix.has_read_groups;
        for (role, view) in [(Role::Scales, matrix.scales), (Role::Zeros, matrix.zeros)] {
            if let Some(view) = view {
                stored = stored.with(role, view);
            }
        }
        stored
    }
}

/// The least size that kernels have for one of `groups` groups of `columns`.
fn packed_group(columns: usize, groups: usize) -> usize {
    match columns {
        // A lone group is padded with its row anyway.
        ..=8 if groups > 1 => 8,
        ..=16 if groups > 1 => 16,
        _ => columns.next_multiple_of(K_TILE),
    }
}

/// Bytes stand for powers of two.
fn scale_dtype(scales: &Tensor) -> Result<Dtype> {
    match scales.dtype() {
        Dtype::U8 | Dtype::F8E8M0 => Ok(Dtype::F8E8M0),
        dtype if dtype.is_float() || dtype == Dtype::F8E4M3 => Ok(dtype),
        _ => Err(scales.unexpected("scales in BF16, F16, F32, F8_E8M0 or U8")),
    }
}

/// The group of each column, unless the groups are simply runs of `group` columns.
fn scattered_groups(index: &Tensor, columns: usize, group: usize) -> Result<Option<Vec<usize>>> {
    let last = columns.div_ceil(group) as i64 - 1;
    let owners = index.expect_shape(&[columns])?.to_i64()?;
    if let Some(bad) = owners.iter().find(|owner| !(0..=last).contains(owner)) {
        let expected = format!("groups from 0 to {last}");
        return Err(Error::mismatch(index.name(), expected, bad));
    }
    let owners: Vec<_> = owners.into_iter().map(|owner| owner as usize).collect();
    let is_in_order = (0..columns).all(|column| owners[column] == column / group);
    Ok((!is_in_order).then_some(owners))
}
