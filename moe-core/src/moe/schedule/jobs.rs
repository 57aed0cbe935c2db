//! Groups a chunk's tokens by expert.

use crate::base::even_runs;
use crate::matmul::MOST_TOKENS;
use crate::moe::Batch;
use crate::moe::layout::LayerLayout;
use bytemuck::{Pod, Zeroable};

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
    /// The byte at which its activations start: for each part, a record for each token.
    pub(super) activations: usize,
}

/// Lists in `room` the experts that each `pending` token goes through, in order of expert and then
/// of token. The chunk starts at `first_token` of the batch.
pub(super) fn assign<'a>(
    layout: &LayerLayout,
    batch: &Batch,
    first_token: usize,
    pending: &[u8],
    room: &'a mut [Assignment],
) -> &'a [Assignment] {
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
    let assignments = &mut room[..count];
    // One integer compares faster than a pair.
    assignments.sort_unstable_by_key(|one| u64::from(one.expert) << 32 | u64::from(one.token));
    assignments
}

/// Cuts each expert's assignments into jobs that one call of a kernel can take.
pub(super) fn list<'a>(
    layout: &LayerLayout,
    assignments: &[Assignment],
    room: &'a mut [Job],
) -> &'a [Job] {
    let mut count = 0;
    let mut first_assignment = 0;
    let mut activations = 0;
    for same_expert in assignments.chunk_by(|a, b| a.expert == b.expert) {
        let expert = same_expert[0].expert as usize;
        for run in even_runs(same_expert.len(), MOST_TOKENS) {
            room[count] = Job {
                expert,
                first_assignment,
                tokens: run.len(),
                activations,
            };
            count += 1;
            first_assignment += run.len();
            activations += run.len() * layout.bytes_before(expert, layout.parts);
        }
    }
    &room[..count]
}
