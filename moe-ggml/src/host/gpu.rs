//! A GPU of the host's, through ggml's public calls. Work on a backend runs in order, while the caller goes on.

use super::abi::{self, Backend, Buffer, Device};
use super::{Builder, GraphView, Host, Node, Region};
use moe_core::{Error, ErrorKind, Result};
use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null};

#[derive(Clone, Copy, PartialEq)]
pub struct GpuBackend(*mut Backend);

impl GpuBackend {
    /// # Safety
    /// The backend must last for as long as the result is used, by one thread at a time.
    pub unsafe fn new(backend: *mut Backend) -> Self {
        Self(backend)
    }

    fn device(self) -> *mut Device {
        // SAFETY: the backend lasts.
        unsafe { (Host::get().functions.backend_get_device)(self.0) }
    }

    pub fn name(self) -> String {
        // SAFETY: the backend lasts, and has a name that ends in a zero.
        let name = unsafe { CStr::from_ptr((Host::get().functions.backend_name)(self.0)) };
        name.to_string_lossy().into_owned()
    }

    pub fn supports(self, node: Node) -> bool {
        // SAFETY: both last, and the node is only read.
        unsafe { (Host::get().functions.backend_supports_op)(self.0, node.raw()) }
    }

    /// The type of buffer that the device uploads from at full speed, or null if it has none.
    fn pinned_type(self) -> *mut c_void {
        // SAFETY: ggml never frees a device.
        unsafe { (Host::get().functions.backend_dev_host_buffer_type)(self.device()) }
    }

    /// Whether the device has pinned memory, and a tensor of the host's lies in other memory.
    pub fn prefers_a_pinned_copy(self, tensor: Node) -> bool {
        // SAFETY: the buffer lasts.
        let own_type = |it: NonNull<Buffer>| unsafe {
            (Host::get().functions.backend_buffer_get_type)(it.as_ptr())
        };
        let pinned = self.pinned_type();
        !pinned.is_null() && tensor.buffer().map(own_type) != Some(pinned)
    }

    /// # Safety
    /// `from` must have as many bytes as the region, which stay as they are until the upload has ended.
    pub unsafe fn upload(self, from: *const u8, to: Region) -> Result<()> {
        let builder = Builder::new(1)?;
        let upload = Host::get().functions.backend_tensor_set_async;
        // SAFETY: both sides have so many bytes. A backend needs the tensor only during this call.
        unsafe {
            upload(
                self.0,
                builder.bytes_in(to)?.raw(),
                from.cast(),
                0,
                to.len(),
            )
        };
        Ok(())
    }

    /// `to` must be in the host's memory, and is whole once the backend has been waited for.
    pub fn download(self, from: Node, to: Node) {
        let bytes = to.addresses().len();
        assert!(to.is_readable() && bytes == from.addresses().len());
        let download = Host::get().functions.backend_tensor_get_async;
        // SAFETY: both sides have so many bytes.
        unsafe { download(self.0, from.raw(), to.data().cast(), 0, bytes) }
    }

    /// Copies between two regions of the device, which are equally long and lie apart.
    pub fn copy(self, from: Region, to: Region) -> Result<()> {
        let builder = Builder::new(2)?;
        let [from, to] = [builder.bytes_in(from)?, builder.bytes_in(to)?].map(Node::raw);
        // SAFETY: both tensors are allocated, and a backend needs them only during this call.
        unsafe { (Host::get().functions.backend_tensor_copy_async)(self.0, self.0, from, to) };
        Ok(())
    }

    /// # Safety
    /// The graph's tensors must be allocated on this device, and last until the backend has been waited for.
    unsafe fn start(self, graph: *mut abi::Graph) -> Result<()> {
        // SAFETY: the graph is valid for this backend.
        match unsafe { (Host::get().functions.backend_graph_compute_async)(self.0, graph) } {
            abi::SUCCESS => Ok(()),
            status => Err(Error::new(
                ErrorKind::Internal,
                format!(
                    "{} failed to run a graph, with status {status}",
                    self.name()
                ),
            )),
        }
    }

    /// The nodes must be of splits that the scheduler has given to this backend.
    pub fn start_view(self, nodes: GraphView) -> Result<()> {
        match nodes.len() {
            0 => Ok(()),
            // SAFETY: the scheduler has allocated the nodes, and keeps them until it has waited for the backend.
            _ => nodes.with(|graph| unsafe { self.start(graph.raw()) }),
        }
    }

    /// Runs the graph of [`Builder::graph`] to its end.
    pub fn run(self, builder: &Builder, result: Node, regions: &[Region]) -> Result<()> {
        // SAFETY: the builder has placed its tensors, and keeps them until after the wait.
        let outcome = unsafe { self.start(builder.graph(result, regions)?) };
        self.wait();
        outcome
    }

    /// Waits for all work so far.
    pub fn wait(self) {
        // SAFETY: the backend lasts.
        unsafe { (Host::get().functions.backend_synchronize)(self.0) }
    }
}

/// A second backend on a device, whose work overlaps that of the first.
pub struct Stream(GpuBackend);

impl Stream {
    pub fn beside(first: GpuBackend) -> Result<Self> {
        // SAFETY: ggml never frees a device.
        let backend = unsafe { (Host::get().functions.backend_dev_init)(first.device(), null()) };
        match backend.is_null() {
            true => Err(Error::unsupported("the GPU gives no second backend")),
            false => Ok(Self(GpuBackend(backend))),
        }
    }

    pub fn backend(&self) -> GpuBackend {
        self.0
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.0.wait();
        // SAFETY: this value owns the backend, and nothing uses the backend again.
        unsafe { (Host::get().functions.backend_free)(self.0.0) }
    }
}

/// A mark in a backend's work. On a device without events it stands for all of that work.
pub struct Event {
    backend: GpuBackend,
    raw: *mut c_void,
}

impl Event {
    pub fn new(backend: GpuBackend) -> Self {
        // SAFETY: ggml never frees a device.
        let raw = unsafe { (Host::get().functions.backend_event_new)(backend.device()) };
        Self { backend, raw }
    }

    /// Puts the mark after all work so far.
    pub fn record(&self) {
        if !self.raw.is_null() {
            // SAFETY: the event is of this backend's device.
            unsafe { (Host::get().functions.backend_event_record)(self.raw, self.backend.0) }
        }
    }

    pub fn wait(&self) {
        match self.raw.is_null() {
            true => self.backend.wait(),
            // SAFETY: the event lasts.
            false => unsafe { (Host::get().functions.backend_event_synchronize)(self.raw) },
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this value owns the event, which may be null.
        unsafe { (Host::get().functions.backend_event_free)(self.raw) }
    }
}

/// A buffer of our own.
pub struct Memory(Region);

impl Memory {
    /// In the host's memory, where the device reaches it at full speed.
    pub fn pinned(gpu: GpuBackend, bytes: usize) -> Result<Self> {
        // SAFETY: the function takes nothing.
        let plain = unsafe { (Host::get().functions.backend_cpu_buffer_type)() };
        let memory = Self::new(
            NonNull::new(gpu.pinned_type()).map_or(plain, NonNull::as_ptr),
            bytes,
        );
        memory
            .ok_or_else(|| Error::new(ErrorKind::OutOfMemory, format!("cannot pin {bytes} bytes")))
    }

    /// On the device, if that then has so many bytes `left`.
    pub fn on(gpu: GpuBackend, bytes: usize, left: usize) -> Option<Self> {
        let (functions, mut free, mut total) = (Host::get().functions, 0, 0);
        // SAFETY: ggml never frees a device, and writes one number to each place.
        let buffer_type = unsafe {
            (functions.backend_dev_memory)(gpu.device(), &mut free, &mut total);
            (functions.backend_dev_buffer_type)(gpu.device())
        };
        (free >= bytes + left).then(|| Self::new(buffer_type, bytes))?
    }

    fn new(buffer_type: *mut c_void, bytes: usize) -> Option<Self> {
        let functions = Host::get().functions;
        // SAFETY: the types of buffer last. The new buffer has these bytes, until this value frees it.
        unsafe {
            let buffer = NonNull::new((functions.backend_buft_alloc_buffer)(buffer_type, bytes))?;
            let start = (functions.backend_buffer_get_base)(buffer.as_ptr()).expose_provenance();
            Some(Self(Region::new(buffer, start..start + bytes)))
        }
    }

    pub fn region(&self) -> Region {
        self.0
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: this value owns the buffer, and nothing uses the buffer again.
        unsafe { (Host::get().functions.backend_buffer_free)(self.0.buffer()) }
    }
}

/// Pinned memory that only grows.
#[derive(Default)]
pub struct Pinned(Option<Memory>);

impl Pinned {
    /// So many bytes, which replace those that it gave before.
    pub fn take(&mut self, gpu: GpuBackend, bytes: usize) -> Result<Region> {
        let memory = match self.0.take().filter(|it| it.0.len() >= bytes) {
            Some(memory) => memory,
            // Pinning is slow, so the size goes up in steps.
            None => Memory::pinned(
                gpu,
                bytes
                    .max(1)
                    .next_multiple_of(bytes.next_power_of_two().div_ceil(4)),
            )?,
        };
        Ok(self.0.insert(memory).0.part(0, bytes))
    }
}
