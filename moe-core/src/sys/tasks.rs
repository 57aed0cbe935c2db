//! The plan of a phase: how its work is dealt to workers, and cut into tasks.
//!
//! The work is a line of *units*, such as N tiles of weights. Units that are alike form a *segment*.
//! Each worker is dealt a run of equal cost. A *task* is some units of one segment, taken off either
//! end of a run. Tasks shrink as their run does, so that all workers end together.

use bytemuck::{Pod, Zeroable};
use std::ops::Range;

/// Consecutive units that a task may take together.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Segment {
    /// The count of units up to and including its own.
    pub end: usize,
    /// The cost of a unit, in any measure that all segments share.
    pub unit_cost: usize,
    /// A task takes at least so many units where the run and the segment have them.
    pub least_units: usize,
    pub most_units: usize,
    /// Segments are in order of the part whose memory they read.
    pub part: usize,
}

impl Segment {
    /// The only segment of a phase whose `units` are all alike.
    pub fn of(units: usize) -> Self {
        Self {
            end: units,
            unit_cost: 1,
            least_units: 1,
            // Few enough for a long phase to notice an interrupt.
            most_units: 64,
            part: 0,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Task {
    pub segment: usize,
    /// Counted from the start of the segment.
    pub units: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct TaskPlan<'a> {
    segments: &'a [Segment],
    parts: usize,
    most_workers: usize,
}

impl<'a> TaskPlan<'a> {
    pub fn new(segments: &'a [Segment], parts: usize) -> Self {
        Self {
            segments,
            parts,
            most_workers: segments.last().map_or(0, |last| last.end),
        }
    }

    /// Limits the plan to `workers`, for work that is not worth waking more.
    pub fn on_at_most(self, workers: usize) -> Self {
        Self {
            most_workers: self.most_workers.min(workers),
            ..self
        }
    }

    /// How many of `threads` take part.
    pub fn workers(&self, threads: usize) -> usize {
        threads.min(self.most_workers).max(1)
    }

    /// The count of units before a segment.
    pub fn start(&self, segment: usize) -> usize {
        self.segments[..segment].last().map_or(0, |last| last.end)
    }

    /// Calls `give(worker, run)` once for each worker. Worker `w` is on node `w % nodes`, and gets
    /// units of that node's parts where all nodes have both.
    pub fn deal(&self, workers: usize, nodes: usize, mut give: impl FnMut(usize, Range<usize>)) {
        let is_by_node = self.parts >= nodes && workers >= nodes;
        let nodes = if is_by_node { nodes } else { 1 };
        let first_segment = |node: usize| {
            let is_before = |segment: &Segment| segment.part * nodes < node * self.parts;
            self.segments.partition_point(is_before)
        };
        for node in 0..nodes {
            let segments = first_segment(node)..first_segment(node + 1);
            let runs = self.equal_runs(segments, (workers - node).div_ceil(nodes));
            for (worker, run) in (node..).step_by(nodes).zip(runs) {
                give(worker, run);
            }
        }
    }

    fn cost(&self, segment: usize) -> f64 {
        let Segment { end, unit_cost, .. } = self.segments[segment];
        (end - self.start(segment)) as f64 * unit_cost as f64
    }

    /// Cuts some segments into `count` runs, at the units that are nearest to equal shares of their
    /// cost.
    fn equal_runs(
        &self,
        segments: Range<usize>,
        count: usize,
    ) -> impl Iterator<Item = Range<usize>> {
        let total: f64 = segments.clone().map(|segment| self.cost(segment)).sum();
        let share = total / count as f64;
        let last_edge = self.start(segments.end);
        let mut edge = self.start(segments.start);
        let mut segment = segments.start;
        let mut cost_before = 0.0;
        (1..=count).map(move |runs| {
            let cost = share * runs as f64;
            while segment < segments.end && cost_before + self.cost(segment) <= cost {
                cost_before += self.cost(segment);
                segment += 1;
            }
            let start = edge;
            edge = if runs == count || segment == segments.end {
                last_edge
            } else {
                let units = (cost - cost_before) / self.segments[segment].unit_cost as f64;
                self.start(segment) + (units + 0.5) as usize
            };
            start..edge
        })
    }

    /// The task at one end of a `run` that is not empty, and what is left of the run.
    pub fn take(&self, run: Range<usize>, from_front: bool) -> (Task, Range<usize>) {
        let unit = if from_front { run.start } else { run.end - 1 };
        let index = self.segments.partition_point(|segment| segment.end <= unit);
        let segment = &self.segments[index];
        let start = self.start(index);
        let within = segment.end.min(run.end) - start.max(run.start);
        // Half of the run is left for a thief, unless that leaves less than a task is worth.
        let half = run.len().div_ceil(2).max(segment.least_units);
        let wanted = match within < half + segment.least_units {
            true => within,
            false => half,
        };
        // Even shares of the segment leave no short task at its end.
        let most = within.div_ceil(within.div_ceil(segment.most_units));
        let count = wanted.min(most);
        let (first, rest) = match from_front {
            true => (run.start, run.start + count..run.end),
            false => (run.end - count, run.start..run.end - count),
        };
        let task = Task {
            segment: index,
            units: first - start..first - start + count,
        };
        (task, rest)
    }

    /// Each worker's tasks, if none has to take from another.
    #[cfg(test)]
    pub fn undisturbed(&self, threads: usize, nodes: usize) -> Vec<Vec<Task>> {
        let mut tasks = vec![Vec::new(); threads];
        self.deal(self.workers(threads), nodes, |worker, mut run| {
            while !run.is_empty() {
                let (task, rest) = self.take(run, true);
                tasks[worker].push(task);
                run = rest;
            }
        });
        tasks
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::vec;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::base::seeded(256))]

        #[test]
        fn each_unit_is_taken_once_from_either_end_and_dealt_to_its_own_node(
            sizes in vec((0..40usize, 1..1000usize, 1..9usize, 1..30usize), 1..30),
            parts in 1..9usize,
            nodes in 1..5usize,
            workers in 1..130usize,
        ) {
            let mut end = 0;
            let segments = sizes.iter().enumerate().map(|(index, &size)| {
                let (units, unit_cost, least_units, most_units) = size;
                end += units;
                Segment { end, unit_cost, least_units, most_units, part: index * parts / sizes.len() }
            });
            let segments = Vec::from_iter(segments);
            let plan = TaskPlan::new(&segments, parts);
            let mut visits = vec![0; end];
            let mut dealt = Vec::new();
            plan.deal(workers, nodes, |worker, mut run| {
                dealt.push(worker);
                while !run.is_empty() {
                    let (task, rest) = plan.take(run.clone(), run.len() % 3 != 0);
                    let segment = segments[task.segment];
                    assert!((1..=segment.most_units).contains(&task.units.len()));
                    assert!(task.units.end <= sizes[task.segment].0);
                    if parts >= nodes && workers >= nodes {
                        assert_eq!(segment.part * nodes / parts, worker % nodes);
                    }
                    task.units.for_each(|unit| visits[plan.start(task.segment) + unit] += 1);
                    run = rest;
                }
            });
            dealt.sort();
            prop_assert!(dealt.into_iter().eq(0..workers));
            prop_assert!(visits.iter().all(|&count| count == 1));
        }
    }
}
