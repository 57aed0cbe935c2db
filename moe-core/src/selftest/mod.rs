//! Generated weights, an f64 reference and the conformance suite, for tests, `moe selftest` and
//! `moe bench`.

pub mod ceiling;
pub mod codes;
pub mod conformance;
pub mod reference;
pub mod sample;
mod tolerance;

pub use crate::sys::Buffer;

/// A small seeded generator (SplitMix64).
#[derive(Clone)]
pub struct Rng(pub u64);

impl Rng {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, end: usize) -> usize {
        ((u128::from(self.bits()) * end as u128) >> 64) as usize
    }

    /// Uniform in `0..1`.
    pub fn unit(&mut self) -> f32 {
        (self.bits() >> 40) as f32 / (1 << 24) as f32
    }

    /// Close to standard normal: a sum of four uniform values.
    pub fn normal(&mut self) -> f32 {
        let sum: u32 = bytemuck::cast::<u64, [u16; 4]>(self.bits())
            .map(u32::from)
            .iter()
            .sum();
        (sum as f32 / 65535.0 - 2.0) * 3f32.sqrt()
    }

    pub fn normals(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.normal()).collect()
    }

    /// Distinct uniform ids, and weights that sum to about 1, for each token.
    pub fn routing(&mut self, tokens: usize, experts: usize, top_k: usize) -> (Vec<i32>, Vec<f32>) {
        let mut order = (0..experts as i32).collect::<Vec<_>>();
        let mut ids = Vec::new();
        for _ in 0..tokens {
            (0..top_k).for_each(|at| order.swap(at, at + self.below(experts - at)));
            ids.extend(&order[..top_k]);
        }
        (
            ids,
            (0..tokens * top_k)
                .map(|_| (0.5 + self.unit()) / top_k as f32)
                .collect(),
        )
    }
}
