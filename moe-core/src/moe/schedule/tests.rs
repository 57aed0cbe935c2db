//! A schedule's tasks are disjoint and complete, for any layer, routing and count of threads.

use super::*;
use crate::matmul::{MOST_OUTPUTS, MOST_TOKENS};
use crate::sys::Buffer;
use proptest::collection::vec;
use proptest::prelude::*;

#[derive(Debug)]
struct Case {
    layout: LayerLayout,
    ids: Vec<i32>,
    mask: Vec<bool>,
    pending: Vec<u8>,
    workers: usize,
}

fn cases() -> impl Strategy<Value = Case> {
    let tokens = prop_oneof![1..4usize, 4..130usize];
    (1..5usize, 1..4usize, 1..7usize, tokens).prop_flat_map(|(parts, top_k, routed, tokens)| {
        let slice = (1..30usize).prop_map(|strips| SliceSize::new(strips, strips));
        let experts = vec(vec(slice, 1..=parts), routed..=routed + 1);
        let slots = vec(proptest::option::weighted(0.9, 0..routed as u32), 8);
        let mask = vec(proptest::bool::weighted(0.1), 8);
        let all = (
            experts,
            slots,
            mask,
            vec(-1..8, tokens * top_k),
            vec(proptest::bool::weighted(0.9).prop_map(u8::from), tokens),
            1..900usize,
            1..130usize,
        );
        all.prop_map(
            move |(experts, slots, mask, ids, pending, hidden, workers)| {
                let has_shared = experts.len() > routed;
                let mut layout = LayerLayout {
                    hidden,
                    top_k,
                    parts,
                    slots,
                    experts,
                    has_shared,
                    ..Default::default()
                };
                layout.activation_bytes = layout.most_activation_bytes();
                Case {
                    layout,
                    ids,
                    mask,
                    pending,
                    workers,
                }
            },
        )
    })
}

/// Asserts that `ranges` are disjoint and end within `limit`, and returns how much they cover.
fn covered(mut ranges: Vec<Range<usize>>, limit: usize) -> usize {
    ranges.sort_by_key(|range| range.start);
    assert!(ranges.windows(2).all(|pair| pair[0].end <= pair[1].start));
    assert!(ranges.iter().all(|range| range.end <= limit));
    ranges.iter().map(Range::len).sum()
}

fn assert_fits_a_call(job: &Job, strips: &Range<usize>) {
    assert!((1..=MOST_TOKENS).contains(&job.tokens) && !strips.is_empty());
    assert!(job.tokens.next_multiple_of(32) * strips.len() * STRIP <= MOST_OUTPUTS);
}

/// The weight of each pair is its index, and a shared expert's is 1.
fn check_jobs(case: &Case, schedule: &Schedule) {
    let layout = &case.layout;
    let mut expected = Vec::new();
    for (pair, &id) in case.ids.iter().enumerate() {
        if id >= 0
            && !case.mask[id as usize]
            && let Some(slot) = layout.slots[id as usize]
        {
            expected.push((slot as usize, pair / layout.top_k, pair));
        }
    }
    if let Some(shared) = layout.shared() {
        expected.extend((0..schedule.tokens).map(|token| (shared, token, 1)));
    }
    expected.retain(|&(_, token, _)| case.pending[token] != 0);
    let mut found = Vec::new();
    for job in schedule.jobs {
        let assignments = schedule.assignments(job).iter();
        found.extend(assignments.map(|one| (job.expert, one.token as usize, one.weight as usize)));
    }
    expected.sort();
    found.sort();
    assert_eq!(found, expected);
}

fn check_up(layout: &LayerLayout, schedule: &Schedule, scratch: &Scratch) {
    let mut written = Vec::new();
    let mut encoded = Vec::new();
    let mut estimates = Vec::new();
    for index in 0..schedule.up_tasks() {
        let task = schedule.up_task(index).unwrap();
        assert_fits_a_call(task.job, &task.strips);
        let places = |token| [task.output(token), task.errors(token)];
        for output in (0..task.job.tokens).flat_map(places) {
            assert!(task.records.start <= output.start && output.end <= task.records.end);
            written.push(output);
        }
        let is_last = task.strips.end == layout.experts[task.job.expert][task.part].strips;
        assert_eq!(schedule.finish_up(&task), is_last);
        if is_last {
            let assignments = schedule.assignments(task.job).iter();
            estimates.extend(assignments.map(|one| schedule.estimate(one, task.part)));
            encoded.push(task.records);
        }
    }
    assert!(schedule.up_task(schedule.up_tasks()).is_none());
    let total = |per_token: fn(&SliceSize) -> usize| -> usize {
        let of_job = |job: &Job| {
            job.tokens
                * layout.experts[job.expert]
                    .iter()
                    .map(per_token)
                    .sum::<usize>()
        };
        schedule.jobs.iter().map(of_job).sum()
    };
    assert_eq!(
        covered(written, scratch.activations),
        total(|slice| (4 * STRIP + size_of::<StripErrors>()) * slice.strips)
    );
    assert_eq!(
        covered(estimates, scratch.estimates),
        total(|_| size_of::<Estimate>())
    );
    assert_eq!(
        covered(encoded, scratch.activations),
        total(|slice| slice.record_bytes)
    );
}

fn check_down(layout: &LayerLayout, schedule: &Schedule, scratch: &Scratch) {
    let strips = layout.hidden_strips();
    let mut visits = vec![0; schedule.jobs.len() * layout.parts * strips];
    let mut sums = Vec::new();
    let mut outputs = Vec::new();
    for index in 0..schedule.down_tasks() {
        let task = schedule.down_task(index).unwrap();
        for job in task.jobs {
            assert_fits_a_call(job, &task.strips);
            let job = schedule.jobs.element_offset(job).unwrap();
            for strip in task.strips.clone() {
                visits[(job * layout.parts + task.part) * strips + strip] += 1;
            }
        }
        sums.push(schedule.sum_block(task.sum, &task.strips));
        let is_last = task.sum + 1 == schedule.sums();
        assert_eq!(schedule.finish_down(&task), is_last);
        if is_last {
            outputs.extend((0..schedule.tokens).map(|token| schedule.output(token, &task.strips)));
        }
    }
    assert!(schedule.down_task(schedule.down_tasks()).is_none());
    assert!(visits.iter().all(|&count| count == 1));
    assert_eq!(
        covered(sums, scratch.sums),
        schedule.sums() * schedule.tokens * strips * STRIP * 4
    );
    let values = schedule.tokens * layout.hidden;
    assert_eq!(covered(outputs, values), values);
}

proptest! {
    #![proptest_config(crate::base::seeded(256))]

    #[test]
    fn tasks_are_disjoint_and_complete(case in cases()) {
        let layout = &case.layout;
        let tokens = case.ids.len() / layout.top_k;
        let weights: Vec<_> = (0..case.ids.len()).map(|pair| pair as f32).collect();
        let batch = Batch::new::<f32>(&[], &case.ids, &weights).mask(&case.mask);
        let scratch = Scratch::new(layout, tokens, case.workers);
        let mut memory = Buffer::new(scratch.tables.bytes()).unwrap();
        memory.fill(0xff);
        let schedule = Schedule::new(layout, &batch, 0, &case.pending, &scratch, &mut &mut memory[..]);
        check_jobs(&case, &schedule);
        check_up(layout, &schedule, &scratch);
        check_down(layout, &schedule, &scratch);
    }
}
