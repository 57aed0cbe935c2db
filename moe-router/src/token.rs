//! One body for every rule, type of logits and instruction set, compiled for the expert counts of
//! released models and once more for any other.

use crate::select::{EXCLUDED, best_two, keys_of, largest, load, rank, ranks, value_of};
use crate::weights::weigh;
use crate::{Rule, Scoring};
use moe_core::backend::{LANES, Simd};
use moe_core::backend::{dispatch, math, widen};
use moe_core::host::FloatSlice;
use std::cell::RefCell;

pub enum Ids<'a> {
    Chosen(&'a mut [i32]),
    Given(&'a [i32]),
}

impl Ids<'_> {
    #[inline(always)]
    pub fn all(&self) -> &[i32] {
        match self {
            Self::Chosen(ids) => ids,
            Self::Given(ids) => ids,
        }
    }
}

/// Rows of scratch, each with a value for every expert: scores, keys, and two for shortlists.
const ROWS: usize = 4;

/// Routes checked arguments.
pub fn route(rule: &Rule, logits: FloatSlice, ids: Ids, weights: &mut [f32]) {
    thread_local!(static SCRATCH: RefCell<Vec<i32>> = const { RefCell::new(Vec::new()) });
    // The usual counts are compiled in, and others run as 0.
    macro_rules! run {
        ($count:literal, $scratch:expr) => {
            route_tokens::<$count>(rule, logits, ids, weights, $scratch)
        };
    }
    match rule.experts {
        32 => run!(32, &mut [0; ROWS * 32]),
        64 => run!(64, &mut [0; ROWS * 64]),
        128 => run!(128, &mut [0; ROWS * 128]),
        160 => run!(160, &mut [0; ROWS * 160]),
        256 => run!(256, &mut [0; ROWS * 256]),
        384 => run!(384, &mut [0; ROWS * 384]),
        512 => run!(512, &mut [0; ROWS * 512]),
        ..=1024 => run!(0, &mut [0; ROWS * 1024]),
        // Only here does a thread allocate, once.
        experts => SCRATCH.with_borrow_mut(|scratch| {
            scratch.resize(ROWS * experts.next_multiple_of(LANES), 0);
            run!(0, scratch)
        }),
    }
}

/// `EXPERTS` is 0 where the count is known only at run time.
fn route_tokens<const EXPERTS: usize>(
    rule: &Rule,
    logits: FloatSlice,
    mut ids: Ids,
    weights: &mut [f32],
    scratch: &mut [i32],
) {
    dispatch!(rule.isa, |s| {
        let experts = if EXPERTS == 0 { rule.experts } else { EXPERTS };
        let padded = experts.next_multiple_of(LANES);
        let (scores, rest) = scratch[..ROWS * padded].split_at_mut(padded);
        let scores = bytemuck::cast_slice_mut::<_, f32>(scores);
        let (keys, shortlist) = rest.split_at_mut(padded);
        for (token, weights) in weights.chunks_exact_mut(rule.top_k).enumerate() {
            widen(
                s,
                logits.slice(token * experts..(token + 1) * experts),
                scores,
            );
            scores[experts..].fill(f32::NEG_INFINITY);
            score(s, rule, scores.as_chunks_mut().0, keys.as_chunks_mut().0);
            if let Ids::Chosen(ids) = &mut ids {
                keys[experts..].fill(EXCLUDED);
                if rule.kept < rule.groups {
                    drop_groups(s, rule, &mut keys[..experts], shortlist);
                }
                largest(
                    s,
                    keys.as_chunks().0,
                    shortlist,
                    &mut ids[token * rule.top_k..][..rule.top_k],
                );
            }
            let ids = &ids.all()[token * rule.top_k..][..rule.top_k];
            weigh(rule, &scores[..experts], ids, weights);
        }
    })
}

/// Turns logits into scores in place, and fills in the keys to choose by.
///
/// Without a bias those are the logits: they order as the scores do, but never saturate into ties.
#[inline(always)]
fn score<S: Simd>(s: S, rule: &Rule, values: &mut [[f32; LANES]], keys: &mut [[i32; LANES]]) {
    let mut peak = s.splat_bits(EXCLUDED as u32);
    if rule.bias.is_none() || rule.scoring == Scoring::Softmax {
        for (logits, keys) in values.iter().zip(&mut *keys) {
            *keys = s.to_i32s(keys_of(s, s.load(logits)));
            peak = s.max_i32(peak, load(s, keys));
        }
    }
    match rule.scoring {
        Scoring::Softmax => {
            let peak = s.splat(value_of(s.to_i32s(s.peak_i32(peak))[0]));
            let mut sum = s.zero();
            for vector in &mut *values {
                *vector = s.to_floats(math::exp(s, s.sub(s.load(vector), peak)));
                sum = s.add(sum, s.load(vector));
            }
            let inverse = s.splat(1.0 / s.total(sum));
            for vector in &mut *values {
                *vector = s.to_floats(s.mul(s.load(vector), inverse));
            }
        }
        Scoring::Sigmoid => {
            for vector in &mut *values {
                *vector = s.to_floats(math::sigmoid(s, s.load(vector)));
            }
        }
        // This rule's scores depend on the choice, so the logits stay.
        Scoring::SparseMixer => {}
        Scoring::SqrtSoftplus => {
            for vector in &mut *values {
                *vector = s.to_floats(s.sqrt(math::softplus(s, s.load(vector))));
            }
        }
        other => unreachable!("moe-core has a scoring, {other:?}, that this crate lacks"),
    }
    if let Some(bias) = &rule.bias {
        for ((scores, bias), keys) in values.iter().zip(bias.as_chunks().0).zip(keys) {
            *keys = s.to_i32s(keys_of(s, s.add(s.load(scores), s.load(bias))));
        }
    }
}

/// Excludes the experts of all but the best groups.
#[inline(always)]
fn drop_groups<S: Simd>(s: S, rule: &Rule, keys: &mut [i32], scratch: &mut [i32]) {
    let size = keys.len() / rule.groups;
    let groups = &mut scratch[..rule.groups.next_multiple_of(LANES)];
    for (keys, group) in keys.chunks_exact(size).zip(&mut *groups) {
        let (first, second) = best_two(s, keys);
        *group = (value_of(first)
            + if rule.bias.is_some() && size > 1 {
                value_of(second)
            } else {
                0.0
            })
        .to_bits() as i32;
    }
    for vector in groups.as_chunks_mut().0 {
        *vector = s.to_i32s(keys_of(s, load(s, vector)));
    }
    let few = (rule.groups <= LANES).then_some(ranks(s, &groups.as_chunks().0[0], rule.groups));
    if few.is_none() {
        groups[rule.groups..].fill(EXCLUDED);
    }
    for (group, keys) in keys.chunks_exact_mut(size).enumerate() {
        let place = if let Some(ranks) = &few {
            ranks[group] as usize
        } else {
            rank(s, groups.as_chunks().0, group)
        };
        let ceiling = if place < rule.kept {
            i32::MAX
        } else {
            EXCLUDED
        };
        let (vectors, rest) = keys.as_chunks_mut();
        for vector in vectors {
            *vector = s.to_i32s(s.min_i32(load(s, vector), s.splat_bits(ceiling as u32)));
        }
        for key in rest {
            *key = ceiling.min(*key);
        }
    }
}
