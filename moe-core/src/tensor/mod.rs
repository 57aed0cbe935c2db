//! Checked views of tensors, in memory or in a file.

mod code_view;
mod data;
mod file;
mod prefix;
mod projection;
mod view;
mod window;

pub use code_view::{Along, CodeView};
pub use file::{OpenFile, TensorFile};
pub use prefix::Prefix;
pub use projection::{Orientation, Packing, Projection, QuantConfig, Role};
pub use view::Tensor;
pub use window::Window;
