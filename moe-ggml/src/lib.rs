//! A ggml backend that an unmodified llama.cpp can load. `docs/llama-cpp.md` is its manual.
//!
//! | Folder | Job |
//! |---|---|
//! | `host` | The ggml that is loaded: its functions, structs, tensors and threads |
//! | `weights` | The contents of our buffers, packed or plain |
//! | `compute` | Running a graph: whole blocks of experts, lone products, and the rest |
//! | `interface` | The functions that ggml calls |
//!
//! `accept` decides which weights and nodes we take.
#![cfg(target_os = "linux")]

mod accept;
mod compute;
mod host;
mod interface;
mod plugin;
mod report;
mod settings;
mod weights;
