//! Vectors as 512-bit registers.

use super::{dot_bytes_widened, pinned, primitives, transpose_words};
use crate::simd::{LINE, Simd, Target};
use bytemuck::cast;
use std::arch::x86_64::*;

/// AVX-512 with the extensions of the [`Target`] whose number is `T`.
#[derive(Clone, Copy)]
pub struct Zmm<const T: u8>(());

type V = __m512i;

pinned! {
    zmm_reg V;
    dot_i16 "avx512bw": "vpmaddwd {t}, {a}, {b}", "vpaddd {sum}, {sum}, {t}", t;
    dot_bytes "avx512bw": "vpmaddubsw {t}, {a}, {b}", "vpaddw {sum}, {sum}, {t}", t;
    dot_i16_vnni "avx512vnni": "vpdpwssd {sum}, {a}, {b}";
    dot_bf16 "avx512bf16": "vdpbf16ps {sum}, {a}, {b}";
}

dot_bytes_widened!(zmm_reg V, "avx512bw");
transpose_words!(V, "avx512f",
    _mm512_unpacklo_epi32 _mm512_unpackhi_epi32 _mm512_unpacklo_epi64 _mm512_unpackhi_epi64);

/// 32 bytes of each of eight rows, with row `i` in the low half of vector `i` and row `i + 4` in its high
/// half. The loads thus do one of the two crossings of 128 bits that a transposition needs.
///
/// # Safety
/// 32 bytes must be readable in each of the eight rows from `first` on.
#[inline]
#[target_feature(enable = "avx512f,avx512vl")]
unsafe fn read_rows(first: *const u8, pitch: usize) -> [V; 4] {
    let (a, b, c, d);
    // SAFETY: each row has the bytes that are read. The compiler would keep an address for each row, and has too few
    // registers for that. The first loads broadcast because LLVM misnames the low half of a register above 15.
    unsafe {
        std::arch::asm!(
            "vbroadcasti64x4 {a}, [{low}]",
            "vbroadcasti64x4 {b}, [{low} + {pitch}]",
            "vbroadcasti64x4 {c}, [{low} + 2 * {pitch}]",
            "vbroadcasti64x4 {d}, [{low} + {thrice}]",
            "vinserti64x4 {a}, {a}, [{low} + 4 * {pitch}], 1",
            "vinserti64x4 {b}, {b}, [{low} + {five_times}], 1",
            "vinserti64x4 {c}, {c}, [{low} + 2 * {thrice}], 1",
            "vinserti64x4 {d}, {d}, [{low} + {seven_times}], 1",
            a = out(zmm_reg) a,
            b = out(zmm_reg) b,
            c = out(zmm_reg) c,
            d = out(zmm_reg) d,
            low = in(reg) first,
            pitch = in(reg) pitch,
            thrice = in(reg) 3 * pitch,
            five_times = in(reg) 5 * pitch,
            seven_times = in(reg) 7 * pitch,
            options(pure, readonly, nostack, preserves_flags)
        )
    };
    [a, b, c, d]
}

#[inline]
#[target_feature(enable = "avx512bw")]
fn add_bytes_where(mut sum: V, mask: __mmask64, amounts: V) -> V {
    // SAFETY: the instruction touches only the named registers. Where the compiler sees that nothing carries, it makes
    // an `or` of this, which cannot be masked by bytes.
    unsafe {
        std::arch::asm!(
            "vpaddb {sum} {{{mask}}}, {sum}, {amounts}",
            sum = inout(zmm_reg) sum,
            mask = in(kreg) mask,
            amounts = in(zmm_reg) amounts,
            options(pure, nomem, nostack, preserves_flags)
        )
    };
    sum
}

/// Applies a float intrinsic to untyped vectors.
macro_rules! float {
    ($op:expr, $($v:expr),+) => {
        cast($op($(cast($v)),+))
    };
}

/// The byte indices that make the u16 of two halves take turns.
const INTERLEAVE: [u8; LINE] = {
    let mut indices = [0; LINE];
    let mut byte = 0;
    while byte < LINE {
        indices[byte] = (byte / 4 * 2 + byte % 2 + byte / 2 % 2 * LINE / 2) as u8;
        byte += 1;
    }
    indices
};

impl<const T: u8> Zmm<T> {
    const VBMI: bool = matches!(Self::TARGET, Target::Avx512Vbmi | Target::Amx);
    const VNNI: bool = Self::VBMI || matches!(Self::TARGET, Target::Avx512Vnni);
    const BF16: bool = matches!(Self::TARGET, Target::Avx512Bf16 | Target::Amx);
}

impl<const T: u8> Simd for Zmm<T> {
    type V = V;
    const TARGET: Target = Target::NAMED[T as usize].1;
    const WIDE_DOT: bool = Self::VNNI;
    const MOST_PERMUTED_ENTRIES: usize = 1024;

    #[inline(always)]
    unsafe fn assume() -> Self {
        Self(())
    }

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the CPU has the features. Constant conditions keep the other
        // copies unbuilt.
        unsafe {
            if const { Self::VBMI && Self::BF16 } {
                super::enter_amx(body)
            } else if Self::BF16 {
                super::enter_avx512_bf16(body)
            } else if Self::VBMI {
                super::enter_avx512_vbmi(body)
            } else if Self::VNNI {
                super::enter_avx512_vnni(body)
            } else {
                super::enter_avx512(body)
            }
        }
    }

    #[inline(always)]
    unsafe fn write_streaming(self, address: *mut u8, v: V) {
        // SAFETY: `self` proves the features, and a whole, aligned line can be written at `address`.
        unsafe { _mm512_stream_si512(address.cast(), v) }
    }

    #[inline(always)]
    fn leaf<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline]
        #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
        fn with_features<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { with_features(body) }
    }

    #[inline(always)]
    unsafe fn transpose(self, first: *const u8, pitch: usize, words: usize, to: *mut u8) {
        // SAFETY: `self` proves the features, each of the 16 rows has eight words, and `to` has space for a line of
        // each word.
        unsafe {
            // Each of these has, by 128 bits: word `i` of four rows, their word `i + 4`, and the same
            // for the next four rows.
            let low = transpose_words(read_rows(first, pitch));
            let high = transpose_words(read_rows(first.add(8 * pitch), pitch));
            for word in 0..words {
                let (low, high) = (low[word % 4], high[word % 4]);
                let of_rows = match word < 4 {
                    true => _mm512_shuffle_i32x4::<0b10_00_10_00>(low, high),
                    false => _mm512_shuffle_i32x4::<0b11_01_11_01>(low, high),
                };
                self.write(to.add(word * LINE), of_rows);
            }
        }
    }

    // As a leaf this is too long to be inlined, and its loops unroll only for a table of known length.
    #[inline(always)]
    fn lookup_u16(self, table: &[[u16; 64]], index: V) -> V {
        // SAFETY: `self` proves the features.
        unsafe {
            // A permutation reads six bits of each index. Each further bit then halves the candidates.
            let mut found = [index; 16];
            for (found, entries) in found.iter_mut().zip(table) {
                let [low, high] = cast(*entries);
                *found = _mm512_permutex2var_epi16(low, index, high);
            }
            for level in 0..table.len().ilog2() {
                let is_second = _mm512_test_epi16_mask(index, _mm512_set1_epi16(64 << level));
                for pair in 0..table.len() >> (level + 1) {
                    found[pair] =
                        _mm512_mask_blend_epi16(is_second, found[2 * pair], found[2 * pair + 1]);
                }
            }
            found[0]
        }
    }

    primitives! {
        fn finish_streaming() -> () { _mm_sfence() }
        fn splat_bits(bits: u32) -> V { _mm512_set1_epi32(bits as i32) }
        fn load_bytes(bytes: &[u8; LINE]) -> V { _mm512_loadu_si512(bytes.as_ptr().cast()) }
        fn to_bytes(v: V) -> [u8; LINE] { cast(v) }
        fn widen_u8(bytes: &[u8; 16]) -> V { _mm512_cvtepu8_epi32(cast(*bytes)) }
        fn widen_i8(bytes: &[u8; 16]) -> V { _mm512_cvtepi8_epi32(cast(*bytes)) }
        fn widen_u16(bytes: &[u8; 32]) -> V { _mm512_cvtepu16_epi32(cast(*bytes)) }
        fn widen_f16(bytes: &[u8; 32]) -> V { float!(_mm512_cvtph_ps, *bytes) }
        fn widen_e4m3(bytes: &[u8; 16]) -> V {
            float!(_mm512_cvtph_ps, _mm256_slli_epi16::<7>(_mm256_cvtepu8_epi16(cast(*bytes))))
        }
        fn narrow_u8(v: V) -> [u8; 16] { cast(_mm512_cvtepi32_epi8(v)) }
        fn narrow_u16(v: V) -> [u8; 32] { cast(_mm512_cvtepi32_epi16(v)) }

        fn add(a: V, b: V) -> V { float!(_mm512_add_ps, a, b) }
        fn sub(a: V, b: V) -> V { float!(_mm512_sub_ps, a, b) }
        fn mul(a: V, b: V) -> V { float!(_mm512_mul_ps, a, b) }
        fn div(a: V, b: V) -> V { float!(_mm512_div_ps, a, b) }
        fn sqrt(v: V) -> V { float!(_mm512_sqrt_ps, v) }
        fn mul_add(a: V, b: V, c: V) -> V { float!(_mm512_fmadd_ps, a, b, c) }
        fn mul_sub(a: V, b: V, c: V) -> V { float!(_mm512_fmsub_ps, a, b, c) }
        fn max(a: V, b: V) -> V { float!(_mm512_max_ps, a, b) }
        fn min(a: V, b: V) -> V { float!(_mm512_min_ps, a, b) }
        fn float_from_i32(v: V) -> V { float!(_mm512_cvtepi32_ps, v) }
        fn i32_from_float(v: V) -> V { float!(_mm512_cvtps_epi32, v) }

        fn and(a: V, b: V) -> V { _mm512_and_si512(a, b) }
        fn or(a: V, b: V) -> V { _mm512_or_si512(a, b) }
        fn xor(a: V, b: V) -> V { _mm512_xor_si512(a, b) }
        fn shl(v: V, bits: u32) -> V { _mm512_sll_epi32(v, _mm_cvtsi32_si128(bits as i32)) }
        fn shr(v: V, bits: u32) -> V { _mm512_srl_epi32(v, _mm_cvtsi32_si128(bits as i32)) }
        fn shr_i32(v: V, bits: u32) -> V { _mm512_sra_epi32(v, _mm_cvtsi32_si128(bits as i32)) }
        fn shr_i16(v: V, bits: u32) -> V { _mm512_sra_epi16(v, _mm_cvtsi32_si128(bits as i32)) }
        fn add_i32(a: V, b: V) -> V { _mm512_add_epi32(a, b) }
        fn sub_i32(a: V, b: V) -> V { _mm512_sub_epi32(a, b) }
        fn mul_i32(a: V, b: V) -> V { _mm512_mullo_epi32(a, b) }
        fn max_i32(a: V, b: V) -> V { _mm512_max_epi32(a, b) }
        fn min_i32(a: V, b: V) -> V { _mm512_min_epi32(a, b) }
        fn add_i16(a: V, b: V) -> V { _mm512_add_epi16(a, b) }
        fn sub_i8(a: V, b: V) -> V { _mm512_sub_epi8(a, b) }
        fn keep_bytes_with(v: V, bits: u8) -> V {
            _mm512_maskz_mov_epi8(_mm512_test_epi8_mask(v, _mm512_set1_epi8(bits as i8)), v)
        }
        fn add_where_set(sum: V, v: V, bits: u32, amount: u8) -> V {
            add_bytes_where(sum, _mm512_test_epi8_mask(v, _mm512_set1_epi32(bits as i32)), _mm512_set1_epi8(amount as i8))
        }
        fn scale_i16(a: V, b: V) -> V { _mm512_mulhrs_epi16(a, b) }
        // The truth table 0xca takes the second operand where the first has ones, and else the
        // third.
        fn merge_u16(low: V, high: V) -> V { _mm512_ternarylogic_epi32::<0xca>(_mm512_set1_epi32(0xffff), low, high) }
        fn shuffle(table: V, index: V) -> V { _mm512_shuffle_epi8(table, index) }
        fn lookup_nibbles(table: [i8; 16], index: V) -> V {
            let table = cast([table; 4]);
            // The byte permutation reads six bits, and the table repeats, so it needs no mask.
            match Self::VBMI {
                true => _mm512_permutexvar_epi8(index, table),
                false => _mm512_shuffle_epi8(table, _mm512_and_si512(index, _mm512_set1_epi8(15))),
            }
        }
        fn greater_i32(a: V, b: V) -> u32 { _mm512_cmpgt_epi32_mask(a, b).into() }
        fn select_greater_i32(a: V, b: V, yes: V, no: V) -> V {
            _mm512_mask_blend_epi32(_mm512_cmpgt_epi32_mask(a, b), no, yes)
        }
        fn swap(v: V, distance: usize) -> V {
            match distance {
                1 => _mm512_shuffle_epi32::<0b10_11_00_01>(v),
                2 => _mm512_shuffle_epi32::<0b01_00_11_10>(v),
                4 => _mm512_shuffle_i32x4::<0b10_11_00_01>(v, v),
                _ => _mm512_shuffle_i32x4::<0b01_00_11_10>(v, v),
            }
        }

        fn dot_i16(sum: V, a: V, b: V) -> V { if Self::VNNI { dot_i16_vnni(sum, a, b) } else { dot_i16(sum, a, b) } }
        // The compiler leaves `vpdpbusd` whole, and can give it a broadcast from memory where `asm!` cannot.
        fn dot_bytes(sum: V, a: V, b: V) -> V { if Self::VNNI { _mm512_dpbusd_epi32(sum, a, b) } else { dot_bytes(sum, a, b) } }
        fn first_dot_bytes(a: V, b: V) -> V {
            if Self::VNNI { _mm512_dpbusd_epi32(_mm512_setzero_si512(), a, b) } else { _mm512_maddubs_epi16(a, b) }
        }
        fn finish_dot_bytes(sum: V, shift: u32) -> V {
            match Self::VNNI {
                true => _mm512_sll_epi32(sum, _mm_cvtsi32_si128(shift as i32)),
                false => _mm512_madd_epi16(sum, _mm512_set1_epi16(1 << shift)),
            }
        }
        fn dot_bytes_widened(sum: V, a: V, b: V, shift: u32) -> V {
            dot_bytes_widened(sum, a, b, _mm512_set1_epi16(1 << shift))
        }
        fn dot_bf16(sum: V, a: V, b: V) -> V {
            assert!(Self::BF16, "the kernel tables use BF16 products only on targets that have them");
            dot_bf16(sum, a, b)
        }
        fn pack_bf16(low: V, high: V) -> V {
            assert!(Self::VBMI && Self::BF16, "only the kernel on tiles packs BF16");
            // The conversion gives all of `low` and then all of `high`.
            let apart = _mm512_cvtne2ps_pbh(cast(high), cast(low));
            _mm512_permutexvar_epi8(cast(INTERLEAVE), std::mem::transmute::<__m512bh, V>(apart))
        }
        fn anchor_address(address: usize) -> usize { super::anchor_address(address) }
        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn prefetch_far(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
