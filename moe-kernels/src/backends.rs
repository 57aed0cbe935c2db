//! The registry of backends, and the choice among them.

use moe_core::internal::{Quantizer, Source, View, choose};
use moe_core::{Backend, Dtype, Error, Packing, Result};

/// Registers each backend by the name of its feature.
macro_rules! register {
    ($($feature:literal $backend:ident::$name:ident,)*) => {
        fn named(feature: &str) -> Option<&'static dyn Backend> {
            match feature {
                $(#[cfg(feature = $feature)] $feature => Some(&$backend::$name),)*
                _ => None,
            }
        }

        /// The backends of this build.
        #[cfg(feature = "testing")]
        pub fn subjects() -> Vec<moe_core::testing::sample::Subject> {
            vec![$(#[cfg(feature = $feature)] $backend::samples::subject(),)*]
        }
    };
}

register! {
    "bf16" moe_bf16::Bf16,
    "fp8" moe_fp8::Fp8,
    "awq" moe_awq::Awq,
    "k2" moe_k2::K2,
    "mxfp4" moe_mxfp4::Mxfp4,
    "int8" moe_int8::Int8,
}

/// The backend that a projection's tensors call for. Its own checks then decide whether they are valid.
fn feature_for(view: &View) -> Result<&'static str> {
    let dtype = view.weight.dtype();
    let stated = view.stated;
    let [rows, columns] = view.shape;
    let bytes = view.weight.byte_count() / rows;
    let power_scales = view
        .scales
        .is_some_and(|scales| matches!(scales.dtype(), Dtype::U8 | Dtype::F8E8M0));
    // A row of one element can be as long in 4 bits as in 8.
    let either = stated.bits.is_none() && (columns..=dtype.size()).contains(&bytes);
    let eight_bits = stated
        .bits
        .map_or(bytes >= columns && !either, |bits| bits == 8);
    let own_layout = !matches!(stated.packing, Packing::Plain | Packing::CompressedTensors);
    Ok(match dtype {
        _ if dtype.is_float() => "bf16",
        Dtype::F8E4M3 | Dtype::F8E5M2 => "fp8",
        _ if stated
            .bits
            .is_some_and(|bits| bits != 4 && (bits != 8 || own_layout)) =>
        {
            let (name, bits) = (view.weight.name(), stated.bits.unwrap_or(0));
            return Err(Error::unsupported(format_args!(
                "{name}: {bits}-bit {:?} weights are not supported",
                stated.packing
            )));
        }
        _ if own_layout => "awq",
        Dtype::U8 if eight_bits && stated.float == Some(true) => "fp8",
        _ if eight_bits => "int8",
        _ if power_scales || stated.float == Some(true) => "mxfp4",
        _ if view.require_symmetric().is_err() => "awq",
        _ if either => {
            return Err(view.refuse("bits", "a stated number", "a row that fits both 4 and 8"));
        }
        _ => "k2",
    })
}

/// A format that float or FP8 experts can be turned into as they load. It parses from `int8` or `int4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantize {
    /// Symmetric int8, with a BF16 scale for each 128 weights.
    Int8,
    /// Symmetric int4, with a BF16 scale for each 32.
    Int4,
}

impl std::str::FromStr for Quantize {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        choose(
            "quantization",
            name,
            &[("int8", Self::Int8), ("int4", Self::Int4)],
        )
    }
}

/// The backend that hands each projection to the one for its format, so a layer may mix formats.
#[derive(Clone, Copy, Debug, Default)]
pub struct AnyFormat {
    quantize: Option<Quantize>,
}

impl AnyFormat {
    /// Keeps weights as they are.
    pub fn new() -> Self {
        Self::default()
    }

    /// Quantizes the routed experts as they load, which loses accuracy. A shared expert is kept as it is.
    pub fn quantize(self, quantize: impl Into<Option<Quantize>>) -> Self {
        Self {
            quantize: quantize.into(),
        }
    }
}

fn compiled_out(what: impl std::fmt::Display, feature: &str) -> Error {
    Error::unsupported(format_args!(
        "{what} needs the `{feature}` feature of moe-kernels, which this build lacks"
    ))
}

impl Backend for AnyFormat {
    fn read<'a>(&self, view: &View<'_, 'a>) -> Result<Source<'a>> {
        if let (Some(quantize), None) = (self.quantize, self.quantizer()) {
            return Err(compiled_out(
                "quantizing",
                if quantize == Quantize::Int8 {
                    "int8"
                } else {
                    "k2"
                },
            ));
        }
        let feature = feature_for(view)?;
        named(feature)
            .ok_or_else(|| compiled_out(view.weight.name(), feature))?
            .read(view)
    }

    fn quantizer(&self) -> Option<Quantizer> {
        match self.quantize {
            #[cfg(feature = "int8")]
            Some(Quantize::Int8) => Some(moe_int8::quantizer()),
            #[cfg(feature = "k2")]
            Some(Quantize::Int4) => Some(moe_k2::quantizer()),
            _ => None,
        }
    }
}
