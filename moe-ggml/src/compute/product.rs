//! Products that are no part of a block: MUL_MAT and MUL_MAT_ID.

use super::Scratch;
use super::operand::{Operand, result, rows_apart};
use super::step::WithMatrices;
use crate::plugin::Plugin;
use moe_core::Result;
use moe_core::internal::{FloatSlice, FloatSliceMut, Routed, multiply_by_ids, multiply_each};

impl Scratch {
    /// `products` are dense, and have one input and results that lie apart.
    pub(super) fn multiply_each(&mut self, products: &[WithMatrices]) -> Result<()> {
        let workspace = &mut self.workspace;
        let outputs = products.iter().map(|(product, _)| product.node);
        let input = rows_apart(workspace, &mut self.inputs, products[0].0.input, outputs)?;
        let mut with_outputs = Vec::with_capacity(products.len());
        for (product, matrices) in products {
            with_outputs.push((&matrices[0], FloatSliceMut::new(result(product.node)?)));
        }
        multiply_each(
            &Plugin::get().threads,
            workspace,
            FloatSlice::new(input),
            with_outputs,
        )
    }

    pub(super) fn multiply_by_ids(&mut self, (product, matrices): &WithMatrices) -> Result<()> {
        let workspace = &mut self.workspace;
        let ids = Operand::new(product.ids.expect("it is a product with experts"))?.to_vec();
        // An input with a row for each of a token's experts is as many tokens, each with one id.
        let input = rows_apart(
            workspace,
            &mut self.inputs,
            product.input,
            [product.node].into_iter(),
        )?;
        let routed = Routed {
            input: FloatSlice::new(input),
            ids: &ids,
        };
        let output = FloatSliceMut::new(result(product.node)?);
        multiply_by_ids(&Plugin::get().threads, workspace, matrices, routed, output)
    }
}
