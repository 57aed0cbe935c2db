//! Instruction sets, their primitives, and the tile shapes and switch points of each target.
//!
//! A vector always has 16 lanes of 32 bits: one register on AVX-512, two on AVX2, an array
//! elsewhere. So packed weights, decoders and kernels are the same on all of them, and only tile
//! shapes differ.
//!
//! CPU features follow inlining, not calls. Everything between [`Simd::enter`] and a primitive must
//! be `#[inline(always)]`, and must use plain loops rather than closures. `cargo xtask asm` catches
//! a miss.
#![allow(unsafe_code)]

mod add;
mod convert;
mod isa;
pub mod math;
mod method;
mod portable;
mod primitives;
mod target;
#[cfg(test)]
mod tests;
mod transpose;
mod tuning;
#[cfg(x86_kernels)]
pub(crate) mod x86;

pub(crate) use add::add;
pub use convert::widen;
pub(crate) use convert::{narrow, to_f32};
pub use isa::Isa;
pub use method::Method;
pub use portable::Portable;
pub(crate) use primitives::Aligned;
pub use primitives::{LANES, LINE, Simd, ZERO_BYTE};
pub use target::Target;
pub(crate) use transpose::{fold, transpose};
pub(crate) use tuning::Matrices;
pub use tuning::Tuning;

// An architecture's module provides `Vectors`, `check`, `dispatch!`, `prefetch_bytes` and `visit_targets`.
pub use arch::{Vectors, dispatch};
pub(crate) use arch::{prefetch_bytes, visit_targets};
#[cfg(x86_kernels)]
use x86 as arch;

#[cfg(not(x86_kernels))]
mod arch {
    use crate::simd::{Portable, Target, TargetVisitor};

    /// The only vectors of this build.
    pub type Vectors = Portable;

    pub fn check(_: Target) -> Result<(), &'static str> {
        Err("this build has no x86 kernels")
    }

    /// Runs `body` with `s` as the portable vectors.
    #[macro_export]
    macro_rules! dispatch {
        ($isa:expr, |$s:ident| $body:expr) => {{
            let (_, $s) = ($isa, $crate::backend::Vectors {});
            $s.enter(move || $body)
        }};
    }
    pub use dispatch;

    /// The portable primitives do not prefetch.
    pub fn prefetch_bytes() -> usize {
        0
    }

    pub fn visit_targets(visitor: &mut impl TargetVisitor) {
        visitor.visit::<Portable>();
    }
}

/// Something to do for the type of each target, whether or not this CPU has it.
pub(crate) trait TargetVisitor {
    fn visit<S: Simd>(&mut self);
}

/// Repeats a block with the constant `$index` at each of 0 to 7. The compiler unrolls a loop only
/// when it cares to, and decoders are fast only on a column that it knows.
macro_rules! unroll_8 {
    ($index:ident => $body:block) => {
        $crate::simd::unroll_8!($index, $body, 0 1 2 3 4 5 6 7)
    };
    ($index:ident, $body:block, $($value:literal)*) => {$({
        const $index: usize = $value;
        $body
    })*};
}
pub(crate) use unroll_8;

/// Runs a block with `$index` at each of 0 to 7. It is written out for real vectors, as by [`unroll_8`].
/// For the portable ones that would gain little and take long to compile, so there it stays a loop.
macro_rules! each_of_8 {
    ($s:ident, $index:ident => $body:block) => {
        if $crate::simd::is_portable($s) {
            for $index in 0..std::hint::black_box(8usize).min(8) $body
        } else {
            $crate::simd::unroll_8!(EACH_OF_8 => { let $index = EACH_OF_8; $body });
        }
    };
}
pub(crate) use each_of_8;

#[inline(always)]
pub(crate) fn is_portable<S: Simd>(_: S) -> bool {
    const { matches!(S::TARGET, Target::Portable) }
}

/// As [`unroll_8`], from 0 to 1.
macro_rules! unroll_2 {
    ($index:ident => $body:block) => {
        $crate::simd::unroll_8!($index, $body, 0 1)
    };
}
pub(crate) use unroll_2;

/// As [`unroll_8`], from 0 to 3.
macro_rules! unroll_4 {
    ($index:ident => $body:block) => {
        $crate::simd::unroll_8!($index, $body, 0 1 2 3)
    };
}
pub(crate) use unroll_4;

/// As [`unroll_8`], from 0 to 15.
macro_rules! unroll_16 {
    ($index:ident => $body:block) => {
        $crate::simd::unroll_8!($index, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
}
pub(crate) use unroll_16;
