//! Vectors as pairs of 256-bit registers.

use super::{dot_bytes_widened, pinned, primitives, transpose_words};
use crate::simd::{LINE, Simd, Target};
use bytemuck::cast;
use std::arch::x86_64::*;

/// AVX2, with or without AVX-VNNI.
#[derive(Clone, Copy)]
pub struct Ymm<const VNNI: bool>(());

type V = [__m256i; 2];

pinned! {
    ymm_reg __m256i;
    dot_i16 "avx2": "vpmaddwd {t}, {a}, {b}", "vpaddd {sum}, {sum}, {t}", t;
    dot_bytes "avx2": "vpmaddubsw {t}, {a}, {b}", "vpaddw {sum}, {sum}, {t}", t;
    dot_i16_vnni "avxvnni": "{{vex}} vpdpwssd {sum}, {a}, {b}";
    dot_bytes_vnni "avxvnni": "{{vex}} vpdpbusd {sum}, {a}, {b}";
}

/// # Safety
/// 32 bytes must be readable at `OFFSET + HALF` from `address`.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn dot_i16_at<const OFFSET: usize, const HALF: usize>(
    mut sum: __m256i,
    address: *const u8,
    b: __m256i,
) -> __m256i {
    let product: __m256i;
    // SAFETY: 32 bytes can be read at the address. Left to itself, the compiler would share that read among tokens, and
    // spill a sum to free a register for it.
    unsafe {
        std::arch::asm!(
            "vpmaddwd {product}, {b}, [{address} + {offset}]",
            "vpaddd {sum}, {sum}, {product}",
            sum = inout(ymm_reg) sum,
            b = in(ymm_reg) b,
            product = lateout(ymm_reg) product,
            address = in(reg) address,
            offset = const OFFSET + HALF,
            options(pure, readonly, nostack, preserves_flags)
        )
    };
    let _ = product;
    sum
}

dot_bytes_widened!(ymm_reg __m256i, "avx2");
transpose_words!(__m256i, "avx2",
    _mm256_unpacklo_epi32 _mm256_unpackhi_epi32 _mm256_unpacklo_epi64 _mm256_unpackhi_epi64);

/// # Safety
/// 32 bytes must be readable in each of the eight rows from `first` on.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn read_rows(first: *const u8, pitch: usize) -> [__m256i; 8] {
    let mut rows = [_mm256_setzero_si256(); 8];
    // SAFETY: each row has the bytes that are read. The compiler would keep an address for each row, and has too few
    // registers for that.
    unsafe {
        std::arch::asm!(
            "vmovdqu {0}, [{low}]",
            "vmovdqu {1}, [{low} + {pitch}]",
            "vmovdqu {2}, [{low} + 2 * {pitch}]",
            "vmovdqu {3}, [{low} + {thrice}]",
            "vmovdqu {4}, [{low} + 4 * {pitch}]",
            "vmovdqu {5}, [{low} + {five_times}]",
            "vmovdqu {6}, [{low} + 2 * {thrice}]",
            "vmovdqu {7}, [{low} + {seven_times}]",
            out(ymm_reg) rows[0],
            out(ymm_reg) rows[1],
            out(ymm_reg) rows[2],
            out(ymm_reg) rows[3],
            out(ymm_reg) rows[4],
            out(ymm_reg) rows[5],
            out(ymm_reg) rows[6],
            out(ymm_reg) rows[7],
            low = in(reg) first,
            pitch = in(reg) pitch,
            thrice = in(reg) 3 * pitch,
            five_times = in(reg) 5 * pitch,
            seven_times = in(reg) 7 * pitch,
            options(pure, readonly, nostack, preserves_flags)
        )
    };
    rows
}

/// Four words of eight rows, transposed. `HALVES` picks the same 128 bits of a row and of the fourth after it.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose_half<const HALVES: i32>([a, b, c, d, e, f, g, h]: [__m256i; 8]) -> [__m256i; 4] {
    let join = _mm256_permute2x128_si256::<HALVES>;
    transpose_words([join(a, e), join(b, f), join(c, g), join(d, h)])
}

#[inline]
#[target_feature(enable = "avx2")]
fn anchor(mut v: __m256i) -> __m256i {
    // SAFETY: there is no instruction. Without `pure`, the compiler keeps such blocks in their
    // order.
    unsafe {
        std::arch::asm!("/* {} */", inout(ymm_reg) v, options(nomem, nostack, preserves_flags))
    };
    v
}

#[inline]
#[target_feature(enable = "avx2")]
fn join_u16(first: __m256i, second: __m256i) -> __m256i {
    let mut words = _mm256_blend_epi16::<0xaa>(second, first);
    let swap = _mm256_broadcastsi128_si256(_mm_set_epi32(
        0x0d0c_0f0e,
        0x0908_0b0a,
        0x0504_0706,
        0x0100_0302,
    ));
    // SAFETY: the instruction touches only the named registers. The compiler would make two shuffles of it.
    unsafe {
        std::arch::asm!(
            "vpshufb {0}, {0}, {1}",
            inout(ymm_reg) words,
            in(ymm_reg) swap,
            options(pure, nomem, nostack, preserves_flags)
        )
    };
    words
}

/// Applies an intrinsic to both registers of each vector, and to the other arguments as they are.
macro_rules! both {
    ($op:expr, $($v:expr),+ $(; $rest:expr)?) => {
        [cast($op($(cast($v[0])),+ $(, $rest)?)), cast($op($(cast($v[1])),+ $(, $rest)?))]
    };
}

impl<const VNNI: bool> Simd for Ymm<VNNI> {
    type V = V;
    const TARGET: Target = if VNNI { Target::AvxVnni } else { Target::Avx2 };
    const WIDE_DOT: bool = VNNI;

    #[inline(always)]
    unsafe fn assume() -> Self {
        Self(())
    }

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe {
            if VNNI {
                super::enter_avx_vnni(body)
            } else {
                super::enter_avx2(body)
            }
        }
    }

    #[inline(always)]
    unsafe fn write_streaming(self, address: *mut u8, v: V) {
        // SAFETY: `self` proves the features, and a whole, aligned line can be written at `address`.
        unsafe {
            _mm256_stream_si256(address.cast(), v[0]);
            _mm256_stream_si256(address.add(LINE / 2).cast(), v[1]);
        }
    }

    #[inline(always)]
    unsafe fn dot_i16_at<const OFFSET: usize>(self, sum: V, address: *const u8, b: V) -> V {
        // SAFETY: `self` proves the features, and both halves of the line can be read.
        unsafe {
            [
                dot_i16_at::<OFFSET, 0>(sum[0], address, b[0]),
                dot_i16_at::<OFFSET, { LINE / 2 }>(sum[1], address, b[1]),
            ]
        }
    }

    #[inline(always)]
    fn leaf<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_features<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { with_features(body) }
    }

    #[inline(always)]
    unsafe fn transpose(self, first: *const u8, pitch: usize, words: usize, to: *mut u8) {
        // Eight rows at a time fit one set of the cache, where a pitch of 4 KiB puts them all.
        for half in 0..2 {
            // SAFETY: `self` proves the features, each of the 16 rows has eight words, and `to` has space for a line of
            // each word.
            unsafe {
                let rows = read_rows(first.add(8 * half * pitch), pitch);
                let both = [transpose_half::<0x20>(rows), transpose_half::<0x31>(rows)];
                for word in 0..words {
                    let to = to.add(word * LINE + half * LINE / 2);
                    _mm256_storeu_si256(to.cast(), both[word / 4][word % 4]);
                }
            }
        }
    }

    primitives! {
        fn finish_streaming() -> () { _mm_sfence() }
        fn splat_bits(bits: u32) -> V { [_mm256_set1_epi32(bits as i32); 2] }
        fn load_bytes(bytes: &[u8; LINE]) -> V {
            [_mm256_loadu_si256(bytes.as_ptr().cast()), _mm256_loadu_si256(bytes[32..].as_ptr().cast())]
        }
        fn anchor(v: V) -> V { [anchor(v[0]), anchor(v[1])] }
        fn to_bytes(v: V) -> [u8; LINE] { cast(v) }
        fn widen_u8(bytes: &[u8; 16]) -> V {
            let halves = [_mm_loadl_epi64(bytes.as_ptr().cast()), _mm_loadl_epi64(bytes[8..].as_ptr().cast())];
            both!(_mm256_cvtepu8_epi32, halves)
        }
        fn widen_i8(bytes: &[u8; 16]) -> V {
            let halves = [_mm_loadl_epi64(bytes.as_ptr().cast()), _mm_loadl_epi64(bytes[8..].as_ptr().cast())];
            both!(_mm256_cvtepi8_epi32, halves)
        }
        fn widen_u16(bytes: &[u8; 32]) -> V { both!(_mm256_cvtepu16_epi32, cast::<_, [__m128i; 2]>(*bytes)) }
        fn widen_f16(bytes: &[u8; 32]) -> V { both!(_mm256_cvtph_ps, cast::<_, [__m128i; 2]>(*bytes)) }
        fn widen_low_f16(v: V) -> V {
            // Within each 128 bits, and then across them.
            let together: V = both!(_mm256_shuffle_epi8, v; _mm256_set1_epi64x(0x0d0c_0908_0504_0100));
            let joined: V = both!(_mm256_permute4x64_epi64::<0b10_00>, together);
            let halves: [__m128i; 2] = both!(_mm256_castsi256_si128, joined);
            both!(_mm256_cvtph_ps, halves)
        }
        fn widen_e4m3(bytes: &[u8; 16]) -> V {
            let halves = _mm256_slli_epi16::<7>(_mm256_cvtepu8_epi16(cast(*bytes)));
            both!(_mm256_cvtph_ps, cast::<_, [__m128i; 2]>(halves))
        }
        fn narrow_u8(v: V) -> [u8; 16] {
            // Packing saturates, hence the mask. It works within each 128 bits, hence the shuffle.
            let low = _mm256_set1_epi32(0xff);
            let narrow = _mm256_packus_epi32(_mm256_and_si256(v[0], low), _mm256_and_si256(v[1], low));
            let bytes = _mm_packus_epi16(_mm256_castsi256_si128(narrow), _mm256_extracti128_si256::<1>(narrow));
            cast(_mm_shuffle_epi32::<0b11_01_10_00>(bytes))
        }
        fn narrow_u16(v: V) -> [u8; 32] {
            let low = _mm256_set1_epi32(0xffff);
            let narrow = _mm256_packus_epi32(_mm256_and_si256(v[0], low), _mm256_and_si256(v[1], low));
            cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(narrow))
        }

        fn add(a: V, b: V) -> V { both!(_mm256_add_ps, a, b) }
        fn sub(a: V, b: V) -> V { both!(_mm256_sub_ps, a, b) }
        fn mul(a: V, b: V) -> V { both!(_mm256_mul_ps, a, b) }
        fn div(a: V, b: V) -> V { both!(_mm256_div_ps, a, b) }
        fn sqrt(v: V) -> V { both!(_mm256_sqrt_ps, v) }
        fn mul_add(a: V, b: V, c: V) -> V { both!(_mm256_fmadd_ps, a, b, c) }
        fn mul_sub(a: V, b: V, c: V) -> V { both!(_mm256_fmsub_ps, a, b, c) }
        fn max(a: V, b: V) -> V { both!(_mm256_max_ps, a, b) }
        fn min(a: V, b: V) -> V { both!(_mm256_min_ps, a, b) }
        fn float_from_i32(v: V) -> V { both!(_mm256_cvtepi32_ps, v) }
        fn i32_from_float(v: V) -> V { both!(_mm256_cvtps_epi32, v) }

        fn and(a: V, b: V) -> V { both!(_mm256_and_si256, a, b) }
        fn or(a: V, b: V) -> V { both!(_mm256_or_si256, a, b) }
        fn xor(a: V, b: V) -> V { both!(_mm256_xor_si256, a, b) }
        fn shl(v: V, bits: u32) -> V { both!(_mm256_sll_epi32, v; _mm_cvtsi32_si128(bits as i32)) }
        fn shr(v: V, bits: u32) -> V { both!(_mm256_srl_epi32, v; _mm_cvtsi32_si128(bits as i32)) }
        fn shr_i32(v: V, bits: u32) -> V { both!(_mm256_sra_epi32, v; _mm_cvtsi32_si128(bits as i32)) }
        fn shr_i16(v: V, bits: u32) -> V { both!(_mm256_sra_epi16, v; _mm_cvtsi32_si128(bits as i32)) }
        fn add_i32(a: V, b: V) -> V { both!(_mm256_add_epi32, a, b) }
        fn sub_i32(a: V, b: V) -> V { both!(_mm256_sub_epi32, a, b) }
        fn mul_i32(a: V, b: V) -> V { both!(_mm256_mullo_epi32, a, b) }
        fn max_i32(a: V, b: V) -> V { both!(_mm256_max_epi32, a, b) }
        fn min_i32(a: V, b: V) -> V { both!(_mm256_min_epi32, a, b) }
        fn add_i16(a: V, b: V) -> V { both!(_mm256_add_epi16, a, b) }
        fn sub_i8(a: V, b: V) -> V { both!(_mm256_sub_epi8, a, b) }
        fn keep_bytes_with(v: V, bits: u8) -> V {
            // Taking on the sign of a positive byte changes nothing, and that of zero clears.
            let found: V = both!(_mm256_and_si256, v; _mm256_set1_epi8(bits as i8));
            both!(_mm256_sign_epi8, v, found)
        }
        fn add_where_set(sum: V, v: V, bits: u32, amount: u8) -> V {
            // The amount takes on the sign of a found bit, and the top bit is negative.
            let bits = _mm256_set1_epi32(bits as i32);
            let amount = _mm256_set1_epi8(amount as i8);
            let is_negative = _mm256_cmpgt_epi8(_mm256_setzero_si256(), bits);
            let amounts = _mm256_sub_epi8(_mm256_xor_si256(amount, is_negative), is_negative);
            let found: V = both!(_mm256_and_si256, v; bits);
            let added: V = both!(_mm256_sign_epi8, [amounts; 2], found);
            both!(_mm256_add_epi8, sum, added)
        }
        fn scale_i16(a: V, b: V) -> V { both!(_mm256_mulhrs_epi16, a, b) }
        fn merge_u16(low: V, high: V) -> V { both!(_mm256_blend_epi16::<0xaa>, low, high) }
        fn join_u16(first: V, second: V) -> V { both!(join_u16, first, second) }
        fn shuffle(table: V, index: V) -> V { both!(_mm256_shuffle_epi8, table, index) }
        fn greater_i32(a: V, b: V) -> u32 {
            let [low, high]: [__m256; 2] = both!(_mm256_cmpgt_epi32, a, b);
            (_mm256_movemask_ps(low) | _mm256_movemask_ps(high) << 8) as u32
        }
        fn select_greater_i32(a: V, b: V, yes: V, no: V) -> V {
            let greater: V = both!(_mm256_cmpgt_epi32, a, b);
            both!(_mm256_blendv_epi8, no, yes, greater)
        }
        fn swap(v: V, distance: usize) -> V {
            match distance {
                1 => both!(_mm256_shuffle_epi32::<0b10_11_00_01>, v),
                2 => both!(_mm256_shuffle_epi32::<0b01_00_11_10>, v),
                4 => both!(_mm256_permute4x64_epi64::<0b01_00_11_10>, v),
                _ => [v[1], v[0]],
            }
        }

        fn dot_i16(sum: V, a: V, b: V) -> V {
            if VNNI { both!(dot_i16_vnni, sum, a, b) } else { both!(dot_i16, sum, a, b) }
        }
        fn dot_bytes(sum: V, a: V, b: V) -> V {
            if VNNI { both!(dot_bytes_vnni, sum, a, b) } else { both!(dot_bytes, sum, a, b) }
        }
        fn first_dot_bytes(a: V, b: V) -> V {
            if VNNI { both!(dot_bytes_vnni, [_mm256_setzero_si256(); 2], a, b) } else { both!(_mm256_maddubs_epi16, a, b) }
        }
        fn finish_dot_bytes(sum: V, shift: u32) -> V {
            match VNNI {
                true => both!(_mm256_sll_epi32, sum; _mm_cvtsi32_si128(shift as i32)),
                false => both!(_mm256_madd_epi16, sum; _mm256_set1_epi16(1 << shift)),
            }
        }
        fn dot_bytes_widened(sum: V, a: V, b: V, shift: u32) -> V {
            both!(dot_bytes_widened, sum, a, b; _mm256_set1_epi16(1 << shift))
        }
        fn anchor_address(address: usize) -> usize { super::anchor_address(address) }
        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn prefetch_far(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
