//! Mixture-of-Experts layers with weights in ggml's types, as GGUF files, candle and mistral.rs hold
//! them. The blocks are rearranged, but no weight changes.
//!
//! ```
//! use moe_gguf::{Batch, Config, GgmlType, Gguf, Mlp, Tensor, Weights, Workspace, f16};
//!
//! // Four experts, two a token, with H = I = 64. Every weight is 1/64.
//! let block = [&f16::from_f32(1.0 / 64.0).to_le_bytes()[..], &[1; 32]].concat();
//! let blocks = block.repeat(4 * 64 * 2);
//! let matrix = Tensor::from_ggml(&blocks, GgmlType::Q8_0, &[4, 64, 64])?;
//! let weights = Weights::stacked(Mlp::separate(matrix.clone(), matrix.clone(), matrix));
//! let experts = Config::new(4, 2, 64, 64).plan()?.check(&Gguf::new(), &weights)?.load()?;
//!
//! let mut output = [0f32; 64];
//! experts.forward(&mut Workspace::new(), Batch::new(&[1f32; 64], &[0, 3], &[0.5, 0.5]), &mut output)?;
//! assert!((output[0] - 0.731).abs() < 3e-3);
//! # Ok::<(), moe_gguf::Error>(())
//! ```

mod books;
mod fields;
mod grids;
mod levels;
mod packed;
mod repack;
#[cfg(feature = "selftest")]
#[doc(hidden)]
#[allow(missing_docs)]
pub mod samples;
mod stored;
mod tables;
mod words;

moe_core::export_api!();

use moe_core::backend::{Role, Source, View};

/// The backend for tensors of any [`GgmlType`], from [`Tensor::from_ggml`] or a GGUF [`Checkpoint`].
/// Each projection may have another type, and a [global scale](Projection::global_scale).
#[derive(Clone, Copy, Debug, Default)]
pub struct Gguf {
    widens_codebooks: bool,
}

impl Gguf {
    /// Keeps every type within 1.06 times its bytes.
    pub const fn new() -> Self {
        Self {
            widens_codebooks: false,
        }
    }

    /// Looks the weights of the IQ1, IQ2 and IQ3 types up as they load, rather than in every call.
    /// They keep their values and run faster, but take 4.3 or 4.6 bits each.
    pub const fn widen_codebooks(self, widen: bool) -> Self {
        Self {
            widens_codebooks: widen,
        }
    }
}

impl Backend for Gguf {
    fn read<'a>(&self, view: &View<'_, 'a>) -> Result<Source<'a>> {
        let source = match view.weight.ggml_type() {
            Some(ggml_type) => tables::source(view, ggml_type, self.widens_codebooks)?,
            None if view.weight.dtype().is_float() => moe_bf16::Bf16.read(view)?,
            None => {
                return Err(view
                    .weight
                    .unexpected("floats, or blocks of a stated ggml type"));
            }
        };
        Ok(match view.extra(Role::GLOBAL_SCALE) {
            Some(scale) => source.times(Role::GLOBAL_SCALE, scale.expect_shape(&[])?.to_finite()?),
            None => source,
        })
    }
}
