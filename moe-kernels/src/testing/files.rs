//! Writes safetensors files with the reference library.

use super::sample::Owned;
use safetensors::tensor::TensorView;

/// The bytes of a file that holds these tensors.
pub fn safetensors<'a>(tensors: impl IntoIterator<Item = (&'a String, &'a Owned)>) -> Vec<u8> {
    let view = |(name, tensor): (&'a String, &'a Owned)| {
        let dtype = serde_json::from_value(tensor.dtype.to_string().into())
            .expect("a dtype that safetensors has");
        (
            name,
            TensorView::new(dtype, tensor.shape.clone(), &tensor.bytes)
                .expect("a shape that fits the bytes"),
        )
    };
    safetensors::serialize(tensors.into_iter().map(view), None).expect("valid tensors")
}
