//! The error budgets.

use super::{Error, Result, choose};
use std::{fmt, str::FromStr};

/// How much rounding the kernels may do. It parses from, and prints as, `accurate` or `fast`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Relative L2 error at most 5e-3, and 1.2e-2 on the worst token.
    #[default]
    Accurate,
    /// At most 2.5e-2 and 6e-2. Integer formats round activations to 8 bits where that keeps the
    /// budget; the others have the kernels of `Accurate`.
    Fast,
}

impl Precision {
    const NAMED: [(&str, Self); 2] = [("accurate", Self::Accurate), ("fast", Self::Fast)];

    /// The relative L2 error allowed for a whole output and for its worst token.
    pub fn budget(self) -> (f64, f64) {
        if self == Self::Fast {
            (2.5e-2, 6e-2)
        } else {
            (5e-3, 1.2e-2)
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMED[*self as usize].0)
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        choose("precision", name, &Self::NAMED)
    }
}
