//! Has ggml's own threads run our steps.
//!
//! For as long as a graph runs, its list of nodes has a custom operation of ours in the place of each step's
//! first node, and a node that does nothing in the place of the others. The host's tensors are never changed.
#![allow(unsafe_code)]

use super::step::Step;
use super::team::Team;
use super::{Scratch, without_unwinding};
use crate::host::abi::Tensor;
use crate::host::{Graph, Node, custom_node, idle_node};
use moe_core::Result;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

/// ggml calls a custom operation with its node, from whose address the other fields follow.
#[repr(C)]
struct StandIn {
    custom: Tensor,
    nothing: Tensor,
    step: Step,
    team: Team,
    /// Set for each run.
    scratch: *mut Scratch,
}

/// One for each step of a graph.
pub struct StandIns {
    all: Vec<StandIn>,
    may_be_kept: bool,
}

// SAFETY: the pointers in it are followed only during `with`, which borrows all that they lead to.
unsafe impl Send for StandIns {}

impl StandIns {
    pub fn new(steps: Vec<Step>) -> Result<Self> {
        let [custom, nothing] = [custom_node(run)?, idle_node()?];
        let stand_in = |step| StandIn {
            custom,
            nothing,
            step,
            team: Team::default(),
            scratch: null_mut(),
        };
        Ok(Self {
            may_be_kept: steps.iter().all(Step::may_be_kept),
            all: steps.into_iter().map(stand_in).collect(),
        })
    }

    /// Whether these stand-ins can serve the same graph again.
    pub fn may_be_kept(&self) -> bool {
        self.may_be_kept
    }

    /// Calls `compute` while they stand in `graph`, which must be the one that their steps were found in.
    pub fn with(
        &mut self,
        graph: &mut Graph,
        scratch: &mut Scratch,
        compute: impl FnOnce(&Graph) -> c_int,
    ) -> c_int {
        let nodes = graph.nodes_mut();
        let is_in_graph = |it: &StandIn| nodes.get(it.step.places.clone()) == Some(&it.step.nodes);
        assert!(
            self.all.iter().all(is_in_graph),
            "a graph changed under its uid"
        );
        let scratch: *mut Scratch = scratch;
        for stand_in in &mut self.all {
            stand_in.team = Team::default();
            stand_in.scratch = scratch;
            let places = &mut nodes[stand_in.step.places.clone()];
            let stand_in: *mut StandIn = stand_in;
            // SAFETY: both tensors last until they are taken out again below.
            let [custom, nothing] =
                unsafe { [stand_in.cast(), &raw mut (*stand_in).nothing].map(|it| Node::new(it)) };
            places.fill(nothing.expect("it is not null"));
            places[0] = custom.expect("it is not null");
        }
        let status = compute(graph);
        let nodes = graph.nodes_mut();
        for StandIn { step, .. } in &self.all {
            nodes[step.places.clone()].copy_from_slice(&step.nodes);
        }
        status
    }
}

/// Every thread of the graph comes here. ggml has a barrier before each node, and another after it.
unsafe extern "C" fn run(node: *mut Tensor, thread: c_int, threads: c_int, _: *mut c_void) {
    // SAFETY: only a `StandIn` has a node with this function, and nothing changes it while its graph runs.
    let StandIn {
        step,
        team,
        scratch,
        ..
    } = unsafe { &*node.cast::<StandIn>() };
    if thread != 0 {
        return team.follow(thread as usize);
    }
    // SAFETY: `with` has the scratch for the whole graph, and only the first thread reaches it.
    let scratch = unsafe { &mut **scratch };
    team.lead(threads as usize, || {
        if scratch.failure.is_none() {
            scratch.failure = without_unwinding(|| step.run(scratch)).err();
        }
        if scratch.failure.is_some() {
            step.clear_results();
        }
    });
}
