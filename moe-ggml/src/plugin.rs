//! The state that all of ggml's calls share, and the checks that come before it exists.

use crate::host::{Host, HostThreads};
use crate::report::{self, Tally};
use crate::settings::Settings;
use moe_kernels::internal::KernelChoice;
use moe_kernels::{Error, Options, Result, Threads};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

const BESIDE_GPU: &str = "there is a GPU, to which llama.cpp could no longer send the experts for long \
    prompts; MOE_BESIDE_GPU=1 takes them all the same";

/// `None` once we have declined.
static PLUGIN: OnceLock<Option<Plugin>> = OnceLock::new();

pub struct Plugin {
    pub host: Host,
    pub settings: Settings,
    pub host_threads: HostThreads,
    /// `host_threads`, for the kernels.
    pub threads: Threads,
    pub kernels: Mutex<KernelChoice>,
    pub tally: Mutex<Tally>,
    /// Whether the host asks where to put each weight, as llama.cpp does.
    has_been_offered: AtomicBool,
    last_summary: Mutex<String>,
}

impl Plugin {
    /// Checks the host on the first call, and says why if it will not do.
    pub fn start() -> Option<&'static Self> {
        let start = || {
            report::tell_launcher();
            let decline = |why: &Error| {
                report::say(format_args!("declined, so the host runs as stock: {why}"))
            };
            Self::new().inspect_err(decline).ok()
        };
        PLUGIN.get_or_init(start).as_ref()
    }

    /// For the functions that ggml knows of only once we have started.
    pub fn get() -> &'static Self {
        let plugin = PLUGIN.get().and_then(Option::as_ref);
        plugin.expect("the plug-in has started")
    }

    fn new() -> Result<Self> {
        let settings = Settings::from_environment()?;
        report::say_warnings(settings.is_verbose);
        let host = Host::find(settings.runs_on_newer_ggml)?;
        let host_threads = HostThreads::new(host.openmp());
        let plugin = Self {
            threads: Threads::lent(host_threads.clone()),
            kernels: KernelChoice::new(settings.isa, settings.precision)?.into(),
            tally: Mutex::default(),
            has_been_offered: AtomicBool::new(false),
            last_summary: Mutex::default(),
            host,
            settings,
            host_threads,
        };
        plugin.require_no_gpu()?;
        Ok(plugin)
    }

    /// Fails if there is a GPU, unless the user wants us beside it.
    pub fn require_no_gpu(&self) -> Result<()> {
        match self.host.has_gpu() && !self.settings.runs_beside_gpu {
            true => Err(Error::unsupported(BESIDE_GPU)),
            false => Ok(()),
        }
    }

    pub fn options(&self) -> Options {
        Options::new()
            .isa(self.settings.isa)
            .precision(self.settings.precision)
            .threads(self.threads.clone())
            .parts(1)
    }

    pub fn note_offer(&self, is_accepted: bool) {
        self.has_been_offered.store(true, Relaxed);
        lock(&self.tally).note_offer(is_accepted);
    }

    pub fn has_been_offered(&self) -> bool {
        self.has_been_offered.load(Relaxed)
    }

    /// Says what we took of a model that has just been loaded.
    pub fn say_summary(&self) {
        let Some(summary) = lock(&self.tally).take_summary() else {
            return;
        };
        // A host may load the same model many times over.
        if std::mem::replace(&mut *lock(&self.last_summary), summary.clone()) == summary {
            return;
        }
        let Settings { precision, isa, .. } = self.settings;
        let threads = match self.host_threads.has_openmp() {
            true => "the host's OpenMP threads",
            false => "our own threads, as the host has no OpenMP (give it --poll 0)",
        };
        report::say(format_args!("{summary}; {precision}, {isa}, on {threads}"));
    }
}

/// A panic is reported where it is caught, and leaves nothing half done under these locks.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
