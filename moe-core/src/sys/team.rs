//! Threads together with the queue and the scratch of each, which is all that a phase runs on.
#![allow(unsafe_code)]

use super::queue::{self, Claim, Queue};
use super::{Buffer, DisjointBytes, Segment, TaskPlan, Threads};
use crate::base::Result;
use bytemuck::Pod;
use std::ops::Range;

/// What workers keep from one call to the next.
#[derive(Default)]
pub struct TeamMemory {
    queues: Vec<Queue>,
    /// For each NUMA node, the scratch of its workers.
    buffers: Vec<Buffer>,
}

impl TeamMemory {
    pub fn bytes(&self) -> usize {
        self.buffers.iter().map(|buffer| buffer.len()).sum()
    }

    #[cfg(any(test, feature = "selftest"))]
    pub fn fill(&mut self, byte: u8) {
        self.buffers.iter_mut().for_each(|buffer| buffer.fill(byte));
    }

    /// The first `workers` of `threads`, each with `worker_bytes` of scratch on its own node.
    pub fn team<'a>(
        &'a mut self,
        threads: &'a Threads,
        workers: usize,
        worker_bytes: usize,
    ) -> Result<Team<'a>> {
        if self.queues.len() < workers {
            self.queues.resize_with(workers, Queue::default);
        }
        let nodes = threads.nodes();
        let node_count = nodes.len().max(1);
        if self.buffers.len() < node_count {
            self.buffers.resize_with(node_count, Buffer::default);
        }
        for (index, buffer) in self.buffers[..node_count].iter_mut().enumerate() {
            let bytes = workers.saturating_sub(index).div_ceil(node_count) * worker_bytes;
            if buffer.len() < bytes {
                buffer.grow(bytes)?;
                if let Some(node) = nodes.get(index) {
                    buffer.prefer_node(0..bytes, node.id);
                }
            }
        }
        Ok(Team {
            threads,
            queues: &self.queues[..workers],
            buffers: &mut self.buffers[..node_count],
            worker_bytes,
        })
    }
}

pub struct Team<'a> {
    threads: &'a Threads,
    queues: &'a [Queue],
    buffers: &'a mut [Buffer],
    worker_bytes: usize,
}

impl Team<'_> {
    /// Calls `work` on some workers, with their own scratch and the tasks that they get. Each unit
    /// of the plan is in one task, and a worker may be called more than once. If it fails, tasks may have
    /// been left out.
    pub fn run(
        &mut self,
        plan: TaskPlan,
        work: impl Fn(&mut [u8], &mut dyn Iterator<Item = Claim>) + Sync,
    ) -> Result<()> {
        let queues = &self.queues[..plan.workers(self.queues.len())];
        let buffers = &*self.buffers;
        let nodes = buffers.len();
        let bytes = self.worker_bytes;
        let executor = self.threads.executor();
        plan.deal(queues.len(), nodes, |worker, run| queues[worker].fill(run));
        self.threads.broadcast(queues.len(), |worker, pause| {
            let start = worker / nodes * bytes;
            // SAFETY: the team has the buffers to itself, each worker has bytes of its own in them,
            // and no two threads are the same worker at once.
            let scratch = unsafe {
                buffers[worker % nodes]
                    .disjoint()
                    .write(start..start + bytes)
            };
            let claims = queue::claims(queues, &plan, worker, nodes, pause);
            work(scratch, &mut claims.inspect(|_| executor.between_tasks()))
        })
    }

    /// Shares `items` out in runs of about `least` or more. Each of `columns` has as many values for
    /// every item, and `work` gets those of its run.
    pub fn each_run<T: Pod + Send, const N: usize>(
        &mut self,
        items: usize,
        least: usize,
        columns: [&mut [T]; N],
        work: impl Fn(Range<usize>, [&mut [T]; N]) + Sync,
    ) -> Result<()> {
        let columns = columns.map(|values| {
            let item_bytes = values.len() / items.max(1) * size_of::<T>();
            (
                DisjointBytes::new(bytemuck::cast_slice_mut(values)),
                item_bytes,
            )
        });
        let segments = [Segment::of(items.div_ceil(least))];
        self.run(TaskPlan::new(&segments, 1), |_, claims| {
            for Claim { task, .. } in claims {
                let run = task.units.start * least..items.min(task.units.end * least);
                // SAFETY: no other task has these items.
                let values = columns
                    .map(|(bytes, size)| unsafe { bytes.write(run.start * size..run.end * size) });
                work(run, values);
            }
        })
    }
}
