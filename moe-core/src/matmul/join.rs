//! Matrices with the same inputs, as one. Strips lie in order, so their bytes need only be adjacent.

use super::{Matrix, MatrixForm, Memory, Room};
use crate::format::STRIP;
use crate::sys::Buffer;
use std::sync::Arc;

impl MatrixForm {
    /// Whether one kernel call could run on from this matrix's strips into those of `next`.
    pub(crate) fn can_be_followed_by(&self, next: &Self) -> bool {
        let is_plain = |form: &Self| form.order.is_none() && form.bias.is_none();
        self.outputs.is_multiple_of(STRIP)
            && is_plain(self)
            && is_plain(next)
            && self.inputs == next.inputs
            && self.layout == next.layout
            && self.factor == next.factor
            && std::ptr::eq(self.kernels.table(), next.kernels.table())
    }
}

impl Matrix<'static> {
    /// Copies `members`, each of which [can follow](MatrixForm::can_be_followed_by) the last, into
    /// a `buffer` of their total size. Returns them in their new place, and their whole, which is
    /// yet to be surveyed.
    pub(crate) fn join(members: &[&Self], mut buffer: Buffer) -> (Vec<Self>, Self) {
        let mut end = 0;
        for bytes in members.iter().map(|member| member.bytes()) {
            buffer[end..][..bytes.len()].copy_from_slice(bytes);
            end += bytes.len();
        }
        let buffer = Arc::new(buffer);
        let mut room = Room::new(buffer.clone());
        let mut moved = Vec::new();
        for &member in members {
            let mut member = member.clone();
            member.memory = room.take(member.bytes().len());
            moved.push(member);
        }
        let mut form = members[0].form.clone();
        form.outputs = members.iter().map(|member| member.form.outputs).sum();
        (moved, Self::new(form, None, Memory::Owned(buffer, 0..end)))
    }
}
