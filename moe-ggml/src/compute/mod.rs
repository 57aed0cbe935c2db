//! Running a graph. Each run of nodes that we take is one *step*, and ggml computes all other nodes itself.

mod beside;
mod fused;
mod layers;
mod operand;
mod product;
mod stand_in;
mod step;
mod team;

pub use beside::{RunBlock, Sides};
pub use layers::Layers;
pub use operand::copy_of;
pub use team::wait_for;

use crate::host::{Graph, abi};
use crate::report::Counts;
use moe_core::{Error, ErrorKind, Result, Threads, Workspace};
use stand_in::StandIns;
use std::collections::HashMap;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

/// Beside a GPU, a model's graph comes in a cut or two for each layer.
const MOST_KEPT_GRAPHS: usize = 4096;

/// The threads of whichever graph is running, for the kernels.
static THREADS: LazyLock<Threads> = LazyLock::new(|| Threads::external(team::HostThreads));

/// Turns a panic, which Rust's own hook has printed, into an error. Other threads may be waiting for this one.
fn without_unwinding(body: impl FnOnce() -> Result<()>) -> Result<()> {
    let panicked = |_| Err(Error::new(ErrorKind::Internal, "a step panicked"));
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked)
}

/// What the steps of one backend share.
#[derive(Default)]
struct Scratch {
    workspace: Workspace,
    /// Copies of tokens, where the host's will not do as they lie.
    inputs: Vec<f32>,
    /// Each expert's outputs, where those are normalized before their sum.
    outputs: Vec<f32>,
    counts: Counts,
    /// Why a step of the running graph has failed.
    failure: Option<Error>,
    /// Set once we have run out of memory. Later graphs then run as stock.
    has_given_up: bool,
}

/// What one backend keeps from graph to graph.
#[derive(Default)]
pub struct Runner {
    scratch: Scratch,
    /// The steps of the graphs that may come again, by their `uid`.
    graphs: HashMap<u64, StandIns>,
    /// The generation of the [`Layers`] which those steps hold.
    generation: usize,
}

impl Runner {
    /// Has `compute`, which is the CPU backend's own function, run the graph with our steps in it.
    pub fn run(
        &mut self,
        graph: &mut Graph,
        layers: &Layers,
        compute: impl FnOnce(&Graph) -> c_int,
    ) -> Result<c_int> {
        if self.scratch.has_given_up {
            return Ok(compute(graph));
        }
        let generation = layers.generation();
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.forget_graphs();
        }
        let uid = graph.uid();
        let mut stand_ins = match uid.and_then(|uid| self.graphs.remove(&uid)) {
            Some(known) => known,
            None => {
                self.scratch.counts.matched_graphs += 1;
                StandIns::new(step::find_all(graph, layers))?
            }
        };
        let status = stand_ins.with(graph, &mut self.scratch, compute);
        if let Some(uid) = uid.filter(|_| stand_ins.may_be_kept()) {
            if self.graphs.len() == MOST_KEPT_GRAPHS {
                self.forget_graphs();
            }
            self.graphs.insert(uid, stand_ins);
        }
        match self.scratch.failure.take() {
            Some(error) if status == abi::SUCCESS => Err(error),
            _ => Ok(status),
        }
    }

    /// Once the scheduler makes a new graph, its earlier ones do not come again.
    pub fn forget_graphs(&mut self) {
        self.graphs.clear();
    }

    /// Counts what has run since the last call of this function.
    pub fn take_counts(&mut self) -> Counts {
        std::mem::take(&mut self.scratch.counts)
    }
}
