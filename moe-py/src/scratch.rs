//! The scratch memory that all layers of a process share.

use moe_kernels::Workspace;
use std::sync::Mutex;

/// Several idle workspaces are kept only while they take no more than this together.
const MOST_IDLE_BYTES: usize = 256 << 20;

/// The workspaces that no call is using, with the one that was used last at the end.
static IDLE: Mutex<Vec<Workspace>> = Mutex::new(Vec::new());

/// Nobody waits for the lock, since a forked child may find it held for good.
fn with_idle<T>(change: impl FnOnce(&mut Vec<Workspace>) -> T) -> Option<T> {
    IDLE.try_lock().ok().map(|mut idle| change(&mut idle))
}

/// Calls `work` with a workspace that no other call has meanwhile.
pub fn with_workspace<T>(work: impl FnOnce(&mut Workspace) -> T) -> T {
    let mut own = with_idle(Vec::pop).flatten().unwrap_or_default();
    let result = work(&mut own);
    // The surplus is freed once the lock is released.
    let _surplus = with_idle(|idle| {
        let mut surplus = Vec::new();
        idle.push(own);
        while idle.len() > 1 && idle.iter().map(Workspace::bytes).sum::<usize>() > MOST_IDLE_BYTES {
            surplus.push(idle.remove(0));
        }
        surplus
    });
    result
}

/// A layer holds one of these, so that the scratch which it has grown goes when it does. The next call of
/// another layer allocates its own again.
pub struct FreesScratch;

impl Drop for FreesScratch {
    fn drop(&mut self) {
        with_idle(std::mem::take);
    }
}
