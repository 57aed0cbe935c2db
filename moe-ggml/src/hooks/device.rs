//! What we put in the CPU's device and registry, and in the device for BLAS.

use super::{backend, gpu, guarded};
use crate::host::abi::{Backend, Device, GetProcAddress, Registry, SupportsOp, Tensor};
use crate::host::{Host, Node, Op};
use crate::matching::Product;
use crate::plugin::lock;
use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

type SetUseRef = unsafe extern "C" fn(*mut Backend, bool);
const SET_USE_REF: &CStr = c"ggml_backend_cpu_set_use_ref";

/// The functions that ours have replaced.
struct Stock {
    cpu_supports_op: SupportsOp,
    blas_supports_op: Option<SupportsOp>,
    get_proc_address: Option<GetProcAddress>,
    set_use_ref: Option<SetUseRef>,
}

static STOCK: OnceLock<Stock> = OnceLock::new();

fn stock() -> &'static Stock {
    STOCK.get().expect("it is set before any slot")
}

/// Attaches to the host's CPU device. Call it once, while the host is loading its backends.
pub fn attach() {
    let host = Host::get();
    // SAFETY: the layouts have been checked, and ggml keeps these structs in writable memory for good. It uses
    // none of them while it loads a backend. `SetUseRef` is that function's type.
    unsafe {
        let blas = (host.functions.backend_dev_by_name)(c"BLAS".as_ptr());
        let registry = host.cpu_registry();
        STOCK.get_or_init(|| Stock {
            cpu_supports_op: (*host.cpu).supports_op,
            blas_supports_op: blas.as_ref().map(|blas| blas.supports_op),
            get_proc_address: (*registry).get_proc_address,
            set_use_ref: host.cpu_function(SET_USE_REF),
        });
        (*host.cpu).init_backend = init_backend;
        (*host.cpu).supports_op = cpu_supports_op;
        (*registry).get_proc_address = Some(get_proc_address);
        if let Some(blas) = blas.as_mut() {
            blas.supports_op = blas_supports_op;
        }
    }
    gpu::attach_devices();
}

unsafe extern "C" fn init_backend(device: *mut Device, parameters: *const c_char) -> *mut Backend {
    // SAFETY: these are ggml's arguments, and a new backend is in use by nothing else.
    unsafe {
        let backend = (Host::get().init_stock_backend)(device, parameters);
        if !backend.is_null() {
            backend::attach(backend);
        }
        backend
    }
}

/// The node, and the weight that it multiplies by, if it is a product.
///
/// # Safety
/// The node must be ggml's, and last while the result is used.
unsafe fn with_weight(node: *mut Tensor) -> Option<(Node, Node)> {
    // SAFETY: `node` is null or a tensor that outlives this call.
    let node = unsafe { Node::new(node) }?;
    let is_product = matches!(node.op(), Op::MulMat | Op::MulMatId);
    Some((node, node.source(0).filter(|_| is_product)?))
}

/// llama.cpp asks this of each weight, with a made-up product, for each buffer type that might hold it. A no
/// for the types that repack leaves the weight in the mapped file. The scheduler then asks it of every node.
unsafe extern "C" fn cpu_supports_op(device: *mut Device, node: *mut Tensor) -> bool {
    let keeps_from_repacking = || {
        // SAFETY: the node lasts for this call.
        let Some((node, weight)) = (unsafe { with_weight(node) }) else {
            return Ok(false);
        };
        // A weight that has its data was placed before, perhaps before we were loaded.
        if weight.data().is_null() {
            return Ok(weight.is_repacked() && Product::of(node).is_ok());
        }
        if weight.is_constant() {
            lock(&super::TALLY).note(node, weight, super::buffer::watch_buffer_of);
        }
        Ok(false)
    };
    // SAFETY: these are ggml's arguments.
    guarded(keeps_from_repacking) != Some(true)
        && unsafe { (stock().cpu_supports_op)(device, node) }
}

/// BLAS comes before the CPU for long batches. It would expand our weights to F32 for every product.
unsafe extern "C" fn blas_supports_op(device: *mut Device, node: *mut Tensor) -> bool {
    // SAFETY: these are ggml's arguments, and the node lasts for this call.
    unsafe {
        let is_ours = || Ok(with_weight(node).is_some_and(|(node, _)| Product::of(node).is_ok()));
        stock()
            .blas_supports_op
            .is_some_and(|supports| supports(device, node))
            && guarded(is_ours) != Some(true)
    }
}

unsafe extern "C" fn get_proc_address(
    registry: *mut Registry,
    name: *const c_char,
) -> *const c_void {
    // llama.cpp comes here as it loads a model, which is after it has added the devices of `--rpc`.
    gpu::attach_devices();
    let stock = stock();
    // SAFETY: these are ggml's arguments, of which the name ends in a zero.
    unsafe {
        if stock.set_use_ref.is_some() && CStr::from_ptr(name) == SET_USE_REF {
            return set_use_ref as *const c_void;
        }
        stock
            .get_proc_address
            .map_or(std::ptr::null(), |find| find(registry, name))
    }
}

/// `test-backend-ops` compares a CPU backend with one that it has asked to be the reference. That one must
/// not run on our kernels too.
unsafe extern "C" fn set_use_ref(backend: *mut Backend, is_reference: bool) {
    backend::set_reference(backend, is_reference);
    if let Some(set) = stock().set_use_ref {
        // SAFETY: these are the caller's arguments for that function.
        unsafe { set(backend, is_reference) }
    }
}
