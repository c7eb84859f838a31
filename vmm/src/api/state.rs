//! What the API holds from one request to the next.

use std::sync::{Arc, OnceLock};

use control::Failure;
use memory_backend::Secret;
use parking_lot::Mutex;

use super::metrics::{Metrics, Startup};
use crate::config::{DEFAULT_MMDS_LIMIT, Description, LoggerConfig, VmConfig};
use crate::lifecycle::Controller;
use crate::snapshot::SavedVm;

/// The release of Firecracker whose API this is.
pub const FIRECRACKER_VERSION: &str = "1.12.0";
/// The ID of a VM that is given none.
pub const DEFAULT_ID: &str = "anonymous-instance";
/// The most bytes in a request's body, unless the program chooses.
pub const DEFAULT_MAX_BODY: usize = 51200;

/// What the API needs from a program that waits to be told which VM to run.
pub trait Launcher: Send + Sync {
    /// Adds the settings that Firecracker has no field for.
    fn configure(&self, config: &mut VmConfig) -> Result<(), Failure>;

    /// Decrypts the armoured age file that holds a snapshot's key.
    fn unwrap_key(&self, wrapped: &str) -> Result<Secret, Failure>;

    /// Builds the VM, and has it run.
    fn launch(&self, config: &VmConfig, saved: Option<SavedVm>) -> Result<Controller, Failure>;

    /// Changes those settings of the log that are given.
    fn set_logger(&self, logger: &LoggerConfig) -> Result<(), Failure>;

    /// How many lines the log's reader has had no room for.
    fn missed_log_lines(&self) -> u64;
}

/// The routes of one VM, for [`control::Server::serve`].
pub struct Api {
    /// The VM's name in replies and metrics.
    pub id: String,
    /// The most bytes in a request's body.
    pub max_body: usize,
    /// The most bytes of metadata.
    pub mmds_size_limit: usize,
    /// How long the process took to start, for the metrics.
    pub startup: OnceLock<Startup>,
    pub(super) launcher: Option<Arc<dyn Launcher>>,
    /// Held by each request that changes something before the boot. No `GET` waits for it.
    pub(super) changing: Mutex<()>,
    pub(super) draft: Mutex<Description>,
    pub(super) waiting_metadata: Mutex<Option<mmds::Document>>,
    pub(super) vm: OnceLock<Controller>,
    pub(super) metrics: Metrics,
}

impl Api {
    /// For a process that has no VM yet.
    pub fn new(launcher: Arc<dyn Launcher>) -> Self {
        Self::with(Some(launcher), OnceLock::new())
    }

    /// For a VM that exists already.
    pub fn of(vm: Controller) -> Self {
        Self::with(None, vm.into())
    }

    fn with(launcher: Option<Arc<dyn Launcher>>, vm: OnceLock<Controller>) -> Self {
        Self {
            id: DEFAULT_ID.into(),
            max_body: DEFAULT_MAX_BODY,
            mmds_size_limit: DEFAULT_MMDS_LIMIT,
            startup: OnceLock::new(),
            launcher,
            changing: Mutex::default(),
            draft: Mutex::default(),
            waiting_metadata: Mutex::default(),
            vm,
            metrics: Metrics::default(),
        }
    }

    pub(super) fn state(&self) -> &'static str {
        match self.vm.get() {
            None => "Not started",
            Some(vm) if vm.is_paused() || vm.is_locked() => "Paused",
            Some(_) => "Running",
        }
    }

    pub(super) fn description(&self) -> Description {
        let draft = self.draft.lock().clone();
        let Some(vm) = self.vm.get() else {
            return draft;
        };
        Description {
            logger: draft.logger,
            metrics: draft.metrics,
            ..Description::of(&vm.config.lock())
        }
    }
}
