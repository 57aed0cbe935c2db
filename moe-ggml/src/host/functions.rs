//! The functions of ggml that we call.

use super::Library;
use super::abi::{
    Backend, Buffer, BufferFunctions, BufferType, ContextSettings, Device, Registry, Tensor,
};
use moe_kernels::Result;
use std::ffi::{c_char, c_int, c_void};

type Context = *mut c_void;
type Graph = *mut c_void;

/// Gives the struct a field for each function, named as in C without `ggml_`.
macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            pub fn find(library: &Library) -> Result<Self> {
                // SAFETY: the types are those in the headers of the versions that we accept.
                unsafe {
                    Ok(Self {
                        $($name: library.function(concat!("ggml_", stringify!($name)))?,)*
                    })
                }
            }
        }
    };
}

functions! {
    fn init(ContextSettings) -> Context;
    fn free(Context);

    fn tensor_overhead() -> usize;
    fn get_name(*const Tensor) -> *const c_char;
    fn get_data(*const Tensor) -> *const c_void;
    fn nbytes(*const Tensor) -> usize;
    fn is_contiguous(*const Tensor) -> bool;
    fn op_desc(*const Tensor) -> *const c_char;

    fn graph_overhead_custom(usize, bool) -> usize;
    fn new_graph_custom(Context, usize, bool) -> Graph;
    fn graph_clear(Graph);
    fn graph_add_node(Graph, *const Tensor);
    fn graph_n_nodes(Graph) -> c_int;
    fn graph_nodes(Graph) -> *const *const Tensor;
    fn can_fuse_subgraph_ext(Graph, *const c_int, c_int, *const c_int, *const c_int, c_int) -> bool;

    fn backend_cpu_buffer_type() -> *const BufferType;
    fn backend_buft_is_host(*const BufferType) -> bool;
    fn backend_buft_get_device(*const BufferType) -> *const Device;
    fn backend_buffer_init(*const BufferType, BufferFunctions, *mut c_void, usize) -> *mut Buffer;
    fn backend_buffer_get_type(*const Buffer) -> *const BufferType;

    fn backend_dev_by_type(c_int) -> *const Device;
    fn backend_dev_backend_reg(*const Device) -> *const Registry;
    fn backend_dev_init(*const Device, *const c_char) -> *mut Backend;
    fn backend_get_device(*const Backend) -> *const Device;
    fn backend_graph_compute(*mut Backend, Graph) -> c_int;
    fn backend_free(*mut Backend);
    fn backend_register(*const Registry);
}
