//! A tensor of the host.

use super::abi::{self, Buffer, Tensor};
use super::{Host, Op, Region};
use std::ffi::{CStr, c_int};
use std::ops::Range;
use std::ptr::NonNull;

/// The flags that change nothing in how a node is computed. The others are for training.
const KNOWN_FLAGS: i32 = abi::IS_INPUT | abi::IS_OUTPUT | abi::IS_TO_COMPUTE;

/// Two are equal if they are the same tensor.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Node(NonNull<Tensor>);

// SAFETY: a node only reads its tensor, which ggml does not change while any thread computes with it.
unsafe impl Send for Node {}
// SAFETY: several threads may read a tensor at once, and a node never writes to its tensor.
unsafe impl Sync for Node {}

impl Node {
    /// # Safety
    /// The tensor must be null or ggml's. It, and the tensors and buffers that it leads to, must last for as
    /// long as the node is used.
    pub unsafe fn new(tensor: *mut Tensor) -> Option<Self> {
        NonNull::new(tensor).map(Self)
    }

    pub fn raw(self) -> *mut Tensor {
        self.0.as_ptr()
    }

    fn tensor(&self) -> &Tensor {
        // SAFETY: the tensor outlives the node, as `new` requires.
        unsafe { self.0.as_ref() }
    }

    pub fn source(self, index: usize) -> Option<Self> {
        NonNull::new(self.tensor().sources[index]).map(Self)
    }

    pub fn sources(self) -> impl Iterator<Item = Self> {
        (0..self.tensor().sources.len()).filter_map(move |index| self.source(index))
    }

    /// Gives the source that was there.
    ///
    /// # Safety
    /// No other thread may use the tensor, and it must get its own source back before ggml reads it.
    pub unsafe fn replace_source(self, index: usize, source: Self) -> Option<Self> {
        // SAFETY: nothing else reaches the tensor.
        unsafe {
            Self::new(std::mem::replace(
                &mut (*self.raw()).sources[index],
                source.raw(),
            ))
        }
    }

    /// The sources, if there are just `N`. One more might change what the operation means.
    pub fn operands<const N: usize>(self) -> Option<[Self; N]> {
        let mut operands = [self; N];
        for (index, operand) in operands.iter_mut().enumerate() {
            *operand = self.source(index)?;
        }
        let later = &self.tensor().sources[N..];
        later.iter().all(|it| it.is_null()).then_some(operands)
    }

    /// The tensor whose memory this one shares, with the offset in it.
    pub fn viewed(self) -> Option<(Self, usize)> {
        let Tensor {
            viewed,
            view_offset,
            ..
        } = *self.tensor();
        Some((Self(NonNull::new(viewed)?), view_offset))
    }

    /// The tensor whose memory this is: itself, unless it is a view.
    pub fn owner(self) -> Self {
        self.viewed().map_or(self, |(owner, _)| owner)
    }

    pub fn buffer(self) -> Option<NonNull<Buffer>> {
        NonNull::new(self.owner().tensor().buffer)
    }

    fn op_description(self) -> &'static CStr {
        // SAFETY: `op_desc` gives a static string for any tensor.
        unsafe { CStr::from_ptr((Host::get().functions.op_desc)(self.raw())) }
    }

    pub fn op(self) -> Op {
        Op::named(self.op_description().to_bytes())
    }

    pub fn op_name(self) -> String {
        self.op_description().to_string_lossy().into_owned()
    }

    pub(super) fn op_number(self) -> c_int {
        self.tensor().op
    }

    /// Whether the node is `op`, with no flag or parameter beyond those that we know `op` to have. A later ggml may
    /// give any of them a meaning.
    pub fn is_plain(self, op: Op) -> bool {
        let Tensor {
            flags, parameters, ..
        } = self.tensor();
        let is_known = |(index, &value): (usize, &u32)| value == 0 || op.has_parameter(index);
        self.op() == op && flags & !KNOWN_FLAGS == 0 && parameters.iter().enumerate().all(is_known)
    }

    pub fn parameter(self, index: usize) -> f32 {
        f32::from_bits(self.integer_parameter(index))
    }

    pub fn integer_parameter(self, index: usize) -> u32 {
        self.tensor().parameters[index]
    }

    pub fn name(self) -> String {
        let name = CStr::from_bytes_until_nul(&self.tensor().name);
        name.unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn type_id(self) -> u32 {
        self.tensor().type_id
    }

    pub fn is_f32(self) -> bool {
        self.type_id() == abi::F32
    }

    /// The innermost dimension comes first.
    pub fn shape(self) -> [usize; 4] {
        self.tensor().shape
    }

    /// The stride of each dimension, in bytes.
    pub fn strides(self) -> [usize; 4] {
        self.tensor().strides
    }

    pub fn is_contiguous(self) -> bool {
        // SAFETY: the function only reads the tensor.
        unsafe { (Host::get().functions.is_contiguous)(self.raw()) }
    }

    /// Whether running a graph has anything to do for this node.
    pub fn is_work(self) -> bool {
        let is_wanted = self.tensor().flags & abi::IS_TO_COMPUTE != 0;
        is_wanted && !self.shape().contains(&0) && !self.op().computes_nothing()
    }

    /// Whether its values are at its address, in ggml's own layout.
    pub fn is_readable(self) -> bool {
        let is_host = Host::get().functions.backend_buffer_is_host;
        // SAFETY: the buffer lasts. A tensor without one lies in the memory of its context.
        !self.data().is_null()
            && self
                .buffer()
                .is_none_or(|it| unsafe { is_host(it.as_ptr()) })
    }

    /// Whether the tensor lies in one of the CPU's own buffer types that rearrange their weights.
    pub fn is_repacked(self) -> bool {
        let host = Host::get();
        let functions = host.functions;
        // SAFETY: the buffer lasts, and so does its type.
        self.buffer().is_some_and(|buffer| unsafe {
            let buffer_type = (functions.backend_buffer_get_type)(buffer.as_ptr());
            (functions.backend_buft_get_device)(buffer_type) == host.cpu
                && !(functions.backend_buffer_is_host)(buffer.as_ptr())
        })
    }

    /// Whether its values stay as they are until its buffer is freed. That is ggml's own rule for weights
    /// that are not being trained.
    pub fn is_constant(self) -> bool {
        self.usage() == Some(abi::WEIGHTS) && self.owner().tensor().flags & !KNOWN_FLAGS == 0
    }

    /// Whether a scheduler has allocated it, for one graph.
    pub fn is_scheduled(self) -> bool {
        self.usage() == Some(abi::COMPUTE)
    }

    fn usage(self) -> Option<c_int> {
        let usage = Host::get().functions.backend_buffer_get_usage;
        // SAFETY: the buffer lasts.
        self.buffer().map(|it| unsafe { usage(it.as_ptr()) })
    }

    /// Where its bytes lie, once it is allocated in a buffer.
    pub fn region(self) -> Option<Region> {
        let buffer = self.buffer().filter(|_| !self.data().is_null())?;
        // SAFETY: these are the tensor's bytes in its own buffer, which outlasts the node.
        Some(unsafe { Region::new(buffer, self.addresses()) })
    }

    /// Null until it is allocated.
    pub fn data(self) -> *mut u8 {
        self.tensor().data
    }

    /// From its first byte to its last, with any gaps.
    pub fn addresses(self) -> Range<usize> {
        // SAFETY: the function only reads the tensor.
        let bytes = unsafe { (Host::get().functions.nbytes)(self.raw()) };
        self.data().addr()..self.data().addr() + bytes
    }

    pub fn overlaps(self, other: Self) -> bool {
        let [own, other] = [self, other].map(Self::addresses);
        own.start < other.end && other.start < own.end
    }
}
