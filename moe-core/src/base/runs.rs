//! Cutting a count into runs.

use std::ops::Range;

/// Cuts `count` into the fewest runs of at most `most`, as evenly as possible. Longer runs come
/// first.
#[inline(always)]
pub fn even_runs(count: usize, most: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let runs = count.div_ceil(most);
    let short = count / runs.max(1);
    let longer_runs = count % runs.max(1);
    let edge = move |run: usize| run * short + run.min(longer_runs);
    (0..runs).map(move |run| edge(run)..edge(run + 1))
}
