//! A matrix that has been checked and sized, but not yet packed.

use super::in_place::{StoredColumns, StoredRows};
use super::matrix::Origin;
use super::row_scales;
use super::{
    Backend, CheckedSource, KernelChoice, KernelTable, Matrix, MatrixForm, Memory, QuantizeInto,
};
use crate::base::{Error, Result, limits, within};
use crate::format::{IndexMap, K_TILE, MatrixPart, N_TILE};
use crate::tensor::Projection;
use std::sync::Arc;

/// Some rows and columns of a projection, and the kernels that will multiply them.
pub struct MatrixPlan<'a> {
    pub(super) source: Arc<CheckedSource<'a>>,
    pub(super) part: MatrixPart,
    pub(super) quantize: Option<QuantizeInto>,
    pub(crate) form: MatrixForm,
}

impl<'a> MatrixPlan<'a> {
    /// Has `backend` check a whole matrix of `shape` (outputs, inputs). No weight is read.
    pub fn new(
        backend: &dyn Backend,
        projection: &Projection<'a>,
        shape: [usize; 2],
        kernels: &KernelChoice,
    ) -> Result<Self> {
        let outputs = within("out_features", shape[0], limits::OUTPUTS)?;
        within("in_features", shape[1], limits::WIDTH)?;
        let source = Arc::new(CheckedSource::new(backend, projection, shape, false)?);
        let part = MatrixPart {
            rows: IndexMap::new(0..outputs, None),
            columns: source.columns(),
        };
        Self::of_part(source, part, backend.quantize_into(), kernels)
    }

    /// A part whose tokens have all of the source's inputs.
    pub(crate) fn of_part(
        source: Arc<CheckedSource<'a>>,
        part: MatrixPart,
        quantize: Option<QuantizeInto>,
        kernels: &KernelChoice,
    ) -> Result<Self> {
        let (table, layout) = match quantize {
            Some(_) if !source.table.is_float => {
                return Err(source
                    .weight()
                    .unexpected("BF16, F16, F32, FP8 or FP4 weights to quantize"));
            }
            Some(into) => (into.table, into.quantizer.layout(part.columns.range.len())),
            None => (source.table, source.stored.storage.layout(&part)),
        };
        let outputs = part.rows.range.len();
        let padded_bias = |bias: &Vec<f32>| {
            let rows = part.rows.map(0..outputs.next_multiple_of(N_TILE));
            rows.map(|row| row.map_or(0.0, |row| bias[row])).collect()
        };
        let form = MatrixForm {
            outputs,
            inputs: source.shape[1],
            layout,
            n_tile_bytes: layout.n_tile_bytes(),
            is_in_place: false,
            is_inputs_first: false,
            reads_activations: false,
            kernels: kernels.for_packed().select(table, &layout)?,
            order: part.columns.order.clone(),
            columns: part.columns.clone(),
            factor: source.factor_at(part.rows.first),
            bias: source.bias.as_ref().map(padded_bias),
        };
        Ok(Self {
            source,
            part,
            quantize,
            form,
        })
    }

    /// Says that tokens come with just the part's columns, in their packed order.
    pub(crate) fn with_packed_inputs(mut self) -> Self {
        self.form.inputs = self.part.columns.range.len();
        self.form.order = None;
        self.form.reads_activations = true;
        self
    }

    /// Bytes that the packed matrix takes.
    pub fn bytes(&self) -> usize {
        self.form.bytes()
    }

    /// Packed bytes for each weight, padding included.
    pub fn bytes_per_weight(&self) -> f64 {
        let weights = self.part.rows.range.len() * self.part.columns.range.len();
        self.bytes() as f64 / weights as f64
    }

    /// Whether tokens must be reordered for it.
    pub fn is_reordered(&self) -> bool {
        self.form.order.is_some()
    }

    /// The kernels of the packed format.
    pub fn table(&self) -> &'static KernelTable {
        self.form.kernels.table()
    }

    /// The kernels for the stored rows, if the format has any.
    pub fn table_in_place(&self) -> Option<&'static KernelTable> {
        self.source.in_place
    }

    pub(crate) fn source(&self) -> &CheckedSource<'a> {
        &self.source
    }

    pub(crate) fn is_quantized(&self) -> bool {
        self.quantize.is_some()
    }

    /// The matrix on the tensor's own bytes. None of them is read yet. The plan must have all of the
    /// source's columns.
    pub fn in_place(&self, kernels: &KernelChoice) -> Result<Matrix<'a>> {
        let weight = self.source.weight();
        let refuse = |found: &dyn std::fmt::Display| {
            let what = format_args!("{}: to run in place", weight.name());
            Error::mismatch(what, "floats or ggml's blocks, as they are stored", found)
        };
        if self.is_quantized() {
            return Err(refuse(&"a backend that quantizes at load"));
        }
        let table = self.source.in_place;
        let table = table.ok_or_else(|| refuse(&self.source.table.name()))?;
        let in_place = table.in_place.as_ref().expect("see `Source::in_place`");
        if self.part.rows.order.is_some() {
            return Err(refuse(&"rows that must take the order of down's columns"));
        }
        assert_eq!(self.part.columns.range, 0..self.source.shape[1]);
        let columns =
            StoredColumns::new(weight, &self.part.rows).filter(|_| kernels.is_unrounded());
        let (memory, row_bytes) = match columns {
            Some(columns) => (
                Memory::InputsFirst(columns),
                columns.inputs * columns.element_bytes,
            ),
            None => {
                let rows = StoredRows::new(weight, &self.part.rows, &in_place.stager)?;
                (Memory::InPlace(rows), rows.row_bytes)
            }
        };
        let k_tiles = self.source.shape[1].div_ceil(K_TILE);
        let layout = in_place.k_tile.with_k_tiles(k_tiles, k_tiles);
        let form = MatrixForm {
            layout,
            n_tile_bytes: N_TILE * row_bytes,
            is_in_place: true,
            is_inputs_first: columns.is_some(),
            kernels: kernels.select(table, &layout)?,
            ..self.form.clone()
        };
        Ok(Matrix::new(form, None, memory))
    }

    /// The matrix in memory that this plan has been packed into. It is yet to be measured.
    pub(crate) fn attach<'m>(&self, memory: Memory<'m>) -> Matrix<'m> {
        let origin = Origin {
            storage: self.source.stored.storage.clone(),
            part: self.part.clone(),
        };
        let mut matrix = Matrix::new(
            self.form.clone(),
            self.quantize.is_none().then_some(origin),
            memory,
        );
        matrix.quantizer = self.quantize.map(|into| into.quantizer);
        matrix
    }

    /// Bytes that differ between any two plans that pack the same tensors differently, given their
    /// [recipes](Self::recipes). Cache files keep a hash of them.
    pub(crate) fn description(&self) -> Vec<u8> {
        let stored = &self.source.stored;
        let layout = &self.form.layout;
        let mut names = format!("{} {}", self.source.table.name(), self.table().name());
        let mut numbers = vec![
            layout.variant.into(),
            layout.k_tiles,
            layout.block_k_tiles,
            layout.panel_bytes,
        ];
        numbers.extend(stored.storage.settings());
        self.part.rows.describe(&mut numbers);
        self.part.columns.describe(&mut numbers);
        for view in &stored.views {
            names += &format!(" {}", view.tensor().dtype());
            numbers.extend(view.description());
        }
        [names.as_bytes(), bytemuck::cast_slice(&numbers)].concat()
    }

    /// The constants and revisions of this library that the packed bytes depend on, in words.
    pub(crate) fn recipes(&self) -> Vec<String> {
        let mut recipes = vec![row_scales::recipe(self.table())];
        recipes.extend(self.quantize.map(|into| into.quantizer.recipe()));
        recipes.extend(self.source.stored.storage.revision(&self.part));
        recipes
    }
}

impl AsRef<MatrixForm> for MatrixPlan<'_> {
    fn as_ref(&self) -> &MatrixForm {
        &self.form
    }
}
