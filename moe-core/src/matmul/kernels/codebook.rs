//! Replaces vectors of indices with their entries of a codebook.

use crate::format::InPlaceFormat;
use crate::simd::{Aligned, LANES, Simd, unroll_8};
use std::marker::PhantomData;

/// The most entries that any target permutes.
const MOST_FOLDED: usize = 1024;

/// Whether `S` looks the entries of `F` up with permutations, rather than one by one.
pub const fn permutes<S: Simd, F: InPlaceFormat>() -> bool {
    F::CODEBOOK.len() <= S::MOST_PERMUTED_ENTRIES
}

/// # Safety
/// Each word must be an index within the codebook, and the vectors must come in pairs.
#[inline(always)]
pub unsafe fn look_up<S: Simd, F: InPlaceFormat>(s: S, vectors: &mut [S::V]) {
    if const { permutes::<S, F>() } {
        return s.enter(
            #[inline(always)]
            || Folded::<F>::permute(s, vectors),
        );
    }
    // SAFETY: every target's vector is 16 words, and each word is an index within the codebook.
    unsafe {
        let runs = std::slice::from_raw_parts_mut(vectors.as_mut_ptr().cast(), vectors.len());
        load_each(runs, F::CODEBOOK)
    }
}

/// Single loads beat the gather instructions of most CPUs, and out of line the compiler has none to use.
///
/// # Safety
/// Each word must be an index within `codebook`.
#[inline(never)]
unsafe fn load_each(runs: &mut [[u32; LANES]], codebook: &[u32]) {
    for run in runs {
        unroll_8!(PAIR => {
            let pair = &mut run.as_chunks_mut::<2>().0[PAIR];
            // Loads are the limit, so one serves two indices.
            let both: u64 = bytemuck::cast(*pair);
            for (word, index) in pair.iter_mut().zip([both as u32, (both >> 32) as u32]) {
                // SAFETY: the index lies within the codebook. The store is volatile so that the compiler does not
                // vectorize it.
                unsafe { std::ptr::write_volatile(word, *codebook.get_unchecked(index as usize)) };
            }
        });
    }
}

/// A codebook with each entry in a u16: the bits of its upper half lie in the gaps of the lower one. A
/// permutation then covers twice the entries, and finds twice as many.
struct Folded<F>(PhantomData<F>);

impl<F: InPlaceFormat> Folded<F> {
    /// The bits that either half of any entry has.
    const BITS: u32 = {
        let (mut bits, mut index) = (0, 0);
        while index < F::CODEBOOK.len() {
            bits |= F::CODEBOOK[index];
            index += 1;
        }
        (bits | bits >> 16) & 0xffff
    };
    /// How far the upper half's bits lie above their places.
    const SHIFT: u32 = {
        let shift = Self::BITS.trailing_ones();
        assert!(Self::BITS & Self::BITS << shift == 0 && Self::BITS << shift <= 0xffff);
        shift
    };
    const ENTRIES: &Aligned<[u16; MOST_FOLDED]> = &{
        let (mut entries, mut index) = ([0; MOST_FOLDED], 0);
        // This is evaluated for longer codebooks too, which have no use for it.
        while index < F::CODEBOOK.len() && index < MOST_FOLDED {
            let entry = F::CODEBOOK[index];
            entries[index] = (entry | entry >> 16 << Self::SHIFT) as u16;
            index += 1;
        }
        Aligned(entries)
    };

    #[inline(always)]
    fn permute<S: Simd>(s: S, vectors: &mut [S::V]) {
        let table = Self::ENTRIES.0[..F::CODEBOOK.len()].as_chunks().0;
        let bits = s.splat_bits(Self::BITS * 0x1_0001);
        for [first, second] in vectors.as_chunks_mut().0 {
            let both = s.lookup_u16(table, s.or(*first, s.shl(*second, 16)));
            *first = s.and(s.merge_u16(both, s.shl(both, 16 - Self::SHIFT)), bits);
            *second = s.and(s.merge_u16(s.shr(both, 16), s.shr(both, Self::SHIFT)), bits);
        }
    }
}
