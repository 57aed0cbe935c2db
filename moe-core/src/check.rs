//! Phase two of building a layer: the backend checks every projection, which fixes the place of every packed byte.

use crate::config::Plan;
use crate::driver::blueprint::{Blueprint, Expert, Matrix, Slice};
use crate::error::{Error, Result, within};
use crate::kernel::{switch::Selection, table::Codec};
use crate::load::Checked;
use crate::pack::cut::{Cut, Pick};
use crate::pack::layout::STRIP;
use crate::pack::{quantize::Quantizer, source::Source};
use crate::weights::First;
use crate::{Backend, Mlp, Projection, Weights, limits};
use std::collections::BTreeSet;
use std::sync::Arc;

impl Plan {
    /// Has `backend` check the weights' settings and shapes. No weight is read or allocated yet.
    pub fn check<'a>(&self, backend: &dyn Backend, weights: &Weights<'a>) -> Result<Checked<'a>> {
        let loaded: Vec<usize> = self
            .map
            .iter()
            .flatten()
            .copied()
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();
        let cuts = (0..self.parts).map(|_| Vec::new()).collect();
        let mut builder = Builder {
            plan: self,
            backend,
            cuts,
            bytes: vec![0; self.parts],
            selections: Vec::new(),
            sources: Vec::new(),
        };
        let mut experts = Vec::new();
        for &expert in &loaded {
            let mlp = (weights.expert)(expert, self.config.experts)?;
            experts.push(builder.expert(&mlp, self.config.width, backend.quantizer())?);
        }
        if let Some((mlp, width)) = &weights.shared {
            experts.push(builder.expert(
                mlp,
                within("shared expert width", *width, limits::WIDTH)?,
                None,
            )?);
        }
        let slots = self.map.iter().map(|expert| {
            loaded
                .binary_search(expert.as_ref()?)
                .ok()
                .map(|slot| slot as u32)
        });
        let blueprint = Blueprint::new(self, slots.collect(), experts, weights.shared.is_some());
        let Builder {
            cuts,
            bytes,
            sources,
            ..
        } = builder;
        Ok(Checked {
            blueprint,
            cuts,
            part_bytes: bytes,
            sources,
        })
    }
}

struct Builder<'p, 'a> {
    plan: &'p Plan,
    backend: &'p dyn Backend,
    /// For each part, its matrices in the order of their bytes.
    cuts: Vec<Vec<Cut<'a>>>,
    bytes: Vec<usize>,
    selections: Vec<(&'static Codec, Arc<Selection>)>,
    sources: Vec<Arc<Source<'a>>>,
}

/// A checked projection.
#[derive(Clone)]
struct Read<'a> {
    source: Arc<Source<'a>>,
    bias: Option<Vec<f32>>,
}

impl<'a> Builder<'_, 'a> {
    fn read(
        &mut self,
        projection: &Projection<'a>,
        shape: [usize; 2],
        halves: bool,
        quantizing: bool,
    ) -> Result<Read<'a>> {
        let source = Arc::new(projection.source(self.backend, shape, halves)?);
        if quantizing && source.codec.is_integer {
            return Err(source
                .codes
                .tensor
                .unexpected("BF16, F16, F32 or FP8 weights to quantize"));
        }
        let bias = projection
            .bias
            .as_ref()
            .map(|bias| bias.expect_shape(&shape[..1])?.to_finite());
        self.sources.push(source.clone());
        Ok(Read {
            source,
            bias: bias.transpose()?,
        })
    }

    fn expert(
        &mut self,
        mlp: &Mlp<'a>,
        width: usize,
        quantizer: Option<Quantizer>,
    ) -> Result<Expert> {
        let (config, quantizing) = (&self.plan.config, quantizer.is_some());
        if config.activation.is_gated() == matches!(mlp.first, First::Ungated(_)) {
            let [expected, found] = if config.activation.is_gated() {
                ["a gate", "none"]
            } else {
                ["no gate", "one"]
            };
            return Err(Error::mismatch(
                format_args!("activation {:?}", config.activation),
                expected,
                found,
            ));
        }
        // Each of gate and up, with the first of its rows and the step between them.
        let shape = [width, config.hidden];
        let (gate, up) = match &mlp.first {
            First::Separate(gate, up) => (
                Some((self.read(gate, shape, false, quantizing)?, 0, 1)),
                (self.read(up, shape, false, quantizing)?, 0, 1),
            ),
            First::Fused { both, interleaved } => {
                let both = self.read(both, [2 * width, config.hidden], !interleaved, quantizing)?;
                let (up, step) = if *interleaved { (1, 2) } else { (width, 1) };
                (Some((both.clone(), 0, step)), (both, up, step))
            }
            First::Ungated(up) => (None, (self.read(up, shape, false, quantizing)?, 0, 1)),
        };
        let down = self.read(&mlp.down, [config.hidden, width], false, quantizing)?;
        // Parts end where down's groups do. Any reordering of its columns is folded into the rows of gate and up.
        let (columns, order) = (down.source.columns(), &down.source.order);
        let unit = down.source.cut_unit();
        let group = quantizer.map_or(1, |quantizer| quantizer.group);
        let unit = (1..=group)
            .map(|times| times * unit)
            .find(|unit| unit.is_multiple_of(group))
            .unwrap_or(unit);
        let parts = self.plan.parts.min(columns.div_ceil(unit));
        let mut slices = Vec::new();
        for part in 0..parts {
            let edge =
                |part: usize| ((columns.div_ceil(unit) * part).div_ceil(parts) * unit).min(columns);
            let inner = Pick::new(edge(part)..edge(part + 1), order.clone());
            let mut first = |(read, first, step): &(Read<'a>, usize, usize)| {
                let columns = Pick::new(0..read.source.columns(), read.source.order.clone());
                self.matrix(
                    part,
                    read,
                    Pick {
                        first: *first,
                        step: *step,
                        ..inner.clone()
                    },
                    columns,
                    quantizer,
                )
            };
            let (gate, up) = (gate.as_ref().map(&mut first).transpose()?, first(&up)?);
            let mut down = self.matrix(
                part,
                &down,
                Pick::new(0..config.hidden, None),
                inner,
                quantizer,
            )?;
            down.order = None;
            down.bias = down.bias.filter(|_| part == 0);
            slices.push(Slice { gate, up, down });
        }
        Ok(Expert { slices })
    }

    fn matrix(
        &mut self,
        part: usize,
        read: &Read<'a>,
        rows: Pick,
        columns: Pick,
        quantizer: Option<Quantizer>,
    ) -> Result<Matrix> {
        let padded = 0..rows.range.len().next_multiple_of(STRIP);
        let bias = read.bias.as_ref().map(|bias| {
            padded
                .map(|row| rows.get(row).map_or(0.0, |row| bias[row]))
                .collect()
        });
        let order = columns.order.clone();
        let cut = Cut {
            source: read.source.clone(),
            rows,
            columns,
            quantizer,
        };
        let bytes = self.bytes[part]..self.bytes[part].saturating_add(cut.bytes());
        let matrix = Matrix {
            layout: cut.layout(),
            bytes,
            kernels: self.selection(cut.codec())?,
            wild: false,
            order,
            bias,
        };
        self.bytes[part] = matrix.bytes.end;
        self.cuts[part].push(cut);
        Ok(matrix)
    }

    fn selection(&mut self, codec: &'static Codec) -> Result<Arc<Selection>> {
        if let Some((_, known)) = self
            .selections
            .iter()
            .find(|(known, _)| std::ptr::eq(*known, codec))
        {
            return Ok(known.clone());
        }
        let options = &self.plan.config.options;
        let selection = Arc::new(Selection::new(
            codec,
            self.plan.isa,
            options.precision,
            options.forced,
        )?);
        self.selections.push((codec, selection.clone()));
        Ok(selection)
    }
}
