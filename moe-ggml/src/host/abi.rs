//! The structs of ggml that we reach into, as versions 0.11 to 1.0 lay them out. `check` compares them with
//! the host's. Those of buffers and their types differ among these versions, so we use ggml's functions there.
//!
//! A struct's table of functions is flattened into it. Slots that we never read are [`Unused`].

use std::ffi::{c_char, c_int, c_void};

// Types of device.
pub const CPU: c_int = 0;
pub const GPU: c_int = 1;
pub const INTEGRATED_GPU: c_int = 2;

// Uses of a buffer.
pub const WEIGHTS: c_int = 1;
pub const COMPUTE: c_int = 2;

// Outcomes of a graph.
pub const SUCCESS: c_int = 0;
pub const ABORTED: c_int = 1;
pub const FAILED: c_int = -1;

// Flags of a tensor.
pub const IS_INPUT: i32 = 1;
pub const IS_OUTPUT: i32 = 2;
pub const IS_TO_COMPUTE: i32 = 16;

// Types of tensor.
pub const F32: u32 = 0;
pub const Q8_0: u32 = 8;
pub const I8: u32 = 24;
pub const I32: u32 = 26;

/// A custom operation with this many tasks runs on every thread.
pub const ALL_THREADS: c_int = -1;

pub type Unused = usize;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Tensor {
    pub type_id: u32,
    pub buffer: *mut Buffer,
    /// The innermost dimension comes first.
    pub shape: [usize; 4],
    /// The stride of each dimension, in bytes.
    pub strides: [usize; 4],
    pub op: c_int,
    pub parameters: [u32; 16],
    pub flags: i32,
    pub sources: [*mut Tensor; 10],
    pub viewed: *mut Tensor,
    pub view_offset: usize,
    pub data: *mut u8,
    pub name: [u8; 64],
    pub extra_and_padding: [Unused; 2],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Graph {
    pub capacity: c_int,
    pub node_count: c_int,
    pub leaf_count: c_int,
    pub nodes: *mut *mut Tensor,
    pub tables_and_order: [Unused; 8],
    /// The scheduler gives each graph that it makes a number of its own. Others have zero.
    pub uid: u64,
}

pub type FreeBuffer = unsafe extern "C" fn(*mut Buffer);
/// Fills a tensor, given the value of each byte, an offset and a size.
pub type FillTensor = unsafe extern "C" fn(*mut Buffer, *mut Tensor, u8, usize, usize);
/// Writes to a tensor, given the new bytes, an offset and a size.
pub type SetTensor = unsafe extern "C" fn(*mut Buffer, *mut Tensor, *const c_void, usize, usize);
pub type ClearBuffer = unsafe extern "C" fn(*mut Buffer, u8);

/// The start of a buffer.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Buffer {
    pub free: Option<FreeBuffer>,
    pub base_and_init: [Unused; 2],
    pub memset_tensor: Option<FillTensor>,
    pub set_tensor: Option<SetTensor>,
    pub reads_and_copies: [Unused; 4],
    pub clear: Option<ClearBuffer>,
}

pub type FreeBackend = unsafe extern "C" fn(*mut Backend);
pub type Compute = unsafe extern "C" fn(*mut Backend, *mut Graph) -> c_int;
/// Starts a write to a tensor, given the new bytes, an offset and a size.
pub type Upload = unsafe extern "C" fn(*mut Backend, *mut Tensor, *const c_void, usize, usize);
/// Starts a copy, given the backends and then the tensors, each with the source first. It may decline.
pub type CopyTensor =
    unsafe extern "C" fn(*mut Backend, *mut Backend, *mut Tensor, *mut Tensor) -> bool;
/// Older versions pass no third argument.
pub type Optimize = unsafe extern "C" fn(*mut Backend, *mut Graph, Unused);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Backend {
    pub guid_and_name: [Unused; 2],
    pub free: FreeBackend,
    pub set_tensor_async: Option<Upload>,
    pub other_transfers: [Unused; 3],
    pub cpy_tensor_async: Option<CopyTensor>,
    pub synchronize_and_plans: [Unused; 5],
    pub graph_compute: Compute,
    pub events: [Unused; 2],
    pub graph_optimize: Option<Optimize>,
    pub device: *mut Device,
}

pub type InitBackend = unsafe extern "C" fn(*mut Device, *const c_char) -> *mut Backend;
pub type SupportsOp = unsafe extern "C" fn(*mut Device, *mut Tensor) -> bool;

#[repr(C)]
pub struct Device {
    pub names_and_properties: [Unused; 5],
    pub init_backend: InitBackend,
    pub buffer_types: [Unused; 3],
    pub supports_op: SupportsOp,
    pub offloading_and_events: [Unused; 5],
    pub registry: *mut Registry,
}

pub type GetProcAddress = unsafe extern "C" fn(*mut Registry, *const c_char) -> *const c_void;

/// A backend's entry in ggml's registry.
#[repr(C)]
pub struct Registry {
    pub api_version: c_int,
    pub get_name: Option<extern "C" fn(*mut Registry) -> *const c_char>,
    pub get_device_count: Option<extern "C" fn(*mut Registry) -> usize>,
    pub get_device: Unused,
    pub get_proc_address: Option<GetProcAddress>,
    /// In one that we make, later versions find null for any slots that they have added.
    pub context_and_room: [Unused; 8],
}

#[repr(C)]
pub struct Feature {
    pub name: *const c_char,
    pub value: *const c_char,
}

#[repr(C)]
pub struct ContextSettings {
    pub bytes: usize,
    pub memory: *mut c_void,
    pub holds_no_data: bool,
}

/// A custom operator, which gets its node, the number of its thread, the count of those, and a pointer of the user's.
pub type CustomOp = unsafe extern "C" fn(*mut Tensor, c_int, c_int, *mut c_void);
