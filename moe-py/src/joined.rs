//! Dense layers that read the same input, such as q, k and v, in one product.
//!
//! A host calls them one by one. The first call multiplies by all their weights, and the thread
//! keeps the result for the others. They compare the input's bytes, so it is never stale. Each
//! output keeps the error budget by itself.

use moe_kernels::host::{AnyLinear, FloatSlice, FloatSliceMut};
use moe_kernels::{Dtype, Error, Linear, Workspace};
use std::cell::Cell;
use std::sync::{Arc, Weak};

/// Longer products hide what a call costs, and would take more memory to keep.
pub const MOST_TOKENS: usize = 16;

/// One layer's place among those that it has been joined with.
pub struct Member {
    pub all: Arc<[Arc<Linear>]>,
    pub index: usize,
}

/// The last product with some joined layers.
#[derive(Default)]
struct Product {
    layers: Option<Weak<[Arc<Linear>]>>,
    input_dtype: Option<Dtype>,
    input: Vec<u8>,
    /// `[layer][token][output]`.
    outputs: Vec<Vec<f32>>,
    /// The members that have had their share. One that calls again starts anew.
    served: Vec<usize>,
}

thread_local! {
    static LAST: Cell<Product> = Cell::default();
}

impl Member {
    /// `stored` is the type and bytes of `input`.
    pub fn forward(
        &self,
        workspace: &mut Workspace,
        input: FloatSlice,
        stored: (Dtype, &[u8]),
        output: FloatSliceMut,
    ) -> Result<(), Error> {
        let (dtype, bytes) = stored;
        let own = Arc::downgrade(&self.all);
        // After an error it is not put back, so a part of a product is never served.
        let mut product = LAST.take();
        let is_ready = product.layers.as_ref().is_some_and(|it| it.ptr_eq(&own))
            && !product.served.contains(&self.index)
            && product.input_dtype == Some(dtype)
            && product.input == bytes;
        if !is_ready {
            let tokens = input.count() / self.all[0].in_features();
            product.outputs.resize_with(self.all.len(), Vec::new);
            let pairs = self
                .all
                .iter()
                .zip(&mut product.outputs)
                .map(|(layer, values)| {
                    values.resize(tokens * layer.out_features(), 0.0);
                    (layer.as_host(), FloatSliceMut::new(values))
                });
            AnyLinear::forward_each(workspace, input, pairs.collect())?;
            product.layers = Some(own);
            product.input_dtype = Some(dtype);
            bytes.clone_into(&mut product.input);
            product.served.clear();
        }
        output.copy_from(&product.outputs[self.index]);
        product.served.push(self.index);
        LAST.set(product);
        Ok(())
    }
}
