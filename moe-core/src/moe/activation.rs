//! The functions applied between the first products and the second.

use crate::base::{Error, Result, choose};
use std::str::FromStr;

/// Turns an expert's gate value `a` and up value `u` into the input of its down projection.
///
/// It parses from an exact name in any letter case: `silu`, `clamped_swiglu`, `swigluoai`,
/// `swiglustep`, `gelu`, `gelu_tanh`, `relu2_no_mul`, `relu_no_mul`, `situ`, `relu`, `silu_no_mul` or
/// `gelu_tanh_no_mul`. Parameters then take
/// the values given below.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `a·σ(a)·u`.
    #[default]
    Silu,
    /// [`Self::Silu`] of `min(a, limit)` and `clamp(u, ±limit)`.
    ClampedSwiglu {
        /// The bound of the clamps. A name without a number gives 10.
        limit: f32,
    },
    /// The clamps of the variant above, then `a·σ(alpha·a)·(u + 1)`.
    SwigluOai {
        /// The slope of the sigmoid. A name without numbers gives 1.702.
        alpha: f32,
        /// The bound of the clamps. A name without numbers gives 7.
        limit: f32,
    },
    /// `min(a·σ(a), limit)·clamp(u, ±limit)`.
    SwigluStep {
        /// The bound of the clamps. A name without a number gives 7.
        limit: f32,
    },
    /// `GELU(a)·u`, with the error function.
    Gelu,
    /// `GELU(a)·u`, with the tanh approximation.
    GeluTanh,
    /// `max(u, 0)²`. These experts have no gate projection.
    Relu2NoMul,
    /// `beta·tanh(a/beta)·σ(a) · linear_beta·tanh(u/linear_beta)`.
    Situ {
        /// 4 when parsed.
        beta: f32,
        /// 25 when parsed. If it is infinite, `u` stays as it is.
        linear_beta: f32,
    },
    /// `max(u, 0)`. These experts have no gate projection.
    ReluNoMul,
    /// `max(a, 0)·u`.
    Relu,
    /// `u·σ(u)`. These experts have no gate projection.
    SiluNoMul,
    /// `GELU(u)`, with the tanh approximation. These experts have no gate projection.
    GeluTanhNoMul,
}

impl Activation {
    /// Each activation by the name that it parses from.
    pub const NAMED: [(&str, Self); 12] = [
        ("silu", Self::Silu),
        ("clamped_swiglu", Self::ClampedSwiglu { limit: 10.0 }),
        (
            "swigluoai",
            Self::SwigluOai {
                alpha: 1.702,
                limit: 7.0,
            },
        ),
        ("swiglustep", Self::SwigluStep { limit: 7.0 }),
        ("gelu", Self::Gelu),
        ("gelu_tanh", Self::GeluTanh),
        ("relu2_no_mul", Self::Relu2NoMul),
        ("relu_no_mul", Self::ReluNoMul),
        (
            "situ",
            Self::Situ {
                beta: 4.0,
                linear_beta: 25.0,
            },
        ),
        ("relu", Self::Relu),
        ("silu_no_mul", Self::SiluNoMul),
        ("gelu_tanh_no_mul", Self::GeluTanhNoMul),
    ];

    /// Whether the experts have a gate projection.
    pub fn is_gated(self) -> bool {
        !matches!(
            self,
            Self::Relu2NoMul | Self::ReluNoMul | Self::SiluNoMul | Self::GeluTanhNoMul
        )
    }

    /// An infinite limit or `linear_beta` is no limit; every other parameter must be finite.
    pub(crate) fn check(self) -> Result<()> {
        let usable = |factor: f32| factor > 0.0 && factor.is_normal();
        let valid = match self {
            Self::ClampedSwiglu { limit } | Self::SwigluStep { limit } => limit > 0.0,
            Self::SwigluOai { alpha, limit } => usable(alpha) && limit > 0.0,
            Self::Situ { beta, linear_beta } => {
                usable(beta) && (usable(linear_beta) || linear_beta == f32::INFINITY)
            }
            Self::Silu | Self::Gelu | Self::GeluTanh | Self::Relu => true,
            Self::Relu2NoMul | Self::ReluNoMul | Self::SiluNoMul | Self::GeluTanhNoMul => true,
        };
        valid.then_some(()).ok_or_else(|| {
            Error::mismatch(
                "activation",
                "positive parameters",
                format_args!("{self:?}"),
            )
        })
    }
}

impl FromStr for Activation {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        choose("activation", name, &Self::NAMED)
    }
}
