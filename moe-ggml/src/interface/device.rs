//! Our entry in ggml's registry, and our device.

use super::{BUFFER_TYPE, NAME, backend, guarded, name};
use crate::accept::accepts;
use crate::host::Node;
use crate::host::abi::{self, Backend, BufferType, Device, Properties, Registry, Tensor};
use crate::plugin::Plugin;
use std::ffi::{CStr, c_char, c_int, c_void};

const DESCRIPTION: &CStr = c"moe-kernels";

pub static REGISTRY: Registry = Registry {
    api_version: abi::API_VERSION,
    get_name: name,
    get_device_count: device_count,
    get_device: device,
    get_proc_address: Some(function_named),
    context: 0,
};

pub static DEVICE: Device = Device {
    get_name: name,
    get_description: description,
    get_memory: memory,
    get_type: device_type,
    get_properties: properties,
    init_backend,
    get_buffer_type: our_buffer_type,
    host_buffers: [0; 2],
    supports_op,
    supports_buffer_type,
    offloading_and_events: [0; 4],
    registry: &REGISTRY,
    context: 0,
};

/// The same device, unlisted, for the backends of llama.cpp.
///
/// Weights go to the buffer type of the listed device, and results to that of the backend's. If
/// that is the CPU's, our results share its memory and none has to be copied out.
static DEVICE_IN_HOST_MEMORY: Device = Device {
    get_buffer_type: cpu_buffer_type,
    ..DEVICE
};

extern "C" fn device_count(_: *const Registry) -> usize {
    1
}

extern "C" fn device(_: *const Registry, _: usize) -> *const Device {
    &DEVICE
}

unsafe extern "C" fn function_named(_: *const Registry, name: *const c_char) -> *const c_void {
    // SAFETY: ggml passes a string.
    match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"ggml_backend_set_n_threads" => backend::set_threads as *const c_void,
        _ => std::ptr::null(),
    }
}

extern "C" fn description(_: *const Device) -> *const c_char {
    DESCRIPTION.as_ptr()
}

/// Zeros say that a device has no memory of its own.
unsafe extern "C" fn memory(_: *const Device, free: *mut usize, total: *mut usize) {
    // SAFETY: ggml passes two places to write.
    unsafe {
        free.write(0);
        total.write(0);
    }
}

extern "C" fn device_type(_: *const Device) -> c_int {
    abi::ACCELERATOR
}

extern "C" fn properties(_: *const Device, properties: &mut Properties) {
    properties.name = NAME.as_ptr();
    properties.description = DESCRIPTION.as_ptr();
    properties.device_type = abi::ACCELERATOR;
}

/// llama.cpp calls this for each context, so once the model has been loaded.
extern "C" fn init_backend(_: *const Device, _: *const c_char) -> *mut Backend {
    let start = || {
        let plugin = Plugin::get();
        plugin.say_summary();
        // Other programs put their weights in the backend's buffer type, so that must be ours.
        let device = match plugin.has_been_offered() {
            true => &DEVICE_IN_HOST_MEMORY,
            false => &DEVICE,
        };
        Ok(backend::new(plugin, device))
    };
    guarded(start).unwrap_or_default()
}

extern "C" fn our_buffer_type(_: *const Device) -> *const BufferType {
    &BUFFER_TYPE
}

extern "C" fn cpu_buffer_type(_: *const Device) -> *const BufferType {
    // SAFETY: it takes nothing.
    unsafe { (Plugin::get().host.functions.backend_cpu_buffer_type)() }
}

unsafe extern "C" fn supports_op(_: *const Device, tensor: &Tensor) -> bool {
    let ask = || {
        let plugin = Plugin::get();
        // SAFETY: ggml keeps the graph while it asks.
        let node = unsafe { Node::new(&plugin.host.functions, tensor) };
        Ok(accepts(plugin, node))
    };
    guarded(ask).unwrap_or(false)
}

unsafe extern "C" fn supports_buffer_type(_: *const Device, other: *const BufferType) -> bool {
    let is_host = Plugin::get().host.functions.backend_buft_is_host;
    // SAFETY: ggml passes a buffer type.
    std::ptr::eq(other, &BUFFER_TYPE) || unsafe { is_host(other) }
}
