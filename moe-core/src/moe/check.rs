//! The second step of building a layer: the backend checks every projection, and each expert is
//! cut into parts. That fixes the place of every packed byte.

use super::expert::{Expert, Slice};
use super::layout::LayerLayout;
use super::weights::First;
use super::{Checked, Mlp, Plan, Weights};
use crate::base::{Result, limits, within};
use crate::format::{IndexMap, MatrixPart};
use crate::matmul::{Backend, CheckedSource, KernelChoice, MatrixPlan, QuantizeInto};
use crate::tensor::Projection;
use std::ops::Range;
use std::sync::Arc;

impl Plan {
    /// Has `backend` check the weights' settings and shapes. No weight is read or allocated yet.
    pub fn check<'a>(&self, backend: &dyn Backend, weights: &Weights<'a>) -> Result<Checked<'a>> {
        let mut checker = Checker {
            plan: self,
            backend,
            kernels: self.options.kernels()?,
            sources: Vec::new(),
        };
        let mut experts = Vec::new();
        for &expert in &self.loaded {
            let mlp = (weights.routed)(expert, self.config.experts)?;
            self.require_gate_to_fit(mlp.has_gate(), false)?;
            experts.push(checker.expert(&mlp, self.config.width, backend.quantize_into())?);
        }
        if let Some((mlp, width)) = &weights.shared {
            let width = within("shared expert width", *width, limits::WIDTH)?;
            self.require_gate_to_fit(mlp.has_gate(), true)?;
            experts.push(checker.expert(mlp, width, None)?);
        }
        Ok(Checked {
            layout: LayerLayout::new(self, self.options.parts, &experts, weights.shared.is_some()),
            plan: self.clone(),
            experts,
            sources: checker.sources,
        })
    }
}

struct Checker<'p, 'a> {
    plan: &'p Plan,
    backend: &'p dyn Backend,
    kernels: KernelChoice,
    sources: Vec<Arc<CheckedSource<'a>>>,
}

/// Gate or up, as rows of a projection that may hold both.
struct GateOrUp<'a> {
    source: Arc<CheckedSource<'a>>,
    first: usize,
    stride: usize,
}

impl<'a> Checker<'_, 'a> {
    fn read(
        &mut self,
        projection: &Projection<'a>,
        shape: [usize; 2],
        halves: bool,
    ) -> Result<Arc<CheckedSource<'a>>> {
        let source = Arc::new(CheckedSource::new(self.backend, projection, shape, halves)?);
        self.sources.push(source.clone());
        Ok(source)
    }

    fn gate_and_up(
        &mut self,
        first: &First<'a>,
        width: usize,
    ) -> Result<(Option<GateOrUp<'a>>, GateOrUp<'a>)> {
        let hidden = self.plan.config.hidden;
        let mut alone = |projection: &Projection<'a>| -> Result<GateOrUp<'a>> {
            let source = self.read(projection, [width, hidden], false)?;
            Ok(GateOrUp {
                source,
                first: 0,
                stride: 1,
            })
        };
        match first {
            First::Separate(gate, up) => Ok((Some(alone(gate)?), alone(up)?)),
            First::Ungated(up) => Ok((None, alone(up)?)),
            First::Fused { both, interleaved } => {
                let source = self.read(both, [2 * width, hidden], !interleaved)?;
                let (first_of_up, stride) = if *interleaved { (1, 2) } else { (width, 1) };
                let gate = GateOrUp {
                    source: source.clone(),
                    first: 0,
                    stride,
                };
                Ok((
                    Some(gate),
                    GateOrUp {
                        source,
                        first: first_of_up,
                        stride,
                    },
                ))
            }
        }
    }

    fn expert(
        &mut self,
        mlp: &Mlp<'a>,
        width: usize,
        quantize: Option<QuantizeInto>,
    ) -> Result<Expert<MatrixPlan<'a>>> {
        let hidden = self.plan.config.hidden;
        let (gate, up) = self.gate_and_up(&mlp.first, width)?;
        let down = self.read(&mlp.down, [hidden, width], false)?;

        // Parts end where down's groups do, both as stored and as quantized.
        let quantized_group = quantize.map_or(1, |into| into.quantizer.group);
        let unit = least_common_multiple(down.stored.storage.column_unit(), quantized_group);
        let all_columns = down.columns();
        let mut slices = Vec::new();
        for range in cut(all_columns.range.len(), unit, self.plan.options.parts) {
            // The rows of gate and up take the order of down's columns, so activations need no
            // reordering.
            let inner = IndexMap {
                range,
                ..all_columns.clone()
            };
            let mut plan_gate_or_up = |rows: &GateOrUp<'a>| {
                let part = MatrixPart {
                    rows: IndexMap {
                        first: rows.first,
                        stride: rows.stride,
                        ..inner.clone()
                    },
                    columns: rows.source.columns(),
                };
                MatrixPlan::of_part(rows.source.clone(), part, quantize, &self.kernels)
            };
            let gate = gate.as_ref().map(&mut plan_gate_or_up).transpose()?;
            let up = plan_gate_or_up(&up)?;
            let part = MatrixPart {
                rows: IndexMap::new(0..hidden, None),
                columns: inner,
            };
            let mut down = MatrixPlan::of_part(down.clone(), part, quantize, &self.kernels)?
                .with_packed_inputs();
            // The parts' products are summed, so only the first adds the bias.
            if !slices.is_empty() {
                down.form.bias = None;
            }
            slices.push(Slice { gate, up, down });
        }
        Ok(slices)
    }
}

fn least_common_multiple(a: usize, b: usize) -> usize {
    let mut multiples = (1..).map(|times| times * a);
    multiples
        .find(|multiple| multiple.is_multiple_of(b))
        .expect("a · b is one")
}

/// Cuts `columns` at multiples of `unit` into up to `parts` ranges, as evenly as that allows.
fn cut(columns: usize, unit: usize, parts: usize) -> impl Iterator<Item = Range<usize>> {
    let units = columns.div_ceil(unit);
    let parts = parts.min(units);
    let edge = move |part: usize| ((units * part).div_ceil(parts) * unit).min(columns);
    (0..parts).map(move |part| edge(part)..edge(part + 1))
}
