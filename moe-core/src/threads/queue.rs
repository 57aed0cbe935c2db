//! Hands numbered tasks to workers. Each walks its own run of them in order, so it streams through memory and knows
//! what to prefetch; then it takes from the far end of the others' runs.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// One worker's run: its next task in the low half, its end in the high half.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Queue(AtomicU64);

pub(super) fn deal(queues: &[Queue], tasks: usize) {
    let edge = |worker: usize| (tasks * worker).div_ceil(queues.len()) as u64;
    (0..queues.len()).for_each(|worker| {
        queues[worker]
            .0
            .store(edge(worker) | edge(worker + 1) << 32, Relaxed)
    });
}

/// Calls `run(task, likely next task)` until no task is left.
pub(super) fn drain(queues: &[Queue], worker: usize, mut run: impl FnMut(usize, usize)) {
    let take = |queue: &Queue, change: u64| {
        let update =
            |ends: u64| ((ends as u32) < (ends >> 32) as u32).then(|| ends.wrapping_add(change));
        queue.0.fetch_update(Relaxed, Relaxed, update).ok()
    };
    while let Some(ends) = take(&queues[worker], 1) {
        run(ends as u32 as usize, ends as u32 as usize + 1);
    }
    for other in queues[worker + 1..]
        .iter()
        .chain(queues[..worker].iter().rev())
    {
        while let Some(ends) = take(other, (1u64 << 32).wrapping_neg()) {
            let task = (ends >> 32) as usize - 1;
            run(task, task.saturating_sub(1));
        }
    }
}
