//! Checked views of tensors, and the containers that they come from.

mod checkpoint;
mod code_view;
mod data;
mod file;
mod projection;
mod view;
mod window;

pub use checkpoint::{
    CONFIG, Checkpoint, Conventions, INDEX, ModuleRules, Prefix, QuantMethod, SINGLE, Schemes,
    Settings, Shard, choose_gguf, gguf_files_in, has_whole_gguf_header,
};
pub(crate) use code_view::StoredForm;
pub use code_view::{Along, CodeView, CodeWriter};
pub use projection::{Orientation, Packing, Projection, QuantConfig, Role};
pub use view::Tensor;
pub use window::{Window, WindowMut};
