//! Finds the tensors of one projection, under the suffixes that quantizing tools give them.

use super::conventions::{QWEIGHT, WEIGHT_PACKED};
use super::{Checkpoint, Dialect};
use crate::base::{Dtype, Error, Result};
use crate::tensor::{Packing, Projection, QuantConfig, Role, Tensor};

impl Checkpoint {
    /// The tensors of the projection whose names start with `name`, such as
    /// `model.layers.3.mlp.experts.0.up_proj`, with what the config says of their quantization.
    pub fn projection(&self, name: &str) -> Result<Projection<'static>> {
        self.projection_in(&self.dialect, name)
    }

    pub(crate) fn projection_in(
        &self,
        dialect: &Dialect,
        name: &str,
    ) -> Result<Projection<'static>> {
        self.refuse_unknown_arithmetic()?;
        let find = |role: Role| {
            let found = self.one_of(name, &dialect.suffixes_of(role))?;
            Ok::<_, Error>(found.map(|(_, tensor)| tensor))
        };
        let mut extras = Vec::new();
        for &(_, role) in &dialect.suffixes {
            match role {
                Role::Unsupported(format) if let Some(tensor) = find(role)? => {
                    let message = format!("{}: {format} is not supported", tensor.name());
                    return Err(Error::unsupported(message));
                }
                // Several suffixes may have one role, which is looked up once.
                Role::Extra(_) if extras.iter().all(|(known, _)| *known != role) => {
                    extras.extend(find(role)?.map(|tensor| (role, tensor)));
                }
                _ => {}
            }
        }
        let weight = self.one_of(name, &dialect.suffixes_of(Role::Weight))?;
        let scales = find(Role::Scales)?;
        // A config that cannot be read is no reason to refuse plain floats.
        let mut schemes = match &weight {
            Some((_, weight)) if scales.is_none() && weight.dtype().is_float() => {
                vec![QuantConfig::default()]
            }
            _ => dialect.schemes_of(name)?,
        };
        let Some((suffix, weight)) = weight else {
            return Err(self.blame(format_args!(
                "tensor {name}.weight is missing, and no quantized form of it is there"
            )));
        };
        // Int4 and FP4 can have the same shapes, so the schemes of the likelier kind come first.
        let has_byte_scales = scales.as_ref().is_some_and(|it| it.dtype().size() == 1);
        let looks_float = has_byte_scales || weight.dtype() == Dtype::F8E4M3;
        schemes.sort_by_key(|scheme| (scheme.float == Some(true)) != looks_float);
        for scheme in &mut schemes {
            scheme.packing = packing_under(name, suffix, &weight, scheme.packing)?;
            scheme.is_from_checkpoint = true;
            // No other backend takes floats with a scale.
            if self.is_gguf && !extras.is_empty() {
                scheme.format = Some("gguf");
            }
            scheme.has_unknown_nibbles = scheme.packing == Packing::Plain
                && scheme.bits.is_none()
                && scheme.format.is_none()
                && !dialect.says_fp4;
        }
        Ok(Projection {
            scales,
            zeros: find(Role::Zeros)?,
            group_index: find(Role::GroupIndex)?,
            bias: find(Role::Bias)?,
            declared_shape: find(Role::DeclaredShape)?,
            extras,
            schemes,
            ..Projection::new(weight)
        })
    }

    /// Refuses any tensor under `module` that is not part of one of its `projections`, since it
    /// could change the result. `has_other_use` gets what follows the module's name.
    #[doc(hidden)]
    pub fn require_only(
        &self,
        module: &str,
        projections: &[&str],
        has_other_use: &dyn Fn(&str) -> bool,
    ) -> Result<()> {
        self.require_only_in(&self.dialect, module, projections, has_other_use)
    }

    pub(crate) fn require_only_in(
        &self,
        dialect: &Dialect,
        module: &str,
        projections: &[&str],
        has_other_use: &dyn Fn(&str) -> bool,
    ) -> Result<()> {
        let is_known = |name: &str| {
            dialect.suffixes.iter().any(|(suffix, role)| {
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
    #[doc(hidden)]
    pub fn not_understood(&self, name: &str) -> Error {
        let message = format!("tensor {name} is not understood, and may change the result");
        self.about(Error::unsupported(message))
    }

    /// Every suffix of a projection's tensors, with what it is for.
    #[doc(hidden)]
    pub fn suffixes(&self) -> &[(&'static str, Role)] {
        &self.dialect.suffixes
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
    #[doc(hidden)]
    pub fn has_projection(&self, name: &str) -> bool {
        let suffixes = self.dialect.suffixes_of(Role::Weight);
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
