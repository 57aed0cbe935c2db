//! ggml's structs, as versions 0.11 to 0.25 lay them out. `check` compares them with the host's.
//!
//! A struct's table of functions is flattened into it. Slots that we leave empty are [`Unused`].

use std::ffi::{c_char, c_int, c_void};

pub const API_VERSION: c_int = 2;

// Types of device.
pub const CPU: c_int = 0;
pub const GPU: c_int = 1;
pub const INTEGRATED_GPU: c_int = 2;
pub const ACCELERATOR: c_int = 3;

// Uses of a buffer.
pub const WEIGHTS: c_int = 1;
pub const COMPUTE: c_int = 2;

// Outcomes of a graph.
pub const SUCCESS: c_int = 0;
pub const FAILED: c_int = -1;

// Flags of a tensor.
pub const IS_INPUT: i32 = 1;
pub const IS_TO_COMPUTE: i32 = 16;

// Types of tensor, besides those of weights.
pub const F32: u32 = 0;
pub const I32: u32 = 26;

/// A word that is null in our own structs, and that we never read in the host's.
pub type Unused = usize;

#[repr(C)]
pub struct Tensor {
    pub type_id: u32,
    pub buffer: *const Buffer,
    /// The innermost dimension comes first.
    pub shape: [usize; 4],
    /// In bytes.
    pub strides: [usize; 4],
    pub op: c_int,
    pub parameters: [u32; 16],
    pub flags: i32,
    pub sources: [*const Tensor; 10],
    pub viewed: *const Tensor,
    pub view_offset: usize,
    pub data: *mut u8,
    pub name: [u8; 64],
    pub extra_and_padding: [Unused; 2],
}

#[repr(C)]
pub struct BufferType {
    pub get_name: unsafe extern "C" fn(*const BufferType) -> *const c_char,
    pub alloc_buffer: unsafe extern "C" fn(*const BufferType, usize) -> *mut Buffer,
    pub get_alignment: unsafe extern "C" fn(*const BufferType) -> usize,
    /// The last is `is_host`. Without it, llama.cpp has to hand weights over through `set_tensor`.
    pub sizes_and_is_host: [Unused; 3],
    pub device: Option<&'static Device>,
    pub context: Unused,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct BufferFunctions {
    pub free: Option<unsafe extern "C" fn(&Buffer)>,
    pub get_base: Option<unsafe extern "C" fn(&Buffer) -> *mut u8>,
    pub init_tensor: Unused,
    pub memset_tensor: Option<unsafe extern "C" fn(&Buffer, &Tensor, u8, usize, usize)>,
    pub set_tensor: Option<unsafe extern "C" fn(&Buffer, &Tensor, *const u8, usize, usize)>,
    pub get_tensor: Option<unsafe extern "C" fn(&Buffer, &Tensor, *mut u8, usize, usize)>,
    pub other_copies: [Unused; 3],
    pub clear: Option<unsafe extern "C" fn(&Buffer, u8)>,
    pub reset: Unused,
}

#[repr(C)]
pub struct Buffer {
    pub functions: BufferFunctions,
    pub buffer_type: *const BufferType,
    pub context: *mut c_void,
    pub size: usize,
    pub usage: c_int,
}

#[repr(C)]
pub struct Backend {
    pub guid: &'static [u8; 16],
    pub get_name: unsafe extern "C" fn(*mut Backend) -> *const c_char,
    pub free: unsafe extern "C" fn(*mut Backend),
    pub async_copies_and_plans: [Unused; 10],
    pub graph_compute: unsafe extern "C" fn(*mut Backend, *mut c_void) -> c_int,
    pub events_and_optimizing: [Unused; 3],
    pub device: &'static Device,
    pub context: *mut c_void,
}

/// The first of a device's properties. ggml has zeroed them all, and the rest vary by version.
#[repr(C)]
pub struct Properties {
    pub name: *const c_char,
    pub description: *const c_char,
    pub free_and_total_memory: [usize; 2],
    pub device_type: c_int,
}

#[repr(C)]
pub struct Device {
    pub get_name: unsafe extern "C" fn(*const Device) -> *const c_char,
    pub get_description: unsafe extern "C" fn(*const Device) -> *const c_char,
    pub get_memory: unsafe extern "C" fn(*const Device, *mut usize, *mut usize),
    pub get_type: unsafe extern "C" fn(*const Device) -> c_int,
    pub get_properties: unsafe extern "C" fn(*const Device, &mut Properties),
    pub init_backend: unsafe extern "C" fn(*const Device, *const c_char) -> *mut Backend,
    pub get_buffer_type: unsafe extern "C" fn(*const Device) -> *const BufferType,
    pub host_buffers: [Unused; 2],
    pub supports_op: unsafe extern "C" fn(*const Device, &Tensor) -> bool,
    pub supports_buffer_type: unsafe extern "C" fn(*const Device, *const BufferType) -> bool,
    pub offloading_and_events: [Unused; 4],
    pub registry: &'static Registry,
    pub context: Unused,
}

/// A backend's entry in ggml's registry.
#[repr(C)]
pub struct Registry {
    pub api_version: c_int,
    pub get_name: unsafe extern "C" fn(*const Registry) -> *const c_char,
    pub get_device_count: unsafe extern "C" fn(*const Registry) -> usize,
    pub get_device: unsafe extern "C" fn(*const Registry, usize) -> *const Device,
    pub get_proc_address:
        Option<unsafe extern "C" fn(*const Registry, *const c_char) -> *const c_void>,
    pub context: Unused,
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
