//! Decides which tokens need another pass on wider kernels, and reports a layer where many do.

use super::{Estimate, FALLBACKS};
use crate::base::{FloatSlice, Precision, Result};
use crate::simd::{Aligned, Isa, LANES, Simd, dispatch, widen};
use crate::sys::Team;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// So few tokens are reviewed sooner by the caller alone than across a barrier.
const TOKENS_PER_REVIEW: usize = 4;
/// A layer is reported once more than one token in this many has needed a second pass.
const REPORTED_SHARE: u64 = 10;
/// Fewer such tokens may be a matter of chance, and cost nothing that a user would notice.
const LEAST_REPORTED: u64 = 32;

/// How the tokens of a chunk are judged after a pass.
pub struct Review {
    pub isa: Isa,
    pub precision: Precision,
}

impl Review {
    /// `pending` has a byte for each token, which is 1 if it took part in the pass. This clears
    /// those of the tokens that are done.
    ///
    /// `values` gives a token's input and output. `estimate` takes a token, and the sum of the squares of
    /// its output. It gives `None` if nothing was rounded.
    pub fn run<'a>(
        &self,
        team: &mut Team,
        pending: &mut [u8],
        values: impl Fn(usize) -> [FloatSlice<'a>; 2] + Sync,
        estimate: impl Fn(usize, f64) -> Option<Estimate> + Sync,
    ) -> Result<()> {
        // Each token is held to the budget of a whole output, so no batch can exceed that.
        let (budget, _) = self.precision.budget();
        let is_done = |token: usize| {
            let [input, output] = values(token);
            let output = measure(self.isa, output);
            let Some(estimate) = estimate(token, output.squares.into()) else {
                return true;
            };
            let is_within = if output.peak == 0.0 {
                estimate.is_nothing()
            } else {
                output.squares.is_finite() && estimate.is_within(budget, output.squares.into())
            };
            // No kernel can mend a token that came as NaN or infinity.
            is_within || !measure(self.isa, input).peak.is_finite()
        };
        team.each_run(
            pending.len(),
            TOKENS_PER_REVIEW,
            [pending],
            |run, [flags]| {
                for (token, flag) in run.zip(flags) {
                    *flag = u8::from(*flag != 0 && !is_done(token));
                }
            },
        )
    }
}

struct Size {
    /// NaN is the largest of all.
    peak: f32,
    squares: f32,
}

fn measure(isa: Isa, values: FloatSlice) -> Size {
    dispatch!(isa, |s| {
        const RUN: usize = 16 * LANES;
        let count = values.count();
        let Aligned(wide) = &mut Aligned([0.0; RUN]);
        let mut peak = s.zero();
        // Two sums do not wait on each other.
        let mut squares = [s.zero(); 2];
        for first in (0..count).step_by(RUN) {
            widen(s, values.slice(first..count.min(first + RUN)), wide);
            for pair in wide.as_chunks::<LANES>().0.as_chunks::<2>().0 {
                for half in 0..2 {
                    let size = s.abs(s.load(&pair[half]));
                    peak = s.max_i32(peak, size);
                    squares[half] = s.mul_add(size, size, squares[half]);
                }
            }
        }
        Size {
            peak: s.to_floats(s.peak_i32(peak))[0],
            squares: s.total(s.add(squares[0], squares[1])),
        }
    })
}

/// How many of a layer's tokens have needed more than one pass.
#[derive(Debug, Default)]
pub struct SecondPasses {
    tokens: AtomicU64,
    repeated: AtomicU64,
    is_reported: AtomicBool,
}

impl SecondPasses {
    /// Counts `tokens` more, of which some were `repeated`, and warns once if that is costly.
    pub fn add(&self, layer: impl Display, precision: Precision, tokens: u64, repeated: u64) {
        let tokens = self.tokens.fetch_add(tokens, Relaxed) + tokens;
        if repeated == 0 {
            return;
        }
        let repeated = self.repeated.fetch_add(repeated, Relaxed) + repeated;
        let is_costly = repeated >= LEAST_REPORTED && repeated * REPORTED_SHARE > tokens;
        if is_costly && !self.is_reported.swap(true, Relaxed) {
            let remedy = match precision {
                Precision::Fast => "the precision `accurate` may be faster on such inputs",
                _ => "the precision `fast` has a larger one, if that will do",
            };
            log::warn!(
                target: FALLBACKS,
                "{layer}: {repeated} of {tokens} tokens fell back to wider, slower kernels to keep \
                 the error budget; {remedy}"
            );
        }
    }

    /// The tokens so far that needed a second pass.
    pub fn count(&self) -> u64 {
        self.repeated.load(Relaxed)
    }
}
