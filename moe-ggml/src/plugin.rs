//! What holds for all of ggml's calls once the plug-in has started.

use crate::host::{Host, Node};
use crate::report;
use crate::settings::Settings;
use moe_core::Result;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

static PLUGIN: OnceLock<Plugin> = OnceLock::new();

/// Asks to be told when a constant tensor's buffer changes or is freed, and gives the buffer's address.
pub type Watch = fn(Node) -> usize;

pub struct Plugin {
    pub settings: Settings,
    pub host_has_amx: bool,
}

impl Plugin {
    /// Reads the settings and checks the host, or says why it will not do.
    pub fn create() -> Result<()> {
        let settings = Settings::from_environment()?;
        report::say_warnings(settings.is_verbose);
        let host = Host::find()?;
        PLUGIN.get_or_init(|| Self {
            settings,
            host_has_amx: host.has_feature(c"AMX_INT8"),
        });
        Ok(())
    }

    /// For the functions that ggml knows of only once we have started.
    pub fn get() -> &'static Self {
        PLUGIN.get().expect("the plug-in has started")
    }
}

/// A panic is reported where it is caught, and leaves nothing half done under these locks.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
