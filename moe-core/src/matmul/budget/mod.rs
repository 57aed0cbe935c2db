//! Keeping the error budget: estimating what rounding did to each token, and running it again on
//! wider kernels if that may be too much. `docs/accuracy.md` gives the reasoning.
//!
//! | Module | When | What it gives |
//! |---|---|---|
//! | `survey` | At load | A [`Profile`]: how large each row and column of a matrix is |
//! | `likeness` | At load | In which steps the rows err together, which widens the margin |
//! | `noise` | For each token and matrix | A [`Noise`]: how much the kernel rounded |
//! | `estimate` | For each token and layer | An [`Estimate`] of the error in the output |
//! | `review` | After each pass over a chunk | The tokens that need another pass |
//!
//! For weights in place, "at load" is the first product that needs the result.

mod estimate;
mod likeness;
mod noise;
mod profile;
mod review;
mod survey;

pub(crate) use estimate::{Estimate, StripErrors};
pub(super) use noise::MeasureNoise;
pub(crate) use noise::{Noise, Rows, add_square, weighted_norm};
pub(crate) use profile::{Position, Profile};
pub(crate) use review::{Review, SecondPasses};
pub(crate) use survey::survey_all;

/// The `log` target of the warnings that some tokens or rows have fallen back to slower kernels.
pub const FALLBACKS: &str = "moe_kernels::fallbacks";
