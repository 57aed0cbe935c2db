//! Keeps the error budget: estimates what rounding did to each token, and runs the token again on wider kernels if that
//! may be too much. `docs/accuracy.md` gives the reasoning, and the comments here use its symbols.
//!
//! | Module | When | What it gives |
//! |---|---|---|
//! | `measure` | At load | The [`WeightStats`] of a matrix: `r`, `c`, `t`, `q`, `z`, `m`, `G` and `a` |
//! | `correlation` | At load | `L`: in which K tiles the rows err together |
//! | `noise` | For each token and matrix | A [`Noise`]: the factors `Nr`, `Nq` and `P` of the deviation `σ` |
//! | `estimate` | For each token and layer | An [`Estimate`]: the variance `V`, and its margin |
//! | `review` | After each pass over a chunk | The tokens that need another pass |
//!
//! For weights in place, "at load" is the first product that needs the result.

mod correlation;
mod estimate;
mod measure;
mod noise;
mod review;
mod stats;

pub(crate) use estimate::{Estimate, NTileErrors};
pub(crate) use measure::measure_all;
pub(super) use noise::MeasureNoise;
pub(crate) use noise::{Noise, RowStats, add_square, weighted_norm};
pub(crate) use review::{Review, SecondPasses};
pub(crate) use stats::{Position, WeightStats};

/// The `log` target of the warnings that some tokens or rows have fallen back to slower kernels.
pub const FALLBACKS: &str = "moe_kernels::fallbacks";
