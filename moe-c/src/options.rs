//! The options that every kind of layer takes.

use crate::arguments::{create, optional_path, optional_text, required};
use crate::status::{MoeStatus, status_of};
use crate::threads::MoeThreads;
use moe_kernels::host::choose;
use moe_kernels::{AnyFormat, Options, Quantize, Result};
use std::ffi::c_char;
use std::mem::MaybeUninit;

/// How a layer is loaded and run. Each pointer may be NULL. This struct never changes, so all further options
/// are set on a `MoeSettings`.
#[repr(C)]
pub struct MoeOptions {
    /// "accurate", which is the default, or "fast".
    pub precision: *const c_char,
    /// "amx", "avx512", "avx-vnni", "avx2" or "portable". The default is the best that the CPU has.
    pub isa: *const c_char,
    /// The default is one pool for the process, with a thread for each core.
    pub threads: *const MoeThreads,
    /// Parts that each expert is cut into. The default is one for each NUMA node.
    pub parts: usize,
    /// A folder that keeps packed weights from one run to the next.
    pub cache: *const c_char,
    /// Bytes that a call's buffers may take. The default is 240 MiB.
    pub scratch_budget: usize,
}

/// # Safety
/// Each pointer must be null or what its field says.
unsafe fn options_from(given: Option<&MoeOptions>) -> Result<Options> {
    let mut options = Options::new();
    let Some(given) = given else {
        return Ok(options);
    };
    // SAFETY: each pointer is null or what its field says.
    unsafe {
        if let Some(name) = optional_text("precision", given.precision)? {
            options = options.precision(name.parse()?);
        }
        if let Some(name) = optional_text("isa", given.isa)? {
            options = options.isa(name.parse()?);
        }
        if let Some(MoeThreads(threads)) = given.threads.as_ref() {
            options = options.threads(threads.clone());
        }
        if let Some(folder) = optional_path(given.cache) {
            options = options.cache(folder);
        }
    }
    if given.parts != 0 {
        options = options.parts(given.parts);
    }
    if given.scratch_budget != 0 {
        options = options.scratch_budget(given.scratch_budget);
    }
    Ok(options)
}

/// All options of a layer: those of `MoeOptions`, and those that are set by name.
#[derive(Default)]
pub struct MoeSettings {
    pub(crate) options: Options,
    pub(crate) backend: AnyFormat,
}

impl MoeSettings {
    /// # Safety
    /// Each pointer in `options` must be null or what its field says.
    pub unsafe fn new(options: Option<&MoeOptions>) -> Result<Self> {
        // SAFETY: each pointer is null or what its field says.
        let options = unsafe { options_from(options) }?;
        Ok(Self {
            options,
            ..Self::default()
        })
    }
}

/// Makes settings that start as `options`, which may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moe_settings_new(
    options: Option<&MoeOptions>,
    settings: Option<&mut MaybeUninit<*mut MoeSettings>>,
) -> MoeStatus {
    // SAFETY: the pointers in `options` are as the header says.
    create(settings, || unsafe { MoeSettings::new(options) })
}

/// Sets an option by name. Later releases may add names, and a name that this one lacks is an error.
///
/// - "quantize": "int8" or "int4", to shrink float, FP8 or FP4 experts as they load; or "none".
/// - "widen_codebooks": "true" or "false". It holds GGUF's IQ1, IQ2 and IQ3 types in 4.3 or 4.6 bits, which is
///   faster.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moe_settings_set(
    settings: Option<&mut MoeSettings>,
    name: *const c_char,
    value: *const c_char,
) -> MoeStatus {
    type Setter = fn(&mut MoeSettings, &str) -> Result<()>;
    const SETTERS: [(&str, Setter); 2] = [
        ("quantize", |settings, value| {
            let formats = [
                ("none", None),
                ("int8", Some(Quantize::Int8)),
                ("int4", Some(Quantize::Int4)),
            ];
            settings.backend = settings
                .backend
                .quantize(choose("quantization", value, &formats)?);
            Ok(())
        }),
        ("widen_codebooks", |settings, value| {
            let widen = choose("flag", value, &[("true", true), ("false", false)])?;
            settings.backend = settings.backend.widen_codebooks(widen);
            Ok(())
        }),
    ];
    status_of(|| {
        // SAFETY: each of the two is null or a string.
        let (name, value) =
            unsafe { (optional_text("name", name)?, optional_text("value", value)?) };
        let set = choose("option", required("name", name)?, &SETTERS)?;
        set(required("settings", settings)?, required("value", value)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn moe_settings_free(settings: Option<Box<MoeSettings>>) {
    drop(settings)
}
