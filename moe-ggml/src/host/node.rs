//! A tensor of the host, while one of ggml's calls lasts.

use super::Op;
use super::abi::{self, Buffer, Tensor};
use super::functions::Functions;
use std::borrow::Cow;
use std::ffi::CStr;
use std::ops::Range;

/// Two are equal if they are the same tensor.
#[derive(Clone, Copy)]
pub struct Node<'g> {
    pub(super) tensor: &'g Tensor,
    functions: &'g Functions,
}

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.tensor, other.tensor)
    }
}

impl<'g> Node<'g> {
    /// # Safety
    /// The tensor must be ggml's. It, and the tensors and buffers that it leads to, must last.
    pub unsafe fn new(functions: &'g Functions, tensor: &'g Tensor) -> Self {
        Self { tensor, functions }
    }

    fn follow(self, pointer: *const Tensor) -> Option<Self> {
        // SAFETY: it is a field of this tensor, so it is null or leads to another that lasts.
        let tensor = unsafe { pointer.as_ref() }?;
        Some(Self { tensor, ..self })
    }

    pub fn source(self, index: usize) -> Option<Self> {
        self.follow(self.tensor.sources[index])
    }

    pub fn sources(self) -> impl Iterator<Item = Self> {
        (0..self.tensor.sources.len()).filter_map(move |index| self.source(index))
    }

    /// The sources, if there are just `N`. One more might change what the operation means.
    pub fn operands<const N: usize>(self) -> Option<[Self; N]> {
        let mut operands = [self; N];
        for (index, operand) in operands.iter_mut().enumerate() {
            *operand = self.source(index)?;
        }
        let later = &self.tensor.sources[N..];
        later.iter().all(|it| it.is_null()).then_some(operands)
    }

    /// The tensor whose memory this one shares, with the offset in it.
    pub fn viewed(self) -> Option<(Self, usize)> {
        Some((self.follow(self.tensor.viewed)?, self.tensor.view_offset))
    }

    pub fn buffer(self) -> Option<&'g Buffer> {
        let owner = self.viewed().map_or(self, |(owner, _)| owner);
        // SAFETY: it is null, or a buffer that lasts.
        unsafe { owner.tensor.buffer.as_ref() }
    }

    pub fn op(self) -> Op {
        // SAFETY: it gives a static string for any tensor.
        let name = unsafe { CStr::from_ptr((self.functions.op_desc)(self.tensor)) };
        Op::named(name.to_bytes())
    }

    pub fn parameter(self, index: usize) -> f32 {
        f32::from_bits(self.tensor.parameters[index])
    }

    pub fn name(self) -> Cow<'g, str> {
        let name = CStr::from_bytes_until_nul(&self.tensor.name);
        name.unwrap_or_default().to_string_lossy()
    }

    pub fn type_id(self) -> u32 {
        self.tensor.type_id
    }

    pub fn is_f32(self) -> bool {
        self.type_id() == abi::F32
    }

    /// The innermost dimension comes first.
    pub fn shape(self) -> [usize; 4] {
        self.tensor.shape
    }

    /// In bytes.
    pub fn strides(self) -> [usize; 4] {
        self.tensor.strides
    }

    pub fn is_empty(self) -> bool {
        self.shape().contains(&0)
    }

    pub fn is_contiguous(self) -> bool {
        // SAFETY: it only reads the tensor.
        unsafe { (self.functions.is_contiguous)(self.tensor) }
    }

    pub fn is_input(self) -> bool {
        self.tensor.flags & abi::IS_INPUT != 0
    }

    /// Whether running a graph has anything to do for this node.
    pub fn is_work(self) -> bool {
        let is_wanted = self.tensor.flags & abi::IS_TO_COMPUTE != 0;
        is_wanted && !self.is_empty() && !self.op().computes_nothing()
    }

    /// Whether it lies in a buffer that is marked as weights, which do not change.
    pub fn is_constant(self) -> bool {
        self.buffer().is_some_and(|it| it.usage == abi::WEIGHTS)
    }

    /// Null until it is allocated.
    pub fn data(self) -> *mut u8 {
        self.tensor.data
    }

    /// From its first byte to its last, with any gaps.
    pub fn addresses(self) -> Range<usize> {
        // SAFETY: it only reads the tensor.
        let bytes = unsafe { (self.functions.nbytes)(self.tensor) };
        self.data().addr()..self.data().addr() + bytes
    }

    pub fn overlaps(self, other: Self) -> bool {
        let [own, other] = [self, other].map(Self::addresses);
        own.start < other.end && other.start < own.end
    }
}
