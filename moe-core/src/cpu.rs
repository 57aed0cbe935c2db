//! Instruction sets as users name them, and the finer targets that kernels are compiled for.

use crate::error::{Error, Result, choose};
use crate::simd::arch;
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

impl Isa {
    /// The set that will run: the best available for [`Isa::Auto`], otherwise `self` or the reason why it cannot.
    pub fn resolve(self) -> Result<Self> {
        if self == Self::Auto {
            return Ok(Self::all()
                .rfind(|isa| isa.base().check().is_ok())
                .unwrap_or(Self::Portable));
        }
        let refuse =
            |why| Error::unsupported(format_args!("cannot use instruction set {self}: {why}"));
        self.base().check().map(|()| self).map_err(refuse)
    }

    /// Every set but `Auto`, narrowest first.
    #[doc(hidden)]
    pub fn all() -> impl DoubleEndedIterator<Item = Self> {
        NAMES[1..].iter().map(|&(_, isa)| isa)
    }

    /// The targets that this set may use: the one it needs, then optional ones.
    fn targets(self) -> &'static [Target] {
        use Target::*;
        match self {
            Self::Auto | Self::Portable => &[Portable],
            Self::Avx2 => &[Avx2],
            Self::AvxVnni => &[AvxVnni, Avx2],
            Self::Avx512 => &[Avx512, Avx512Vnni, Avx512Vbmi, Avx512Bf16],
            Self::Amx => &[Amx, Avx512, Avx512Vnni, Avx512Vbmi, Avx512Bf16],
        }
    }

    fn base(self) -> Target {
        self.targets()[0]
    }

    pub(crate) fn allows(self, target: Target) -> bool {
        self.targets().contains(&target) && target.check().is_ok()
    }

    /// The narrowest set that may use `target`.
    #[doc(hidden)]
    pub fn of(target: Target) -> Self {
        Self::all()
            .find(|isa| isa.targets().contains(&target))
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

/// One exact set of CPU features. Of two that can run a kernel, the later is preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Target {
    Portable,
    Avx2,
    AvxVnni,
    Avx512,
    Avx512Vnni,
    Avx512Vbmi,
    Avx512Bf16,
    Amx,
}

impl Target {
    /// Every target, with its name.
    pub const NAMED: [(&str, Self); 8] = [
        ("portable", Self::Portable),
        ("avx2", Self::Avx2),
        ("avx-vnni", Self::AvxVnni),
        ("avx512", Self::Avx512),
        ("avx512-vnni", Self::Avx512Vnni),
        ("avx512-vbmi", Self::Avx512Vbmi),
        ("avx512-bf16", Self::Avx512Bf16),
        ("amx", Self::Amx),
    ];

    /// Whether this process can run the target, and if not, why.
    pub fn check(self) -> Result<(), &'static str> {
        if self == Self::Portable {
            Ok(())
        } else {
            arch::check(self)
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMED[*self as usize].0)
    }
}
