//! The time that a model's routed experts take for a token, from a few seconds on generated ones.

use super::sizes::{Kind, Sizes};
use super::twins;
use crate::bench::rounds::median_seconds;
use crate::bench::stack::{ROTATION_BYTES, RoutingMode, Stack};
use crate::info::Memory;
use anyhow::Result;
use moe_kernels::host::Size;
use moe_kernels::{Activation, Options, Precision, progress};
use serde::Serialize;
use std::cmp::Reverse;

/// In GGUF, layers differ in their types. The rarer kinds are taken to run like the others.
const MOST_KINDS: usize = 3;
/// While it is made, a sample takes up to about so many bytes for each weight.
const SAMPLE_BYTES: usize = 12;

/// Through all layers. No host can give more tokens a second.
#[derive(Clone, Copy, Serialize)]
pub struct Speed {
    pub decode_ms_per_token: f64,
    pub decode_tokens_per_second: f64,
    pub prompt_ms_per_token: f64,
    pub prompt_tokens_per_second: f64,
}

/// How experts are timed.
pub struct Trial<'a> {
    pub options: &'a Options,
    pub precision: Precision,
    pub activation: Activation,
    pub seconds: f64,
    pub prompt_tokens: usize,
}

/// The bytes that a token reads in some layers, and the weights that it is multiplied by. Decoding takes
/// time by the first, and prompts by the second.
fn work_of(kinds: &[(Kind, usize)]) -> [f64; 2] {
    let mut work = [0.0; 2];
    for (Kind { shape, bytes, .. }, layers) in kinds {
        let experts = (layers * shape.top_k) as f64;
        work[0] += experts * *bytes as f64 / shape.experts as f64;
        work[1] += experts * shape.expert_weights() as f64;
    }
    work
}

impl Trial<'_> {
    /// `None` if it is not to be timed, or there is too little memory for that.
    pub fn speed(&self, sizes: &Sizes) -> Result<Option<Speed>> {
        if self.seconds == 0.0 {
            return Ok(None);
        }
        let mut kinds = sizes.kinds.clone();
        kinds.sort_by_key(|(_, layers)| Reverse(*layers));
        let timed = &kinds[..kinds.len().min(MOST_KINDS)];
        // A model that is smaller than this has as much of itself in the caches when it runs.
        let rotation = sizes.experts_bytes().min(ROTATION_BYTES as u64) as usize;
        if !timed.iter().all(|(kind, _)| has_room(kind, rotation)) {
            return Ok(None);
        }
        let mut seconds = [0.0; 2];
        for (kind, layers) in timed {
            let of_layer = self.time(kind, rotation, self.seconds / timed.len() as f64)?;
            seconds = [0, 1].map(|mode| seconds[mode] + *layers as f64 * of_layer[mode]);
        }
        let [of_all, of_timed] = [&kinds[..], timed].map(work_of);
        let [decode, prompt] = [0, 1].map(|mode| seconds[mode] * of_all[mode] / of_timed[mode]);
        Ok(Some(Speed {
            decode_ms_per_token: 1e3 * decode,
            decode_tokens_per_second: decode.recip(),
            prompt_ms_per_token: 1e3 * prompt,
            prompt_tokens_per_second: prompt.recip(),
        }))
    }

    /// Seconds for a token in one such layer: in decoding, and in a prompt.
    fn time(&self, kind: &Kind, rotation: usize, seconds: f64) -> Result<[f64; 2]> {
        let bar = progress::of_bytes("timing", rotation as u64);
        bar.tick();
        let twins = twins::of(kind, self.activation)?;
        let mut stack = Stack::new(&twins, ROTATION_BYTES)?;
        stack.load(self.options, rotation, &bar)?;
        let (real, twin) = (kind.shape, stack.shape);
        // With fewer experts, as many fewer tokens give each expert the same work.
        let prompt_tokens = (self.prompt_tokens * twin.experts).div_ceil(real.experts);
        let mut per_token = [0.0; 2];
        for (result, count) in per_token.iter_mut().zip([1, prompt_tokens]) {
            let mut tokens = stack.tokens(count, RoutingMode::Uniform, false);
            // The first call allocates.
            stack.call(&mut tokens)?;
            *result = median_seconds(&mut stack, &mut tokens, seconds / 2.0)? / count as f64;
            stack.check(&tokens, self.precision)?;
        }
        let twin_bytes = stack.layers[0].weight_bytes() as f64 / twin.experts as f64;
        let real_bytes = kind.bytes as f64 / real.experts as f64;
        Ok([
            per_token[0] * real_bytes / twin_bytes,
            per_token[1] * real.width as f64 / twin.width as f64,
        ])
    }
}

/// Whether a kind of layer can be timed in the memory that is free. If not, this says so.
fn has_room(kind: &Kind, rotation: usize) -> bool {
    let (real, twin) = (kind.shape, twins::shape_of(kind));
    let expert_bytes = kind.bytes as usize / real.experts / real.width * twin.width;
    let least_layer = expert_bytes * real.experts.min(2 * real.top_k);
    // The last copy of a layer may take the rotation to twice its size.
    let needed = (2 * rotation).max(least_layer) + SAMPLE_BYTES * twin.expert_weights();
    let memory = Memory::of_this_machine().filter(|it| it.free_bytes < needed as u64);
    if let Some(memory) = memory {
        log::warn!(
            "timing takes up to {}, but the free memory is {memory}",
            Size(needed as u64)
        );
    }
    memory.is_none()
}
