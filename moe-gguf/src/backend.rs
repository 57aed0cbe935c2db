//! The backend, which hands each of ggml's types to its table.

use crate::tables;
use moe_core::backend::{Role, Source, View};
use moe_core::{Backend, Result};

/// The backend for tensors of any [`GgmlType`](moe_core::GgmlType), from
/// [`Tensor::from_ggml`](moe_core::Tensor::from_ggml) or a GGUF file. Each projection may have another type, and a
/// [global scale](moe_core::Projection::global_scale).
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
