//! A whole layer in f64.

use super::reference::{self, Dense, sigmoid, wide};
use moe_core::{Activation, Scoring};

/// A routing rule, by sorting.
#[derive(Clone)]
pub struct Routing {
    pub top_k: usize,
    pub scoring: Scoring,
    /// Empty for none.
    pub bias: Vec<f32>,
    /// All, and those kept.
    pub groups: [usize; 2],
    pub renormalize: bool,
    pub scale: f64,
}

/// Indices by falling value; equal values keep their order.
fn ranked(values: &[f64]) -> Vec<usize> {
    let mut order: Vec<_> = (0..values.len()).collect();
    order.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    order
}

impl Routing {
    /// Renormalized softmax.
    pub fn new(top_k: usize) -> Self {
        Self {
            top_k,
            scoring: Scoring::Softmax,
            bias: Vec::new(),
            groups: [1, 1],
            renormalize: true,
            scale: 1.0,
        }
    }

    /// The experts and weights of one token.
    pub fn route(&self, logits: &[f64], given: Option<&[usize]>) -> Vec<(usize, f64)> {
        let total: f64 = logits.iter().map(|logit| logit.exp()).sum();
        let score = |&logit: &f64| match self.scoring {
            Scoring::Softmax => logit.exp() / total,
            Scoring::Sigmoid => sigmoid(logit),
            _ => logit.exp().ln_1p().sqrt(),
        };
        let scores: Vec<_> = logits.iter().map(score).collect();
        let biased: Vec<_> = scores
            .iter()
            .enumerate()
            .map(|(at, score)| score + f64::from(*self.bias.get(at).unwrap_or(&0.0)))
            .collect();
        let size = logits.len() / self.groups[0];
        let summed = if self.bias.is_empty() { 1 } else { 2 };
        let groups: Vec<f64> = biased
            .chunks(size)
            .map(|group| ranked(group).iter().take(summed).map(|&at| group[at]).sum())
            .collect();
        let kept = &ranked(&groups)[..self.groups[1]];
        let chosen = || {
            ranked(&biased)
                .into_iter()
                .filter(|expert| kept.contains(&(expert / size)))
                .take(self.top_k)
                .collect()
        };
        let ids: Vec<_> = given.map_or_else(chosen, <[usize]>::to_vec);
        let sum = if self.renormalize {
            ids.iter().map(|&id| scores[id]).sum::<f64>() + 1e-20
        } else {
            1.0
        };
        ids.into_iter()
            .map(|id| (id, scores[id] / sum * self.scale))
            .collect()
    }
}

#[derive(Clone)]
pub struct Oracle {
    pub router: Dense,
    pub routing: Routing,
    /// In a hash layer, the experts of each token id.
    pub table: Vec<Vec<usize>>,
    pub experts: Vec<[Dense; 3]>,
    pub shared: Option<[Dense; 3]>,
    pub shared_gate: Option<Dense>,
    pub activation: Activation,
    pub weight_on_input: bool,
}

impl Oracle {
    /// Renormalized softmax over SiLU experts.
    pub fn new(router: Dense, top_k: usize, experts: Vec<[Dense; 3]>) -> Self {
        let (routing, activation) = (Routing::new(top_k), Activation::Silu);
        Self {
            router,
            routing,
            table: Vec::new(),
            experts,
            shared: None,
            shared_gate: None,
            activation,
            weight_on_input: false,
        }
    }

    /// In a hash layer, each token's id is its position.
    pub fn forward(&self, hidden: &[f32]) -> Vec<f64> {
        let width = self.router.weights.len() / self.experts.len();
        let one = |(position, token): (usize, &[f32])| {
            let (token, mut output) = (wide(token), vec![0.0; width]);
            let mut add = |expert: &[Dense; 3], before: f64, after: f64| {
                let input: Vec<_> = token.iter().map(|value| value * before).collect();
                let result = reference::expert(expert.each_ref(), self.activation, &input);
                output
                    .iter_mut()
                    .zip(result)
                    .for_each(|(sum, value)| *sum += after * value);
            };
            for (id, weight) in self.routing.route(
                &self.router.times(&token),
                self.table.get(position).map(Vec::as_slice),
            ) {
                if self.weight_on_input {
                    add(&self.experts[id], weight, 1.0)
                } else {
                    add(&self.experts[id], 1.0, weight)
                }
            }
            if let Some(shared) = &self.shared {
                add(
                    shared,
                    1.0,
                    self.shared_gate
                        .as_ref()
                        .map_or(1.0, |gate| sigmoid(gate.times(&token)[0])),
                );
            }
            output
        };
        hidden.chunks(width).enumerate().flat_map(one).collect()
    }
}
