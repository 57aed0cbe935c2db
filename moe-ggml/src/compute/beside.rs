//! Runs the CPU's share of a divided block on a CPU backend's threads, while the first of them drives the GPU.
//!
//! That first thread is the scheduler's own, so the GPU is called from the same thread as in stock.
#![allow(unsafe_code)]

use super::team::{Team, wait_for, with_chore};
use super::{Runner, without_unwinding};
use crate::host::abi::Tensor;
use crate::host::{Context, Graph, Host, custom_node};
use crate::matching::FusedGraph;
use moe_core::Result;
use moe_core::host::ExpertSet;
use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

/// Runs a block, whose tensors are in the host's memory, on the team of the calling thread.
pub type RunBlock<'a> = &'a mut dyn FnMut(&FusedGraph, &ExpertSet) -> Result<()>;

/// What the threads do.
pub struct Sides<'a> {
    /// For the first thread.
    pub gpu: &'a mut dyn FnMut() -> Result<()>,
    /// For the leader of the other threads, which also learns their count. A lone thread runs it after `gpu`.
    pub cpu: &'a mut (dyn FnMut(RunBlock, usize) -> Result<()> + Send),
    /// For those other threads, between their tasks and until `gpu` has ended. It must not unwind.
    pub chore: &'a (dyn Fn() + Sync),
}

/// ggml calls a custom operation with its node, from whose address the other field follows.
#[repr(C)]
struct Call<'a> {
    node: Tensor,
    /// It gets the number of a thread, and the count of those.
    work: &'a dyn Fn(usize, usize),
}

unsafe extern "C" fn call(node: *mut Tensor, thread: c_int, threads: c_int, _: *mut c_void) {
    // SAFETY: only a `Call` has a node with this function, and nothing changes it while its graph runs.
    (unsafe { &*node.cast::<Call>() }.work)(thread as usize, threads as usize)
}

impl Runner {
    /// Has `compute`, which is the CPU backend's own function, run both sides. Gives its status.
    pub fn run_beside(
        &mut self,
        sides: Sides,
        compute: impl FnOnce(&Graph) -> c_int,
    ) -> Result<c_int> {
        let (team, has_gpu_ended) = (Team::default(), AtomicBool::new(false));
        let (mut of_gpu, mut of_cpu) = (Ok(()), Ok(()));
        let Sides { gpu, cpu, chore } = sides;
        let scratch = &mut self.scratch;
        let drive: *mut dyn FnMut() = &mut || of_gpu = without_unwinding(&mut *gpu);
        let lead: *mut dyn FnMut(usize) = &mut |size| {
            let run_block = &mut |block: &_, experts: &ExpertSet| scratch.run_block(block, experts);
            team.lead(size, || of_cpu = without_unwinding(|| cpu(run_block, size)))
        };
        // SAFETY: one thread alone calls each of the two, and what `lead` borrows may be sent to it.
        let work = |thread: usize, threads: usize| unsafe {
            if thread == 0 {
                (*drive)();
                has_gpu_ended.store(true, Release);
                return if threads == 1 {
                    (*lead)(1)
                };
            }
            with_chore(chore, || {
                match thread {
                    1 => (*lead)(threads - 1),
                    _ => team.follow(thread - 1),
                }
                wait_for(|| has_gpu_ended.load(Acquire).then_some(()))
            })
        };
        let functions = Host::get().functions;
        let context = Context::new(functions, 0, 1)?;
        let mut node = Call {
            node: custom_node(call)?,
            work: &work,
        };
        // SAFETY: the graph has room for the node, which outlasts it.
        let status = unsafe {
            let graph = context.new_graph();
            (functions.graph_add_node)(graph, (&raw mut node).cast());
            compute(&Graph::new(graph))
        };
        of_gpu.and(of_cpu).map(|()| status)
    }
}
