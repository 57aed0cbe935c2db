//! ModelOpt's files beside `config.json`. Older releases say nowhere else how they are quantized.

use super::methods::modelopt::MIXED;
use crate::files::{Settings, json};
use moe_core::Result;
use serde_json::Value;
use std::path::Path;

/// The first names the algorithm. The second lists the modules of a mixed one, if the first does
/// not.
pub const NAMES: [&str; 2] = ["hf_quant_config.json", "quant_cfg.json"];

/// What the files of a folder say.
#[derive(Default)]
pub struct SideFiles {
    /// How many of [`NAMES`] are read if they are there.
    pub wanted: usize,
    /// The settings of the last that is there, with its path.
    found: Option<Result<(Value, String)>>,
}

impl SideFiles {
    pub fn read(folder: &Path) -> Self {
        let mut files = Self::default();
        for path in NAMES.map(|name| folder.join(name)) {
            files.wanted += 1;
            if !path.exists() {
                break;
            }
            let found = json::read_config(&path).map(|it| (it, path.display().to_string()));
            files.found = Some(found);
            if !files.is_mixed_without_list() {
                break;
            }
        }
        files
    }

    fn is_mixed_without_list(&self) -> bool {
        let Ok(Some(settings)) = self.settings() else {
            return false;
        };
        let is_mixed = settings
            .lower_case("quant_algo")
            .is_ok_and(|it| it == MIXED);
        is_mixed && settings.members("quantized_layers").next().is_none()
    }

    pub fn settings(&self) -> Result<Option<Settings<'_>>> {
        let Some(found) = &self.found else {
            return Ok(None);
        };
        let (value, name) = found.as_ref().map_err(Clone::clone)?;
        let whole = Settings::new(value, name);
        let inner = whole.get("quantization").map(|it| whole.within(it));
        Ok(Some(inner.unwrap_or(whole)))
    }
}
