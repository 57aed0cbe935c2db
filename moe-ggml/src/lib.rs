//! A plug-in that an unmodified llama.cpp can load. `docs/llama-cpp.md` is its manual.
//!
//! It is no device of ggml's. It stands in front of the CPU backend, sees each graph that is meant for that,
//! and has ggml's own threads run our kernels in the place of some nodes. The weights stay where llama.cpp
//! put them. It stands in front of each GPU's backend too, to take over the experts that are uploaded there.
//!
//! | Folder | Job |
//! |---|---|
//! | `host` | The ggml that is loaded: its functions, structs, tensors and graphs |
//! | `matching` | Which nodes we take: blocks of experts, and products |
//! | `compute` | Running those, on the host's threads |
//! | `divide` | Dividing a long batch's experts with a GPU |
//! | `hooks` | The functions that ggml calls |
#![cfg(target_os = "linux")]

// Each module imports only from the groups above it, which `cargo xtask lint` checks.
mod host;
mod report;
mod settings;

mod plugin;

mod matching;

mod compute;
mod tally;

mod divide;

mod hooks;
