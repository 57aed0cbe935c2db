//! Products of a few tokens with a panel that lies in place, without staging it.
//!
//! Storing a staged panel and loading it again takes longer than one token's products do. So here each quad
//! goes straight from its decoder to the micro-kernel. Floats have their own way, in `along_rows`.

use super::i8_stream::I8Tile;
use super::prefetch::Ahead;
use super::span::{
    QUAD_ORDER, Room, SPAN_STEPS, Span, SpanStep, Stretch, block_steps, fetches_of, span_bytes,
};
use crate::format::{BlockFormat, ByteFormat, InPlaceFormat};
use crate::matmul::encoding::Head;
use crate::simd::{LANES, Simd, unroll_8};

/// One call. It is *checked* if its stretch is, and each of its tokens has the same steps.
pub struct Direct<'a> {
    pub rows: Stretch<'a>,
    /// One for each token, in the kernel's encoding.
    pub records: &'a [&'a [u8]],
    /// Where in a record the values of the stretch's first step start.
    pub values_at: usize,
    /// Half as many bytes in each stream as the stretch has.
    pub ahead: Ahead,
    /// The products are added to the first 16 of each token's sums, which are a strip apart.
    pub sums: &'a mut [f32],
}

/// A way to run such calls.
#[derive(Clone, Copy)]
pub struct DirectKernel {
    /// The CPU must have its target, and the call must be checked for its format and encoding.
    pub entry: unsafe fn(&mut Direct),
    /// Beyond so many, staging is faster.
    pub most_tokens: usize,
}

type Tile<F, const BYTES: usize> = I8Tile<<F as BlockFormat>::Packed, BYTES>;

/// For stored blocks and one token, with `BYTES` bytes for each activation.
pub fn of_blocks<S: Simd, F: InPlaceFormat, const BYTES: usize>() -> DirectKernel {
    DirectKernel {
        // SAFETY: the caller of an entry vouches for the CPU and the call.
        entry: |call| unsafe {
            let s = S::assume();
            s.enter(
                #[inline(always)]
                || blocks::<S, F, BYTES>(s, call),
            )
        },
        most_tokens: 1,
    }
}

/// # Safety
/// That of a [`DirectKernel::entry`].
#[inline(always)]
unsafe fn blocks<S: Simd, F: InPlaceFormat, const BYTES: usize>(s: S, call: &mut Direct) {
    let Stretch {
        bytes,
        pitch,
        steps,
    } = call.rows;
    let mut prefetcher = call
        .ahead
        .in_strides(const { stride_of(span_bytes::<F>()) });
    let record = call.records[0];
    let (mut from, mut values) = (bytes.as_ptr(), record[call.values_at..].as_ptr());
    let room = &mut Room::new();
    let mut total = s.zero();
    'spans: for first_step in (0..steps).step_by(SPAN_STEPS) {
        // SAFETY: a checked stretch has whole reads of this span in each row.
        let mut span = unsafe { Span::<S, F>::read(s, from, pitch, room, &mut prefetcher) };
        unroll_8!(INDEX => {
            // Only a row of short blocks can end within a span.
            if const { block_steps::<F>() < SPAN_STEPS && INDEX != 0 } && first_step + INDEX == steps {
                break 'spans;
            }
            // SAFETY: the steps come in order, and the token has this one.
            unsafe { add_step::<S, F, BYTES>(s, &span.step(s, INDEX, &mut prefetcher), values, &mut total) };
            values = values.wrapping_add(Tile::<F, BYTES>::TOKEN_STEP_BYTES);
        });
        from = from.wrapping_add(span_bytes::<F>());
    }
    let scale = s.splat(Head::of(record).scale / F::Packed::UNSIGNED_SCALE);
    let sums = &mut call.sums.as_chunks_mut().0[0];
    *sums = s.to_floats(s.mul_add(total, scale, s.load(sums)));
}

/// # Safety
/// A step of the token's record must start at `values`.
#[inline(always)]
unsafe fn add_step<S: Simd, F: InPlaceFormat, const BYTES: usize>(
    s: S,
    step: &SpanStep<S, F>,
    values: *const u8,
    total: &mut S::V,
) {
    let quads = Tile::<F, BYTES>::QUADS;
    // The narrow sums and the wide one, for each group.
    let mut sums = [([s.zero(); BYTES], s.zero()); 2];
    unroll_8!(TURN => {
        let (group, quad) = (TURN / quads, if quads == 8 { QUAD_ORDER[TURN] } else { TURN });
        let values = values.wrapping_add(group * Tile::<F, BYTES>::GROUP_BYTES);
        let codes = step.unsigned(s, quad);
        // SAFETY: the caller vouches for the step, which has this group and quad.
        unsafe {
            let of_quad = values.add(4 * (quad % quads));
            let (narrow, wide) = &mut sums[group];
            Tile::<F, BYTES>::add_quad::<S, 1>(s, TURN % quads, codes, of_quad, (narrow, wide));
            if const { (TURN + 1).is_multiple_of(Tile::<F, BYTES>::QUADS) } {
                Tile::<F, BYTES>::add_scaled(s, &step.group(s, group), *wide, values, total);
                // Otherwise the compiler decodes far ahead, and spills.
                *total = s.anchor(*total);
            }
        }
    });
}

/// What each fetch of a span of so many `bytes` moves on by, to keep pace with the reads.
const fn stride_of(bytes: usize) -> usize {
    (LANES / 2 * bytes).div_ceil(fetches_of(bytes))
}
