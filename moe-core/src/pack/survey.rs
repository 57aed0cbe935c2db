//! Chooses each row's gain: the factor that makes its weights the largest 16-bit words whose sums cannot overflow.
//!
//! A gain of zero marks a wild row, whose weights are so extreme or so uneven that words would lose them. A matrix with
//! such a row always runs in plain f32.
//!
//! Nothing here is fused, so packed bytes are the same on every instruction set.

use super::layout::{Layout, STEP};
use crate::Isa;
use crate::kernel::encode::{WORD_NORM, WORD_PEAK, WORD_RUN};
use crate::kernel::{format::power_of_two, table::Codec};
use crate::simd::{LANES, LINE, Routine, Simd, dispatch};

/// The word that a row's geometric mean must reach.
const LEAST_TYPICAL_WORD: f32 = 64.0;
/// Tame rows peak between the inverse of this and this.
const RANGE: f32 = power_of_two(40);

/// Writes a panel's gains, using `run` as scratch. Returns the largest code of each row.
pub(super) fn survey(
    isa: Isa,
    codec: &Codec,
    layout: &Layout,
    panel: &mut [u8],
    run: &mut [[f32; LANES]],
) -> [f32; LANES] {
    let [
        mut code,
        mut scale,
        mut peak,
        mut longest,
        mut logs,
        mut count,
    ] = [[0.0f32; LANES]; 6];
    for step in (0..layout.steps).step_by(WORD_RUN / STEP) {
        let run = &mut run[..WORD_RUN.min(layout.columns() - step * STEP)];
        let peaks = (codec.expand)(isa, layout, panel, step, run);
        let sums = dispatch(isa, Measure(run));
        for lane in 0..LANES {
            code[lane] = f32::from_bits(code[lane].to_bits().max(peaks.code[lane].to_bits()));
            scale[lane] = scale[lane].max(peaks.scale[lane]);
            peak[lane] = peak[lane].max(sums.peak[lane]);
            longest[lane] = longest[lane].max(sums.squares[lane]);
            logs[lane] += sums.logs[lane];
            count[lane] += sums.nonzero[lane];
        }
    }
    let gains: [f32; LANES] = std::array::from_fn(|lane| {
        let room = codec.headroom / scale[lane];
        if peak[lane] == 0.0 && scale[lane] <= RANGE {
            return room.min(1.0);
        }
        let gain = (WORD_NORM / longest[lane].sqrt())
            .min(WORD_PEAK / peak[lane])
            .min(room);
        let typical = f32::from_bits((logs[lane] / count[lane]) as u32);
        if (1.0 / RANGE..=RANGE).contains(&peak[lane]) && typical * gain >= LEAST_TYPICAL_WORD {
            gain
        } else {
            0.0
        }
    });
    panel[..LINE].copy_from_slice(bytemuck::bytes_of(&gains));
    code
}

/// Whether any row of a packed matrix is wild.
pub(crate) fn is_wild(layout: &Layout, matrix: &[u8]) -> bool {
    matrix
        .chunks_exact(layout.panel_bytes)
        .any(|panel| panel[..LINE].as_chunks().0.contains(&[0; 4]))
}

struct Measure<'a>(&'a [[f32; LANES]]);

struct Sums {
    peak: [f32; LANES],
    squares: [f32; LANES],
    /// The bits of a float, read as an integer, are close to its logarithm.
    logs: [f32; LANES],
    nonzero: [f32; LANES],
}

impl Routine for Measure<'_> {
    type Output = Sums;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> Sums {
        let [mut peak, mut squares, mut logs, mut nonzero] = [s.zero(); 4];
        for column in self.0 {
            let size = s.abs(s.load(column));
            peak = s.max_i32(peak, size);
            squares = s.add(squares, s.mul(size, size));
            logs = s.add_i32(logs, s.shr(size, 10));
            nonzero = s.add_i32(nonzero, s.min_i32(size, s.splat_bits(1)));
        }
        Sums {
            peak: s.to_floats(peak),
            squares: s.to_floats(squares),
            logs: s.to_floats(s.mul(s.float_from_i32(logs), s.splat(1024.0))),
            nonzero: s.to_floats(s.float_from_i32(nonzero)),
        }
    }
}
