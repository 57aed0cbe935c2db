//! Element types of tensors.

use super::{Error, Result, choose};
use half::{bf16, f16};
use std::{fmt, str::FromStr};

/// The element type of a tensor. It parses from, and prints as, its safetensors name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Dtype {
    F64,
    F32,
    F16,
    BF16,
    /// FP8 e4m3fn.
    F8E4M3,
    /// FP8 e5m2, known only so that it can be refused by name.
    F8E5M2,
    /// A power of two: byte `b` is 2^(b-127).
    F8E8M0,
    I64,
    I32,
    U32,
    I16,
    U16,
    I8,
    U8,
}

const NAMES: [(&str, Dtype); 14] = [
    ("F64", Dtype::F64),
    ("F32", Dtype::F32),
    ("F16", Dtype::F16),
    ("BF16", Dtype::BF16),
    ("F8_E4M3", Dtype::F8E4M3),
    ("F8_E5M2", Dtype::F8E5M2),
    ("F8_E8M0", Dtype::F8E8M0),
    ("I64", Dtype::I64),
    ("I32", Dtype::I32),
    ("U32", Dtype::U32),
    ("I16", Dtype::I16),
    ("U16", Dtype::U16),
    ("I8", Dtype::I8),
    ("U8", Dtype::U8),
];

impl Dtype {
    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 => 8,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::F8E4M3 | Self::F8E5M2 | Self::F8E8M0 | Self::I8 | Self::U8 => 1,
        }
    }

    /// Whether this is a float of 16 bits or more.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::BF16)
    }

    /// Whether this is an integer of any width.
    pub const fn is_integer(self) -> bool {
        matches!(
            self,
            Self::I64 | Self::I32 | Self::U32 | Self::I16 | Self::U16 | Self::I8 | Self::U8
        )
    }

    /// The number that `bits` stands for. FP8 codes are left to their backend and give NaN.
    pub(crate) fn value(self, bits: u64) -> f64 {
        match self {
            Self::F64 => f64::from_bits(bits),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F16 => f16::from_bits(bits as u16).into(),
            Self::BF16 => f32::from_bits((bits as u32) << 16).into(),
            // The byte is an exponent with a bias of 127, and that of an f64 has 1023.
            Self::F8E8M0 if bits < 255 => f64::from_bits((bits + 1023 - 127) << 52),
            Self::F8E8M0 | Self::F8E4M3 | Self::F8E5M2 => f64::NAN,
            Self::I64 => bits as i64 as f64,
            Self::I32 => (bits as i32).into(),
            Self::I16 => (bits as i16).into(),
            Self::I8 => (bits as i8).into(),
            Self::U32 | Self::U16 | Self::U8 => bits as f64,
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAMES[*self as usize].0)
    }
}

impl FromStr for Dtype {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        choose("dtype", name, &NAMES)
    }
}

mod sealed {
    pub trait Sealed: bytemuck::Pod + Send + Sync {}
}

/// A Rust type that a [`Tensor`](crate::Tensor) can borrow.
pub trait Element: sealed::Sealed {
    /// The matching element type.
    const DTYPE: Dtype;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: Dtype = Dtype::$dtype;
        }
    )*};
}
elements!(f32 => F32, f16 => F16, bf16 => BF16, i64 => I64, i32 => I32, u32 => U32, i8 => I8, u8 => U8);
