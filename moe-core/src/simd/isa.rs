//! Instruction sets as users name them.

use super::Target;
use crate::base::{Error, Result, choose};
use std::{fmt, str::FromStr};

/// An instruction set to run on. It parses from, and prints as, the names that `moe --isa` takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isa {
    /// The best that this CPU has.
    #[default]
    Auto,
    /// Plain Rust, for any CPU.
    Portable,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX2, with AVX-VNNI for the integer kernels.
    AvxVnni,
    /// AVX-512 F, BW and VL, with VNNI, VBMI and BF16 where present.
    Avx512,
    /// AMX tiles for experts with many tokens, and AVX-512 for the rest.
    Amx,
}

const NAMES: [(&str, Isa); 6] = [
    ("auto", Isa::Auto),
    ("portable", Isa::Portable),
    ("avx2", Isa::Avx2),
    ("avx-vnni", Isa::AvxVnni),
    ("avx512", Isa::Avx512),
    ("amx", Isa::Amx),
];

/// What [`Isa::Auto`] tries, in order. Sets of different architectures never meet in one CPU.
const PREFERRED: [Isa; 4] = [Isa::Amx, Isa::Avx512, Isa::AvxVnni, Isa::Avx2];

impl Isa {
    /// The set that will run: the best available for [`Isa::Auto`], otherwise `self` or the reason
    /// why it cannot.
    pub fn resolve(self) -> Result<Self> {
        if self == Self::Auto {
            let available = PREFERRED
                .into_iter()
                .find(|isa| isa.required().check().is_ok());
            return Ok(available.unwrap_or(Self::Portable));
        }
        match self.required().check() {
            Ok(()) => Ok(self),
            Err(why) => Err(Error::unsupported(format_args!(
                "cannot use instruction set {self}: {why}"
            ))),
        }
    }

    /// Every set but `Auto`.
    pub fn all() -> impl Iterator<Item = Self> {
        NAMES[1..].iter().map(|&(_, isa)| isa)
    }

    /// The target without which this set cannot run.
    fn required(self) -> Target {
        match self {
            Self::Auto | Self::Portable => Target::Portable,
            Self::Avx2 => Target::Avx2,
            Self::AvxVnni => Target::AvxVnni,
            Self::Avx512 => Target::Avx512,
            Self::Amx => Target::Amx,
        }
    }

    /// The targets that this set may use. Of those that have a kernel, the first that the CPU has
    /// runs it.
    pub(crate) fn targets(self) -> &'static [Target] {
        use Target::*;
        match self {
            Self::Auto | Self::Portable => &[Portable],
            Self::Avx2 => &[Avx2],
            Self::AvxVnni => &[AvxVnni, Avx2],
            Self::Avx512 => &[Avx512Bf16, Avx512Vbmi, Avx512Vnni, Avx512],
            Self::Amx => &[Amx, Avx512Bf16, Avx512Vbmi, Avx512Vnni, Avx512],
        }
    }

    /// The set with the fewest targets that may use `target`.
    pub fn of(target: Target) -> Self {
        let sets = Self::all().filter(|isa| isa.targets().contains(&target));
        sets.min_by_key(|isa| isa.targets().len())
            .unwrap_or(Self::Portable)
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES[*self as usize].0)
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        choose("instruction set", name, &NAMES)
    }
}
