//! Products of some tokens with floats that lie in place as `[K, N]`, read in the order of their addresses.
//!
//! A stored row has one input's weights for neighbouring outputs, so a vector of it needs no transposing. The
//! weights stay in registers while all tokens pass, and it is the sums that go through memory:
//!
//! ```text
//! for each 2 to 16 stored rows:
//!     for each group of 32 columns:
//!         weights = the group's, in those rows
//!         for each token:
//!             sums[group][token] += weights · the token's values for those rows
//! ```
//!
//! Each sum takes its terms in the order of the inputs, so its bits do not depend on how many rows are held.

use super::along_rows::Products;
use super::prefetch::LaterRuns;
use crate::format::N_TILE;
use crate::simd::{LANES, LINE, Simd, unroll_8};
use std::ptr::null;

/// A group's sums for one token.
pub type GroupSums = [[f32; LANES]; 2];

/// A call is *checked* if the weights are of the kernel's type, and each encoded token has the kernel's encoding and
/// at least `inputs` values.
pub struct ColumnCall<'a> {
    /// Each starts with a run of the first stored row, and goes on to the end of that run in the last.
    pub runs: &'a [&'a [u8]],
    pub run_bytes: usize,
    /// From one stored row to the next.
    pub pitch: usize,
    pub inputs: usize,
    pub encoded_tokens: &'a [&'a [u8]],
    /// Where in an encoded token its values start.
    pub values_at: usize,
    /// The prefetcher of the same runs, which has not yet fetched anything.
    pub later: LaterRuns,
    /// `[run][group][token]`. The products are added to these.
    pub sums: &'a mut [GroupSums],
}

#[derive(Clone, Copy)]
pub struct ColumnKernel {
    /// The CPU must have its target, and the call must be checked.
    pub entry: unsafe fn(&mut ColumnCall),
    /// Beyond so many, staging is faster.
    pub most_tokens: usize,
    /// See [`Products::SPLITS_BY_PARITY`].
    pub splits_by_parity: bool,
}

/// Prefetching runs this far ahead of the rows that are held.
const LEAD_BYTES: usize = 4 << 10;
/// With more tokens, the time for their products hides a miss of the TLB.
const MOST_TOKENS_TO_TOUCH_PAGES: usize = 11;
/// The most stored rows that are held, and the most bytes that a group has in one.
const MOST_ROWS: usize = 16;
const MOST_GROUP_BYTES: usize = N_TILE * size_of::<f32>();

pub fn kernel<S: Simd, P: Products>() -> ColumnKernel {
    ColumnKernel {
        entry: run::<S, P>,
        // With 16 registers, so few weights are held that the sums' loads and stores soon take the time.
        most_tokens: if S::TUNING.panels == 2 { usize::MAX } else { 4 },
        splits_by_parity: P::SPLITS_BY_PARITY,
    }
}

/// # Safety
/// The CPU must have `S`, and the call must be checked for this kernel.
unsafe fn run<S: Simd, P: Products>(call: &mut ColumnCall) {
    // SAFETY: an entry runs only on a CPU that has `S`.
    let s = unsafe { S::assume() };
    // Memory is fastest with few rows at once, and the multipliers with many.
    let tokens = call.encoded_tokens.len();
    // SAFETY: the call is checked.
    unsafe {
        if const { S::TUNING.panels == 1 } || tokens <= 2 {
            s.enter(
                #[inline(always)]
                || sweep::<S, P, 2>(s, call),
            )
        } else if tokens <= 5 {
            s.enter(
                #[inline(always)]
                || sweep::<S, P, 4>(s, call),
            )
        } else {
            s.enter(
                #[inline(always)]
                || sweep::<S, P, 8>(s, call),
            )
        }
    }
}

/// Sweeps the stored rows, holding `HELD` pairs of vectors. Each pair has a group's weights for one word of a token's
/// values.
///
/// # Safety
/// The call must be checked.
#[inline(always)]
unsafe fn sweep<S: Simd, P: Products, const HELD: usize>(s: S, call: &mut ColumnCall) {
    let inputs_per_word = const { P::COLUMNS / LANES };
    let group_bytes = const { N_TILE * P::STORED_BYTES / P::COLUMNS };
    let rows = HELD * inputs_per_word;
    let lines = rows * group_bytes / LINE;
    let ColumnCall {
        pitch,
        run_bytes,
        encoded_tokens,
        ..
    } = *call;
    let (tokens, groups) = (encoded_tokens.len(), run_bytes.div_ceil(group_bytes));
    assert!(call.sums.len() == call.runs.len() * groups * tokens);
    let last_end = (call.inputs - 1) * pitch + run_bytes;
    assert!(call.runs.iter().all(|run| run.len() >= last_end));
    let mut later = call.later;
    later.skip(rows * call.runs.len() * run_bytes + LEAD_BYTES);
    // The tokens that each ask for one line as they pass. The rest is asked for at once.
    let fetching = if HELD == 8 { tokens.min(lines) } else { 0 };
    let mut values = [null(); crate::matmul::MOST_TOKENS];
    let values = &mut values[..tokens];
    for (to, encoded) in values.iter_mut().zip(encoded_tokens) {
        *to = encoded[call.values_at..].as_ptr();
    }
    let mut padded = [0; MOST_ROWS * MOST_GROUP_BYTES];
    for first_input in (0..call.inputs).step_by(rows) {
        let word_at = first_input / inputs_per_word * size_of::<u32>();
        let whole_groups = if first_input + rows <= call.inputs {
            run_bytes / group_bytes
        } else {
            0
        };
        let mut sums = call.sums.as_mut_ptr().cast::<u8>();
        for run in call.runs {
            for group in 0..groups {
                let at = first_input * pitch + group * group_bytes;
                let (from, row_pitch) = if group < whole_groups {
                    (run.as_ptr().wrapping_add(at), pitch)
                } else {
                    let bytes = group_bytes.min(run_bytes - group * group_bytes);
                    pad(
                        &run[at..],
                        pitch,
                        rows.min(call.inputs - first_input),
                        bytes,
                        &mut padded,
                    );
                    (padded.as_ptr(), MOST_GROUP_BYTES)
                };
                let mut weights = [[s.zero(); 2]; HELD];
                for word in 0..HELD {
                    // SAFETY: a whole group has these rows within its run, by the assertion above. Any other has been
                    // copied to where there is space for all rows.
                    weights[word] = unsafe {
                        P::read_group(s, from.add(word * inputs_per_word * row_pitch), row_pitch)
                    };
                }
                if tokens <= MOST_TOKENS_TO_TOUCH_PAGES {
                    later.touch_page_ahead(s, lines);
                }
                let mut line = later.take(lines);
                for _ in fetching..lines {
                    s.prefetch(line);
                    line = line.wrapping_add(LINE);
                }
                let mut passing = Passing {
                    values,
                    word_at,
                    sums,
                    line,
                    lines: fetching,
                };
                // A token has only two sums, each of which waits on itself. Several tokens at once keep the
                // multipliers busy.
                // SAFETY: by the assertion above, the sums have two vectors for each token of each group. A
                // checked encoded token is padded with zeros to whole K tiles, and `rows` divides a K tile.
                unsafe {
                    if const { HELD == 8 } {
                        passing.add_products::<S, P, HELD, 4>(s, &weights);
                    }
                    if const { HELD >= 4 } {
                        passing.add_products::<S, P, HELD, 2>(s, &weights);
                    }
                    passing.add_products::<S, P, HELD, 1>(s, &weights);
                }
                sums = passing.sums;
            }
        }
    }
}

/// The tokens that have yet to pass the weights which are held.
struct Passing<'a> {
    /// The start of each token's values, and where in those the words for these weights are.
    values: &'a [*const u8],
    word_at: usize,
    /// The first token's sums.
    sums: *mut u8,
    /// So many `lines` from this one on are to be prefetched, one for each token.
    line: *const u8,
    lines: usize,
}

impl Passing<'_> {
    /// Takes `TOKENS` at a time, for as long as so many are left.
    ///
    /// # Safety
    /// Each token must have `HELD` words at `word_at`, and a [`GroupSums`].
    #[inline(always)]
    unsafe fn add_products<S: Simd, P: Products, const HELD: usize, const TOKENS: usize>(
        &mut self,
        s: S,
        weights: &[[S::V; 2]; HELD],
    ) {
        while let Some((values, rest)) = self.values.split_first_chunk::<TOKENS>() {
            if self.lines > 0 {
                (0..TOKENS).for_each(|index| s.prefetch(self.line.wrapping_add(index * LINE)));
                self.line = self.line.wrapping_add(TOKENS * LINE);
                self.lines = self.lines.saturating_sub(TOKENS);
            }
            let place =
                |token: usize, half: usize| self.sums.wrapping_add((2 * token + half) * LINE);
            let mut sums = [[s.zero(); 2]; TOKENS];
            // SAFETY: each token has `HELD` words at `word_at`, and two vectors of sums.
            unsafe {
                for token in 0..TOKENS {
                    sums[token] = [s.read(place(token, 0)), s.read(place(token, 1))];
                }
                // A loop that the compiler did not unroll would keep the weights in memory.
                unroll_8!(WORD => {
                    if const { WORD < HELD } {
                        for token in 0..TOKENS {
                            let value = s.read_splat(values[token].add(self.word_at + WORD * size_of::<u32>()));
                            for half in 0..2 {
                                sums[token][half] = P::add(s, sums[token][half], weights[WORD][half], value);
                            }
                        }
                    }
                });
                for token in 0..TOKENS {
                    s.write(place(token, 0), sums[token][0]);
                    s.write(place(token, 1), sums[token][1]);
                }
            }
            (self.values, self.sums) = (rest, place(TOKENS, 0));
        }
    }
}

/// Copies `bytes` of each of some `rows`, and makes all other weights of the group zero.
#[cold]
#[inline(never)]
fn pad(from: &[u8], pitch: usize, rows: usize, bytes: usize, to: &mut [u8]) {
    to.fill(0);
    for (row, to) in to.chunks_exact_mut(MOST_GROUP_BYTES).take(rows).enumerate() {
        to[..bytes].copy_from_slice(&from[row * pitch..][..bytes]);
    }
}
