//! What a checkpoint's configs and the suffixes of its tensors say about quantization.

pub mod arithmetic;
mod methods;
mod rules;
pub mod side_files;
pub mod suffixes;

use crate::files::Settings;
use methods::MODELOPT;
use moe_core::backend::{QuantConfig, Role};
use moe_core::{Error, Result};
use rules::ModuleRules;
use side_files::SideFiles;
use suffixes::SUFFIXES;

/// How one checkpoint is quantized.
pub struct Quantization {
    pub suffixes: Vec<(&'static str, Role)>,
    /// An error here is given only for a projection that is quantized.
    stated: Result<Stated>,
    /// Whether the config says that 4-bit codes are E2M1, in a way that its schemes do not show.
    pub says_fp4: bool,
}

/// What a reader in [`methods`] makes of a config.
pub enum Schemes {
    /// The schemes that quantized tensors may follow. The first that a projection fits applies.
    Known(Vec<QuantConfig>),
    /// The usual scheme, and rules that give some modules another.
    ByModule(QuantConfig, ModuleRules),
    /// A variant that we cannot read. The error is given unless a side file has the schemes.
    Unknown(Error),
}

/// All that a checkpoint's configs say of quantization.
#[derive(Default)]
struct Stated {
    schemes: Vec<QuantConfig>,
    rules: Vec<ModuleRules>,
    /// Why there are no schemes, if there are none.
    refusal: Option<Error>,
}

impl Stated {
    fn add(&mut self, schemes: Schemes) {
        match schemes {
            Schemes::Known(known) => self.schemes.extend(known),
            Schemes::ByModule(usual, rules) => {
                self.schemes.push(usual);
                self.rules
                    .extend(rules.differ_from(&usual).then_some(rules));
            }
            Schemes::Unknown(error) => self.refusal = Some(error),
        }
    }

    fn read(model: Settings, side_files: &SideFiles) -> Result<Self> {
        let mut stated = Self::default();
        if let Some(config) = quantization_config(model) {
            let name = method_name(config)?;
            stated.refusal = Some(methods::unsupported(
                config,
                format_args!("method `{name}`"),
            ));
            stated.add(methods::read(&name, config)?);
        }
        if let Some(config) = side_files.settings()? {
            stated.add(methods::modelopt::read(config)?);
        }
        if stated.schemes.is_empty() {
            match stated.refusal {
                Some(refusal) => return Err(refusal),
                None => stated.schemes.push(QuantConfig::default()),
            }
        }
        Ok(stated)
    }
}

impl Quantization {
    pub fn of_config(model: Settings, side_files: &SideFiles) -> Self {
        Self {
            suffixes: SUFFIXES.to_vec(),
            stated: Stated::read(model, side_files),
            says_fp4: says_fp4(model),
        }
    }

    /// GGUF states a tensor's format in the tensor's own type, and gives `.scale` a role of its own.
    pub fn of_gguf(role_of_scale: Role) -> Self {
        let in_gguf = |&(suffix, role)| match suffix {
            ".scale" => (suffix, role_of_scale),
            _ => (suffix, role),
        };
        let scheme = QuantConfig {
            format: Some("gguf"),
            ..QuantConfig::default()
        };
        Self {
            suffixes: SUFFIXES.iter().map(in_gguf).collect(),
            stated: Ok(Stated {
                schemes: vec![scheme],
                ..Stated::default()
            }),
            says_fp4: false,
        }
    }

    pub fn suffixes_of(&self, role: Role) -> Vec<&'static str> {
        let rows = self.suffixes.iter().filter(|row| row.1 == role);
        rows.map(|row| row.0).collect()
    }

    /// The schemes that a quantized module may follow.
    pub fn schemes_of(&self, module: &str) -> Result<Vec<QuantConfig>> {
        let stated = self.stated.as_ref().map_err(Clone::clone)?;
        for rules in &stated.rules {
            if let Some(scheme) = rules.scheme_of(module)? {
                return Ok(vec![scheme]);
            }
        }
        Ok(stated.schemes.clone())
    }
}

pub fn quantization_config(model: Settings) -> Option<Settings> {
    let config = model.get("quantization_config");
    let config = config.or(model.get("compression_config"));
    config.map(|config| model.within(config))
}

fn method_name(config: Settings) -> Result<String> {
    let name = config.lower_case("quant_method")?;
    // ModelOpt has not always named itself.
    let is_modelopt = name.is_empty() && config.get("quant_algo").is_some();
    Ok(if is_modelopt {
        MODELOPT[0].into()
    } else {
        name
    })
}

/// Whether a config leaves anything for ModelOpt's side files to say.
pub fn may_have_side_files(model: Settings) -> bool {
    let is_modelopt = |config| method_name(config).is_ok_and(|it| MODELOPT.contains(&it.as_str()));
    quantization_config(model).is_none_or(is_modelopt)
}

/// DeepSeek-V4 calls its method `fp8`, and says in another key that its routed experts are not.
fn says_fp4(model: Settings) -> bool {
    let is = |settings: Settings, key, value| settings.lower_case(key).is_ok_and(|it| it == value);
    let config = model.object("quantization_config");
    is(model, "expert_dtype", "fp4")
        || is(config, "expert_dtype", "fp4")
        || is(config, "quant_method", "mxfp4")
}
