//! The values of a graph's tensors, while it runs. They are then allocated, and ours alone.
#![allow(unsafe_code)]

use crate::host::Node;
use crate::plugin::Plugin;
use bytemuck::Pod;
use moe_core::internal::reserve;
use moe_core::{Error, Result, Workspace};
use std::slice;

/// Fewer values are copied sooner than another thread can join.
const VALUES_PER_TASK: usize = 1 << 15;

fn require_readable(node: Node) -> Result<()> {
    match node.is_readable() {
        true => Ok(()),
        false => Err(Error::invalid(format_args!(
            "{} has no data that the CPU can read",
            node.name()
        ))),
    }
}

/// A tensor of four-byte values to read. A *row* is its innermost dimension.
#[derive(Clone, Copy)]
pub struct Operand<'g> {
    values: &'g [u32],
    shape: [usize; 4],
    /// In values.
    strides: [usize; 4],
    is_contiguous: bool,
}

impl<'g> Operand<'g> {
    /// It must be dropped before the step ends, and before [`result`] is called on a tensor that it overlaps.
    pub fn new(node: Node) -> Result<Self> {
        require_readable(node)?;
        // SAFETY: these are the tensor's bytes, and nothing writes them while we read.
        let bytes = unsafe { slice::from_raw_parts(node.data(), node.addresses().len()) };
        let is_aligned = node.strides().iter().all(|it| it.is_multiple_of(4));
        let values = bytemuck::try_cast_slice(bytes).ok().filter(|_| is_aligned);
        Ok(Self {
            values: values.ok_or_else(|| misaligned(node))?,
            shape: node.shape(),
            strides: node.strides().map(|bytes| bytes / 4),
            is_contiguous: node.is_contiguous(),
        })
    }

    pub fn row_count(self) -> usize {
        self.shape[1..].iter().product()
    }

    /// All values, if they lie in order.
    fn contiguous(self) -> Option<&'g [f32]> {
        self.is_contiguous
            .then(|| bytemuck::cast_slice(self.values))
    }

    /// A copy of all values, in order.
    pub fn to_vec<T: Pod>(self) -> Vec<T> {
        let mut values = vec![T::zeroed(); self.row_count() * self.shape[0]];
        for (row, to) in values.chunks_exact_mut(self.shape[0]).enumerate() {
            self.copy_row(row, to);
        }
        values
    }

    pub fn copy_row<T: Pod>(self, row: usize, to: &mut [T]) {
        let [_, rows, planes, _] = self.shape;
        let place = [row % rows, row / rows % planes, row / rows / planes];
        let steps = place.iter().zip(&self.strides[1..]);
        let from = &self.values[steps.map(|(index, stride)| index * stride).sum()..];
        let to: &mut [u32] = bytemuck::cast_slice_mut(to);
        if self.strides[0] == 1 {
            return to.copy_from_slice(&from[..to.len()]);
        }
        for (column, to) in to.iter_mut().enumerate() {
            *to = from[column * self.strides[0]];
        }
    }
}

/// The values of a contiguous F32 result, for the step to write. Nothing else that overlaps it may be in use.
pub fn result<'g>(node: Node) -> Result<&'g mut [f32]> {
    require_readable(node)?;
    // SAFETY: these are the tensor's bytes, and the callers copy any input that shares them.
    let bytes = unsafe { slice::from_raw_parts_mut(node.data(), node.addresses().len()) };
    bytemuck::try_cast_slice_mut(bytes).map_err(|_| misaligned(node))
}

fn misaligned(node: Node) -> Error {
    Error::invalid(format_args!("{} is not aligned", node.name()))
}

/// The first `len` values of a buffer that only grows.
pub fn room(buffer: &mut Vec<f32>, len: usize) -> Result<&mut [f32]> {
    if buffer.len() < len {
        *buffer = Vec::new();
        reserve(buffer, len, "a copy of the tokens")?;
        buffer.resize(len, 0.0);
    }
    Ok(&mut buffer[..len])
}

/// Calls `fill` with the index of each row of `to`, and that row, on all threads.
pub fn fill_rows(
    workspace: &mut Workspace,
    to: &mut [f32],
    width: usize,
    fill: impl Fn(usize, &mut [f32]) + Sync,
) -> Result<()> {
    let rows = to.len() / width;
    let threads = &Plugin::get().threads;
    workspace.each_run(threads, rows, VALUES_PER_TASK / width, [to], |run, [to]| {
        for (index, row) in run.zip(to.chunks_exact_mut(width)) {
            fill(index, row);
        }
    })
}

/// All rows of `input`, in order and apart from `outputs`. They are copied to `buffer` if need be.
pub fn rows_apart<'a>(
    workspace: &mut Workspace,
    buffer: &'a mut Vec<f32>,
    input: Node,
    mut outputs: impl Iterator<Item = Node>,
) -> Result<&'a [f32]> {
    let rows = Operand::new(input)?;
    // ggml reuses the memory of a tensor after the last node that reads it.
    if let Some(values) = rows
        .contiguous()
        .filter(|_| !outputs.any(|it| it.overlaps(input)))
    {
        return Ok(values);
    }
    let width = input.shape()[0];
    let copy = room(buffer, rows.row_count() * width)?;
    fill_rows(workspace, copy, width, |row, to| rows.copy_row(row, to))?;
    Ok(copy)
}
