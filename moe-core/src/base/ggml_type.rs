//! The element types of GGUF files.

use super::{Dtype, Error, Result, choose};
use std::{fmt, str::FromStr};

/// Defines the enum, and a row of facts for each variant.
macro_rules! ggml_types {
    ($($name:ident = $id:literal: $weights:literal in $bytes:literal,)*) => {
        /// A type of ggml, as in GGUF files. It parses from, and prints as, its name there.
        ///
        /// A row of weights is a run of *blocks*. Each holds some codes and their scales, or one float.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[allow(missing_docs, non_camel_case_types)]
        pub enum GgmlType {
            $($name,)*
        }

        const ROWS: &[Row] = &[$(Row {
            of: GgmlType::$name,
            name: stringify!($name),
            id: $id,
            block_weights: $weights,
            block_bytes: $bytes,
        },)*];
    };
}

struct Row {
    of: GgmlType,
    name: &'static str,
    id: u32,
    block_weights: usize,
    block_bytes: usize,
}

ggml_types! {
    F32 = 0: 1 in 4,
    F16 = 1: 1 in 2,
    BF16 = 30: 1 in 2,
    Q4_0 = 2: 32 in 18,
    Q4_1 = 3: 32 in 20,
    Q5_0 = 6: 32 in 22,
    Q5_1 = 7: 32 in 24,
    Q8_0 = 8: 32 in 34,
    IQ4_NL = 20: 32 in 18,
    MXFP4 = 39: 32 in 17,
    Q2_K = 10: 256 in 84,
    Q3_K = 11: 256 in 110,
    Q4_K = 12: 256 in 144,
    Q5_K = 13: 256 in 176,
    Q6_K = 14: 256 in 210,
    IQ4_XS = 23: 256 in 136,
    IQ1_S = 19: 256 in 50,
    IQ1_M = 29: 256 in 56,
    IQ2_XXS = 16: 256 in 66,
    IQ2_XS = 17: 256 in 74,
    IQ2_S = 22: 256 in 82,
    IQ3_XXS = 18: 256 in 98,
    IQ3_S = 21: 256 in 110,
}

/// The names of ggml's other types, by their numbers.
const OTHERS: [(u32, &str); 12] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (40, "NVFP4"),
    (41, "Q1_0"),
    (42, "Q2_0"),
];

impl GgmlType {
    /// The type with this number in ggml and in GGUF files.
    pub fn from_id(id: u32) -> Result<Self> {
        if let Some(row) = ROWS.iter().find(|row| row.id == id) {
            return Ok(row.of);
        }
        Err(Error::unsupported(
            match OTHERS.iter().find(|other| other.0 == id) {
                Some((_, name)) => format!("ggml type {name} ({id}) is not supported"),
                None => format!("unknown ggml type {id}"),
            },
        ))
    }

    /// The type's number in ggml and in GGUF files.
    pub const fn id(self) -> u32 {
        ROWS[self as usize].id
    }

    /// Weights in a block.
    pub const fn block_weights(self) -> usize {
        ROWS[self as usize].block_weights
    }

    /// Bytes in a block.
    pub const fn block_bytes(self) -> usize {
        ROWS[self as usize].block_bytes
    }

    /// Every type.
    pub fn all() -> impl Iterator<Item = Self> {
        ROWS.iter().map(|row| row.of)
    }

    /// The element type, if this is one of the plain floats.
    pub(crate) fn float(self) -> Option<Dtype> {
        match self {
            Self::F32 => Some(Dtype::F32),
            Self::F16 => Some(Dtype::F16),
            Self::BF16 => Some(Dtype::BF16),
            _ => None,
        }
    }

    /// The element type of ggml's type with this number, if that is a plain one but no [`GgmlType`].
    pub fn other_element(id: u32) -> Option<Dtype> {
        let (_, name) = OTHERS.iter().find(|other| other.0 == id)?;
        name.parse().ok()
    }
}

impl fmt::Display for GgmlType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(ROWS[*self as usize].name)
    }
}

impl FromStr for GgmlType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let names = Vec::from_iter(ROWS.iter().map(|row| (row.name, row.of)));
        choose("ggml type", name, &names)
    }
}
