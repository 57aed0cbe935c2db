//! Hands numbered tasks to workers. Each walks its own run of them in order, so it streams through
//! memory and knows what to prefetch. Then it takes from the far end of the others' runs.

use super::interrupt::is_interrupted;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// One worker's run of tasks. Both ends are in one word, so that its owner and a thief never take
/// the same task. It has two cache lines to itself, since CPUs fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
pub struct Queue {
    run: AtomicU64,
    is_stopped: AtomicBool,
}

/// The tasks `next..end`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Run {
    next: u32,
    end: u32,
}

impl Queue {
    /// Whether a worker is to leave its tasks undone. Only the caller's thread hears of an
    /// interrupt, and it tells the others.
    pub fn should_stop(queues: &[Self], worker: usize) -> bool {
        let own = &queues[worker].is_stopped;
        if !own.load(Relaxed) && is_interrupted() {
            queues
                .iter()
                .for_each(|queue| queue.is_stopped.store(true, Relaxed));
        }
        own.load(Relaxed)
    }

    /// Applies `shorten` to the run unless that is empty, and returns the run as it was.
    fn take(&self, shorten: impl Fn(&mut Run)) -> Option<Run> {
        let update = |word: u64| {
            let mut run: Run = bytemuck::cast(word);
            if run.next == run.end {
                return None;
            }
            shorten(&mut run);
            Some(bytemuck::cast(run))
        };
        self.run
            .fetch_update(Relaxed, Relaxed, update)
            .ok()
            .map(bytemuck::cast)
    }

    fn take_first(&self) -> Option<usize> {
        let run = self.take(|run| run.next += 1)?;
        Some(run.next as usize)
    }

    fn take_last(&self) -> Option<usize> {
        let run = self.take(|run| run.end -= 1)?;
        Some(run.end as usize - 1)
    }
}

/// Gives each queue an equal run of `tasks`.
pub(super) fn deal(queues: &[Queue], tasks: usize) {
    assert!(u32::try_from(tasks).is_ok());
    let edge = |worker: usize| (tasks * worker).div_ceil(queues.len()) as u32;
    for (worker, queue) in queues.iter().enumerate() {
        let run = Run {
            next: edge(worker),
            end: edge(worker + 1),
        };
        queue.run.store(bytemuck::cast(run), Relaxed);
        queue.is_stopped.store(false, Relaxed);
    }
}

/// Calls `run(task, likely next task)` until no task is left.
pub(super) fn drain(queues: &[Queue], worker: usize, mut run: impl FnMut(usize, usize)) {
    while let Some(task) = queues[worker].take_first() {
        run(task, task + 1);
    }
    let later = queues[worker + 1..].iter();
    let earlier = queues[..worker].iter().rev();
    for other in later.chain(earlier) {
        while let Some(task) = other.take_last() {
            run(task, task.saturating_sub(1));
        }
    }
}
