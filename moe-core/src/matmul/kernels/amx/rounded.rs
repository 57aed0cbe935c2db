//! Brings staged blocks of any type to the [int8 kernel](super::i8), by rounding their weights to bytes.
//!
//! A tile sums 64 columns with one scale. ggml's types have a scale, and perhaps a minimum, for each 16 or 32, and a
//! K-quant's product of code and scale takes ten bits. So each row gets one scale for a round of 128 columns:
//!
//! ```text
//! step = the largest weight that the round's scales and minimums allow / 127
//! byte = round((code · scale + minimum) / step)
//! ```
//!
//! That adds an error of about 0.7% to a product, where rounding the tokens gives 1%.

use super::feed::Decoder;
use super::i8::{Depths, Ring, SLAB_K_TILES, run_with};
use crate::format::{ByteFormat, Cursor, DECODED_K_TILES, Decoded, Format, K_TILE, KTile, Layout};
use crate::matmul::call::Call;
use crate::simd::math::power_of_two;
use crate::simd::x86::Amx;
use crate::simd::{Simd, unroll_8};

const DEPTHS: Depths = Depths {
    product: 2,
    round: 4,
};
/// The largest weight in 8.8 fixed point, which is what the bytes are worked out in.
const PEAK: f32 = 127.0 * 256.0;
/// Its quotient with [`PEAK`] is finite.
const LEAST_PEAK: f32 = power_of_two(-112);

/// The codes are bytes of any size.
type Staged<const GROUP: usize> = Decoded<GROUP, 255>;
type V = <Amx as Simd>::V;

/// The kernel for staged panels in groups of 16 or 32 columns.
pub(in crate::matmul) fn entry(group: usize) -> unsafe fn(&mut Call) {
    match group {
        16 => run::<16>,
        _ => run::<K_TILE>,
    }
}

/// # Safety
/// The CPU must have AMX. The call must be checked for decoded panels in groups of `GROUP`, whose variant is the middle
/// code, and for bytes in groups of 64.
unsafe fn run<const GROUP: usize>(call: &mut Call) {
    // The whole call is then one slab, whose rounds start at multiples of four in the ring.
    const { assert!(DECODED_K_TILES <= SLAB_K_TILES) };
    assert!(
        call.n_tiles() == 1 && call.k_splits.count == 1 && call.layout.k_tiles <= DECODED_K_TILES
    );
    let k_tiles_left = call.layout.k_tiles;
    let decoder = |ring| ToRoundedBytes::<GROUP> {
        ring,
        k_tiles_left,
        per_weight: [bytemuck::Zeroable::zeroed(); 2],
    };
    // SAFETY: the decoder is for these panels, and fills up an odd count of K tiles.
    unsafe { run_with::<Staged<GROUP>, _>(call, |_| DEPTHS, decoder) }
}

struct ToRoundedBytes<const GROUP: usize> {
    ring: Ring,
    /// The K tiles of the call that are yet to be decoded.
    k_tiles_left: usize,
    /// For each panel, what turns the present round's weights into fixed point.
    per_weight: [V; 2],
}

/// A group's scale, and the weight of its middle code.
#[inline(always)]
fn scale_and_middle<const GROUP: usize>(s: Amx, k_tile: KTile, group: usize) -> [V; 2] {
    let group = Staged::<GROUP>::group(s, k_tile, group * GROUP);
    let middle = s.splat(k_tile.variant.into());
    [group.scale, s.mul_add(group.scale, middle, group.minimum)]
}

impl<const GROUP: usize> ToRoundedBytes<GROUP> {
    /// Chooses a panel's step for the round that starts at `cursor`.
    ///
    /// # Safety
    /// The cursor must be at the first of the K tiles that are left, and the ring must have `slot`.
    #[inline(always)]
    unsafe fn start_round(
        &mut self,
        s: Amx,
        layout: &Layout,
        mut cursor: Cursor,
        panel: usize,
        slot: usize,
    ) {
        let mut peak = s.splat(LEAST_PEAK);
        for _ in 0..DEPTHS.round.min(self.k_tiles_left) {
            // SAFETY: the call has this K tile in both panels.
            let k_tile = unsafe { cursor.k_tile(layout, panel * layout.panel_bytes) };
            for group in 0..K_TILE / GROUP {
                // No code is further from the middle one than zero is. Comparing bits makes NaN the largest of all.
                let [scale, middle] = scale_and_middle::<GROUP>(s, k_tile, group);
                let largest =
                    s.mul_add(s.abs(scale), s.splat(k_tile.variant.into()), s.abs(middle));
                peak = s.max_i32(peak, s.abs(largest));
            }
            cursor.advance(layout);
        }
        self.per_weight[panel] = s.div(s.splat(PEAK), peak);
        // SAFETY: the ring has the slot.
        unsafe {
            s.write(
                self.ring.scales(panel, slot),
                s.mul(peak, s.splat(256.0 / PEAK)),
            )
        };
    }

    /// Gives a group's factor and offset in fixed point, in both halves of each lane. They wrap, but any code's result
    /// fits.
    #[inline(always)]
    fn factor_and_offset(&self, s: Amx, k_tile: KTile, panel: usize, group: usize) -> [V; 2] {
        let [scale, middle] = scale_and_middle::<GROUP>(s, k_tile, group);
        let factor = s.i32_from_float(s.mul(scale, self.per_weight[panel]));
        // The offset makes the middle code exact, so the factor's own rounding moves no weight by over a quarter step.
        // Half a step more makes dropping the fraction round to nearest.
        let of_middle = s.mul_add(middle, self.per_weight[panel], s.splat(128.0));
        let offset = s.mul_add(
            s.float_from_i32(factor),
            s.splat(-f32::from(k_tile.variant)),
            of_middle,
        );
        let offset = s.i32_from_float(offset);
        [
            s.pick_bytes(factor, [0, 1, 0, 1]),
            s.pick_bytes(offset, [0, 1, 0, 1]),
        ]
    }
}

impl<const GROUP: usize> Decoder for ToRoundedBytes<GROUP> {
    const PORTIONS: usize = 1;
    const SLAB_K_TILES: usize = SLAB_K_TILES;

    #[inline(always)]
    unsafe fn decode(&mut self, s: Amx, layout: &Layout, cursor: Cursor, _: usize, slot: usize) {
        for panel in 0..2 {
            // SAFETY: the cursor is at the first K tile that is left, and the ring has the slot. It has an even count
            // of slots, and the one after an even slot has been multiplied along with that.
            unsafe {
                if slot.is_multiple_of(DEPTHS.round) {
                    self.start_round(s, layout, cursor, panel, slot);
                }
                let k_tile = cursor.k_tile(layout, panel * layout.panel_bytes);
                let first = self.factor_and_offset(s, k_tile, panel, 0);
                let second = match GROUP < K_TILE {
                    true => self.factor_and_offset(s, k_tile, panel, 1),
                    false => first,
                };
                unroll_8!(QUAD => {
                    let [factor, offset] = if QUAD < 4 { first } else { second };
                    let codes = Staged::<GROUP>::unsigned(s, k_tile, QUAD);
                    s.write(self.ring.quad(panel, slot, QUAD), s.scale_bytes(codes, factor, offset));
                });
                // A last product with one K tile must take nothing from whatever follows its tokens.
                if self.k_tiles_left == 1 && slot.is_multiple_of(2) {
                    unroll_8!(QUAD => {
                        s.write(self.ring.quad(panel, slot + 1, QUAD), s.zero());
                    });
                }
            }
        }
        self.k_tiles_left -= 1;
    }
}
