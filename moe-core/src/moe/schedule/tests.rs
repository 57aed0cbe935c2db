//! A schedule's tasks are disjoint and complete, for any layer, routing and count of threads.

use super::*;
use crate::format::N_TILE;
use crate::matmul::{Estimate, MOST_TOKENS, NTileErrors, Tier};
use crate::moe::Batch;
use crate::moe::layout::{LayerLayout, SliceSize, WeightSize};
use crate::moe::scratch::{N_TILE_BYTES, Scratch};
use crate::sys::Buffer;
use proptest::collection::vec;
use proptest::prelude::*;
use std::ops::Range;

#[derive(Debug)]
struct Case {
    layout: LayerLayout,
    ids: Vec<i32>,
    mask: Vec<bool>,
    pending: Vec<u8>,
    workers: usize,
}

fn cases() -> impl Strategy<Value = Case> {
    let tokens = prop_oneof![1..4usize, 4..130usize, 300..500usize];
    (1..5usize, 1..4usize, 1..7usize, tokens).prop_flat_map(|(parts, top_k, routed, tokens)| {
        let size = |matrices: usize, k_tiles: usize| WeightSize {
            matrices,
            n_tile_bytes: matrices * k_tiles * 2048,
            k_tiles,
        };
        let slice =
            (1..30usize, 1..3usize, 1..70usize).prop_map(move |(n_tiles, matrices, k_tiles)| {
                SliceSize::new(n_tiles, size(matrices, k_tiles), size(1, n_tiles))
            });
        let experts = vec(vec(slice, 1..=parts), routed..=routed + 1);
        let slots = vec(proptest::option::weighted(0.9, 0..routed as u32), 8);
        let mask = vec(proptest::bool::weighted(0.1), 8);
        let all = (
            experts,
            slots,
            mask,
            vec(-1..8, tokens * top_k),
            vec(proptest::bool::weighted(0.9).prop_map(u8::from), tokens),
            (1..900usize, any::<bool>(), 16..29usize),
            1..130usize,
        );
        all.prop_map(
            move |(
                experts,
                slots,
                mask,
                ids,
                pending,
                (hidden, has_tiles, budget_bits),
                workers,
            )| {
                let has_shared = experts.len() > routed;
                let mut layout = LayerLayout {
                    hidden,
                    top_k,
                    parts,
                    slots,
                    experts,
                    has_shared,
                    has_tiles,
                    most_k_tiles: 70,
                    input_k_tiles: hidden.div_ceil(N_TILE),
                    scratch_budget: 1 << budget_bits,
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

/// Runs `check` on the schedule of a chunk's first pass.
pub(super) fn with_schedule(
    layout: &LayerLayout,
    batch: &Batch,
    pending: &[u8],
    scratch: &Scratch,
    check: impl FnOnce(&Schedule, &mut PlanTables),
) {
    thread_local!(static MEMORY: std::cell::RefCell<Buffer> = Default::default());
    MEMORY.with_borrow_mut(|memory| {
        memory.grow(scratch.tables.bytes()).unwrap();
        let tokens = PassTokens {
            tier: Tier::Usual,
            first: 0,
            pending,
        };
        let (schedule, mut tables) =
            Schedule::new(layout, batch, tokens, scratch, &mut &mut memory[..]);
        check(&schedule, &mut tables)
    })
}

/// The weight of each pair is its index, and a shared expert's is 1.
fn check_jobs(case: &Case, tokens: usize, schedule: &Schedule) {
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
        expected.extend((0..tokens).map(|token| (shared, token, 1)));
    }
    expected.retain(|&(_, token, _)| token < tokens && case.pending[token] != 0);
    let mut found = Vec::new();
    for job in schedule.jobs.list() {
        let assignments = schedule.jobs.assignments_of(job).iter();
        found.extend(assignments.map(|one| (job.expert, one.token as usize, one.weight as usize)));
    }
    expected.sort();
    found.sort();
    assert_eq!(found, expected);
}

/// Checks that a plan multiplies everything once, and returns the N tiles that its tasks hand on.
fn check_plan<'a>(
    jobs: &Jobs,
    parts: usize,
    plan: &GemmPlan<'a>,
    scratch: &Scratch,
) -> Vec<(JobPart<'a>, Range<usize>)> {
    let mut multiplied = Vec::new();
    let mut shared = Vec::new();
    let mut whole = Vec::new();
    let tasks = plan.tasks.undisturbed(scratch.workers, 1).concat();
    for (index, task) in tasks.iter().enumerate() {
        let work = plan.job_of(task);
        assert!((1..=MOST_TOKENS).contains(&work.job.tokens));
        for run in plan.runs(&work, task) {
            let held =
                run.n_tiles.len() * work.job.tokens * N_TILE_BYTES * run.k_splits.taken.len();
            let (_, size) = plan.product.shape(work.job.expert, work.part).unwrap();
            assert!(
                held <= scratch.worker.limits.bytes()
                    && run
                        .k_splits
                        .each()
                        .all(|k_split| !k_split.k_tiles(size.k_tiles).is_empty())
            );
            for k_split in run.k_splits.taken.clone() {
                multiplied.extend(
                    run.n_tiles
                        .clone()
                        .map(|n_tile| (task.segment, run.matrix, k_split, n_tile)),
                );
            }
            if plan.shares_n_tiles {
                shared.push(plan.shared_bytes(&work, &run));
            }
        }
        let is_last = tasks
            .get(index + 1)
            .is_none_or(|next| next.segment != task.segment);
        assert_eq!(plan.finish(task), is_last);
        let first = work.n_tiles.start;
        match plan.shares_n_tiles {
            false => whole.push((work, first + task.units.start..first + task.units.end)),
            true if is_last => whole.push((plan.job_of(task), work.n_tiles)),
            true => {}
        }
    }
    covered(shared, scratch.shared_n_tiles);
    let mut expected = Vec::new();
    for part in 0..parts {
        for (index, job) in jobs.list().iter().enumerate() {
            let Some((n_tiles, size)) = plan.product.shape(job.expert, part) else {
                continue;
            };
            for at in 0..size.matrices * plan.k_splits {
                let segment = part * jobs.list().len() + index;
                expected.extend(
                    n_tiles
                        .clone()
                        .map(|n_tile| (segment, at / plan.k_splits, at % plan.k_splits, n_tile)),
                );
            }
        }
    }
    multiplied.sort();
    assert_eq!(multiplied, expected);
    whole
}

fn check_up(schedule: &Schedule, tables: &mut PlanTables, scratch: &Scratch) {
    let mut written = Vec::new();
    let mut encoded = Vec::new();
    let mut estimates = Vec::new();
    for (work, n_tiles) in check_plan(
        &schedule.jobs,
        schedule.layout.parts,
        &schedule.gate_and_up(tables),
        scratch,
    ) {
        let encoded_tokens = schedule.encoded_tokens(work.job, work.part);
        for output in schedule.activations(&work, &n_tiles).flatten() {
            assert!(encoded_tokens.start <= output.start && output.end <= encoded_tokens.end);
            written.push(output);
        }
        if n_tiles.end == work.n_tiles.end {
            let assignments = schedule.jobs.assignments_of(work.job).iter();
            estimates.extend(assignments.map(|one| schedule.estimate(one, work.part)));
            encoded.push(encoded_tokens);
        }
    }
    let total = |per_token: fn(&SliceSize) -> usize| -> usize {
        let slices = |job: &Job| schedule.layout.experts[job.expert].iter();
        let of_job = |job: &Job| job.tokens * slices(job).map(per_token).sum::<usize>();
        schedule.jobs.list().iter().map(of_job).sum()
    };
    assert_eq!(
        covered(written, scratch.activations),
        total(|slice| (4 * N_TILE + size_of::<NTileErrors>()) * slice.n_tiles)
    );
    assert_eq!(
        covered(estimates, scratch.estimates),
        total(|_| size_of::<Estimate>())
    );
    assert_eq!(
        covered(encoded, scratch.activations),
        total(|slice| slice.encoded_bytes)
    );
}

/// What down writes for a token is just what that token's sum reads.
fn check_down(schedule: &Schedule, tables: &mut PlanTables, tokens: usize, scratch: &Scratch) {
    assert!(
        schedule
            .output_chunks()
            .flatten()
            .eq(0..schedule.layout.hidden_n_tiles())
    );
    for output_chunk in schedule.output_chunks() {
        let plan = schedule.down(&output_chunk, tables);
        let mut written = vec![Vec::new(); tokens];
        for (work, n_tiles) in check_plan(&schedule.jobs, schedule.layout.parts, &plan, scratch) {
            let outputs = schedule.outputs_of_job(&work, &n_tiles);
            for (one, bytes) in schedule.jobs.assignments_of(work.job).iter().zip(outputs) {
                written[one.token as usize].push(bytes);
            }
        }
        covered(written.concat(), scratch.inputs_or_outputs);
        let n_tiles_in = |ranges: Vec<Range<usize>>| {
            let mut starts = Vec::from_iter(
                ranges
                    .into_iter()
                    .flat_map(|bytes| bytes.step_by(N_TILE_BYTES)),
            );
            starts.sort();
            starts
        };
        for (token, written) in written.into_iter().enumerate() {
            let read = schedule
                .outputs_of_token(token, &output_chunk, &output_chunk)
                .collect();
            assert_eq!(n_tiles_in(read), n_tiles_in(written));
        }
    }
}

proptest! {
    #![proptest_config(crate::base::seeded(256))]

    #[test]
    fn tasks_are_disjoint_and_complete(case in cases()) {
        let layout = &case.layout;
        let weights: Vec<_> = (0..case.ids.len()).map(|pair| pair as f32).collect();
        let batch = Batch::new::<f32>(&[], &case.ids, &weights).mask(&case.mask);
        let scratch = Scratch::of_experts(layout, case.pending.len(), case.workers);
        let tokens = scratch.chunk;
        with_schedule(layout, &batch, &case.pending[..tokens], &scratch, |schedule, tables| {
            check_jobs(&case, tokens, schedule);
            check_up(schedule, tables, &scratch);
            check_down(schedule, tables, tokens, &scratch);
        });
    }

    #[test]
    fn dense_tasks_cover_each_pair_and_n_tile_once(case in cases(), n_tiles in vec(1..80usize, 8), short in 8..65usize) {
        let (parts, per_token) = (case.layout.parts, case.layout.top_k);
        let scratch = Scratch { shared_n_tiles: 0, ..Scratch::of_experts(&case.layout, case.pending.len(), case.workers) };
        let mut memory = Buffer::new(scratch.tables.bytes()).unwrap();
        let (job_tables, mut plan_tables, _) = scratch.tables.take(&mut &mut memory[..]);
        let ids = &case.ids[..scratch.chunk * per_token];
        let pairs = (0..).zip(ids).filter(|(_, id)| **id >= 0);
        let per_token = per_token as u32;
        let assignments = pairs.map(|(pair, &id)| Assignment { token: pair / per_token, expert: id as u32, choice: pair % per_token, weight: 1.0 });
        let mut jobs = Jobs::new(assignments, n_tiles.len(), job_tables);
        let matrix = &|index: usize| (n_tiles[index], WeightSize { matrices: 1, n_tile_bytes: 100_000, k_tiles: 64 });
        jobs.fit([short, 96], &[Product::Dense { matrix, parts }], case.workers);
        let plan = GemmPlan::new(&jobs, Product::Dense { matrix, parts }, 1, &scratch, &mut plan_tables);
        let mut visits = Vec::from_iter(ids.iter().map(|&id| vec![0; usize::try_from(id).map_or(0, |id| n_tiles[id])]));
        for (work, n_tiles) in check_plan(&jobs, parts, &plan, &scratch) {
            for one in jobs.assignments_of(work.job) {
                n_tiles.clone().for_each(|n_tile| visits[(one.token * per_token + one.choice) as usize][n_tile] += 1);
            }
        }
        prop_assert!(visits.iter().flatten().all(|&count| count == 1));
    }

    #[test]
    fn sorting_keeps_the_order_within_an_expert(experts in 1..70_000u32, draws in vec(any::<u32>(), 0..200)) {
        let assignment = |(token, draw): (u32, &u32)| Assignment { token, expert: draw % experts, choice: 0, weight: 0.0 };
        let mut unsorted = Vec::from_iter((0..).zip(&draws).map(assignment));
        let key = |one: &Assignment| (one.expert, one.token);
        let mut expected = Vec::from_iter(unsorted.iter().map(key));
        expected.sort();
        let mut buffer = unsorted.clone();
        prop_assert!(jobs::sort(experts as usize, &mut unsorted, &mut buffer).iter().map(key).eq(expected));
    }
}
