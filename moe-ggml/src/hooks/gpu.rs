//! What we put in each GPU's device and backends, so that long batches can be divided.

use super::{backend, guarded};
use crate::divide::{self, Gpu};
use crate::host::abi::{self, Backend, Device, Tensor, Unused};
use crate::host::{GpuBackend, Graph, Host, Node};
use crate::matching::product_summed_by;
use crate::plugin::{Plugin, lock};
use crate::report;
use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};
use std::ptr::with_exposed_provenance_mut;
use std::sync::{Arc, Mutex};

/// By the address of each GPU's device, the functions that ours have replaced.
static DEVICES: Mutex<BTreeMap<usize, (abi::InitBackend, abi::SupportsOp)>> =
    Mutex::new(BTreeMap::new());
/// By the address of their backend.
static ATTACHED: Mutex<BTreeMap<usize, Arc<Attached>>> = Mutex::new(BTreeMap::new());

struct Attached {
    /// The backend as it was.
    stock: Backend,
    gpu: Mutex<Gpu>,
}

// SAFETY: llama.cpp uses a backend, and the graphs that are scheduled on it, from one thread at a time.
unsafe impl Send for Attached {}
// SAFETY: all that changes is behind the mutex.
unsafe impl Sync for Attached {}

impl Attached {
    fn of(backend: *mut Backend) -> Arc<Self> {
        lock(&ATTACHED)[&backend.addr()].clone()
    }

    /// Gives nothing for the calls that a [`Gpu`] itself makes on its backend, which thus run as stock.
    fn with<T>(&self, act: impl FnOnce(&mut Gpu) -> T) -> Option<T> {
        self.gpu.try_lock().ok().map(|mut gpu| act(&mut gpu))
    }
}

pub fn is_attached(backend: *mut Backend) -> bool {
    lock(&ATTACHED).contains_key(&backend.addr())
}

/// Attaches to the GPUs that are new. A host may add devices at any time before it loads a model.
pub fn attach_devices() {
    let host = Host::get();
    if !host.graphs_have_uids || Plugin::get().settings.divider().is_none() {
        return;
    }
    let functions = host.functions;
    let mut known = lock(&DEVICES);
    // SAFETY: the layouts have been checked, and ggml keeps its devices in writable memory for good. A thread that is
    // using one finds either function in each slot, and both are valid.
    unsafe {
        for device in
            (0..(functions.backend_dev_count)()).map(|index| (functions.backend_dev_get)(index))
        {
            let is_gpu =
                [abi::GPU, abi::INTEGRATED_GPU].contains(&(functions.backend_dev_type)(device));
            if is_gpu && !known.contains_key(&device.addr()) {
                known.insert(
                    device.expose_provenance(),
                    ((*device).init_backend, (*device).supports_op),
                );
                ((*device).init_backend, (*device).supports_op) = (init_backend, supports_op);
            }
        }
    }
}

/// A GPU would take the sum of experts that run on the CPU. It is refused, so that the sum joins the CPU's one call,
/// and a token's result crosses the link once and not once for each expert.
unsafe extern "C" fn supports_op(device: *mut Device, node: *mut Tensor) -> bool {
    let (_, stock) = lock(&DEVICES)[&device.addr()];
    // SAFETY: these are ggml's arguments. A node that is noted is used only if it comes again in a split.
    unsafe {
        let is_of_cpu = |node: Node| {
            divide::note_question(node);
            let offloads = |device: usize, product: Node| {
                (Host::get().functions.backend_dev_offload_op)(
                    with_exposed_provenance_mut(device),
                    product.raw(),
                )
            };
            product_summed_by(node)
                .is_some_and(|it| !lock(&DEVICES).keys().any(|&device| offloads(device, it)))
        };
        guarded(|| Ok(Node::new(node).is_some_and(is_of_cpu))) != Some(true) && stock(device, node)
    }
}

unsafe extern "C" fn init_backend(device: *mut Device, parameters: *const c_char) -> *mut Backend {
    let (stock, _) = lock(&DEVICES)[&device.addr()];
    // SAFETY: these are ggml's arguments. A new backend is in use by nothing else, and outlasts our `Gpu`.
    unsafe {
        let backend = stock(device, parameters);
        let slots = backend.as_mut().filter(|it| it.set_tensor_async.is_some());
        if let Some((slots, divider)) = slots.zip(Plugin::get().settings.divider()) {
            let attached = Attached {
                stock: *slots,
                gpu: Mutex::new(Gpu::new(GpuBackend::new(backend), divider)),
            };
            lock(&ATTACHED).insert(backend.addr(), Arc::new(attached));
            slots.set_tensor_async = Some(set_tensor_async);
            slots.cpy_tensor_async = Some(cpy_tensor_async);
            slots.graph_optimize = Some(graph_optimize);
            slots.graph_compute = graph_compute;
            slots.free = free;
        }
        backend
    }
}

unsafe extern "C" fn set_tensor_async(
    backend: *mut Backend,
    tensor: *mut Tensor,
    bytes: *const c_void,
    offset: usize,
    size: usize,
) {
    let attached = Attached::of(backend);
    // SAFETY: these are ggml's arguments, and only a backend with this function is attached to.
    unsafe {
        let hold = |gpu: &mut Gpu| {
            Node::new(tensor).is_some_and(|it| gpu.holds_upload(bytes.cast(), it, offset, size))
        };
        if guarded(|| Ok(attached.with(hold))) != Some(Some(true)) {
            attached.stock.set_tensor_async.expect("it is there")(
                backend, tensor, bytes, offset, size,
            )
        }
    }
}

unsafe extern "C" fn cpy_tensor_async(
    source: *mut Backend,
    backend: *mut Backend,
    from: *mut Tensor,
    to: *mut Tensor,
) -> bool {
    let attached = Attached::of(backend);
    // SAFETY: these are ggml's arguments. Only the memory that the tensors view is used after this call.
    unsafe {
        let tensors = Node::new(from)
            .zip(Node::new(to))
            .filter(|_| source == backend);
        let hold = |gpu: &mut Gpu| tensors.is_some_and(|(from, to)| gpu.holds_copy(from, to));
        guarded(|| Ok(attached.with(hold))) == Some(Some(true))
            || attached
                .stock
                .cpy_tensor_async
                .is_some_and(|copy| copy(source, backend, from, to))
    }
}

/// The scheduler calls this with each new split, before it allocates the graph.
unsafe extern "C" fn graph_optimize(backend: *mut Backend, graph: *mut abi::Graph, more: Unused) {
    let attached = Attached::of(backend);
    // SAFETY: these are ggml's arguments, and it waits for us.
    let note = || unsafe {
        let optimize = || {
            attached
                .stock
                .graph_optimize
                .into_iter()
                .for_each(|it| it(backend, graph, more))
        };
        lock(&attached.gpu).note_split(&mut Graph::new(graph), optimize);
        Ok(())
    };
    guarded(note);
}

unsafe extern "C" fn graph_compute(backend: *mut Backend, graph: *mut abi::Graph) -> c_int {
    let attached = Attached::of(backend);
    // SAFETY: ggml passes a graph that is allocated, and waits for us.
    let split = unsafe { Graph::new(graph) };
    let run = |gpu: &mut Gpu| gpu.run(&split, &super::LAYERS, backend::run_sides);
    match guarded(|| attached.with(run).unwrap_or(Ok(false))) {
        Some(true) => abi::SUCCESS,
        // SAFETY: these are ggml's arguments.
        Some(false) => unsafe { (attached.stock.graph_compute)(backend, graph) },
        None => abi::FAILED,
    }
}

unsafe extern "C" fn free(backend: *mut Backend) {
    let stock = Attached::of(backend).stock.free;
    guarded(|| {
        let attached = lock(&ATTACHED).remove(&backend.addr());
        // Dropping it frees its second backend, which comes here too, so the map must not be locked then.
        let divisions = attached.map(|it| std::mem::take(&mut lock(&it.gpu).divisions));
        if let Some(divisions) =
            divisions.filter(|it| Plugin::get().settings.is_verbose && !it.is_empty())
        {
            report::say(divisions);
        }
        Ok(())
    });
    // SAFETY: ggml frees a backend once.
    unsafe { stock(backend) }
}
