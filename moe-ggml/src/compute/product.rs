//! Products that are no part of a block: MUL_MAT and MUL_MAT_ID.

use super::Scratch;
use super::operand::{copy_of, operands};
use super::step::WithMatrices;
use moe_core::Result;
use moe_core::host::{AnyLinear, FloatSlice, FloatSliceMut, Routed};

impl Scratch {
    /// `products` are dense, and have one input and results that lie apart.
    pub(super) fn multiply_each(&mut self, products: &[WithMatrices]) -> Result<()> {
        let workspace = &mut self.workspace;
        let nodes = Vec::from_iter(products.iter().map(|(product, _)| product.node));
        let (input, outputs) = operands(
            workspace,
            &mut self.inputs,
            (products[0].0.input, 1),
            &nodes,
        )?;
        let matrices = products.iter().map(|(_, matrices)| &matrices[0]);
        let with_outputs = matrices
            .zip(outputs.into_iter().map(FloatSliceMut::new))
            .collect();
        AnyLinear::forward_each(workspace, FloatSlice::new(input), with_outputs)
    }

    pub(super) fn multiply_by_ids(&mut self, (product, matrices): &WithMatrices) -> Result<()> {
        let workspace = &mut self.workspace;
        let ids = copy_of(product.ids.expect("it is a product with experts"))?;
        // An input with a row for each of a token's experts is as many tokens, each with one id.
        let (input, mut outputs) = operands(
            workspace,
            &mut self.inputs,
            (product.input, 1),
            &[product.node],
        )?;
        let routed = Routed {
            input: FloatSlice::new(input),
            ids: &ids,
        };
        let output = FloatSliceMut::new(outputs.remove(0));
        AnyLinear::forward_by_ids(workspace, matrices, routed, output)
    }
}
