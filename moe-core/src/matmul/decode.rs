//! Packed weights as floats again, for a host that reads them or looks up tied embeddings.

use super::{Matrix, MatrixForm};
use crate::base::{Error, FloatSliceMut, Result};
use crate::simd::{LANES, narrow};
use crate::sys::Threads;

/// The weights of one panel at a time.
pub(super) struct ExpandedPanel<'a> {
    form: &'a MatrixForm,
    /// The columns in their packed order, each with a lane for each row.
    columns: Vec<[f32; LANES]>,
}

impl<'a> ExpandedPanel<'a> {
    pub fn new(form: &'a MatrixForm) -> Self {
        let columns = vec![[0.0; LANES]; form.layout.columns()];
        Self { form, columns }
    }

    /// Takes a packed panel.
    pub fn expand(&mut self, panel: &[u8]) {
        let form = self.form;
        (form.kernels.table().expand)(form.isa(), &form.layout, panel, 0, &mut self.columns);
    }

    /// Fills `row` with a weight for each input.
    pub fn read_row(&self, lane: usize, row: &mut [f32]) {
        for (packed, weights) in self.columns.iter().enumerate() {
            if let Some(column) = self.form.columns.get(packed) {
                row[column] = weights[lane] * self.form.factor;
            }
        }
    }
}

/// The scales that quantizing at load has chosen. Each weight is its scale times a whole number.
pub struct QuantizedScales {
    /// The bits of a quantized scale.
    pub bits: usize,
    /// Inputs that share a scale. The last group of a row may be short.
    pub group: usize,
    /// For each output, the scales of its groups.
    pub rows: Vec<Vec<f32>>,
}

impl Matrix<'_> {
    /// `None` unless the weights were quantized at load, in groups of neighbouring inputs.
    pub fn quantized_scales(&self) -> Option<QuantizedScales> {
        let form = &self.form;
        let quantizer = self.quantizer.filter(|_| form.columns.order.is_none())?;
        let row = |row: usize| {
            let scales = quantizer.scales(&form.layout, self.panel(row / LANES), row % LANES);
            scales.map(|scale| scale * form.factor).collect()
        };
        Some(QuantizedScales {
            bits: quantizer.bits,
            group: quantizer.group,
            rows: (0..form.outputs).map(row).collect(),
        })
    }

    /// Overwrites `output`, `[rows, inputs]`, with the weights of these rows.
    pub(crate) fn decode_rows(
        &self,
        threads: &Threads,
        rows: &[usize],
        output: FloatSliceMut,
    ) -> Result<()> {
        let [outputs, inputs] = self.shape();
        if let Some(row) = rows.iter().find(|&&row| row >= outputs) {
            let expected = format_args!("0 to {}", outputs - 1);
            return Err(Error::mismatch("rows", expected, row));
        }
        if Some(output.count()) != rows.len().checked_mul(inputs) {
            let expected = format!("{inputs} values for each of {} rows", rows.len());
            return Err(Error::mismatch("output", expected, output.count()));
        }
        let (dtype, bytes) = output.into_bytes();
        let row_bytes = inputs * dtype.size();
        let tasks = rows.chunks(LANES).zip(bytes.chunks_mut(LANES * row_bytes));
        threads.each(tasks, |(rows, bytes)| {
            let mut panel = ExpandedPanel::new(&self.form);
            let mut expanded = None;
            let mut values = vec![0.0; inputs];
            for (row, bytes) in rows.iter().zip(bytes.chunks_mut(row_bytes)) {
                if expanded != Some(row / LANES) {
                    self.expand(row / LANES, 0, &mut panel.columns);
                    expanded = Some(row / LANES);
                }
                panel.read_row(row % LANES, &mut values);
                narrow(self.form.isa(), &values, dtype, bytes);
            }
            Ok(())
        })
    }
}
