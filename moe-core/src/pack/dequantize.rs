//! Expands a quantized matrix to f32, for the layers of a model that run elsewhere.

use super::cut::{Cut, Pick};
use super::layout::STRIP;
use crate::error::within;
use crate::simd::LANES;
use crate::{Backend, Isa, Projection, Result, limits};
use std::sync::Arc;

/// Fills `out` with the weights of `projection`, row-major in `shape` (outputs, inputs).
pub fn dequantize(
    backend: &dyn Backend,
    projection: &Projection,
    shape: [usize; 2],
    out: &mut [f32],
) -> Result<()> {
    let isa = Isa::Auto.resolve()?;
    let width = within("inputs", shape[1], limits::WIDTH)?;
    let source = Arc::new(projection.source(
        backend,
        [within("outputs", shape[0], usize::MAX)?, width],
        false,
    )?);
    source.check_scales()?;
    let columns = Pick::new(0..source.columns(), source.order.clone());
    let cut = Cut {
        source,
        rows: Pick::new(0..shape[0], None),
        columns,
        quantizer: None,
    };
    let layout = cut.layout();
    let mut strip = vec![0; layout.strip_bytes()];
    let mut expanded = vec![[0.0; LANES]; layout.columns()];
    for (index, out) in out.chunks_mut(STRIP * width).enumerate() {
        cut.pack(isa, index, &mut strip)?;
        for (panel, out) in strip
            .chunks(layout.panel_bytes)
            .zip(out.chunks_mut(LANES * width))
        {
            (cut.codec().expand)(isa, &layout, panel, 0, &mut expanded);
            for (column, weights) in expanded
                .iter()
                .enumerate()
                .filter_map(|(at, weights)| Some((cut.columns.get(at)?, weights)))
            {
                out.chunks_mut(width)
                    .zip(weights)
                    .for_each(|(row, &weight)| row[column] = weight);
            }
        }
    }
    Ok(())
}
