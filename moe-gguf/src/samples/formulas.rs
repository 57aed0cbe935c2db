//! The weights of a block, from the definition of each type. Only the codebooks are shared with the
//! kernels.

use crate::grids;
use moe_core::selftest::codes::e2m1;
use moe_core::{GgmlType, f16};

const NON_LINEAR: [i8; 16] = [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
];
const IQ1: [f32; 3] = [-1.0, 0.0, 1.0];
const IQ2: [f32; 3] = [8.0, 25.0, 43.0];
const IQ3_XXS: [f32; 8] = [4.0, 12.0, 20.0, 28.0, 36.0, 44.0, 52.0, 62.0];
const IQ3_S: [f32; 8] = [1.0, 3.0, 5.0, 7.0, 9.0, 11.0, 13.0, 15.0];

/// One weight of a block.
pub struct Weight<'a> {
    pub block: &'a [u8],
    /// The weight's place in its block.
    pub k: usize,
}

impl Weight<'_> {
    /// `count` bits, `bit` places after the start of a byte. They lie within two bytes.
    #[inline]
    fn field(&self, byte: usize, bit: usize, count: usize) -> usize {
        let at = byte + bit / 8;
        let pair = [self.block[at], *self.block.get(at + 1).unwrap_or(&0)];
        usize::from(u16::from_le_bytes(pair)) >> (bit % 8) & ((1 << count) - 1)
    }

    #[inline]
    fn byte(&self, byte: usize) -> usize {
        self.block[byte].into()
    }

    #[inline]
    fn half(&self, byte: usize) -> f32 {
        f16::from_bits(self.field(byte, 0, 16) as u16).to_f32_const()
    }

    /// The weight's code of `bits` bits, in runs of `run` bytes from `start` on.
    #[inline]
    fn code(&self, start: usize, bits: usize, run: usize) -> usize {
        let runs_before = self.k / run;
        let byte = start + run * (runs_before * bits / 8) + self.k % run;
        self.field(byte, runs_before * bits % 8, bits)
    }

    /// The weight's level in an entry of a codebook of `width`.
    #[inline]
    fn level(&self, entry: u32, width: usize, levels: &[f32]) -> f32 {
        let place = self.k % width;
        levels[(entry >> (8 * (place % 4) + 4 * (place / 4)) & 15) as usize]
    }

    /// The weight's sign, from the seven that are stored for its eight weights.
    #[inline]
    fn sign_among(&self, seven: usize) -> f32 {
        let eight = seven | (seven.count_ones() as usize % 2) << 7;
        sign(eight >> (self.k % 8) & 1)
    }

    /// The sub-scale and sub-minimum of Q4_K and Q5_K.
    #[inline]
    fn six_bit_pair(&self) -> [usize; 2] {
        match self.k / 32 {
            s @ ..4 => [self.byte(4 + s) & 63, self.byte(8 + s) & 63],
            s => [
                (self.byte(8 + s) & 15) + 16 * (self.byte(s) >> 6),
                (self.byte(8 + s) >> 4) + 16 * (self.byte(4 + s) >> 6),
            ],
        }
    }

    pub fn value(&self, ggml_type: GgmlType) -> f32 {
        let k = self.k;
        // The weight's group of 32, of 16 and of 8, and the place of the last in the first.
        let [s, u, v, j] = [k / 32, k / 16, k / 8, k / 8 % 4];
        let less = |code: usize, offset: f32| code as f32 - offset;
        let odd = |nibble: usize| (2 * nibble + 1) as f32;
        let with_minimum = |code: usize| {
            let [a, b] = self.six_bit_pair();
            self.half(0) * a as f32 * code as f32 - self.half(2) * b as f32
        };
        let fifth_bit = |start: usize| 16 * self.field(start, k, 1);
        match ggml_type {
            GgmlType::Q4_0 => self.half(0) * less(self.code(2, 4, 16), 8.0),
            GgmlType::Q4_1 => self.half(0) * self.code(4, 4, 16) as f32 + self.half(2),
            GgmlType::Q5_0 => self.half(0) * less(self.code(6, 4, 16) + fifth_bit(2), 16.0),
            GgmlType::Q5_1 => {
                self.half(0) * (self.code(8, 4, 16) + fifth_bit(4)) as f32 + self.half(2)
            }
            GgmlType::Q8_0 => self.half(0) * f32::from(self.block[2 + k] as i8),
            GgmlType::IQ4_NL => self.half(0) * f32::from(NON_LINEAR[self.code(2, 4, 16)]),
            GgmlType::MXFP4 => {
                2f32.powi(self.byte(0) as i32 - 127) * e2m1(self.code(1, 4, 16) as u32)
            }
            GgmlType::Q2_K => {
                let product =
                    self.half(80) * (self.byte(u) & 15) as f32 * self.code(16, 2, 32) as f32;
                product - self.half(82) * (self.byte(u) >> 4) as f32
            }
            GgmlType::Q3_K => {
                let low = self.field(96 + u % 8, 4 * (u / 8), 4);
                let high = self.field(104 + u % 4, 2 * (u / 4), 2);
                let code = self.code(32, 2, 32) + 4 * self.code(0, 1, 32);
                self.half(108) * less(low + 16 * high, 32.0) * less(code, 4.0)
            }
            GgmlType::Q4_K => with_minimum(self.code(16, 4, 32)),
            GgmlType::Q5_K => with_minimum(self.code(48, 4, 32) + 16 * self.code(16, 1, 32)),
            GgmlType::Q6_K => {
                let code = self.code(0, 4, 64) + 16 * self.code(128, 2, 32);
                self.half(208) * f32::from(self.block[192 + u] as i8) * less(code, 32.0)
            }
            GgmlType::IQ4_XS => {
                let sub_scale = self.field(4, 4 * s, 4) + 16 * self.field(2, 2 * s, 2);
                self.half(0) * less(sub_scale, 32.0) * f32::from(NON_LINEAR[self.code(8, 4, 16)])
            }
            GgmlType::IQ1_S => {
                let shared = 34 + 2 * s;
                let entry = grids::IQ1_S[self.byte(2 + v) + 256 * self.field(shared, 3 * j, 3)];
                let level = self.level(entry, 8, &IQ1) + sign(self.field(shared, 15, 1)) / 8.0;
                self.half(0) * odd(self.field(shared, 12, 3)) * level
            }
            GgmlType::IQ1_M => {
                let scale: usize = (0..4)
                    .map(|n| self.field(48 + 2 * n, 12, 4) << (4 * n))
                    .sum();
                let entry = grids::IQ1_S[self.byte(v) + 256 * self.field(32, 4 * v, 3)];
                let level = self.level(entry, 8, &IQ1) + sign(self.field(32, 4 * v + 3, 1)) / 8.0;
                let sub_scale = self.field(48 + 2 * (u / 4), 3 * (u % 4), 3);
                f16::from_bits(scale as u16).to_f32_const() * odd(sub_scale) * level
            }
            GgmlType::IQ2_XXS => {
                let level = self.level(grids::IQ2_XXS[self.byte(2 + 8 * s + j)], 8, &IQ2);
                let sign = self.sign_among(self.field(6 + 8 * s, 7 * j, 7));
                self.half(0) * odd(self.field(6 + 8 * s, 28, 4)) / 8.0 * level * sign
            }
            GgmlType::IQ2_XS => {
                let level = self.level(grids::IQ2_XS[self.field(2, 16 * v, 9)], 8, &IQ2);
                let sign = self.sign_among(self.field(2, 16 * v + 9, 7));
                self.half(0) * odd(self.field(66, 4 * u, 4)) / 8.0 * level * sign
            }
            GgmlType::IQ2_S => {
                let entry = grids::IQ2_S[self.byte(2 + v) + 256 * self.field(66, 2 * v, 2)];
                let scale = self.half(0) * odd(self.field(74, 4 * u, 4)) / 8.0;
                scale * self.level(entry, 8, &IQ2) * sign(self.field(34, k, 1))
            }
            GgmlType::IQ3_XXS => {
                let level = self.level(grids::IQ3_XXS[self.byte(2 + k / 4)], 4, &IQ3_XXS);
                let sign = self.sign_among(self.field(66 + 4 * s, 7 * j, 7));
                self.half(0) * odd(self.field(66 + 4 * s, 28, 4)) / 4.0 * level * sign
            }
            GgmlType::IQ3_S => {
                let entry = grids::IQ3_S[self.byte(2 + k / 4) + 256 * self.field(66, k / 4, 1)];
                let scale = self.half(0) * odd(self.field(106, 4 * s, 4));
                scale * self.level(entry, 4, &IQ3_S) * sign(self.field(74, k, 1))
            }
            _ => panic!("{ggml_type} has no blocks"),
        }
    }
}

fn sign(bit: usize) -> f32 {
    if bit == 0 { 1.0 } else { -1.0 }
}
