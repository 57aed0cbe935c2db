//! Layers: their config, the steps of loading, the cache, and the schedule of a call.
//!
//! `config`, `check` and `load` are the three steps, and `in_place` stands in for the last.
//! `forward` checks a call on experts, and `dense` one on dense layers. Both hand it to `driver`. `schedule`
//! cuts it into tasks, `scratch` sizes their memory, and `phases` has what they do. `division` shares a call
//! with a GPU.

mod activate;
mod activation;
mod arguments;
mod cache;
mod check;
mod config;
mod dense;
mod division;
mod driver;
mod expert;
mod experts;
mod export;
mod forward;
mod in_place;
mod layout;
mod linear;
mod load;
mod options;
mod phases;
mod projections;
mod rotation;
mod schedule;
mod scratch;
mod vector;
mod weights;

pub use activation::Activation;
pub use arguments::{require_count, require_ids, tokens_in};
pub use config::{Config, Plan};
pub use dense::{AnyLinear, Routed};
pub use division::{Demand, Divider, Division, HostsWay, Times, Way};
pub use experts::{Batch, Experts};
pub use export::{Export, ExportForm, Share};
pub use forward::ExpertSet;
pub use in_place::{InPlaceExperts, InPlaceLinear};
pub use linear::{CheckedLinear, Linear, LinearConfig};
pub use load::Checked;
pub use options::Options;
pub use rotation::Rotation;
pub use weights::{Mlp, Weights};
