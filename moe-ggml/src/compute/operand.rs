//! The values of a graph's tensors, while it runs. They are then allocated, and ours alone.
#![allow(unsafe_code)]

use crate::host::Node;
use bytemuck::Pod;
use moe_core::host::reserve;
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
struct Operand<'g> {
    values: &'g [u32],
    shape: [usize; 4],
    /// In values.
    strides: [usize; 4],
    is_contiguous: bool,
}

impl<'g> Operand<'g> {
    /// # Safety
    /// It must not be used after the step ends, or while anything writes to the tensor's bytes.
    unsafe fn new(node: Node) -> Result<Self> {
        require_readable(node)?;
        // SAFETY: these are the tensor's bytes, and the caller rules out writers.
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

    fn row_count(self) -> usize {
        self.shape[1..].iter().product()
    }

    /// All values, if they lie in order.
    fn contiguous(self) -> Option<&'g [f32]> {
        self.is_contiguous
            .then(|| bytemuck::cast_slice(self.values))
    }

    fn copy_row<T: Pod>(self, row: usize, to: &mut [T]) {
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

/// A copy of all of a tensor's values, in order. It is to be taken before [`operands`] gives any output.
pub fn copy_of<T: Pod>(node: Node) -> Result<Vec<T>> {
    // SAFETY: the operand ends with this function, during which the step writes nothing.
    let rows = unsafe { Operand::new(node) }?;
    let mut values = vec![T::zeroed(); rows.row_count() * rows.shape[0]];
    for (row, to) in values.chunks_exact_mut(rows.shape[0]).enumerate() {
        rows.copy_row(row, to);
    }
    Ok(values)
}

/// Overwrites a contiguous result with zeros, between two steps.
pub fn clear(node: Node) {
    if node.is_readable() {
        // SAFETY: these are the tensor's bytes, and no step holds a slice of them.
        unsafe { node.data().write_bytes(0, node.addresses().len()) }
    }
}

fn misaligned(node: Node) -> Error {
    Error::invalid(format_args!("{} is not aligned", node.name()))
}

/// The first `len` values of a buffer that only grows.
pub fn resized(buffer: &mut Vec<f32>, len: usize) -> Result<&mut [f32]> {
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
    let threads = &*super::THREADS;
    workspace.each_run(threads, rows, VALUES_PER_TASK / width, [to], |run, [to]| {
        for (index, row) in run.zip(to.chunks_exact_mut(width)) {
            fill(index, row);
        }
    })
}

/// What a step reads and writes: all rows of `input` in order, each so many `times`, and the values of
/// contiguous F32 `outputs`. The input is copied to `buffer` if need be.
///
/// A backend has one such buffer, so a step cannot hold the results of two calls at once.
pub fn operands<'a>(
    workspace: &mut Workspace,
    buffer: &'a mut Vec<f32>,
    (input, times): (Node, usize),
    outputs: &[Node],
) -> Result<(&'a [f32], Vec<&'a mut [f32]>)> {
    // SAFETY: if an output has any of its bytes, it is copied before that is written.
    let rows = unsafe { Operand::new(input) }?;
    // ggml reuses the memory of a tensor after the last node that reads it.
    let is_apart = !outputs.iter().any(|it| it.overlaps(input));
    let values = match rows.contiguous().filter(|_| is_apart && times == 1) {
        Some(values) => values,
        None => {
            let width = input.shape()[0];
            let copy = resized(buffer, rows.row_count() * times * width)?;
            fill_rows(workspace, copy, width, |row, to| {
                rows.copy_row(row / times, to)
            })?;
            copy
        }
    };
    let mut results = Vec::with_capacity(outputs.len());
    for (index, &output) in outputs.iter().enumerate() {
        require_readable(output)?;
        assert!(!outputs[..index].iter().any(|it| it.overlaps(output)));
        // SAFETY: these are the tensor's bytes, and neither `values` nor another result has any of them.
        let bytes = unsafe { slice::from_raw_parts_mut(output.data(), output.addresses().len()) };
        results.push(bytemuck::try_cast_slice_mut(bytes).map_err(|_| misaligned(output))?);
    }
    Ok((values, results))
}
