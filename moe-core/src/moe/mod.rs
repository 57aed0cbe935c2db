//! Layers: their config, the stages of loading, the cache, and the schedule of a call.
//!
//! `config`, `check` and `load` are the three stages. `forward` runs a call: `schedule` cuts it
//! into tasks, `scratch` sizes their memory, and `phases` has what they do.

mod activate;
mod activation;
mod assembly;
mod cache;
mod check;
mod config;
mod expert;
mod experts;
mod export;
mod forward;
mod layout;
mod linear;
mod load;
mod options;
mod phases;
mod schedule;
mod scratch;
mod vector;
mod weights;

pub use activation::Activation;
pub use assembly::{Assembly, Place};
pub use config::{Config, Plan};
pub use experts::{Batch, Experts};
pub use export::{Export, ExportForm};
pub use forward::{ExpertSet, require_count, require_ids, tokens_in};
pub use linear::{CheckedLinear, Linear, LinearConfig};
pub use load::Checked;
pub use options::Options;
pub use weights::{Mlp, Weights};
