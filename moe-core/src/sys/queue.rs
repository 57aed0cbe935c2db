//! Hands a plan's tasks to workers. Each walks its own run in order, so it streams through memory
//! and knows what to prefetch. Then it takes from the far end of the others' runs.

use super::interrupt::Pause;
use super::{Task, TaskPlan};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// One worker's run of units. Both ends are in one word, so that its owner and a thief never take
/// the same unit. It has two cache lines to itself, since CPUs fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
pub struct Queue(AtomicU64);

/// A task, and the one that its worker will most likely get next.
pub struct Claim {
    pub task: Task,
    pub next: Option<Task>,
}

fn pack(run: Range<usize>) -> u64 {
    let ends = [run.start, run.end].map(|unit| u32::try_from(unit).expect("under 2^32 units"));
    bytemuck::cast(ends)
}

fn unpack(word: u64) -> Range<usize> {
    let [start, end]: [u32; 2] = bytemuck::cast(word);
    start as usize..end as usize
}

impl Queue {
    pub(super) fn fill(&self, run: Range<usize>) {
        self.0.store(pack(run), Relaxed);
    }

    fn take(&self, plan: &TaskPlan, from_front: bool) -> Option<Claim> {
        let cut = |run: Range<usize>| (!run.is_empty()).then(|| plan.take(run, from_front));
        loop {
            let word = self.0.load(Relaxed);
            let (task, rest) = cut(unpack(word))?;
            let exchange = self
                .0
                .compare_exchange(word, pack(rest.clone()), Relaxed, Relaxed);
            if exchange.is_ok() {
                let next = cut(rest).map(|(next, _)| next);
                return Some(Claim { task, next });
            }
        }
    }
}

/// Every worker in the order in which one visits their queues: itself, the others on its node, and
/// then node by node. Starting just after itself spreads the thieves.
fn visits(worker: usize, workers: usize, nodes: usize) -> impl Iterator<Item = usize> {
    (worker..worker + nodes).flat_map(move |first| {
        let later = (first..workers).step_by(nodes);
        let earlier = (first % nodes..first.min(workers)).step_by(nodes);
        later.chain(earlier)
    })
}

/// The tasks that `worker` gets. They end early at a `pause`, and the rest stay in the queues.
pub(super) fn claims<'a>(
    queues: &'a [Queue],
    plan: &'a TaskPlan,
    worker: usize,
    nodes: usize,
    pause: &'a Pause,
) -> impl Iterator<Item = Claim> + 'a {
    let mut owners = visits(worker, queues.len(), nodes).peekable();
    std::iter::from_fn(move || {
        if pause.is_due() {
            return None;
        }
        loop {
            let owner = *owners.peek()?;
            match queues[owner].take(plan, owner == worker) {
                None => _ = owners.next(),
                claim => return claim,
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::visits;

    #[test]
    fn a_thief_tries_its_own_node_before_any_other() {
        assert!(visits(4, 7, 2).eq([4, 6, 0, 2, 5, 1, 3]));
        assert!(visits(2, 4, 1).eq([2, 3, 0, 1]));
        assert!(visits(1, 2, 4).eq([1, 0]));
    }
}
