//! How a matrix is stored, as far as its size goes.

use moe_core::backend::QuantConfig;
use moe_core::{Dtype, Packing, Projection, Result, Tensor};

/// As the side of a block, all rows or all columns.
pub const ALL: usize = usize::MAX;

#[derive(Clone, Copy)]
pub enum Form {
    Floats(Dtype),
    Codes(Codes),
}

#[derive(Clone, Copy)]
pub struct Codes {
    /// The feature of the backend that reads them.
    pub format: &'static str,
    pub bits: usize,
    /// The outputs and inputs that share a scale.
    pub block: [usize; 2],
    pub scales: Dtype,
    pub has_zeros: bool,
}

impl Form {
    pub fn bytes_per_weight(self) -> f64 {
        match self {
            Self::Floats(dtype) => dtype.size() as f64,
            Self::Codes(codes) => {
                let of_code = codes.bits as f64 / 8.0;
                let of_block = codes.scales.size() as f64 + f64::from(codes.has_zeros) * of_code;
                of_code + of_block / (codes.block[0] as f64 * codes.block[1] as f64)
            }
        }
    }

    /// A projection of `shape` (outputs, inputs) that packs to the size that a real one would.
    pub fn blank(self, shape: [usize; 2]) -> Result<Projection<'static>> {
        match self {
            Self::Floats(dtype) => zeros(dtype, &shape).map(Projection::new),
            Self::Codes(codes) => codes.blank(shape),
        }
    }
}

impl Codes {
    /// How a file orders its codes has no bearing on their packed size, so these are in the plainest
    /// order that their backend reads.
    fn blank(self, [rows, columns]: [usize; 2]) -> Result<Projection<'static>> {
        let block = [self.block[0].min(rows), self.block[1].min(columns)];
        let [bands, groups] = [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
        let mut stated = QuantConfig {
            format: Some(self.format),
            bits: Some(self.bits),
            group: (block[0] == 1).then_some(block[1]),
            block: (block[0] > 1).then_some(block),
            ..QuantConfig::default()
        };
        let mut projection = if self.has_zeros && self.bits == 8 {
            // Only GPTQ has these, with the inputs first.
            stated.packing = Packing::GptqV2;
            Projection::new(zeros(Dtype::I32, &[columns.div_ceil(4), rows])?)
                .scales(zeros(self.scales, &[groups, rows])?)
                .zeros(zeros(Dtype::I32, &[groups, rows.div_ceil(4)])?)
        } else {
            let dtype = if self.format == "fp8" {
                Dtype::F8E4M3
            } else {
                Dtype::I8
            };
            Projection::new(zeros(dtype, &[rows, columns.div_ceil(8 / self.bits)])?)
                .scales(zeros(self.scales, &[bands, groups])?)
        };
        if self.has_zeros && self.bits == 4 {
            projection = projection.zeros(zeros(Dtype::I8, &[rows, groups])?);
        }
        if self.format == "nvfp4" {
            projection = projection.global_scale(zeros(Dtype::F32, &[])?);
        }
        Ok(projection.stating(|own| *own = stated))
    }
}

/// With strides of zero, all elements are the same few bytes.
fn zeros(dtype: Dtype, shape: &[usize]) -> Result<Tensor<'static>> {
    let tensor = Tensor::strided(&[0; 8], dtype, shape, &vec![0; shape.len()])?;
    Ok(tensor.named("the routed experts"))
}
