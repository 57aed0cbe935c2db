//! How a checkpoint's tensors become a format's blocks.

use super::{ColumnOrder, Grouping, Layout, MatrixPart};
use crate::base::Result;
use crate::simd::Isa;
use crate::tensor::{CodeView, Role};
use std::sync::Arc;

/// The way in which one matrix is stored. It holds no tensor, since it lives as long as the packed
/// matrix. Its methods get the views of its [`StoredMatrix`].
pub trait Storage: Send + Sync + 'static {
    /// The layout of the panels that hold `part`.
    fn layout(&self, part: &MatrixPart) -> Layout;

    /// A multiple of 32. A matrix can be cut between its columns at multiples of this.
    fn column_unit(&self) -> usize;

    /// The stored column of each packed one, if they differ.
    fn column_order(&self) -> Option<ColumnOrder> {
        None
    }

    /// Checks what is cheap to read, such as scales, before any memory is taken.
    fn check(&self, _views: &[CodeView]) -> Result<()> {
        Ok(())
    }

    /// Writes every byte of every block of `panels`, which hold the part's rows from `first_row`
    /// on. Rows of padding must decode to zero, and columns of padding to anything finite.
    fn pack(
        &self,
        isa: Isa,
        views: &[CodeView],
        part: &MatrixPart,
        first_row: usize,
        panels: &mut [u8],
    ) -> Result<()>;

    /// How to read the part's codes and scales, if those are all that it holds.
    fn grouping(&self, _part: &MatrixPart) -> Option<Grouping> {
        None
    }

    /// For the cache's key: whatever decides the packed bytes, beside the views, part and layout.
    fn settings(&self) -> Vec<usize> {
        Vec::new()
    }

    /// For the cache's key: a name for the way that `part` is packed, if that has ever changed.
    fn revision(&self, _part: &MatrixPart) -> Option<String> {
        None
    }
}

/// A projection's tensors, with the storage that can pack them.
#[derive(Clone)]
pub struct StoredMatrix<'a> {
    pub(crate) storage: Arc<dyn Storage>,
    pub(crate) roles: Vec<Role>,
    /// One for each role.
    pub(crate) views: Vec<CodeView<'a>>,
    /// Whether the order of its columns follows a tensor with [`Role::GroupIndex`].
    pub(crate) has_read_groups: bool,
}

impl<'a> StoredMatrix<'a> {
    /// A matrix with these codes, which are the first of its views.
    pub fn new(storage: impl Storage, codes: CodeView<'a>) -> Self {
        Self {
            storage: Arc::new(storage),
            roles: vec![Role::Weight],
            views: vec![codes],
            has_read_groups: false,
        }
    }

    /// Adds the next view, of the projection's tensor with this role.
    pub fn with(mut self, role: Role, view: CodeView<'a>) -> Self {
        self.roles.push(role);
        self.views.push(view);
        self
    }
}
