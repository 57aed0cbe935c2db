//! The state that all of ggml's calls share.

use crate::compute::{HostThreads, Layers};
use crate::host::Host;
use crate::report;
use crate::settings::Settings;
use crate::tally::Tally;
use moe_core::internal::Guarantee;
use moe_core::{Options, Precision, Result, Threads};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

static PLUGIN: OnceLock<Plugin> = OnceLock::new();

pub struct Plugin {
    pub settings: Settings,
    pub host_has_amx: bool,
    /// [`HostThreads`], for the kernels.
    pub threads: Threads,
    pub layers: Layers,
    pub tally: Mutex<Tally>,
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
            threads: Threads::lent(HostThreads),
            layers: Layers::default(),
            tally: Mutex::default(),
        });
        Ok(())
    }

    /// For the functions that ggml knows of only once we have started.
    pub fn get() -> &'static Self {
        PLUGIN.get().expect("the plug-in has started")
    }

    /// `fast` goes unchecked, as ggml's own kernels do. The estimate's tables take as long to make as some
    /// tens of tokens through each expert, which would hold up the first answers.
    pub fn guarantee(precision: Precision) -> Guarantee {
        match precision {
            Precision::Fast => Guarantee::None,
            _ => Guarantee::Estimated,
        }
    }

    pub fn options(&self, precision: Precision) -> Options {
        Options::new()
            .isa(self.settings.isa)
            .precision(precision)
            .guarantee(Self::guarantee(precision))
            .threads(self.threads.clone())
            .parts(1)
    }

    /// Says what we take of a model whose first graph is about to run.
    pub fn say_summary(&self) {
        if let Some(summary) = lock(&self.tally).take_summary() {
            let Settings { precision, isa, .. } = self.settings;
            report::say(format_args!("{summary}; {precision}, {isa}, in place"));
        }
    }
}

/// A panic is reported where it is caught, and leaves nothing half done under these locks.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
