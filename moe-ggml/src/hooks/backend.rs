//! What we put in each CPU backend. llama.cpp makes one for each context, and calls it from one thread at a
//! time.

use super::{gpu, guarded};
use crate::compute::{Runner, Sides};
use crate::divide;
use crate::host::abi::{self, Backend, Compute, FreeBackend, Optimize, Tensor, Unused};
use crate::host::{GpuBackend, Graph, Node};
use crate::matching::gather_products;
use crate::plugin::{Plugin, lock};
use crate::report::{self, Counts};
use crate::settings::Settings;
use moe_core::{Error, ErrorKind, Result};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex};

struct Attached {
    runner: Runner,
    /// Whether the backend is to run as stock.
    is_reference: bool,
    // The functions that ours have replaced.
    compute: Compute,
    optimize: Option<Optimize>,
    free: FreeBackend,
}

/// By the address of their backend, whose own context belongs to ggml.
static ATTACHED: Mutex<BTreeMap<usize, Arc<Mutex<Attached>>>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// The GPUs that are downloading the inputs of the split that this thread is about to run.
    static DOWNLOADING: RefCell<Vec<GpuBackend>> = RefCell::default();
}

fn find(backend: *mut Backend) -> Option<Arc<Mutex<Attached>>> {
    lock(&ATTACHED).get(&backend.addr()).cloned()
}

/// For the functions that only [`attach`] puts in a backend.
fn attached(backend: *mut Backend) -> Arc<Mutex<Attached>> {
    find(backend).expect("the backend has been attached to")
}

/// # Safety
/// It must be one of the CPU's backends that nothing else is using, and have its own functions still.
pub unsafe fn attach(backend: *mut Backend) {
    // SAFETY: `backend` is a live backend that only this call reaches, and the layouts have been checked.
    let slots = unsafe { &mut *backend };
    let attached = Attached {
        runner: Runner::default(),
        is_reference: false,
        compute: std::mem::replace(&mut slots.graph_compute, graph_compute),
        optimize: slots.graph_optimize.replace(graph_optimize),
        free: std::mem::replace(&mut slots.free, free),
    };
    slots.cpy_tensor_async.get_or_insert(cpy_tensor_async);
    lock(&ATTACHED).insert(backend.addr(), Arc::new(Mutex::new(attached)));
}

pub fn set_reference(backend: *mut Backend, is_reference: bool) {
    if let Some(attached) = find(backend) {
        lock(&attached).is_reference = is_reference;
    }
}

/// What a backend has run since this was last asked.
pub fn take_counts(backend: *mut Backend) -> Counts {
    lock(&attached(backend)).runner.take_counts()
}

/// Runs both sides of a divided block on the threads of the backend at an `address`, which is between two graphs.
pub fn run_sides(address: usize, sides: Sides) -> Result<()> {
    let backend = std::ptr::with_exposed_provenance_mut(address);
    let attached = attached(backend);
    let attached = &mut *lock(&attached);
    let stock = attached.compute;
    // SAFETY: the backend is attached to, so it has not been freed. The graph is one custom node.
    let compute = |graph: &Graph| unsafe { stock(backend, graph.raw()) };
    match attached.runner.run_beside(sides, compute)? {
        // The node always runs to its end, and the backend's next graph tells the scheduler of the abort.
        abi::SUCCESS | abi::ABORTED => Ok(()),
        _ => Err(Error::new(
            ErrorKind::Internal,
            "ggml's CPU backend failed to run a graph",
        )),
    }
}

/// The scheduler would wait for the GPU twice for each input of a split. Instead the downloads queue up behind the
/// GPU's work, and the split waits for all of them once. In decoding that saves a twentieth of a layer's time.
unsafe extern "C" fn cpy_tensor_async(
    source: *mut Backend,
    _: *mut Backend,
    from: *mut Tensor,
    to: *mut Tensor,
) -> bool {
    // SAFETY: these are ggml's arguments. Only a scheduler copies between its own tensors, and it then runs the split
    // on this thread, while both backends last.
    let download = || unsafe {
        let is_input = |&(from, to): &(Node, Node)| {
            from.is_scheduled() && to.is_scheduled() && !from.is_readable() && to.is_readable()
        };
        let tensors = Node::new(from).zip(Node::new(to)).filter(is_input);
        let Some((from, to)) = tensors.filter(|_| gpu::is_attached(source)) else {
            return Ok(false);
        };
        let gpu = GpuBackend::new(source);
        gpu.download(from, to);
        DOWNLOADING.with_borrow_mut(|gpus| {
            if !gpus.contains(&gpu) {
                gpus.push(gpu);
            }
        });
        Ok(true)
    };
    guarded(download) == Some(true)
}

unsafe extern "C" fn graph_compute(backend: *mut Backend, graph: *mut abi::Graph) -> c_int {
    let run = || {
        DOWNLOADING.with_borrow_mut(|gpus| gpus.drain(..).for_each(GpuBackend::wait));
        let attached = attached(backend);
        let attached = &mut *lock(&attached);
        let stock = attached.compute;
        // SAFETY: ggml passes a graph that is allocated, and waits for us. Our nodes in it are whole tensors.
        let (mut graph, compute) =
            unsafe { (Graph::new(graph), |it: &Graph| stock(backend, it.raw())) };
        if attached.is_reference {
            return Ok(compute(&graph));
        }
        // Before a model's first graph runs, say what we take of it.
        if let Some(summary) = lock(&super::TALLY).take_summary() {
            let Settings { precision, isa, .. } = Plugin::get().settings;
            report::say(format_args!("{summary}; {precision}, {isa}, in place"));
        }
        attached.runner.run(&mut graph, &super::LAYERS, compute)
    };
    guarded(run).unwrap_or(abi::FAILED)
}

/// The scheduler calls this with each new graph, before it allocates that.
unsafe extern "C" fn graph_optimize(backend: *mut Backend, graph: *mut abi::Graph, more: Unused) {
    guarded(|| {
        let attached = attached(backend);
        let attached = &mut *lock(&attached);
        attached.runner.forget_graphs();
        divide::note_cpu_split(backend);
        // SAFETY: these are ggml's arguments, and it waits for us.
        unsafe {
            if let Some(stock) = attached.optimize {
                stock(backend, graph, more);
            }
            gather_products(Graph::new(graph).nodes_mut());
        }
        Ok(())
    });
}

unsafe extern "C" fn free(backend: *mut Backend) {
    guarded(|| {
        let counts = take_counts(backend);
        if Plugin::get().settings.is_verbose && counts != Counts::default() {
            report::say(counts);
        }
        let stock = lock(&attached(backend)).free;
        lock(&ATTACHED).remove(&backend.addr());
        // SAFETY: ggml frees a backend once.
        unsafe { stock(backend) };
        Ok(())
    });
}
