//! The scalar definition of every primitive. It runs on any CPU.

use super::{LANES, LINE, Simd, Target};
use bytemuck::cast;
use std::array::from_fn;

/// Plain Rust.
#[derive(Clone, Copy)]
pub struct Portable;

type V = [u32; LANES];

/// Defines `name(a, b)` lane by lane, seeing the vector as an array of `$lane`.
macro_rules! lanewise {
    ($($name:ident: $lane:ty = $op:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, a: V, b: V) -> V {
            type Lanes = [$lane; LINE / size_of::<$lane>()];
            let (a, b): (Lanes, Lanes) = (cast(a), cast(b));
            let op: fn($lane, $lane) -> $lane = $op;
            cast::<Lanes, V>(from_fn(|i| op(a[i], b[i])))
        }
    )*};
}

impl Simd for Portable {
    type V = V;
    const TARGET: Target = Target::Portable;
    const WIDE_DOT: bool = true;

    unsafe fn assume() -> Self {
        Self
    }

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    lanewise! {
        add: f32 = |a, b| a + b;
        sub: f32 = |a, b| a - b;
        mul: f32 = |a, b| a * b;
        div: f32 = |a, b| a / b;
        max: f32 = |a, b| if a > b { a } else { b };
        min: f32 = |a, b| if a < b { a } else { b };
        and: u32 = |a, b| a & b;
        or: u32 = |a, b| a | b;
        xor: u32 = |a, b| a ^ b;
        add_i32: i32 = i32::wrapping_add;
        sub_i32: i32 = i32::wrapping_sub;
        mul_i32: i32 = i32::wrapping_mul;
        max_i32: i32 = i32::max;
        min_i32: i32 = i32::min;
        add_i16: i16 = i16::wrapping_add;
        sub_i8: i8 = i8::wrapping_sub;
        scale_i16: i16 = |a, b| ((i32::from(a) * i32::from(b) + 0x4000) >> 15) as i16;
        merge_u16: u32 = |low, high| low & 0xffff | high & 0xffff_0000;
    }

    #[inline(always)]
    fn keep_bytes_with(self, v: V, bits: u8) -> V {
        let bytes: [u8; LINE] = cast(v);
        cast(bytes.map(|byte| if byte & bits == 0 { 0 } else { byte }))
    }

    #[inline]
    fn add_where_set(self, sum: V, v: V, bits: u32, amount: u8) -> V {
        let [sum, found]: [[u8; LINE]; 2] = cast([sum, self.and(v, self.splat_bits(bits))]);
        let added = |i: usize| if found[i] == 0 { 0 } else { amount };
        cast::<[u8; LINE], V>(from_fn(|i| sum[i].wrapping_add(added(i))))
    }

    #[inline]
    unsafe fn transpose(self, first: *const u8, pitch: usize, words: usize, to: *mut u8) {
        for word in 0..words {
            let of_rows = from_fn(|row| {
                let address = first.wrapping_add(row * pitch + 4 * word);
                // SAFETY: each row has eight words, and the read needs no alignment.
                unsafe { address.cast::<u32>().read_unaligned() }
            });
            // SAFETY: `to` has space for a line of each word.
            unsafe { self.write(to.add(word * LINE), of_rows) };
        }
    }

    #[inline(always)]
    fn splat_bits(self, bits: u32) -> V {
        [bits; LANES]
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; LINE]) -> V {
        cast(*bytes)
    }

    #[inline(always)]
    fn to_bytes(self, v: V) -> [u8; LINE] {
        cast(v)
    }

    #[inline(always)]
    fn widen_u8(self, bytes: &[u8; 16]) -> V {
        bytes.map(u32::from)
    }

    #[inline(always)]
    fn widen_i8(self, bytes: &[u8; 16]) -> V {
        bytes.map(|byte| i32::from(byte as i8) as u32)
    }

    #[inline(always)]
    fn widen_u16(self, bytes: &[u8; 32]) -> V {
        cast::<_, [u16; LANES]>(*bytes).map(u32::from)
    }

    #[inline]
    fn widen_f16(self, bytes: &[u8; 32]) -> V {
        cast::<_, [half::f16; LANES]>(*bytes).map(|half| half.to_f32_const().to_bits())
    }

    #[inline(always)]
    fn widen_e4m3(self, bytes: &[u8; 16]) -> V {
        self.widen_f16(&cast(bytes.map(|byte| u16::from(byte) << 7)))
    }

    #[inline(always)]
    fn narrow_u8(self, v: V) -> [u8; 16] {
        v.map(|lane| lane as u8)
    }

    #[inline(always)]
    fn narrow_u16(self, v: V) -> [u8; 32] {
        cast(v.map(|lane| lane as u16))
    }

    #[inline(always)]
    fn sqrt(self, v: V) -> V {
        v.map(|lane| f32::from_bits(lane).sqrt().to_bits())
    }

    #[inline(always)]
    fn mul_add(self, a: V, b: V, c: V) -> V {
        self.add(self.mul(a, b), c)
    }

    #[inline(always)]
    fn mul_sub(self, a: V, b: V, c: V) -> V {
        self.sub(self.mul(a, b), c)
    }

    #[inline(always)]
    fn float_from_i32(self, v: V) -> V {
        v.map(|lane| (lane as i32 as f32).to_bits())
    }

    #[inline]
    fn i32_from_float(self, v: V) -> V {
        v.map(|lane| f32::from_bits(lane).round_ties_even() as i32 as u32)
    }

    #[inline(always)]
    fn shl(self, v: V, bits: u32) -> V {
        v.map(|lane| lane << bits)
    }

    #[inline(always)]
    fn shr(self, v: V, bits: u32) -> V {
        v.map(|lane| lane >> bits)
    }

    #[inline(always)]
    fn shr_i32(self, v: V, bits: u32) -> V {
        v.map(|lane| (lane as i32 >> bits) as u32)
    }

    #[inline(always)]
    fn shr_i16(self, v: V, bits: u32) -> V {
        cast(cast::<V, [i16; 32]>(v).map(|half| half >> bits))
    }

    #[inline]
    fn shuffle(self, table: V, index: V) -> V {
        let (table, index): ([u8; LINE], [u8; LINE]) = (cast(table), cast(index));
        cast::<[u8; LINE], V>(from_fn(|i| {
            if index[i] < 0x80 {
                table[i & !15 | usize::from(index[i] & 15)]
            } else {
                0
            }
        }))
    }

    #[inline(always)]
    fn pick_bytes(self, v: V, bytes: [u8; 4]) -> V {
        v.map(|lane| {
            u32::from_le_bytes(bytes.map(|from| {
                if from < 4 {
                    (lane >> (8 * from)) as u8
                } else {
                    0
                }
            }))
        })
    }

    #[inline(always)]
    fn greater_i32(self, a: V, b: V) -> u32 {
        (0..LANES)
            .map(|i| u32::from(a[i] as i32 > b[i] as i32) << i)
            .sum()
    }

    #[inline(always)]
    fn select_greater_i32(self, a: V, b: V, yes: V, no: V) -> V {
        from_fn(|i| {
            if a[i] as i32 > b[i] as i32 {
                yes[i]
            } else {
                no[i]
            }
        })
    }

    #[inline(always)]
    fn swap(self, v: V, distance: usize) -> V {
        from_fn(|i| v[i ^ distance])
    }

    #[inline]
    fn dot_i16(self, sum: V, a: V, b: V) -> V {
        let (a, b): ([[i16; 2]; LANES], [[i16; 2]; LANES]) = (cast(a), cast(b));
        from_fn(|i| {
            (0..2).fold(sum[i], |sum, j| {
                sum.wrapping_add_signed(i32::from(a[i][j]) * i32::from(b[i][j]))
            })
        })
    }

    #[inline]
    fn dot_bytes(self, sum: V, unsigned: V, signed: V) -> V {
        let (a, b): ([[u8; 4]; LANES], [[i8; 4]; LANES]) = (cast(unsigned), cast(signed));
        from_fn(|i| {
            (0..4).fold(sum[i], |sum, j| {
                sum.wrapping_add_signed(i32::from(a[i][j]) * i32::from(b[i][j]))
            })
        })
    }

    #[inline]
    fn first_dot_bytes(self, unsigned: V, signed: V) -> V {
        self.dot_bytes(self.zero(), unsigned, signed)
    }

    #[inline(always)]
    fn finish_dot_bytes(self, sum: V, shift: u32) -> V {
        self.shl(sum, shift)
    }
}
