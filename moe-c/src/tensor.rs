//! Borrowed tensors, and the projections that are made of them.

use crate::arguments::{array, optional_text, required};
use moe_kernels::host::choose;
use moe_kernels::{Dtype, Error, GgmlType, Orientation, Packing, Projection, Result, Tensor};
use std::ffi::{c_char, c_void};

/// A row-major tensor in the caller's memory, of any alignment. One that is all zeros is absent.
#[repr(C)]
pub struct MoeTensor {
    pub data: *const c_void,
    /// The size of the data, which is checked against the type and shape.
    pub bytes: usize,
    /// A type of safetensors, such as "BF16", "F8_E4M3" or "U8", or of ggml, such as "Q4_K".
    pub dtype: *const c_char,
    pub rank: usize,
    /// The outermost dimension comes first. A type of ggml counts weights, not blocks.
    pub shape: [usize; 4],
}

/// One matrix for each expert. Every tensor has the experts along its first dimension, and all but
/// the weight may be absent. The format follows from the tensors; docs/formats.md has their shapes.
#[repr(C)]
pub struct MoeProjection {
    pub weight: MoeTensor,
    pub scales: MoeTensor,
    pub zeros: MoeTensor,
    /// GPTQ's g_idx.
    pub group_index: MoeTensor,
    pub bias: MoeTensor,
    /// What an expert's weights are multiplied by: ModelOpt's weight_scale_2, or GGUF's scale.
    pub global_scale: MoeTensor,
    /// What they are divided by: compressed-tensors' weight_global_scale.
    pub global_divisor: MoeTensor,
    /// How integer codes are packed: "plain", which is the default, "compressed-tensors", "awq-gemm", "awq-gemv",
    /// "gptq-v1", "gptq-v2" or "signed".
    pub packing: *const c_char,
    /// Inputs that share a scale. By default, the scales divide each row evenly.
    pub group_size: usize,
    /// Outputs and inputs of FP8 weights that share a scale.
    pub block: [usize; 2],
    /// Whether a matrix is [inputs, outputs] rather than [outputs, inputs].
    pub inputs_first: bool,
}

impl MoeTensor {
    /// # Safety
    /// Its pointers must be null or what their fields say, and the data must last for `'a`.
    unsafe fn view<'a>(&self, name: &str) -> Result<Option<Tensor<'a>>> {
        if self.data.is_null() && self.dtype.is_null() && self.bytes == 0 {
            return Ok(None);
        }
        let view = || {
            // SAFETY: a valid tensor's data has its stated bytes, and its dtype is a string.
            let (bytes, dtype) = unsafe {
                (
                    array("data", self.data.cast::<u8>(), &[self.bytes])?,
                    required("dtype", optional_text("dtype", self.dtype)?)?,
                )
            };
            let too_many = || Error::mismatch("rank", "0 to 4", self.rank);
            let shape = self.shape.get(..self.rank).ok_or_else(too_many)?;
            match (dtype.parse::<Dtype>(), dtype.parse::<GgmlType>()) {
                (Ok(dtype), _) => Tensor::from_bytes(bytes, dtype, shape),
                (_, Ok(blocks)) => Tensor::from_ggml(bytes, blocks, shape),
                (Err(first), Err(second)) => Err(Error::invalid(format_args!("{first}; {second}"))),
            }
        };
        let tensor = view().map_err(|error| error.about(name))?;
        Ok(Some(tensor.named(name)))
    }
}

impl MoeProjection {
    /// # Safety
    /// Its pointers, and those of its tensors, must be null or what their fields say. The data must last
    /// for `'a`.
    pub unsafe fn view<'a>(&self, name: &str) -> Result<Projection<'a>> {
        // SAFETY: each tensor of a valid projection is valid.
        let view = |field, tensor: &MoeTensor| unsafe { tensor.view(&format!("{name}.{field}")) };
        let missing = || Error::invalid(format_args!("{name}.weight is absent"));
        let mut projection = Projection::new(view("weight", &self.weight)?.ok_or_else(missing)?);
        type Add<'a> = fn(Projection<'a>, Tensor<'a>) -> Projection<'a>;
        let extras: [(_, _, Add); 6] = [
            ("scales", &self.scales, Projection::scales),
            ("zeros", &self.zeros, Projection::zeros),
            ("group_index", &self.group_index, Projection::group_index),
            ("bias", &self.bias, Projection::bias),
            ("global_scale", &self.global_scale, Projection::global_scale),
            (
                "global_divisor",
                &self.global_divisor,
                Projection::global_divisor,
            ),
        ];
        for (field, tensor, add) in extras {
            if let Some(tensor) = view(field, tensor)? {
                projection = add(projection, tensor);
            }
        }
        // SAFETY: the string is null or ends in a zero byte, and outlives this call.
        if let Some(packing) = unsafe { optional_text("packing", self.packing) }? {
            projection = projection.packing(choose("packing", packing, &Packing::NAMED)?);
        }
        if self.group_size != 0 {
            projection = projection.group_size(self.group_size);
        }
        if self.block != [0, 0] {
            projection = projection.block(self.block[0], self.block[1]);
        }
        if self.inputs_first {
            projection = projection.orientation(Orientation::InputsFirst);
        }
        Ok(projection)
    }
}
