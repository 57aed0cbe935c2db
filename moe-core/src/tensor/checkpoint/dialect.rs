//! The table of conventions as it applies to one checkpoint.

use super::conventions::{BUILT_IN, MODELOPT};
use super::side_files::SideFiles;
use super::{Conventions, ModuleRules, Schemes, Settings, methods};
use crate::base::{Error, Result};
use crate::tensor::{QuantConfig, Role};

pub(crate) struct Dialect {
    /// Each suffix once.
    pub(super) suffixes: Vec<(&'static str, Role)>,
    /// An error here is given only for a projection that is quantized.
    stated: Result<Stated>,
    /// Whether the config says that 4-bit codes are E2M1, in a way that its schemes do not show.
    pub(super) says_fp4: bool,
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

    fn read(model: Settings, side_files: &SideFiles, tables: &[&Conventions]) -> Result<Self> {
        let mut stated = Self::default();
        if let Some(config) = quantization_config(model) {
            let name = method_name(config)?;
            let unknown = methods::unsupported(config, format_args!("method `{name}`"));
            stated.refusal = Some(unknown);
            let methods = tables.iter().flat_map(|table| table.methods);
            for method in methods.filter(|method| method.names.contains(&name.as_str())) {
                stated.add((method.read)(config)?);
            }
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

impl Dialect {
    /// `added` come before the built-in rows, and may give a suffix another role.
    pub(super) fn new(
        model: Settings,
        side_files: &SideFiles,
        added: &[&'static Conventions],
    ) -> Self {
        let tables = [added, &[&BUILT_IN]].concat();
        let mut suffixes: Vec<(&str, Role)> = Vec::new();
        for &(suffix, role) in tables.iter().flat_map(|table| table.suffixes) {
            if suffixes.iter().all(|&(known, _)| known != suffix) {
                suffixes.push((suffix, role));
            }
        }
        Self {
            suffixes,
            stated: Stated::read(model, side_files, &tables),
            says_fp4: says_fp4(model),
        }
    }

    pub(super) fn suffixes_of(&self, role: Role) -> Vec<&'static str> {
        let rows = self.suffixes.iter().filter(|row| row.1 == role);
        rows.map(|row| row.0).collect()
    }

    /// The schemes that a quantized module may follow.
    pub(super) fn schemes_of(&self, module: &str) -> Result<Vec<QuantConfig>> {
        let stated = self.stated.as_ref().map_err(Clone::clone)?;
        for rules in &stated.rules {
            if let Some(scheme) = rules.scheme_of(module)? {
                return Ok(vec![scheme]);
            }
        }
        Ok(stated.schemes.clone())
    }
}

pub(super) fn quantization_config(model: Settings) -> Option<Settings> {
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
pub(super) fn may_have_side_files(model: Settings) -> bool {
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
