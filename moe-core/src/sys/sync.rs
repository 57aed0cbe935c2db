//! What the pool's protocol is made of. `tests/pool_model.rs` puts loom's versions in their place.

pub use std::sync::atomic::{AtomicPtr, AtomicU64};
pub use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

/// Workers that share one word of state. The caller of 128 writes 16 words, each read by 8.
pub const GROUP_SLOTS: usize = 8;
/// How long a worker waits for the next broadcast before it sleeps: the gap between two layers.
const PATIENCE: Duration = Duration::from_micros(300);

/// Polls for a few microseconds. Failing that it offers the CPU, since threads may outnumber cores.
pub fn poll(done: impl Fn() -> bool) -> bool {
    for _ in 0..128 {
        if done() {
            return true;
        }
        std::hint::spin_loop();
    }
    std::thread::yield_now();
    false
}

/// The time for which a worker has had nothing to do.
pub struct Idle(Instant);

impl Idle {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    /// While others still work, the next broadcast is near, so a worker waits ten times as long.
    pub fn should_sleep(&self, others_work: bool) -> bool {
        let patience = if others_work { 10 * PATIENCE } else { PATIENCE };
        self.0.elapsed() > patience
    }
}
