//! The weights of the experts that a token has chosen.

use crate::{Rule, Scoring};

/// `scores` are those of all experts, or for [`Scoring::SparseMixer`] their logits.
#[inline(always)]
pub fn weigh(rule: &Rule, scores: &[f32], ids: &[i32], weights: &mut [f32]) {
    let mut sum = 0.0;
    for (place, (weight, &id)) in weights.iter_mut().zip(ids).enumerate() {
        *weight = match rule.scoring {
            Scoring::SparseMixer => sparse_mixer(scores, &ids[..place], id, rule.jitter),
            _ => scores[id as usize],
        };
        sum += *weight;
    }
    let mut divisor = sum + rule.epsilon;
    // Unlike `max`, this keeps a NaN.
    if divisor < rule.least_divisor {
        divisor = rule.least_divisor;
    }
    if !rule.renormalize || divisor == 0.0 {
        divisor = 1.0;
    }
    for weight in &mut *weights {
        *weight = *weight / divisor * rule.scale;
    }
    if let Some(scales) = &rule.expert_scales {
        for (weight, &id) in weights.iter_mut().zip(ids) {
            *weight *= scales[id as usize];
        }
    }
}

/// The softmax of the `chosen` expert among its near rivals, of which the `earlier` ones are none.
fn sparse_mixer(logits: &[f32], earlier: &[i32], chosen: i32, jitter: f32) -> f32 {
    let best = logits[chosen as usize];
    let mut sum = 0.0;
    for (id, &logit) in (0..).zip(logits) {
        // Two logits of zero give NaN here, and so count as near.
        let is_far = (best - logit) / logit.abs().max(best) > 2.0 * jitter;
        if !is_far && !earlier.contains(&id) {
            sum += (logit - best).exp();
        }
    }
    1.0 / sum
}
