//! Scratch memory.

use crate::arguments::create;
use crate::status::MoeStatus;
use moe_kernels::Workspace;
use std::mem::MaybeUninit;

/// Scratch memory for any number of layers, one call at a time. It grows to fit the largest call.
pub struct MoeWorkspace(pub Workspace);

#[unsafe(no_mangle)]
pub extern "C" fn moe_workspace_new(
    workspace: Option<&mut MaybeUninit<*mut MoeWorkspace>>,
) -> MoeStatus {
    create(workspace, || Ok(MoeWorkspace(Workspace::new())))
}

#[unsafe(no_mangle)]
pub extern "C" fn moe_workspace_free(workspace: Option<Box<MoeWorkspace>>) {
    drop(workspace)
}
