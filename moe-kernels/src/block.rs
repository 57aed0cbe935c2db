//! Finds the tensors of one layer's MoE block, under any of the names that checkpoints use.

use crate::Model;
use crate::family::{Fused, Shared};
use moe_core::internal::Prefix;
use moe_core::{Checkpoint, Mlp, Orientation, Projection, Result, Tensor, Weights};

/// The names of gate, up and down.
const SEPARATE: [[&str; 3]; 2] = [["gate_proj", "up_proj", "down_proj"], ["w1", "w3", "w2"]];

pub(crate) struct Block<'a> {
    model: &'a Model,
    checkpoint: &'a Checkpoint,
    layer: Prefix,
    block: Prefix,
}

impl<'a> Block<'a> {
    pub fn find(model: &'a Model, index: usize) -> Result<Self> {
        model.require_experts(index)?;
        let checkpoint = &model.checkpoint;
        let under = |name| {
            Prefix::find(checkpoint, index, name).map(|layer| Self {
                model,
                checkpoint,
                block: layer.join(name),
                layer,
            })
        };
        under(model.family.block).or_else(|error| under("mlp").or(Err(error)))
    }

    /// The start of the name of every tensor that the layer may need.
    pub fn prefixes(&self) -> [String; 2] {
        [
            format!("{}.", &*self.block),
            format!("{}.", &*self.layer.join("shared_mlp")),
        ]
    }

    /// The one tensor under the block with any of these suffixes.
    fn tensor(&self, suffixes: &[&'static str]) -> Result<Tensor<'static>> {
        match self.checkpoint.one_of(&self.block, suffixes)? {
            Some((_, tensor)) => Ok(tensor),
            None => Err(self.checkpoint.blame(format_args!(
                "tensor {}{} is missing",
                &*self.block,
                suffixes.join(" or ")
            ))),
        }
    }

    /// The router's weight, and its bias on the logits.
    pub fn router(&self) -> Result<(Tensor<'static>, Option<Tensor<'static>>)> {
        let bias = self
            .model
            .family
            .biased
            .then(|| self.tensor(&[".router.bias"]))
            .transpose()?;
        Ok((
            self.tensor(&[".gate.weight", ".router.weight", ".router.layer.weight"])?,
            bias,
        ))
    }

    pub fn selection_bias(&self) -> Result<Tensor<'static>> {
        self.tensor(&[
            ".gate.e_score_correction_bias",
            ".e_score_correction_bias",
            ".gate.bias",
        ])
    }

    /// The experts of each token id.
    pub fn hash_table(&self) -> Result<Tensor<'static>> {
        self.tensor(&[".gate.tid2eid"])
    }

    pub fn shared_gate(&self) -> Result<Option<Tensor<'static>>> {
        matches!(self.model.family.shared, Shared::Gated(_))
            .then(|| self.tensor(&[".shared_expert_gate.weight"]))
            .transpose()
    }

    pub fn routed(&self) -> Result<Weights<'a>> {
        let checkpoint = self.checkpoint;
        let family = self.model.family;
        let experts = self.block.join("experts");
        let fused = [
            (&experts, ["gate_up_proj", "down_proj"]),
            (&self.block, ["input_linear", "output_linear"]),
        ];
        let Some((prefix, names)) = fused.into_iter().find(|(prefix, names)| {
            names
                .iter()
                .any(|name| checkpoint.has_projection(&prefix.join(name)))
        }) else {
            let usual = usize::from(family.block != "mlp" && family.block != "feed_forward");
            let count = self.model.expert_count();
            if SEPARATE
                .iter()
                .any(|names| checkpoint.has_projection(&experts.join(count).join(names[0])))
            {
                return Err(checkpoint.blame(format_args!(
                    "the config gives {count} experts, but {} is there too",
                    &*experts.join(count)
                )));
            }
            return Ok(Weights::per_expert(move |expert| {
                separate(checkpoint, &experts.join(expert), usual)
            }));
        };
        let read = |name: &str| -> Result<Projection> {
            if family.biased {
                checkpoint.tensor(&prefix.join(format_args!("{name}_bias")))?;
            }
            let orientation = if family.fused == Fused::Rows {
                Orientation::OutputsFirst
            } else {
                Orientation::InputsFirst
            };
            Ok(checkpoint
                .projection(&prefix.join(name))?
                .orientation(orientation))
        };
        let (both, down) = (read(names[0])?, read(names[1])?);
        Ok(Weights::stacked(if family.fused == Fused::Interleaved {
            Mlp::interleaved(both, down)
        } else {
            Mlp::halves(both, down)
        }))
    }

    pub fn shared(&self) -> Result<Option<Mlp<'a>>> {
        let (checkpoint, granite) = (self.checkpoint, self.layer.join("shared_mlp"));
        let mut places = [
            self.block.join("shared_experts"),
            self.block.join("shared_expert"),
        ];
        if !matches!(self.model.family.shared, Shared::Count(_)) {
            places.reverse();
        }
        let found = places.iter().find(|place| {
            SEPARATE
                .as_flattened()
                .iter()
                .any(|name| checkpoint.has_projection(&place.join(name)))
        });
        match (self.model.shared_width, found) {
            (0, None) => Ok(None),
            (0, Some(place)) => Err(checkpoint.blame(format_args!(
                "the config gives no shared expert, but {} is there",
                &**place
            ))),
            (_, None) if checkpoint.has_projection(&granite.join("input_linear")) => {
                Ok(Some(Mlp::halves(
                    checkpoint.projection(&granite.join("input_linear"))?,
                    checkpoint.projection(&granite.join("output_linear"))?,
                )))
            }
            (_, found) => separate(checkpoint, found.unwrap_or(&places[0]), 0).map(Some),
        }
    }
}

/// An expert with a tensor for each projection. If none is there, the error uses the `usual` row of
/// names.
fn separate(checkpoint: &Checkpoint, expert: &Prefix, usual: usize) -> Result<Mlp<'static>> {
    let names = SEPARATE.iter().find(|names| {
        names
            .iter()
            .any(|name| checkpoint.has_projection(&expert.join(name)))
    });
    let [gate, up, down] = names
        .unwrap_or(&SEPARATE[usual])
        .map(|name| checkpoint.projection(&expert.join(name)));
    Ok(Mlp::separate(gate?, up?, down?))
}
