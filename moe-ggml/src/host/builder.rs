//! Builds a small graph of our own, in memory that the caller chooses.
//!
//! ggml aborts on operands whose shapes do not fit, as it does for its own callers.

use super::abi::{self, Graph, Tensor};
use super::{Context, Host, Node, Region};
use moe_core::{Error, ErrorKind, Result};
use std::cell::RefCell;
use std::ffi::{c_int, c_void};

/// Its nodes last as long as it does.
pub struct Builder {
    context: Context,
    /// The tensors that have no memory yet, in the order of their making.
    unplaced: RefCell<Vec<Node>>,
}

/// Gives the builder a method for each of some functions that make a node of nodes.
macro_rules! operations {
    ($($name:ident($($operand:ident),*);)*) => {$(
        pub fn $name(&self, $($operand: Node),*) -> Node {
            // SAFETY: the context and the operands are alive.
            self.made(unsafe { (Host::get().functions.$name)(self.raw(), $($operand.raw()),*) })
        }
    )*};
}

impl Builder {
    /// With room for so many `tensors`.
    pub fn new(tensors: usize) -> Result<Self> {
        Ok(Self {
            context: Context::new(Host::get().functions, tensors, tensors)?,
            unplaced: RefCell::default(),
        })
    }

    fn raw(&self) -> *mut c_void {
        self.context.raw
    }

    fn made(&self, tensor: *mut Tensor) -> Node {
        // SAFETY: the tensor is ggml's, and lasts as long as the context.
        let node = unsafe { Node::new(tensor) }.expect("the context has room");
        self.unplaced.borrow_mut().push(node);
        node
    }

    pub fn tensor(&self, type_id: u32, [a, b, c]: [usize; 3]) -> Node {
        // SAFETY: the context is alive.
        self.made(unsafe { (Host::get().functions.new_tensor_3d)(self.raw(), type_id, a, b, c) })
    }

    /// A tensor at the start of `region`.
    pub fn tensor_in(&self, region: Region, type_id: u32, shape: [usize; 3]) -> Result<Node> {
        let node = self.tensor(type_id, shape);
        self.unplaced.borrow_mut().pop();
        place(node, region).map(|()| node)
    }

    /// A region as plain bytes, which no backend pads.
    pub fn bytes_in(&self, region: Region) -> Result<Node> {
        self.tensor_in(region, abi::I8, [region.len(), 1, 1])
    }

    /// A tensor with the type, shape and strides of `model`, at the start of `region`.
    pub fn like(&self, model: Node, region: Region) -> Result<Node> {
        let node = self.tensor(model.type_id(), [1; 3]);
        self.unplaced.borrow_mut().pop();
        // SAFETY: nothing else knows the new tensor.
        unsafe { ((*node.raw()).shape, (*node.raw()).strides) = (model.shape(), model.strides()) };
        place(node, region).map(|()| node)
    }

    /// A node in F32 with the operation and parameters of `model`, on other sources.
    pub fn same_operation(&self, model: Node, shape: [usize; 3], sources: &[Node]) -> Node {
        let node = self.tensor(abi::F32, shape);
        // SAFETY: nothing else knows the new tensor, and the model is only read.
        let (new, model) = unsafe { (&mut *node.raw(), &*model.raw()) };
        (new.op, new.parameters) = (model.op, model.parameters);
        for (slot, source) in new.sources.iter_mut().zip(sources) {
            *slot = source.raw();
        }
        node
    }

    /// So many `values` of each row of `whole`, from an `offset` in bytes on.
    pub fn part_of_rows(&self, whole: Node, offset: usize, values: usize) -> Node {
        let ([_, rows, planes, _], [_, row, plane, _]) = (whole.shape(), whole.strides());
        let view = Host::get().functions.view_3d;
        // SAFETY: the context and the operand are alive.
        self.made(unsafe {
            view(
                self.raw(),
                whole.raw(),
                values,
                rows,
                planes,
                row,
                plane,
                offset,
            )
        })
    }

    /// The same row of each of the first `planes` of `whole`.
    pub fn column(&self, whole: Node, row: usize, planes: usize) -> Node {
        let ([values, ..], [_, row_bytes, plane_bytes, _]) = (whole.shape(), whole.strides());
        let view = Host::get().functions.view_2d;
        // SAFETY: the context and the operand are alive.
        self.made(unsafe {
            view(
                self.raw(),
                whole.raw(),
                values,
                planes,
                plane_bytes,
                row * row_bytes,
            )
        })
    }

    pub fn reshape(&self, node: Node, [a, b, c]: [usize; 3]) -> Node {
        // SAFETY: the context and the operand are alive.
        self.made(unsafe { (Host::get().functions.reshape_3d)(self.raw(), node.raw(), a, b, c) })
    }

    operations! {
        repeat(pattern, model);
        get_rows(table, rows);
        set_rows(table, values, rows);
        add_inplace(sum, term);
    }

    /// The tensors so far that have no memory, views included.
    pub fn unplaced(&self) -> Vec<Node> {
        self.unplaced.borrow().clone()
    }

    /// The graph that computes `result`. It can be asked for once. The unplaced tensors that are not views get
    /// `regions`, in the order of their making.
    pub fn graph(&self, result: Node, regions: &[Region]) -> Result<*mut Graph> {
        let functions = Host::get().functions;
        let mut regions = regions.iter();
        for node in self.unplaced.take() {
            match node.viewed() {
                // SAFETY: the viewed tensor was made earlier, so it has its memory.
                Some(_) => placed(unsafe { (functions.backend_view_init)(node.raw()) })?,
                None => place(node, *regions.next().expect("each tensor has a region"))?,
            }
        }
        let graph = self.context.new_graph();
        // SAFETY: the graph has room for all tensors of the context.
        unsafe { (functions.build_forward_expand)(graph, result.raw()) };
        Ok(graph)
    }
}

impl Region {
    /// The bytes that `node` would take in this region's buffer, with any padding.
    pub fn bytes_for(self, node: Node) -> usize {
        // SAFETY: the buffer and the tensor last, and are only read.
        unsafe { (Host::get().functions.backend_buffer_get_alloc_size)(self.buffer(), node.raw()) }
    }
}

fn place(node: Node, region: Region) -> Result<()> {
    assert!(node.addresses().len() <= region.len());
    let allocate = Host::get().functions.backend_tensor_alloc;
    // SAFETY: the tensor is new, and fits in the region.
    placed(unsafe { allocate(region.buffer(), node.raw(), region.address()) })
}

fn placed(status: c_int) -> Result<()> {
    match status {
        abi::SUCCESS => Ok(()),
        _ => Err(Error::new(
            ErrorKind::Internal,
            "ggml could not place a tensor",
        )),
    }
}
