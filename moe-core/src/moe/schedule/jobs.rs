//! Groups a chunk's tokens by expert.

use crate::base::even_runs;
use crate::moe::Batch;
use crate::moe::layout::LayerLayout;
use bytemuck::{Pod, Zeroable};

/// One pass of the sort takes this many bits of an expert's number, which is all for most models.
const DIGIT_BITS: usize = 10;

/// One token in one expert.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Assignment {
    /// Counted from the start of the chunk.
    pub token: u32,
    /// A place in [`LayerLayout::experts`].
    pub expert: u32,
    /// Its place among the token's experts. The shared one comes last.
    pub choice: u32,
    pub weight: f32,
}

/// Some assignments that go through one expert together.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Job {
    pub expert: usize,
    pub(super) first_assignment: usize,
    pub tokens: usize,
    /// In all jobs of its expert. This chooses the kernels, so they do not depend on the cut.
    pub expert_tokens: usize,
    /// The byte at which its activations start: for each part, a record for each token.
    pub(super) activations: usize,
}

/// Lists in `room` the experts that each `pending` token goes through, in order of token. The
/// chunk starts at `first_token` of the batch.
pub(super) fn assign<'a>(
    layout: &LayerLayout,
    batch: &Batch,
    first_token: usize,
    pending: &[u8],
    room: &'a mut [Assignment],
) -> &'a mut [Assignment] {
    let slot_of = |id: i32| {
        let id = usize::try_from(id).ok()?;
        let is_masked = batch.mask.is_some_and(|mask| mask.get(id) == Some(&true));
        // Another thread may have changed an id since it was checked, if it is a host's memory.
        if is_masked {
            None
        } else {
            *layout.slots.get(id)?
        }
    };
    let mut count = 0;
    for (token, _) in (0..).zip(pending).filter(|(_, flag)| **flag != 0) {
        let in_batch = first_token + token as usize;
        for (choice, pair) in (0..).zip(in_batch * layout.top_k..(in_batch + 1) * layout.top_k) {
            if let Some(expert) = slot_of(batch.ids[pair]) {
                room[count] = Assignment {
                    token,
                    expert,
                    choice,
                    weight: batch.weights[pair],
                };
                count += 1;
            }
        }
        if let Some(shared) = layout.shared() {
            let weight = batch
                .shared_weights
                .map_or(1.0, |weights| weights[in_batch]);
            room[count] = Assignment {
                token,
                expert: shared as u32,
                choice: layout.top_k as u32,
                weight,
            };
            count += 1;
        }
    }
    &mut room[..count]
}

/// Puts assignments in order of expert, and otherwise keeps their order. It counts rather than
/// compares, since the other threads wait for it.
pub(super) fn sort<'a>(
    experts: usize,
    mut from: &'a mut [Assignment],
    room: &'a mut [Assignment],
) -> &'a [Assignment] {
    let mut to = &mut room[..from.len()];
    for shift in (0..=experts.max(1).ilog2() as usize).step_by(DIGIT_BITS) {
        let digit = |one: &Assignment| (one.expert as usize >> shift) % (1 << DIGIT_BITS);
        let mut places = [0u32; 1 << DIGIT_BITS];
        from.iter().for_each(|one| places[digit(one)] += 1);
        let mut total = 0;
        for place in places.iter_mut().take(experts) {
            total += std::mem::replace(place, total);
        }
        for one in &*from {
            let place = &mut places[digit(one)];
            to[*place as usize] = *one;
            *place += 1;
        }
        std::mem::swap(&mut from, &mut to);
    }
    from
}

/// Cuts each expert's assignments into jobs of at most `most_tokens`.
pub(super) fn list<'a>(
    layout: &LayerLayout,
    assignments: &[Assignment],
    most_tokens: usize,
    room: &'a mut [Job],
) -> &'a [Job] {
    let mut count = 0;
    let mut first_assignment = 0;
    let mut activations = 0;
    for same_expert in assignments.chunk_by(|a, b| a.expert == b.expert) {
        let expert = same_expert[0].expert as usize;
        for run in even_runs(same_expert.len(), most_tokens) {
            room[count] = Job {
                expert,
                first_assignment,
                tokens: run.len(),
                expert_tokens: same_expert.len(),
                activations,
            };
            count += 1;
            first_assignment += run.len();
            activations += run.len() * layout.bytes_before(expert, layout.parts);
        }
    }
    &room[..count]
}
