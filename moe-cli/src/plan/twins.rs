//! Generated experts that run on the same kernels as a layer whose weights are not there.

use super::sizes::{Kind, Packing};
use crate::bench::supply::Generated;
use anyhow::{Context, Result};
use moe_kernels::backend::N_TILE;
use moe_kernels::checkpoint::Shape;
use moe_kernels::selftest::all_subjects;
use moe_kernels::selftest::sample::{Draw, SampleExperts, Variant};
use moe_kernels::{Activation, AnyFormat};
use std::sync::LazyLock;
use std::thread;

/// A larger expert is slow to generate, and takes as long for each weight. So it is made narrower.
const MOST_WEIGHTS: usize = 48 << 20;
/// The blocks of every format divide this.
const BLOCK: usize = 256;

/// The shape in which a kind of layer is timed.
pub fn shape_of(kind: &Kind) -> Shape {
    let shape = kind.shape;
    let widest = MOST_WEIGHTS / (shape.expert_weights() / shape.width) / BLOCK * BLOCK;
    Shape {
        width: shape.width.min(widest.max(BLOCK)),
        ..shape
    }
}

pub fn of(kind: &Kind, activation: Activation) -> Result<Generated> {
    static BACKENDS: LazyLock<[AnyFormat; 2]> =
        LazyLock::new(|| [false, true].map(|widen| AnyFormat::new().widen_codebooks(widen)));
    let shape = shape_of(kind);
    let Shape { hidden, width, .. } = shape;
    let last = kind.matrices.len() - 1;
    // Without a gate the first is not used, and is a second up.
    let matrices = [
        (0, [width, hidden]),
        (last - 1, [width, hidden]),
        (last, [hidden, width]),
    ];
    let mut is_widened = false;
    let mut orders = Vec::new();
    for (index, shape) in matrices {
        let variant = nearest(kind.matrices[index], shape[1])?;
        is_widened |= variant.name.ends_with("-wide");
        orders.push((variant, shape));
    }
    let expert = thread::scope(|scope| {
        let makers = [0, 1, 2].map(|index| {
            let (variant, shape) = orders[index];
            scope.spawn(move || (variant.make)(&mut Draw::new(index as u64), shape))
        });
        makers.map(|maker| maker.join().expect("making a sample does not panic"))
    });
    Ok(Generated {
        shape,
        samples: SampleExperts {
            experts: vec![expert],
            hidden,
        },
        backend: &BACKENDS[usize::from(is_widened)],
        activation,
    })
}

/// Of the samples that have the same kernels, the one that is nearest in size for so many `inputs`.
fn nearest(packing: Packing, inputs: usize) -> Result<&'static Variant> {
    let is_same = |table: &&'static _| std::ptr::eq(*table, packing.table);
    let mut candidates = Vec::new();
    for subject in all_subjects()
        .iter()
        .filter(|it| it.tables.iter().any(is_same))
    {
        for variant in subject.variants {
            let distance = subject.inspect(variant, [N_TILE, inputs], |plan| {
                let serves = is_same(&plan.table()) && !plan.is_reordered();
                serves.then(|| (plan.bytes_per_weight() - packing.bytes_per_weight).abs())
            });
            candidates.extend(distance.map(|distance| (distance, variant)));
        }
    }
    let nearest = candidates.into_iter().min_by(|a, b| a.0.total_cmp(&b.0));
    let (_, variant) = nearest.with_context(|| format!("{} cannot be generated", packing.table))?;
    Ok(variant)
}
