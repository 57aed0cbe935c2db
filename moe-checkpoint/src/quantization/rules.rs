//! A config's rules that give some modules a scheme of their own.

use crate::files::{Settings, limits};
use fancy_regex::{Regex, RegexBuilder};
use moe_core::backend::QuantConfig;
use moe_core::{Error, Result};
use std::collections::BTreeMap;
use std::sync::OnceLock;

/// Bounds on the memory of one compiled pattern, and on the steps of one match.
const COMPILED_BYTES: usize = 64 << 10;
const BACKTRACKS: usize = 100_000;

/// Rules by name or by pattern. One that cannot be read is an error only for the modules that it
/// covers.
#[derive(Debug)]
pub struct ModuleRules {
    /// The file and key, for errors.
    origin: String,
    names: BTreeMap<String, Result<QuantConfig>>,
    patterns: Vec<Pattern>,
}

#[derive(Debug)]
struct Pattern {
    text: String,
    compiled: OnceLock<Result<Regex, String>>,
    scheme: Result<QuantConfig>,
}

impl ModuleRules {
    /// No rules yet, for those under `key`.
    pub fn new(config: Settings, key: &str) -> Self {
        Self {
            origin: format!("{}: {key}", config.file()),
            names: BTreeMap::new(),
            patterns: Vec::new(),
        }
    }

    /// Covers the modules that have these dotted words in their name. The longest such name wins,
    /// and comes before any pattern.
    pub fn add_name(&mut self, name: &str, scheme: Result<QuantConfig>) {
        self.names.insert(name.into(), scheme);
    }

    /// Covers the modules in whose name a regular expression matches. The first that does wins.
    pub fn add_pattern(&mut self, text: String, scheme: Result<QuantConfig>) -> Result<()> {
        if self.patterns.len() == limits::PATTERNS {
            let expected = format!("at most {} patterns", limits::PATTERNS);
            return Err(Error::mismatch(&self.origin, expected, "more"));
        } else if text.len() > limits::PATTERN_BYTES {
            let expected = format!("patterns of at most {} bytes", limits::PATTERN_BYTES);
            return Err(Error::mismatch(&self.origin, expected, text.len()));
        }
        self.patterns.push(Pattern {
            text,
            compiled: OnceLock::new(),
            scheme,
        });
        Ok(())
    }

    /// Whether any rule says something other than `usual`.
    pub(super) fn differ_from(&self, usual: &QuantConfig) -> bool {
        let of_patterns = self.patterns.iter().map(|pattern| &pattern.scheme);
        let mut schemes = self.names.values().chain(of_patterns);
        schemes.any(|scheme| scheme.as_ref().ok() != Some(usual))
    }

    /// The scheme of the rule that covers `module`, if one does.
    pub(super) fn scheme_of(&self, module: &str) -> Result<Option<QuantConfig>> {
        let words: Vec<_> = module.split('.').collect();
        let mut runs = (1..=words.len()).rev().flat_map(|len| words.windows(len));
        if let Some(scheme) = runs.find_map(|run| self.names.get(&run.join("."))) {
            return scheme.clone().map(Some);
        }
        for pattern in &self.patterns {
            let blame = |why| Error::invalid(format!("`{}`: {why}", pattern.text));
            let is_match = pattern.is_match(module).map_err(blame);
            if is_match.map_err(|error| error.about(&self.origin))? {
                return pattern.scheme.clone().map(Some);
            }
        }
        Ok(None)
    }
}

impl Pattern {
    fn is_match(&self, module: &str) -> Result<bool, String> {
        let compile = || {
            // Names are ASCII, and Unicode's classes would compile to far more.
            let ascii = self
                .text
                .replace(r"\d", "[0-9]")
                .replace(r"\w", "[0-9A-Za-z_]");
            let mut builder = RegexBuilder::new(&ascii);
            builder.delegate_size_limit(COMPILED_BYTES);
            builder.backtrack_limit(BACKTRACKS);
            builder.build().map_err(|error| error.to_string())
        };
        let regex = self.compiled.get_or_init(compile).as_ref()?;
        regex.is_match(module).map_err(|error| error.to_string())
    }
}
