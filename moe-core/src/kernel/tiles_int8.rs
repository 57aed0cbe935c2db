//! The AMX kernel on int8 tiles. Activations have a scale for each step, so each step is one product of its own,
//! which vectors scale while the tile unit works on the next.

use super::encode::{Encoding, Head};
use super::format::{Integer, power_of_two};
use super::panel::{Ahead, Header, Walk, unroll};
use super::{Call, MOST_TOKENS, SCRATCH_BYTES};
use crate::pack::layout::{STEP, STRIP};
use crate::simd::x86::{Amx, amx::Tiles};
use crate::simd::{LANES, LINE, Simd};

/// Steps in a block.
const DEPTH: usize = 16;
const STEP_BYTES: usize = Encoding::OnePlane.step_bytes();
/// Bytes of one token's share of a block.
const ROW: usize = DEPTH * STEP_BYTES;
/// Bytes of one decoded step of a panel, followed by its scales.
const DECODED: usize = 9 * LINE;
/// Bytes of the four tiles of sums.
const SUMS: usize = 2 * LANES * 2 * LINE;

// The scratch holds a block of decoded weights, the sums of two steps, and a block of activations.
const SUMS_AT: usize = DEPTH * 2 * DECODED;
const VALUES_AT: usize = SUMS_AT + 2 * SUMS;
const _: () = assert!(VALUES_AT + MOST_TOKENS * ROW <= SCRATCH_BYTES);

/// # Safety
/// That of a kernel's entry: see [`super::Kernel`].
pub(super) unsafe fn run<I: Integer>(call: &mut Call) {
    // SAFETY: the caller's duty.
    unsafe {
        let s = Amx::assume();
        s.enter(
            #[inline(always)]
            || multiply::<I>(s, call),
        )
    }
}

#[inline(always)]
unsafe fn multiply<I: Integer>(s: Amx, call: &mut Call) {
    let layout = &{ *call.layout };
    let strips = call.strips();
    let tokens = call.records.len();
    let tiles = Tiles::configure(s, STEP as u16);
    let rounds = tokens.div_ceil(2 * LANES);
    call.out.fill(0.0);
    for first in (0..layout.steps).step_by(DEPTH) {
        let steps = DEPTH.min(layout.steps - first);
        for (token, record) in call.records.iter().enumerate() {
            let from = record[LINE + first * STEP_BYTES..]
                .as_chunks::<STEP_BYTES>()
                .0;
            call.scratch[VALUES_AT + token * ROW..].as_chunks_mut().0[..steps]
                .copy_from_slice(&from[..steps]);
        }
        for strip in 0..strips {
            let next = match (strip + 1 < strips, first + steps < layout.steps) {
                (true, _) => Walk::new(layout, call.panel(2 * strip + 2), first),
                (false, true) => Walk::new(layout, call.panel(0), first + steps),
                (false, false) => Walk::new(layout, call.panel(2 * strips), 0),
            };
            let bytes = steps * layout.panel_bytes / layout.steps;
            let mut ahead = Ahead::new(
                next.codes,
                layout.panel_bytes,
                bytes,
                rounds * steps * (I::BITS + 1),
            );
            let mut walk = Walk::new(layout, call.panel(2 * strip), first);
            let scratch = call.scratch.as_mut_ptr();
            // SAFETY: the walk stays within the block's steps, every tile within the scratch as laid out above, and
            // `out` within the call's tokens and this strip.
            unsafe {
                for round in 0..rounds {
                    let values = scratch.add(VALUES_AT + 2 * LANES * round * ROW);
                    let count = (tokens - 2 * LANES * round).min(2 * LANES);
                    let out = call
                        .out
                        .as_mut_ptr()
                        .add((2 * LANES * round * strips + strip) * STRIP);
                    // A pipeline of three stages: decode a step, multiply the one before, scale the one before that.
                    for turn in 0..steps + 2 {
                        if (1..=steps).contains(&turn) {
                            let step = turn - 1;
                            tiles.zero_sums();
                            tiles.load::<6>(scratch.add(2 * step * DECODED), LINE);
                            tiles.load::<7>(scratch.add((2 * step + 1) * DECODED), LINE);
                            tiles.load::<4>(values.add(step * STEP_BYTES), ROW);
                            tiles.dot_i8::<0, 4, 6>();
                            tiles.dot_i8::<1, 4, 7>();
                            if count > LANES {
                                tiles.load::<5>(values.add(LANES * ROW + step * STEP_BYTES), ROW);
                                tiles.dot_i8::<2, 5, 6>();
                                tiles.dot_i8::<3, 5, 7>();
                            }
                            tiles.store_sums(scratch.add(SUMS_AT + step % 2 * SUMS), 2 * LINE);
                            for _ in 0..I::BITS + 1 {
                                ahead.fetch_far(s);
                            }
                        }
                        if round == 0 && turn < steps {
                            for panel in 0..2 {
                                let offset = panel * layout.panel_bytes;
                                let to = scratch.add((2 * turn + panel) * DECODED);
                                let header = Header::read::<I>(s, layout, walk.header.add(offset));
                                unroll!(quad in [0 1 2 3 4 5 6 7] {
                                    let words = s.read(walk.codes.add(offset + quad * I::BITS / 8 * LINE));
                                    s.write(to.add(quad * LINE), I::signed(s, words, header.zeros, quad % (8 / I::BITS)));
                                });
                                s.write(to.add(8 * LINE), header.scales);
                            }
                            walk.advance::<I>(layout);
                        }
                        if let Some(step) = turn.checked_sub(2) {
                            let scales = scratch.add(2 * step * DECODED + 8 * LINE);
                            let scales = [s.read(scales), s.read(scales.add(DECODED))];
                            for token in 0..count {
                                let scale = s
                                    .read_splat(values.add(token * ROW + step * STEP_BYTES + STEP));
                                for panel in 0..2 {
                                    let sum = s.read(scratch.add(
                                        SUMS_AT + step % 2 * SUMS + (2 * token + panel) * LINE,
                                    ));
                                    let out = out
                                        .add(token * strips * STRIP + panel * LANES)
                                        .cast::<u8>();
                                    s.write(
                                        out,
                                        s.mul_add(
                                            s.mul(s.float_from_i32(sum), scale),
                                            scales[panel],
                                            s.read(out),
                                        ),
                                    );
                                }
                            }
                        }
                    }
                }
            }
        }
    }
    for (out, record) in call.out.chunks_exact_mut(strips * STRIP).zip(call.records) {
        let scale = s.splat(Head::of(record).scale);
        for out in out.as_chunks_mut().0 {
            *out = s.to_floats(s.mul(s.mul(s.load(out), s.splat(power_of_two(-I::FILL))), scale));
        }
    }
}
