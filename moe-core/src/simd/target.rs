//! The exact sets of CPU features that kernels are compiled for.

use super::{Tuning, arch, tuning};
use std::fmt;

/// One exact set of CPU features. Targets have no order: each [`Isa`](super::Isa) lists its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    #[inline]
    pub fn check(self) -> Result<(), &'static str> {
        match self {
            Self::Portable => Ok(()),
            _ => arch::check(self),
        }
    }

    /// The target's tile shapes and switch points.
    pub const fn tuning(self) -> &'static Tuning {
        match self {
            Self::Portable => &tuning::PORTABLE,
            Self::Avx2 => &tuning::AVX2,
            Self::AvxVnni => &tuning::AVX_VNNI,
            Self::Avx512 => &tuning::AVX512,
            Self::Avx512Vnni => &tuning::AVX512_VNNI,
            Self::Avx512Vbmi => &tuning::AVX512_VBMI,
            Self::Avx512Bf16 => &tuning::AVX512_BF16,
            Self::Amx => &tuning::AMX,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMED[*self as usize].0)
    }
}
