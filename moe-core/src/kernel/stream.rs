//! The loop of the kernels that decode in registers: one or two panels and a few tokens a pass.

use super::Call;
use super::encode::Head;
use super::panel::Ahead;
use crate::pack::layout::{Layout, STRIP};
use crate::simd::{LANES, LINE, Simd};

/// How far a single pass prefetches ahead of itself, in its panels together.
const DISTANCE: usize = 1024;

/// One pass over one or two panels.
pub(super) struct Pass<'a> {
    pub layout: &'a Layout,
    pub panel: *const u8,
    /// Bytes from the first panel to the second, which is half of the call further on. Memory is faster in long
    /// streams that are far apart.
    pub gap: usize,
    records: &'a [&'a [u8]],
    pub ahead: Ahead,
    out: *mut f32,
    out_pitch: usize,
}

impl Pass<'_> {
    /// Where the values of each token start.
    #[inline(always)]
    pub fn values<const TOKENS: usize>(&self) -> [*const u8; TOKENS] {
        let mut values = [std::ptr::null(); TOKENS];
        for token in 0..TOKENS {
            values[token] = self.records[token][LINE..].as_ptr();
        }
        values
    }

    /// Writes `totals · factor ·` each token's scale.
    ///
    /// # Safety
    /// The pass must cover this many tokens and panels.
    #[inline(always)]
    pub unsafe fn finish<S: Simd, const TOKENS: usize, const PANELS: usize>(
        &self,
        s: S,
        totals: &[[S::V; PANELS]; TOKENS],
        factor: f32,
    ) {
        for token in 0..TOKENS {
            let scale = s.splat(Head::of(self.records[token]).scale);
            for panel in 0..PANELS {
                let value = s.mul(s.mul(totals[token][panel], s.splat(factor)), scale);
                // SAFETY: the caller's duty.
                unsafe {
                    s.write(
                        self.out
                            .add(token * self.out_pitch + panel * self.out_pitch / 2)
                            .cast(),
                        value,
                    )
                };
            }
        }
    }
}

/// One kind of arithmetic on a tile of tokens and panels.
pub(super) trait Tile {
    /// Calls of [`Ahead::fetch`] in a step.
    const FETCHES: usize;
    /// The most tokens in a pass, with 256-bit and with 512-bit registers.
    const TOKENS: [usize; 2];

    /// # Safety
    /// `pass` must cover this many tokens and panels, in the tile's format and encoding.
    unsafe fn multiply<S: Simd, const TOKENS: usize, const PANELS: usize>(s: S, pass: &Pass);
}

/// Calls `$run!(n)` for the constant `n` that equals `$count`. Only those up to `$most` are compiled.
macro_rules! with_count {
    ($count:expr, $most:expr, $run:ident) => {
        with_count!($count, $most, $run, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    ($count:expr, $most:expr, $run:ident, $($n:literal)*) => {
        match $count {
            $($n => {
                if const { $n <= $most } { $run!($n) }
            })*
            _ => unreachable!("no tile has so many tokens"),
        }
    };
}
pub(super) use with_count;

/// Cuts `count` into the fewest runs of at most `most`, as evenly as possible.
#[inline(always)]
pub(crate) fn even_runs(
    count: usize,
    most: usize,
) -> impl ExactSizeIterator<Item = std::ops::Range<usize>> + Clone {
    let runs = count.div_ceil(most);
    let (short, longer) = (count / runs.max(1), count % runs.max(1));
    (0..runs)
        .map(move |run| run * short + run.min(longer)..(run + 1) * short + (run + 1).min(longer))
}

const fn most_tokens<S: Simd, T: Tile>() -> usize {
    T::TOKENS[(S::REGISTERS >= 32) as usize]
}

/// # Safety
/// That of a kernel's entry: see [`super::Kernel`].
pub(super) unsafe fn run<S: Simd, T: Tile>(call: &mut Call) {
    // SAFETY: the caller's duty.
    let s = unsafe { S::assume() };
    let layout = call.layout;
    let panel_bytes = call.layout.panel_bytes;
    let strips = call.strips();
    let runs = even_runs(call.records.len(), most_tokens::<S, T>());
    let fetches = layout.steps * T::FETCHES;
    // A pass takes two panels where registers allow, and where a lone token has too few sums to hide their latency.
    let both = S::REGISTERS >= 32 || call.records.len() == 1;
    let gap = strips * panel_bytes;
    let out_pitch = strips * STRIP;
    let rounds = if both { strips } else { 2 * strips };
    for first in 0..rounds {
        let panel = call.panel(first);
        let next = call.panel_after(first, rounds);
        for (index, tokens) in runs.clone().enumerate() {
            // A single pass runs just behind its own prefetches. Several passes share those of the next panels.
            let ahead = if runs.len() == 1 {
                let end = call.panel(rounds - 1).wrapping_add(panel_bytes);
                Ahead::new(
                    panel.wrapping_add(DISTANCE >> u32::from(both)),
                    gap,
                    panel_bytes,
                    fetches,
                )
                .turning(end, call.next)
            } else {
                let share = panel_bytes / runs.len();
                Ahead::new(next.wrapping_add(index * share), gap, share, fetches)
            };
            let out = call
                .out
                .as_mut_ptr()
                .wrapping_add(tokens.start * out_pitch + first * LANES);
            let pass = &Pass {
                layout,
                panel,
                gap,
                records: &call.records[tokens.clone()],
                ahead,
                out,
                out_pitch,
            };
            macro_rules! tile {
                ($tokens:literal) => {
                    s.enter(
                        #[inline(always)]
                        // SAFETY: the pass lies within the call, whose sizes the caller has checked.
                        || unsafe {
                            if const { S::REGISTERS >= 32 } || (const { $tokens == 1 } && both) {
                                T::multiply::<S, $tokens, 2>(s, pass)
                            } else {
                                T::multiply::<S, $tokens, 1>(s, pass)
                            }
                        },
                    )
                };
            }
            with_count!(tokens.len(), most_tokens::<S, T>(), tile);
        }
    }
}
