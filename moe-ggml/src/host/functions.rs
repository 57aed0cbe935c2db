//! The functions of ggml that we call.

use super::Library;
use super::abi::{Backend, Buffer, ContextSettings, CustomOp, Device, Graph, Registry, Tensor};
use moe_core::Result;
use std::ffi::{c_char, c_int, c_void};

type Context = *mut c_void;
type BufferType = *mut c_void;
type Event = *mut c_void;
type Node = *mut Tensor;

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
    fn get_name(Node) -> *const c_char;
    fn get_data(Node) -> *const c_void;
    fn nbytes(Node) -> usize;
    fn is_contiguous(Node) -> bool;
    fn op_desc(Node) -> *const c_char;

    fn new_tensor_3d(Context, u32, usize, usize, usize) -> Node;
    fn custom_4d(Context, u32, usize, usize, usize, usize, *mut Node, c_int, CustomOp, c_int, *mut c_void) -> Node;
    fn mul_mat_id(Context, Node, Node, Node) -> Node;
    fn swiglu_split(Context, Node, Node) -> Node;
    fn mul(Context, Node, Node) -> Node;
    fn add(Context, Node, Node) -> Node;
    fn add_inplace(Context, Node, Node) -> Node;
    fn view_2d(Context, Node, usize, usize, usize, usize) -> Node;
    fn view_3d(Context, Node, usize, usize, usize, usize, usize, usize) -> Node;
    fn reshape_3d(Context, Node, usize, usize, usize) -> Node;
    fn repeat(Context, Node, Node) -> Node;
    fn get_rows(Context, Node, Node) -> Node;
    fn set_rows(Context, Node, Node, Node) -> Node;

    fn graph_overhead_custom(usize, bool) -> usize;
    fn new_graph_custom(Context, usize, bool) -> *mut Graph;
    fn build_forward_expand(*mut Graph, Node);
    fn graph_add_node(*mut Graph, Node);
    fn graph_n_nodes(*mut Graph) -> c_int;
    fn graph_nodes(*mut Graph) -> *mut Node;
    fn can_fuse_subgraph_ext(*mut Graph, *const c_int, c_int, *const c_int, *const c_int, c_int) -> bool;

    fn backend_cpu_buffer_type() -> BufferType;
    fn backend_cpu_buffer_from_ptr(*mut c_void, usize) -> *mut Buffer;
    fn backend_alloc_ctx_tensors_from_buft(Context, BufferType) -> *mut Buffer;
    fn backend_buft_alloc_buffer(BufferType, usize) -> *mut Buffer;
    fn backend_buft_get_device(BufferType) -> *mut Device;
    fn backend_buffer_get_type(*mut Buffer) -> BufferType;
    fn backend_buffer_get_base(*mut Buffer) -> *mut u8;
    fn backend_buffer_get_alignment(*mut Buffer) -> usize;
    fn backend_buffer_get_alloc_size(*mut Buffer, Node) -> usize;
    fn backend_buffer_get_usage(*mut Buffer) -> c_int;
    fn backend_buffer_is_host(*mut Buffer) -> bool;
    fn backend_buffer_clear(*mut Buffer, u8);
    fn backend_buffer_free(*mut Buffer);
    fn backend_tensor_set(Node, *const c_void, usize, usize);
    fn backend_tensor_memset(Node, u8, usize, usize);
    fn backend_tensor_alloc(*mut Buffer, Node, *mut u8) -> c_int;
    fn backend_view_init(Node) -> c_int;
    fn backend_tensor_set_async(*mut Backend, Node, *const c_void, usize, usize);
    fn backend_tensor_get_async(*mut Backend, Node, *mut c_void, usize, usize);
    fn backend_tensor_copy_async(*mut Backend, *mut Backend, Node, Node);

    fn backend_dev_count() -> usize;
    fn backend_dev_get(usize) -> *mut Device;
    fn backend_dev_type(*mut Device) -> c_int;
    fn backend_dev_memory(*mut Device, *mut usize, *mut usize);
    fn backend_dev_offload_op(*mut Device, Node) -> bool;
    fn backend_dev_buffer_type(*mut Device) -> BufferType;
    fn backend_dev_init(*mut Device, *const c_char) -> *mut Backend;
    fn backend_dev_host_buffer_type(*mut Device) -> BufferType;
    fn backend_dev_by_type(c_int) -> *mut Device;
    fn backend_dev_by_name(*const c_char) -> *mut Device;
    fn backend_dev_backend_reg(*mut Device) -> *mut Registry;
    fn backend_reg_get_proc_address(*mut Registry, *const c_char) -> *const c_void;
    fn backend_get_device(*mut Backend) -> *mut Device;
    fn backend_graph_compute(*mut Backend, *mut Graph) -> c_int;
    fn backend_graph_compute_async(*mut Backend, *mut Graph) -> c_int;
    fn backend_supports_op(*mut Backend, Node) -> bool;
    fn backend_synchronize(*mut Backend);
    fn backend_name(*mut Backend) -> *const c_char;
    fn backend_free(*mut Backend);

    fn backend_event_new(*mut Device) -> Event;
    fn backend_event_record(Event, *mut Backend);
    fn backend_event_synchronize(Event);
    fn backend_event_free(Event);
}
