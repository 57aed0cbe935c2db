//! Finds the tensors of one projection, under the suffixes that each quantizing tool gives them.

use super::Checkpoint;
use crate::{Error, Packing, Projection, Result, Tensor};

const WEIGHTS: [&str; 5] = [".weight", ".qweight", ".weight_packed", "", "_blocks"];
const SCALES: [&str; 7] = [
    ".weight_scale_inv",
    ".weight_scale",
    ".scales",
    ".scale",
    "_scales",
    "_scale_inv",
    "_scale",
];

impl Checkpoint {
    /// The tensors of the projection whose names start with `name`, such as `model.layers.3.mlp.experts.0.up_proj`,
    /// with what the config says of their quantization.
    pub fn projection(&self, name: &str) -> Result<Projection<'static>> {
        let found = self.one_of(name, &WEIGHTS)?;
        let scales = self.one_of(name, &SCALES)?.map(|(_, scales)| scales);
        let plain = scales.is_none()
            && found
                .as_ref()
                .is_some_and(|(_, weight)| weight.dtype().is_float());
        let mut schemes = if plain {
            vec![Default::default()]
        } else {
            self.schemes.clone()?
        };
        let missing = || {
            self.blame(format_args!(
                "tensor {name}.weight is missing, and no quantized form of it is there"
            ))
        };
        let (suffix, weight) = found.ok_or_else(missing)?;
        if let Some((_, global)) =
            self.one_of(name, &[".weight_scale_2", ".weight_global_scale"])?
        {
            return Err(Error::unsupported(format_args!(
                "{}: NVFP4 is not supported",
                global.name()
            )));
        }
        for stated in &mut schemes {
            match (suffix, stated.packing) {
                (".weight_packed", Packing::Plain) => stated.packing = Packing::CompressedTensors,
                (".qweight", Packing::Plain) => {
                    return Err(
                        weight.unexpected("a quantization_config for AWQ or GPTQ to explain it")
                    );
                }
                (".qweight", _) | (_, Packing::Plain) => {}
                (_, packing) => {
                    return Err(weight.unexpected(format_args!(
                        "{name}.qweight, as the config says {packing:?}"
                    )));
                }
            }
        }
        let optional = |suffixes: &[&'static str]| {
            Ok::<_, Error>(self.one_of(name, suffixes)?.map(|(_, tensor)| tensor))
        };
        Ok(Projection {
            scales,
            zeros: optional(&[".qzeros", ".weight_zero_point"])?,
            group_index: optional(&[".g_idx", ".weight_g_idx"])?,
            bias: optional(&[".bias", "_bias"])?,
            declared_shape: optional(&[".weight_shape"])?,
            schemes,
            ..Projection::new(weight)
        })
    }

    /// The tensor under `name` with one of these suffixes. Two of them would be ambiguous.
    #[doc(hidden)]
    pub fn one_of(
        &self,
        name: &str,
        suffixes: &[&'static str],
    ) -> Result<Option<(&'static str, Tensor<'static>)>> {
        let mut present = suffixes
            .iter()
            .filter(|suffix| self.contains(&format!("{name}{suffix}")));
        match (present.next(), present.next()) {
            (Some(first), Some(second)) => Err(self.blame(format_args!(
                "expected one of {name}{first} and {name}{second}, found both"
            ))),
            (suffix, _) => suffix
                .map(|&suffix| Ok((suffix, self.tensor(&format!("{name}{suffix}"))?)))
                .transpose(),
        }
    }

    /// Whether a projection of this name is there, in any format.
    #[doc(hidden)]
    pub fn has_projection(&self, name: &str) -> bool {
        WEIGHTS
            .iter()
            .any(|suffix| self.contains(&format!("{name}{suffix}")))
    }
}
