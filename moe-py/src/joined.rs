//! Dense layers that read the same input, such as q, k and v, in one product.
//!
//! A host calls them one by one. The first call multiplies by all their weights, and the thread
//! keeps the result for the others. They compare the input's bytes, so it is never stale.

use moe_kernels::internal::{FloatSlice, FloatSliceMut};
use moe_kernels::{Dtype, Error, Linear, Workspace};
use std::cell::Cell;
use std::ops::Range;
use std::sync::{Arc, Weak};

/// Longer products hide what a call costs, and would take more memory to keep.
pub const MOST_TOKENS: usize = 16;

/// One layer's place in the whole.
pub struct Member {
    pub whole: Arc<Linear>,
    pub outputs: Range<usize>,
}

/// The last product with a whole.
#[derive(Default)]
struct Product {
    whole: Weak<Linear>,
    input_dtype: Option<Dtype>,
    input: Vec<u8>,
    /// `[token][output]`.
    output: Vec<f32>,
    /// The first output of each member that has had its share. One that calls again starts anew.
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
        mut output: FloatSliceMut,
    ) -> Result<(), Error> {
        let (dtype, bytes) = stored;
        let pitch = self.whole.out_features();
        // After an error it is not put back, so a part of a product is never served.
        let mut product = LAST.take();
        let is_ready = product.whole.as_ptr() == Arc::as_ptr(&self.whole)
            && !product.served.contains(&self.outputs.start)
            && product.input_dtype == Some(dtype)
            && product.input == bytes;
        if !is_ready {
            let tokens = input.count() / self.whole.in_features();
            product.output.resize(tokens * pitch, 0.0);
            let all = FloatSliceMut::new(&mut product.output);
            self.whole.forward_erased(workspace, input, all)?;
            product.whole = Arc::downgrade(&self.whole);
            product.input_dtype = Some(dtype);
            bytes.clone_into(&mut product.input);
            product.served.clear();
        }
        let width = self.outputs.len();
        for (token, all) in product.output.chunks(pitch).enumerate() {
            let own = output.slice(token * width..(token + 1) * width);
            own.copy_from(&all[self.outputs.clone()]);
        }
        product.served.push(self.outputs.start);
        LAST.set(product);
        Ok(())
    }
}
