//! The hook of a backend, which pairs a projection's storage with the kernels for its format.

use super::{KernelTable, consistency};
use crate::base::{Error, Result};
use crate::format::{ColumnOrder, GroupedMatrix, IndexMap, Quantizer, StoredMatrix, View};
use crate::tensor::{Projection, Role, Tensor};

/// A quantization scheme. Each backend crate has one, and the module [`backend`](crate::backend) shows how to
/// write another.
pub trait Backend: Sync {
    /// Checks one projection's settings and tensors, and says how to pack and multiply it.
    fn read<'a>(&self, view: &View<'_, 'a>) -> Result<Source<'a>>;

    /// The format that weights are turned into as they load.
    fn quantize_into(&self) -> Option<QuantizeInto> {
        None
    }
}

/// An integer format that float weights can be turned into.
#[derive(Clone, Copy)]
pub struct QuantizeInto {
    /// The kernels of a grouped format without zero points.
    pub table: &'static KernelTable,
    /// The quantizer that makes the codes.
    pub quantizer: Quantizer,
}

/// What a backend makes of one projection.
pub struct Source<'a> {
    table: &'static KernelTable,
    in_place: Option<&'static KernelTable>,
    stored: StoredMatrix<'a>,
    factors: Option<(Role, Vec<f32>)>,
}

impl<'a> Source<'a> {
    /// `table` must be of the format that `stored` packs into.
    pub fn new(table: &'static KernelTable, stored: impl Into<StoredMatrix<'a>>) -> Self {
        Self {
            table,
            in_place: None,
            stored: stored.into(),
            factors: None,
        }
    }

    /// Gives the kernels that can multiply the stored rows where they lie. The table must come from
    /// [`KernelTable::in_place`] or [`KernelTable::of_floats_in_place`].
    pub fn in_place(self, table: &'static KernelTable) -> Self {
        Self {
            in_place: Some(table),
            ..self
        }
    }

    /// Multiplies all weights by a finite factor, which comes from the tensor with this `role`. With [`View::halves`]
    /// there may be two: gate's and up's.
    ///
    /// A factor goes into the products, so it rounds no weight and takes no space in a block.
    pub fn times(self, role: Role, factors: Vec<f32>) -> Self {
        Self {
            factors: Some((role, factors)),
            ..self
        }
    }

    /// The kernels that will multiply it.
    pub fn table(&self) -> &'static KernelTable {
        self.table
    }
}

/// The tables of one kind of code, for each size of group.
pub struct GroupedTables {
    /// The kernels for groups of 32 columns or more.
    pub whole_k_tiles: KernelTable,
    /// The kernels for groups of 16 columns.
    pub by_16: KernelTable,
    /// The kernels for groups of 8 columns.
    pub by_8: KernelTable,
}

impl GroupedTables {
    /// `matrix` with the table for its groups.
    pub fn source<'a>(&'static self, matrix: GroupedMatrix<'a>) -> Source<'a> {
        let table = match matrix.group() {
            8 => &self.by_8,
            16 => &self.by_16,
            _ => &self.whole_k_tiles,
        };
        Source::new(table, matrix)
    }

    /// All three, the usual one first.
    pub fn all(&self) -> Vec<&KernelTable> {
        vec![&self.whole_k_tiles, &self.by_16, &self.by_8]
    }
}

/// A projection that its backend has accepted.
pub(crate) struct CheckedSource<'a> {
    pub(super) table: &'static KernelTable,
    /// See [`Source::in_place`].
    pub(super) in_place: Option<&'static KernelTable>,
    pub stored: StoredMatrix<'a>,
    /// Outputs and inputs.
    pub(super) shape: [usize; 2],
    pub(super) bias: Option<Vec<f32>>,
    /// One for each of some equal runs of outputs. See [`Source::times`].
    factors: Vec<f32>,
}

impl<'a> CheckedSource<'a> {
    /// Has `backend` read a matrix of `shape`. See [`View::halves`].
    pub fn new(
        backend: &dyn Backend,
        projection: &Projection<'a>,
        shape: [usize; 2],
        halves: bool,
    ) -> Result<Self> {
        if let Some(declared) = &projection.declared_shape {
            let found = declared.expect_shape(&[2])?.to_i64()?;
            if found != shape.map(|len| len as i64) {
                return Err(Error::mismatch(
                    declared.name(),
                    format_args!("{shape:?}"),
                    format_args!("{found:?}"),
                ));
            }
        }
        let Source {
            table,
            in_place,
            stored,
            factors,
        } = read(backend, projection, shape, halves)?;
        let bias = projection
            .bias
            .as_ref()
            .map(|bias| bias.expect_shape(&shape[..1])?.to_finite());
        Ok(Self {
            table,
            in_place,
            stored,
            shape,
            bias: bias.transpose()?,
            factors: factors.map_or(vec![1.0], |(_, factors)| factors),
        })
    }

    /// The factor of the run of outputs that `row` is in.
    pub(super) fn factor_at(&self, row: usize) -> f32 {
        self.factors[row * self.factors.len() / self.shape[0]]
    }

    /// The tensor of codes.
    pub(super) fn weight(&self) -> &Tensor<'a> {
        self.stored.views[0].tensor()
    }

    /// Every tensor that packing reads.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor<'a>> {
        self.stored.views.iter().map(|view| view.tensor())
    }

    /// All columns, in the order in which they are packed.
    pub fn columns(&self) -> IndexMap {
        let order = self.stored.storage.column_order();
        let count = order.as_ref().map_or(self.shape[1], ColumnOrder::len);
        IndexMap::new(0..count, order)
    }
}

/// Tries each scheme of the projection. If none fits, the error is the first one's.
fn read<'a>(
    backend: &dyn Backend,
    projection: &Projection<'a>,
    shape: [usize; 2],
    halves: bool,
) -> Result<Source<'a>> {
    let mut first_error = None;
    for &stated in &projection.schemes {
        let view = View {
            halves,
            ..View::new(projection, stated, shape)
        };
        let checked = |source: Source<'a>| {
            let has_factors_from = source.factors.as_ref().map(|(role, _)| *role);
            consistency::check(&view, source.table, &source.stored, has_factors_from)
                .map(|()| source)
        };
        match backend.read(&view).and_then(checked) {
            Ok(source) => return Ok(source),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.expect("a projection has a scheme"))
}
