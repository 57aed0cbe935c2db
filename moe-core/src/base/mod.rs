//! Errors, limits, element types and display: what every other folder builds on.

mod display;
mod dtype;
mod error;
mod floats;
mod ggml_type;
pub mod limits;
mod precision;
mod runs;
mod scoring;

pub use display::{Escaped, Size};
pub use dtype::{Dtype, Element};
pub use error::{Error, ErrorKind, Result, choose, within};
pub use floats::{Float, FloatSlice, FloatSliceMut};
pub use ggml_type::GgmlType;
pub use precision::Precision;
pub(crate) use runs::even_runs;
pub use scoring::Scoring;

/// Makes a property test run the same `cases` every time.
#[cfg(test)]
pub(crate) fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
