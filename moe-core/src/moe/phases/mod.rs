//! What the tasks of a pass do.
//!
//! Every layer encodes its [`inputs`], and runs the one loop of [`gemm`] with an epilogue of its own:
//!
//! | Layer | GEMM | Epilogue | Then |
//! |---|---|---|---|
//! | [`dense`] | The matrices | Add the bias, and write the output | |
//! | [`experts`] | Gate and [`up`] | Apply the activation, and encode the result | |
//! | | [`down`], an output chunk at a time | Multiply by the routing weight | [`sum`] each token's experts |
//!
//! A barrier separates the phases. Within one, tasks write the disjoint bytes that the schedule
//! gives them.
#![allow(unsafe_code)]

mod dense;
mod down;
mod experts;
mod gemm;
mod inputs;
mod sum;
mod up;

pub(super) use dense::{DenseCall, Output};
pub(super) use experts::{Buffers, Phases};
