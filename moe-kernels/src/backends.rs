//! The registry of backends, and the choice among them.

use moe_core::backend::{Conventions, QuantizeInto, Role, Source, View};
use moe_core::internal::choose;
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
        pub fn subjects() -> Vec<crate::selftest::sample::Subject> {
            vec![$(#[cfg(feature = $feature)] $backend::samples::subject(),)*]
        }
    };
}

// Reports list backends in this order, so a new one goes last.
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
pub fn ggml_subjects() -> Vec<crate::selftest::sample::Subject> {
    #[cfg(feature = "gguf")]
    return moe_gguf::samples::subjects().into();
    #[cfg(not(feature = "gguf"))]
    Vec::new()
}

/// The backend that a projection's tensors call for, where its config names no format. The
/// backend's own checks then decide whether they are valid.
fn feature_for(view: &View) -> Result<&'static str> {
    match view.weight.dtype() {
        dtype if dtype.is_float() => Ok("bf16"),
        Dtype::F8E4M3 | Dtype::F8E5M2 => Ok("fp8"),
        _ if is_nvfp4(view) => Ok("nvfp4"),
        _ => feature_for_integers(view),
    }
}

/// Either of its two levels of scales gives it away, whatever the config says.
fn is_nvfp4(view: &View) -> bool {
    let globals = [Role::GLOBAL_SCALE, Role::GLOBAL_DIVISOR];
    let has_global = globals.into_iter().any(|role| view.extra(role).is_some());
    has_global || view.scales.is_some_and(|it| it.dtype() == Dtype::F8E4M3)
}

fn feature_for_integers(view: &View) -> Result<&'static str> {
    let stated = view.stated;
    match (stated.bits, view.has_plain_order()) {
        (None | Some(8), false) if view.is_gptq() => {}
        (None | Some(4), false) => return Ok("awq"),
        (None | Some(4 | 8), true) => {}
        (Some(bits), _) => {
            let name = view.weight.name();
            let message = format!(
                "{name}: {bits}-bit {:?} weights are not supported",
                stated.packing
            );
            return Err(Error::unsupported(message));
        }
    }
    let dtype = view.weight.dtype();
    let [rows, columns] = view.shape;
    let row_bytes = view.weight.byte_count() / rows;
    // A row of one element can be as long in 4 bits as in 8.
    let fits_both = stated.bits.is_none() && (columns..=dtype.size()).contains(&row_bytes);
    let has_8_bits = stated
        .bits
        .map_or(row_bytes >= columns && !fits_both, |bits| bits == 8);
    let has_float_codes = stated.float == Some(true);
    let has_power_scales = view
        .scales
        .is_some_and(|scales| matches!(scales.dtype(), Dtype::U8 | Dtype::F8E8M0));
    if has_8_bits {
        Ok(if dtype == Dtype::U8 && has_float_codes {
            "fp8"
        } else {
            "int8"
        })
    } else if view.is_gptq() {
        Ok("awq")
    } else if has_power_scales || has_float_codes {
        Ok("mxfp4")
    } else if !view.is_symmetric()? {
        Ok("awq")
    } else if fits_both {
        Err(view.refuse("bits", "a stated number", "a row that fits both 4 and 8"))
    } else {
        Ok("k2")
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

    fn conventions(&self) -> Vec<&'static Conventions> {
        let backends = REGISTRY.iter().filter_map(|row| row.backend);
        backends.flat_map(|backend| backend.conventions()).collect()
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
