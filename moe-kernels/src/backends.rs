//! The registry of backends, and the choice among them.

use moe_core::backend::{QuantizeInto, Role, Source, View};
use moe_core::host::choose;
use moe_core::{Backend, Dtype, Error, Result};

/// One row of the registry.
struct Registration {
    /// The backend's feature. A scheme whose `format` is this name goes to the backend.
    feature: &'static str,
    /// `None` if this build lacks it.
    backend: Option<&'static dyn Backend>,
}

/// Registers each backend by the name of its feature.
macro_rules! register {
    ($($feature:literal $backend:ident::$name:ident,)*) => {
        const REGISTRY: &[Registration] = &[$(
            #[cfg(feature = $feature)]
            Registration { feature: $feature, backend: Some(&$backend::$name) },
            #[cfg(not(feature = $feature))]
            Registration { feature: $feature, backend: None },
        )*];

        /// The backends of this build that read safetensors.
        #[cfg(feature = "selftest")]
        pub fn subjects() -> Vec<moe_core::selftest::sample::Subject> {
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
    "nvfp4" moe_nvfp4::Nvfp4,
}

/// The backends of this build that read ggml's blocks.
#[cfg(feature = "selftest")]
pub fn ggml_subjects() -> Vec<moe_core::selftest::sample::Subject> {
    #[cfg(feature = "gguf")]
    return moe_gguf::samples::subjects().into();
    #[cfg(not(feature = "gguf"))]
    Vec::new()
}

/// What a projection's tensors and config show of its format.
struct Signs {
    dtype: Dtype,
    /// Bits in a code: 4 or 8.
    bits: usize,
    /// Whether the codes are in a layout of AutoAWQ's or GPTQ's.
    is_awq_or_gptq: bool,
    /// Whether the config says that the codes are floats.
    has_float_codes: bool,
    scales: Option<Dtype>,
    has_global_scale: bool,
}

/// A backend's feature, and whether a projection is in that backend's format.
type Format = (&'static str, fn(&Signs) -> bool);

/// The first row that fits applies. Each comment names the tools that write such tensors.
const FORMATS: [Format; 7] = [
    // PyTorch.
    ("bf16", |it| it.dtype.is_float()),
    // DeepSeek, compressed-tensors, ModelOpt and Quark.
    ("fp8", |it| {
        matches!(it.dtype, Dtype::F8E4M3 | Dtype::F8E5M2)
    }),
    // ModelOpt and compressed-tensors. Either of the two levels of scales gives NVFP4 away.
    ("nvfp4", |it| {
        it.has_global_scale || it.scales == Some(Dtype::F8E4M3)
    }),
    // Writers that have no type for FP8, and store its bytes.
    ("fp8", |it| {
        it.bits == 8 && it.dtype == Dtype::U8 && it.has_float_codes
    }),
    // compressed-tensors and GPTQ.
    ("int8", |it| it.bits == 8),
    // AutoAWQ, GPTQ and auto-round.
    ("awq", |it| it.is_awq_or_gptq),
    // gpt-oss, DeepSeek-V4, compressed-tensors and Quark.
    ("mxfp4", |it| {
        it.has_float_codes || matches!(it.scales, Some(Dtype::U8 | Dtype::F8E8M0))
    }),
];

/// The backend that a projection's tensors call for, where its config names no format. The
/// backend's own checks then decide whether they are valid.
fn feature_for(view: &View) -> Result<&'static str> {
    let (stated, dtype) = (view.stated, view.weight.dtype());
    let is_awq = !view.has_plain_order() && !view.is_gptq();
    // Unless the config states the bits, the length of a row tells. A row of one element can be as long in 4
    // bits as in 8.
    let (row_bytes, columns) = (view.weight.byte_count() / view.shape[0], view.shape[1]);
    let fits_both = stated.bits.is_none() && (columns..=dtype.size()).contains(&row_bytes);
    let by_length = if row_bytes >= columns && !fits_both && !is_awq {
        8
    } else {
        4
    };
    let globals = [Role::GLOBAL_SCALE, Role::GLOBAL_DIVISOR];
    let signs = Signs {
        dtype,
        bits: stated.bits.unwrap_or(by_length),
        is_awq_or_gptq: !view.has_plain_order(),
        has_float_codes: stated.float == Some(true),
        scales: view.scales.map(|scales| scales.dtype()),
        has_global_scale: globals.into_iter().any(|role| view.extra(role).is_some()),
    };
    if dtype.is_integer() && !(signs.bits == 4 || signs.bits == 8 && !is_awq) {
        let (name, bits, packing) = (view.weight.name(), signs.bits, stated.packing);
        return Err(Error::unsupported(format_args!(
            "{name}: {bits}-bit {packing:?} weights are not supported"
        )));
    }
    match FORMATS.iter().find(|(_, fits)| fits(&signs)) {
        Some(&(feature, _)) => Ok(feature),
        // What is left is int4 in plain order, as compressed-tensors writes it, with or without zero points.
        None if !view.is_symmetric()? => Ok("awq"),
        None if fits_both => {
            Err(view.refuse("bits", "a stated number", "a row that fits both 4 and 8"))
        }
        None => Ok("k2"),
    }
}

/// A format that float, FP8 or FP4 experts can be turned into as they load. It parses from `int8` or
/// `int4`.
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
    #[cfg_attr(not(feature = "gguf"), allow(dead_code))]
    widens_codebooks: bool,
}

impl AnyFormat {
    /// Keeps weights as they are.
    pub fn new() -> Self {
        Self::default()
    }

    /// Quantizes routed experts and dense layers as they load, which loses accuracy. A shared
    /// expert is kept as it is.
    pub fn quantize(self, quantize: impl Into<Option<Quantize>>) -> Self {
        Self {
            quantize: quantize.into(),
            ..self
        }
    }

    /// Looks the weights of GGUF's IQ1, IQ2 and IQ3 types up as they load, rather than in every call.
    /// They keep their values and run faster, but take 4.3 or 4.6 bits each.
    pub fn widen_codebooks(self, widen: bool) -> Self {
        Self {
            widens_codebooks: widen,
            ..self
        }
    }

    fn read_ggml<'a>(&self, view: &View<'_, 'a>) -> Result<Source<'a>> {
        #[cfg(feature = "gguf")]
        return moe_gguf::Gguf::new()
            .widen_codebooks(self.widens_codebooks)
            .read(view);
        #[cfg(not(feature = "gguf"))]
        Err(compiled_out(view.weight.name(), "gguf"))
    }
}

fn compiled_out(what: impl std::fmt::Display, feature: &str) -> Error {
    Error::unsupported(format_args!(
        "{what} needs the `{feature}` feature of moe-kernels, which this build lacks"
    ))
}

impl Backend for AnyFormat {
    fn read<'a>(&self, view: &View<'_, 'a>) -> Result<Source<'a>> {
        if let (Some(quantize), None) = (self.quantize, self.quantize_into()) {
            let feature = if quantize == Quantize::Int8 {
                "int8"
            } else {
                "k2"
            };
            return Err(compiled_out("quantizing", feature));
        }
        if view.weight.ggml_type().is_some() || view.stated.format == Some("gguf") {
            return self.read_ggml(view);
        }
        let feature = view.stated.format.map_or_else(|| feature_for(view), Ok)?;
        let row = REGISTRY.iter().find(|row| row.feature == feature);
        match row.and_then(|row| row.backend) {
            Some(backend) => backend.read(view),
            None => Err(compiled_out(view.weight.name(), feature)),
        }
    }

    fn quantize_into(&self) -> Option<QuantizeInto> {
        match self.quantize {
            #[cfg(feature = "int8")]
            Some(Quantize::Int8) => Some(moe_int8::quantize_into()),
            #[cfg(feature = "k2")]
            Some(Quantize::Int4) => Some(moe_k2::quantize_into()),
            _ => None,
        }
    }
}
