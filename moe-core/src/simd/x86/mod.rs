//! The x86-64 targets. Each has one feature list, which is both detected and enabled.

pub mod amx;
mod avx2;
mod avx512;

use super::{Isa, Portable, Simd, Target, TargetVisitor};
use std::arch::x86_64::__cpuid;
use std::sync::{LazyLock, OnceLock};

pub type Avx2 = avx2::Ymm<false>;
pub type AvxVnni = avx2::Ymm<true>;
pub type Avx512 = avx512::Zmm<{ Target::Avx512 as u8 }>;
pub type Avx512Vnni = avx512::Zmm<{ Target::Avx512Vnni as u8 }>;
pub type Avx512Vbmi = avx512::Zmm<{ Target::Avx512Vbmi as u8 }>;
pub type Avx512Bf16 = avx512::Zmm<{ Target::Avx512Bf16 as u8 }>;
pub type Amx = avx512::Zmm<{ Target::Amx as u8 }>;

/// For each target, defines the function that turns its features on, and their detection.
macro_rules! targets {
    ($($target:ident $enter:ident: [$($feature:tt)*];)*) => {
        $(
            $(#[target_feature(enable = $feature)])*
            fn $enter<R>(body: impl FnOnce() -> R) -> R {
                $enter::apart(body)
            }

            // With a module of their own, a target's kernels are compiled beside those of the others.
            mod $enter {
                use crate::simd::{Aligned, Target};

                // The compiler ignores `inline(never)` on a function with features. This second one has
                // the same effect.
                #[inline(never)]
                $(#[target_feature(enable = $feature)])*
                pub fn apart<R>(body: impl FnOnce() -> R) -> R {
                    // The compiler aligns spilled vectors only in a frame that has to be aligned anyway.
                    // Those that straddle two lines cost a kernel up to a fifth of its speed. AVX-512's
                    // kernels spill few vectors, and gain nothing.
                    if const { matches!(Target::$target, Target::Avx2 | Target::AvxVnni) } {
                        std::hint::black_box(&mut Aligned(std::mem::MaybeUninit::<u8>::uninit()));
                    }
                    body()
                }
            }
        )*

        /// Shows `visitor` every target of this build.
        pub fn visit_targets(visitor: &mut impl TargetVisitor) {
            visitor.visit::<Portable>();
            $(visitor.visit::<$target>();)*
        }

        fn detect(target: Target) -> Result<(), &'static str> {
            match target {
                Target::Portable => {}
                $(Target::$target => {$(
                    if !is_x86_feature_detected!($feature) {
                        return Err(concat!("this CPU lacks ", $feature));
                    }
                )*})*
            }
            Ok(())
        }
    };
}

targets! {
    Avx2 enter_avx2: ["avx2" "fma" "f16c" "popcnt" "bmi1"];
    AvxVnni enter_avx_vnni: ["avx2" "fma" "f16c" "popcnt" "bmi1" "avxvnni"];
    Avx512 enter_avx512: ["avx512f" "avx512bw" "avx512vl" "popcnt" "bmi1"];
    Avx512Vnni enter_avx512_vnni: ["avx512f" "avx512bw" "avx512vl" "popcnt" "bmi1" "avx512vnni"];
    Avx512Vbmi enter_avx512_vbmi: ["avx512f" "avx512bw" "avx512vl" "popcnt" "bmi1" "avx512vnni" "avx512vbmi"];
    Avx512Bf16 enter_avx512_bf16: ["avx512f" "avx512bw" "avx512vl" "popcnt" "bmi1" "avx512bf16"];
    Amx enter_amx: ["avx512f" "avx512bw" "avx512vl" "popcnt" "bmi1" "avx512vnni" "avx512vbmi" "avx512bf16"];
}

/// Whether this process can run `target`, and if not, why.
pub fn check(target: Target) -> Result<(), &'static str> {
    static TILES: OnceLock<Result<(), &'static str>> = OnceLock::new();
    if target == Target::Amx {
        (*TILES.get_or_init(amx::request))?;
    }
    detect(target)
}

/// How many bytes a streaming kernel prefetches ahead in each panel. It follows from the memory, not
/// from the vectors. The figures were the fastest on a Skylake Xeon, on Zen 5 and on Zen 4. On Zen 3,
/// quantized formats gain a little from twice its figure, but BF16 loses more.
pub fn prefetch_bytes() -> usize {
    const INTEL: u32 = u32::from_le_bytes(*b"Genu");
    const ZEN_5_FAMILY: u32 = 0x1a;
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        let vendor = __cpuid(0).ebx;
        let signature = __cpuid(1).eax;
        // The family is the sum of a base and an extension.
        let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
        match (vendor, family) {
            (INTEL, _) => 2048,
            (_, ZEN_5_FAMILY..) => 4096,
            // Zen 4 has the family of Zen 3.
            _ if is_x86_feature_detected!("avx512f") => 512,
            _ => 1024,
        }
    });
    *BYTES
}

/// Routines can be as short as the detection itself, so that is done once.
static PROOFS: LazyLock<(Option<Avx512>, Option<Avx2>)> =
    LazyLock::new(|| (Avx512::detect(), Avx2::detect()));

/// The widest vectors of an instruction set, for [`dispatch!`](crate::dispatch).
pub enum Vectors {
    /// AVX-512.
    Zmm(Avx512),
    /// AVX2.
    Ymm(Avx2),
    /// Plain Rust.
    Portable(Portable),
}

impl Vectors {
    /// The vectors of a resolved `isa`.
    #[inline]
    pub fn of(isa: Isa) -> Self {
        match (isa, *PROOFS) {
            (Isa::Avx512 | Isa::Amx, (Some(s), _)) => Self::Zmm(s),
            (Isa::Avx2 | Isa::AvxVnni, (_, Some(s))) => Self::Ymm(s),
            _ => Self::Portable(Portable),
        }
    }
}

/// `dispatch!(isa, |s| body)` runs `body` with `s` as the widest [vectors](Simd) of a resolved `isa`.
///
/// The body is compiled once for each width, with its features turned on. It takes its variables by value.
#[macro_export]
macro_rules! dispatch {
    ($isa:expr, |$s:ident| $body:expr) => {
        match $crate::backend::Vectors::of($isa) {
            $crate::backend::Vectors::Zmm($s) => $s.enter(
                #[inline(always)]
                move || $body,
            ),
            $crate::backend::Vectors::Ymm($s) => $s.enter(
                #[inline(always)]
                move || $body,
            ),
            $crate::backend::Vectors::Portable($s) => $s.enter(
                #[inline(always)]
                move || $body,
            ),
        }
    };
}
pub use dispatch;

/// See [`Simd::anchor_address`].
#[inline(always)]
fn anchor_address(mut address: usize) -> usize {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) address, options(pure, nomem, nostack, preserves_flags))
    };
    address
}

/// Defines methods of [`Simd`] whose bodies use intrinsics. Each is a [leaf](Simd::leaf), which takes a fifth off
/// the time that kernels take to compile.
macro_rules! primitives {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the CPU has the features, and memory is reached only
            // through references.
            self.leaf(#[inline(always)] move || unsafe { $body })
        }
    )*};
}
use primitives;

/// Defines multiply-adds as `asm!`. Left to itself the compiler regroups integer sums, which spills
/// registers, and splits VNNI instructions in two.
macro_rules! pinned {
    ($register:ident $type:ty; $($name:ident $features:literal: $($line:literal),+ $(, $temporary:ident)?;)*) => {$(
        #[inline]
        #[target_feature(enable = $features)]
        fn $name(mut sum: $type, a: $type, b: $type) -> $type {
            // A discarded output has no type, and then gets a register of the wrong class.
            $(let $temporary: $type;)?
            // SAFETY: these instructions touch only the named registers.
            unsafe {
                std::arch::asm!($($line),+, sum = inout($register) sum, a = in($register) a, b = in($register) b,
                    $($temporary = lateout($register) $temporary,)? options(pure, nomem, nostack, preserves_flags));
            }
            $(let _ = $temporary;)?
            sum
        }
    )*};
}
use pinned;

/// Defines the three instructions of [`Simd::dot_bytes_widened`] as one `asm!`. Left to itself, the
/// compiler would make all products of a K tile first, and spill them.
macro_rules! dot_bytes_widened {
    ($register:ident $type:ty, $features:literal) => {
        #[inline]
        #[target_feature(enable = $features)]
        fn dot_bytes_widened(mut sum: $type, unsigned: $type, signed: $type, factors: $type) -> $type {
            let products: $type;
            // SAFETY: these instructions touch only the named registers.
            unsafe {
                std::arch::asm!(
                    "vpmaddubsw {products}, {unsigned}, {signed}",
                    "vpmaddwd {products}, {products}, {factors}",
                    "vpaddd {sum}, {sum}, {products}",
                    sum = inout($register) sum,
                    unsigned = in($register) unsigned,
                    signed = in($register) signed,
                    factors = in($register) factors,
                    products = out($register) products,
                    options(nomem, nostack, preserves_flags)
                )
            };
            let _ = products;
            sum
        }
    };
}
use dot_bytes_widened;

/// Defines `transpose_words`, which transposes four by four words within each 128 bits of four vectors.
macro_rules! transpose_words {
    ($type:ty, $features:literal, $low_32:ident $high_32:ident $low_64:ident $high_64:ident) => {
        #[inline]
        #[target_feature(enable = $features)]
        fn transpose_words([a, b, c, d]: [$type; 4]) -> [$type; 4] {
            let [low_ab, high_ab] = [$low_32(a, b), $high_32(a, b)];
            let [low_cd, high_cd] = [$low_32(c, d), $high_32(c, d)];
            [
                $low_64(low_ab, low_cd),
                $high_64(low_ab, low_cd),
                $low_64(high_ab, high_cd),
                $high_64(high_ab, high_cd),
            ]
        }
    };
}
use transpose_words;
