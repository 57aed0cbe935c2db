//! A projection as its backend has understood it: where its codes, scales and zero points are.

use super::grid::Grid;
use super::layout::STEP;
use crate::kernel::table::Codec;
use crate::{Dtype, Error, Result, Tensor, bf16, f16};
use std::sync::Arc;

/// In an order, marks a column or row of padding.
pub(crate) const PADDING: u32 = u32::MAX;

/// Where a format's zero points come from.
#[derive(Clone, Debug)]
pub enum Zeros<'a> {
    /// A value for each row and group, plus a constant, modulo 256.
    Stored(Grid<'a>, u8),
    /// The same for all.
    Fixed(u8),
}

/// The result of a backend's check of one projection.
#[derive(Clone)]
pub struct Source<'a> {
    pub(crate) codec: &'static Codec,
    pub(crate) codes: Grid<'a>,
    /// Flips these bits in each word of codes.
    pub(super) flip: u32,
    pub(super) scales: Option<Grid<'a>>,
    /// Rows that share a scale.
    pub(super) block_rows: usize,
    pub(super) zeros: Option<Zeros<'a>>,
    /// Packed columns in a group: a multiple of 32.
    pub(crate) group: usize,
    /// The source column of each packed one, where groups have had to be gathered or padded.
    pub(crate) order: Option<Arc<[u32]>>,
}

impl<'a> Source<'a> {
    /// Codes without scales.
    pub fn new(codec: &'static Codec, codes: Grid<'a>) -> Self {
        assert_eq!(codec.bits, codes.bits);
        let group = codes.shape[1].next_multiple_of(STEP);
        Self {
            codec,
            codes,
            flip: 0,
            scales: None,
            block_rows: 1,
            zeros: None,
            group,
            order: None,
        }
    }

    /// Flips `bits` in each 32 bits of codes.
    pub fn flipped(self, bits: u32) -> Self {
        Self { flip: bits, ..self }
    }

    /// Adds zero points, in the same groups as the scales.
    pub fn with_zeros(self, zeros: Zeros<'a>) -> Self {
        Self {
            zeros: Some(zeros),
            ..self
        }
    }

    /// Adds a scale for each block of `[rows, columns]`. `index` gives each column's group, if they are scattered.
    pub fn scaled(
        mut self,
        scales: Grid<'a>,
        block: [usize; 2],
        index: Option<&Tensor>,
    ) -> Result<Self> {
        let ([rows, columns], dtype) = (self.codes.shape, scales.tensor.dtype());
        assert_eq!(
            scales.shape,
            [rows.div_ceil(block[0]), columns.div_ceil(block[1])]
        );
        if !dtype.is_float() && !matches!(dtype, Dtype::F8E8M0 | Dtype::U8) {
            return Err(scales
                .tensor
                .unexpected("scales in BF16, F16, F32, F8_E8M0 or U8"));
        }
        let (group, groups) = (block[1].min(columns), scales.shape[1]);
        let mut scattered = None;
        if let Some(index) = index {
            let values = index.expect_shape(&[columns])?.to_i64()?;
            if let Some(bad) = values
                .iter()
                .find(|&&value| !(0..groups as i64).contains(&value))
            {
                return Err(Error::mismatch(
                    index.name(),
                    format_args!("groups from 0 to {}", groups - 1),
                    bad,
                ));
            }
            scattered = values
                .iter()
                .enumerate()
                .any(|(k, &value)| value as usize != k / group)
                .then_some(values);
        }
        self.group = group.next_multiple_of(STEP);
        if scattered.is_some() || (groups > 1 && self.group != group) {
            let mut members = vec![Vec::new(); groups];
            (0..columns).for_each(|k| {
                members[scattered.as_ref().map_or(k / group, |of| of[k] as usize)].push(k as u32)
            });
            self.group = members
                .iter()
                .map(Vec::len)
                .fold(1, usize::max)
                .next_multiple_of(STEP);
            if self.group * (groups - 1) > 4 * columns {
                let name = index.unwrap_or(&scales.tensor).name();
                return Err(Error::mismatch(
                    name,
                    "even groups of at least 8 columns",
                    format_args!("{groups} in {columns}"),
                ));
            }
            members
                .iter_mut()
                .for_each(|columns| columns.resize(self.group, PADDING));
            self.order = Some(members.concat().into());
        }
        Ok(Self {
            scales: Some(scales),
            block_rows: block[0],
            ..self
        })
    }

    /// The type of the scales. Bytes stand for powers of two.
    pub(super) fn scale_dtype(&self) -> Option<Dtype> {
        self.scales
            .as_ref()
            .map(|scales| scales.tensor.dtype())
            .map(|dtype| {
                if dtype == Dtype::U8 {
                    Dtype::F8E8M0
                } else {
                    dtype
                }
            })
    }

    /// Refuses a scale that is NaN or infinite as an f32.
    pub(crate) fn check_scales(&self) -> Result<()> {
        let (Some(Grid { tensor, .. }), Some(dtype)) = (&self.scales, self.scale_dtype()) else {
            return Ok(());
        };
        let (magnitude, largest) = match dtype {
            Dtype::F8E8M0 => (0xff, 0xfe),
            Dtype::BF16 => (0x7fff, bf16::MAX.to_bits().into()),
            Dtype::F16 => (0x7fff, f16::MAX.to_bits().into()),
            Dtype::F32 => (0x7fff_ffff, f32::MAX.to_bits().into()),
            _ => (u64::MAX >> 1, f64::from(f32::MAX).to_bits()),
        };
        // Reading in the order of the bytes is several times faster.
        let stored = if tensor.stride(0) < tensor.stride(1) {
            tensor.clone().transposed()
        } else {
            tensor.clone()
        };
        let mut peak = 0;
        stored.each(|bits| peak = peak.max(bits & magnitude))?;
        match peak <= largest {
            true => Ok(()),
            false => Err(Error::mismatch(
                tensor.name(),
                "finite scales",
                format_args!("{} ({peak:#x})", dtype.value(peak) as f32),
            )),
        }
    }

    /// Packed columns, without the padding of the last step.
    pub(crate) fn columns(&self) -> usize {
        self.order
            .as_ref()
            .map_or(self.codes.shape[1], |order| order.len())
    }

    /// Columns can be cut between parts at multiples of this.
    pub(crate) fn cut_unit(&self) -> usize {
        if self.group >= self.columns() {
            STEP
        } else {
            self.group
        }
    }

    pub(crate) fn grids(&self) -> impl Iterator<Item = &Grid<'a>> {
        let zeros = if let Some(Zeros::Stored(grid, _)) = &self.zeros {
            Some(grid)
        } else {
            None
        };
        [Some(&self.codes), self.scales.as_ref(), zeros]
            .into_iter()
            .flatten()
    }
}
