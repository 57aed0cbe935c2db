//! Which kernel runs for which token count.

use super::encode::Encoding;
use super::table::Codec;
use super::{MOST_TOKENS, Runnable};
use crate::cpu::{Isa, Target};
use crate::{Error, Precision, Result};
use std::fmt;

/// The arithmetic of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Method {
    Floats,
    Lifted,
    TwoPlanes,
    OnePlane,
    Words,
    DotBf16,
    TilesBf16,
    TilesInt8,
}

impl Method {
    /// Every method, with its name.
    pub const NAMED: [(&str, Self); 8] = [
        ("floats", Self::Floats),
        ("lifted", Self::Lifted),
        ("two-planes", Self::TwoPlanes),
        ("one-plane", Self::OnePlane),
        ("words", Self::Words),
        ("dot-bf16", Self::DotBf16),
        ("tiles-bf16", Self::TilesBf16),
        ("tiles-int8", Self::TilesInt8),
    ];

    pub(super) fn encoding(self) -> Encoding {
        match self {
            Self::Floats => Encoding::Floats,
            Self::Lifted => Encoding::Lifted,
            Self::TwoPlanes => Encoding::TwoPlanes,
            Self::OnePlane | Self::TilesInt8 => Encoding::OnePlane,
            Self::Words => Encoding::Words,
            Self::DotBf16 | Self::TilesBf16 => Encoding::Halves,
        }
    }

    /// The least precision that allows this method.
    pub fn precision(self) -> Precision {
        if self.encoding() == Encoding::OnePlane {
            Precision::Fast
        } else {
            Precision::Accurate
        }
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMED[*self as usize].0)
    }
}

/// The switch table. A row is a method; the counts of an expert's tokens from which it takes over, with 256-bit and
/// with 512-bit vectors; and the method that it takes over from, or `None` for any. Rows apply in order, if the format,
/// the CPU and the precision have their method. `moe bench --switches` times both sides of each.
const SWITCHES: [(Method, [usize; 2], Option<Method>); 10] = [
    (Method::Lifted, [1, 1], None),
    (Method::TwoPlanes, [1, 1], None),
    (Method::Words, [7, 9], Some(Method::Floats)),
    (Method::Words, [6, 7], Some(Method::Lifted)),
    (Method::Words, [5, 11], Some(Method::TwoPlanes)),
    (Method::DotBf16, [3, 3], None),
    (Method::OnePlane, [1, 1], None),
    (Method::TilesBf16, [5, 5], None),
    (Method::TilesInt8, [5, 5], None),
    (Method::TilesBf16, [17, 17], Some(Method::TilesInt8)),
];

/// The kernel for each token count of one format.
pub struct Selection {
    by_tokens: Vec<Runnable>,
    /// Plain f32, for matrices whose range defeats the others.
    exact: Runnable,
}

impl Selection {
    /// Applies the switch table for a resolved `isa`, or runs one `forced` kernel for every count.
    pub fn new(
        codec: &'static Codec,
        isa: Isa,
        precision: Precision,
        forced: Option<(Method, Target)>,
    ) -> Result<Self> {
        let find = |method, cap| Runnable::find(codec, method, isa, cap);
        let missing = |method| {
            Error::unsupported(format_args!(
                "{} has no {method} kernel for {isa}",
                codec.name()
            ))
        };
        let exact = find(Method::Floats, Target::Amx).ok_or_else(|| missing(Method::Floats))?;
        let mut by_tokens = vec![exact; MOST_TOKENS];
        for (method, tokens, from) in SWITCHES {
            let allowed = precision == Precision::Fast || method.precision() == Precision::Accurate;
            let Some(kernel) = find(method, Target::Amx).filter(|_| allowed) else {
                continue;
            };
            let slots = by_tokens
                [tokens[usize::from(kernel.kernel.target >= Target::Avx512)] - 1..]
                .iter_mut();
            slots
                .filter(|slot| from.is_none_or(|from| from == slot.kernel.method))
                .for_each(|slot| *slot = kernel);
        }
        if let Some((method, target)) = forced {
            by_tokens.fill(
                find(method, target)
                    .filter(|found| found.kernel.target == target)
                    .ok_or_else(|| missing(method))?,
            );
        }
        Ok(Self { by_tokens, exact })
    }

    pub(crate) fn pick(&self, tokens: usize, wild: bool) -> &Runnable {
        if wild {
            &self.exact
        } else {
            &self.by_tokens[tokens - 1]
        }
    }

    /// Whether any kernel that may run reads `encoding`.
    pub(crate) fn uses(&self, encoding: Encoding) -> bool {
        self.by_tokens
            .iter()
            .chain([&self.exact])
            .any(|kernel| kernel.encoding() == encoding)
    }

    /// Each kernel in use, with the token count from which it runs.
    pub fn switches(&self) -> Vec<(usize, Method, Target)> {
        let mut all: Vec<_> = (1..)
            .zip(&self.by_tokens)
            .map(|(from, run)| (from, run.kernel.method, run.kernel.target))
            .collect();
        all.dedup_by_key(|&mut (_, method, _)| method);
        all
    }
}
