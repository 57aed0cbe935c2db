//! Finds the tensors of one projection, under the suffixes that quantizing tools give them.

use super::Checkpoint;
use crate::quantization::suffixes::{QWEIGHT, WEIGHT_PACKED};
use moe_core::backend::{QuantConfig, Role};
use moe_core::{Dtype, Error, Packing, Projection, Result, Tensor};

impl Checkpoint {
    /// The tensors of the projection whose names start with `name`, such as
    /// `model.layers.3.mlp.experts.0.up_proj`, with what the config says of their quantization.
    pub fn projection(&self, name: &str) -> Result<Projection<'static>> {
        self.refuse_unknown_arithmetic()?;
        let quantization = &self.quantization;
        // Several suffixes may have one role, which is looked up once.
        let mut roles = Vec::new();
        let mut others = Vec::new();
        for &(_, role) in &quantization.suffixes {
            if matches!(role, Role::Weight | Role::OfActivations) || roles.contains(&role) {
                continue;
            }
            roles.push(role);
            match (role, self.one_of(name, &quantization.suffixes_of(role))?) {
                (Role::Unsupported(format), Some((_, tensor))) => {
                    let message = format!("{}: {format} is not supported", tensor.name());
                    return Err(Error::unsupported(message));
                }
                (_, found) => others.extend(found.map(|(_, tensor)| (role, tensor))),
            }
        }
        let weight = self.one_of(name, &quantization.suffixes_of(Role::Weight))?;
        let scales = others
            .iter()
            .find(|it| it.0 == Role::Scales)
            .map(|it| &it.1);
        let has_extras = others.iter().any(|it| matches!(it.0, Role::Extra(_)));
        // A config that cannot be read is no reason to refuse plain floats.
        let mut schemes = match &weight {
            Some((_, weight)) if scales.is_none() && !has_extras && weight.dtype().is_float() => {
                vec![QuantConfig::default()]
            }
            _ => quantization.schemes_of(name)?,
        };
        let Some((suffix, weight)) = weight else {
            return Err(self.blame(format_args!(
                "tensor {name}.weight is missing, and no quantized form of it is there"
            )));
        };
        // Int4 and FP4 can have the same shapes, so the schemes of the likelier kind come first.
        let has_byte_scales = scales.is_some_and(|it| it.dtype().size() == 1);
        let looks_float = has_byte_scales || weight.dtype() == Dtype::F8E4M3;
        schemes.sort_by_key(|scheme| (scheme.float == Some(true)) != looks_float);
        for scheme in &mut schemes {
            scheme.packing = packing_under(name, suffix, &weight, scheme.packing)?;
            scheme.is_from_checkpoint = true;
            scheme.has_unknown_nibbles = scheme.packing == Packing::Plain
                && scheme.bits.is_none()
                && scheme.format.is_none()
                && !quantization.says_fp4;
        }
        let projection = Projection::new(weight).schemes(schemes);
        Ok((others.into_iter()).fold(projection, |all, (role, tensor)| all.with(role, tensor)))
    }

    /// Refuses any tensor under `module` that is not part of one of its `projections`, since it
    /// could change the result. `has_other_use` gets what follows the module's name.
    pub(crate) fn require_only(
        &self,
        module: &str,
        projections: &[&str],
        has_other_use: &dyn Fn(&str) -> bool,
    ) -> Result<()> {
        let is_known = |name: &str| {
            self.quantization.suffixes.iter().any(|(suffix, role)| {
                // W4AFP8 keeps the scales of activations under other names than the weights.
                let is_own = |stem| *role == Role::OfActivations || projections.contains(&stem);
                name.strip_suffix(suffix).is_some_and(is_own)
            })
        };
        let start = format!("{module}.");
        for name in self.names_under(&start).map(|name| &name[start.len()..]) {
            if !has_other_use(name) && !is_known(name) {
                return Err(self.not_understood(&format!("{start}{name}")));
            }
        }
        Ok(())
    }

    /// The error for a tensor of a layer that nothing has used.
    pub(crate) fn not_understood(&self, name: &str) -> Error {
        let message = format!("tensor {name} is not understood, and may change the result");
        self.about(Error::unsupported(message))
    }

    /// Every suffix of a projection's tensors, with what it is for.
    pub fn suffixes(&self) -> &[(&'static str, Role)] {
        &self.quantization.suffixes
    }

    /// The tensor under `name` with one of these suffixes. Two of them would be ambiguous.
    pub(crate) fn one_of(
        &self,
        name: &str,
        suffixes: &[&'static str],
    ) -> Result<Option<(&'static str, Tensor<'static>)>> {
        let mut present = suffixes
            .iter()
            .filter(|suffix| self.contains(&format!("{name}{suffix}")));
        let Some(&first) = present.next() else {
            return Ok(None);
        };
        if let Some(second) = present.next() {
            return Err(self.blame(format_args!(
                "expected one of {name}{first} and {name}{second}, found both"
            )));
        }
        Ok(Some((first, self.tensor(&format!("{name}{first}"))?)))
    }

    /// Whether a projection of this name is there, in any format.
    pub(crate) fn has_projection(&self, name: &str) -> bool {
        let suffixes = self.quantization.suffixes_of(Role::Weight);
        suffixes
            .iter()
            .any(|suffix| self.contains(&format!("{name}{suffix}")))
    }
}

/// The packing of codes that have this suffix, given the one that the config states.
fn packing_under(name: &str, suffix: &str, weight: &Tensor, stated: Packing) -> Result<Packing> {
    match (suffix, stated) {
        (WEIGHT_PACKED, Packing::Plain) => Ok(Packing::CompressedTensors),
        // compressed-tensors' int4 is offset by 8, and in bytes it has the shapes of signed codes.
        (WEIGHT_PACKED, Packing::Signed) => Err(weight.unexpected(format_args!(
            "{name}.weight, as the config says that the codes are signed (W4AFP8)"
        ))),
        (QWEIGHT, Packing::Plain | Packing::Signed) => {
            Err(weight.unexpected("a quantization_config for AWQ or GPTQ to explain it"))
        }
        (QWEIGHT, _) | (_, Packing::Plain | Packing::Signed) => Ok(stated),
        _ => Err(weight.unexpected(format_args!(
            "{name}{QWEIGHT}, as the config says {stated:?}"
        ))),
    }
}
