//! Finds the projections of experts under a module, whichever names and arrangement they have.

use crate::checkpoint::Checkpoint;
use crate::family::{Family, Fused};
use crate::naming::require_halves;
use moe_core::backend::Role;
use moe_core::host::Prefix;
use moe_core::{Mlp, Orientation, Projection, Result, Weights};
use std::cmp::Reverse;

/// Gate, up and down; or gate and up in one, and down.
const GATED: [&[&str]; 5] = [
    &["gate_proj", "up_proj", "down_proj"],
    &["w1", "w3", "w2"],
    // What transformers makes of the first when it saves Hunyuan-V4.
    &["linear_gate", "up_proj", "down_proj"],
    &["gate_up_proj", "down_proj"],
    &["input_linear", "output_linear"],
];
const UNGATED: [&[&str]; 1] = [&["up_proj", "down_proj"]];
/// Laguna keeps its router's bias among the experts.
pub const OF_THE_ROUTER: &str = "e_score_correction_bias";

/// What a family or a host says of the tensors of some experts.
#[derive(Clone, Debug, Default)]
pub struct Arrangement {
    /// Whether the experts have a gate.
    pub is_gated: bool,
    /// The projections in order, with down last. They are tried before the usual ones.
    pub names: Vec<String>,
    /// The orientation of tensors that hold all experts. If it is `None`, their shapes must tell.
    pub orientation: Option<Orientation>,
    /// Whether gate and up alternate in a tensor that holds both, if that is known.
    pub is_interleaved: Option<bool>,
    /// Whether every projection must have a bias.
    pub is_biased: bool,
    /// Tensors under the module that the host takes for itself.
    pub others: Vec<String>,
}

/// Looks experts up in a checkpoint.
#[derive(Clone)]
pub struct Finder<'a> {
    pub checkpoint: &'a Checkpoint,
    pub arrangement: Arrangement,
}

impl<'a> Finder<'a> {
    /// Without a `family`, the tensors must tell how they are arranged.
    pub fn new(checkpoint: &'a Checkpoint, family: Option<&Family>, is_gated: bool) -> Self {
        let arrangement = Arrangement {
            is_gated,
            orientation: family.and_then(|family| match family.fused {
                Fused::Rows => Some(Orientation::OutputsFirst),
                Fused::Columns | Fused::Interleaved => Some(Orientation::InputsFirst),
                Fused::RowsOrColumns => None,
            }),
            is_interleaved: family.map(|family| family.fused == Fused::Interleaved),
            is_biased: family.is_some_and(|family| family.biased),
            ..Arrangement::default()
        };
        Self {
            checkpoint,
            arrangement,
        }
    }

    /// Each set of names that the projections may have.
    fn rows(&self) -> impl Iterator<Item = Vec<&str>> {
        let stated = Vec::from_iter(self.arrangement.names.iter().map(String::as_str));
        let usual: &[&[&str]] = if self.arrangement.is_gated {
            &GATED
        } else {
            &UNGATED
        };
        let usual = usual.iter().map(|names| names.to_vec());
        (!stated.is_empty())
            .then_some(stated)
            .into_iter()
            .chain(usual)
    }

    /// The names of the projections right under `module`, if any is there.
    fn names_under(&self, module: &Prefix) -> Option<Vec<&str>> {
        let is_there = |name: &&str| self.checkpoint.has_projection(&module.join(name));
        // Rows share some names, so the one with the most of its own there is taken. Of equals,
        // that is the first.
        let present = |names: &Vec<&str>| names.iter().copied().filter(is_there).count();
        let candidates = self.rows().filter(|names| present(names) > 0);
        candidates.min_by_key(|names| Reverse(present(names)))
    }

    /// Whether `module` has any projection of an expert.
    pub fn has_mlp(&self, module: &Prefix) -> bool {
        self.names_under(module).is_some()
    }

    /// Whether a name within `module` starts as one of the projections right under it does.
    pub fn is_of_stacked(&self, module: &Prefix, name: &str) -> bool {
        let names = self.names_under(module).unwrap_or_default();
        names.iter().any(|own| name.starts_with(own))
    }

    /// One expert in modules of its own. If none is there, the error has the names under `sibling`.
    pub fn single(&self, module: &Prefix, sibling: &Prefix) -> Result<Mlp<'static>> {
        let names = self
            .names_under(module)
            .or_else(|| self.names_under(sibling));
        let names = names.or_else(|| self.rows().next()).unwrap_or_default();
        let projections = self.projections(module, &names)?;
        self.checkpoint.require_only(module, &names, &|_| false)?;
        self.mlp(projections)
    }

    /// How many experts are under `module`.
    pub fn count(&self, module: &Prefix) -> Result<usize> {
        let Some(names) = self.names_under(module) else {
            return Ok(self.numbers(module).max().map_or(0, |last| last + 1));
        };
        let first = self.checkpoint.projection(&module.join(names[0]))?;
        Ok(stacked_shape(&first).first().copied().unwrap_or(0))
    }

    /// The expert of each tensor under `module` that is numbered.
    fn numbers(&self, module: &Prefix) -> impl Iterator<Item = usize> {
        let start = format!("{}.", &**module);
        let names = self.checkpoint.names_under(&start);
        Vec::from_iter(names.filter_map(|name| number_of(&name[start.len()..]))).into_iter()
    }

    /// The `count` routed experts under `module`, each `[hidden, width]` in size.
    pub fn routed(self, module: &Prefix, count: usize, sizes: [usize; 2]) -> Result<Weights<'a>> {
        let has_other_use = |name: &str| {
            name == OF_THE_ROUTER || self.arrangement.others.iter().any(|other| other == name)
        };
        if let Some(names) = self.names_under(module) {
            let projections = self.projections(module, &names)?;
            // Unless the module is just the experts', it has a router too.
            let is_beside =
                |name: &str| !module.ends_with("experts") && !self.is_of_stacked(module, name);
            let is_exempt = |name: &str| has_other_use(name) || is_beside(name);
            self.checkpoint.require_only(module, &names, &is_exempt)?;
            let orientation = self.orientation(&projections, sizes)?;
            let projections = projections
                .into_iter()
                .map(|it| it.orientation(orientation));
            return Ok(Weights::stacked(self.mlp(projections.collect())?));
        }
        if let Some(beyond) = self.numbers(module).filter(|&it| it >= count).min() {
            return Err(self.checkpoint.blame(format_args!(
                "the config gives {count} experts, but {} is there too",
                &*module.join(beyond)
            )));
        }
        // Each expert's own tensors are looked at if it is loaded.
        let is_exempt = |name: &str| has_other_use(name) || number_of(name).is_some();
        self.checkpoint.require_only(module, &[], &is_exempt)?;
        let any = module.join(self.numbers(module).next().unwrap_or(0));
        let module = module.clone();
        Ok(Weights::per_expert(move |expert| {
            self.single(&module.join(expert), &any)
        }))
    }

    fn projections(&self, module: &Prefix, names: &[&str]) -> Result<Vec<Projection<'static>>> {
        let read = |name: &&str| {
            let name = module.join(name);
            let projection = self.checkpoint.projection(&name)?;
            if self.arrangement.is_biased && projection.tensor(Role::Bias).is_none() {
                let message = format!("tensor {}_bias is missing", &*name);
                return Err(self.checkpoint.blame(message));
            }
            Ok(projection)
        };
        names.iter().map(read).collect()
    }

    fn mlp(&self, projections: Vec<Projection<'static>>) -> Result<Mlp<'static>> {
        Ok(match &projections[..] {
            [gate, up, down] => Mlp::separate(gate.clone(), up.clone(), down.clone()),
            [up, down] if !self.arrangement.is_gated => Mlp::ungated(up.clone(), down.clone()),
            [both, down] => match self.is_interleaved(both)? {
                true => Mlp::interleaved(both.clone(), down.clone()),
                false => Mlp::halves(both.clone(), down.clone()),
            },
            _ => {
                return Err(self
                    .checkpoint
                    .blame("an expert has two or three projections"));
            }
        })
    }

    fn is_interleaved(&self, both: &Projection) -> Result<bool> {
        match self.arrangement.is_interleaved {
            Some(stated) => Ok(stated),
            None => require_halves(self.checkpoint, both).map(|()| false),
        }
    }

    /// However codes are packed, a stacked tensor has the outputs whole in one of its dimensions.
    fn orientation(&self, all: &[Projection], [hidden, width]: [usize; 2]) -> Result<Orientation> {
        if let Some(stated) = self.arrangement.orientation {
            return Ok(stated);
        }
        let is_fused = self.arrangement.is_gated && all.len() == 2;
        let outputs = |index: usize| match index + 1 == all.len() {
            true => hidden,
            false if is_fused => 2 * width,
            false => width,
        };
        let has_outputs_in = |axis: usize| {
            let fits = |(index, it)| stacked_shape(it).get(axis) == Some(&outputs(index));
            all.iter().enumerate().all(fits)
        };
        match [1, 2].map(has_outputs_in) {
            [true, true] => {
                let tensor = all[0].tensor(Role::Weight).expect("a projection has one");
                let expected = "a shape that tells inputs from outputs, as the family is not known";
                Err(tensor.unexpected(expected))
            }
            [false, true] => Ok(Orientation::InputsFirst),
            // If neither fits, the backend's error gives the shape to expect.
            _ => Ok(Orientation::OutputsFirst),
        }
    }
}

fn stacked_shape<'a>(projection: &'a Projection) -> &'a [usize] {
    let weight = projection.tensor(Role::Weight);
    weight.expect("a projection has one").shape()
}

/// The number that a name starts with, as `3.up_proj.weight` does.
fn number_of(name: &str) -> Option<usize> {
    let number: u32 = name.split_once('.')?.0.parse().ok()?;
    Some(number as usize)
}
