//! Firecracker's REST API and configuration file. docs/openapi.yaml describes the routes.
//!
//! Before the boot, requests change a [`Description`], which is checked after each as the
//! [`VmConfig`] that it gives. After it, they go to the VM's [`Controller`].

mod after_boot;
mod before_boot;
mod bodies;
mod log;
mod metadata;
mod metrics;
mod refusal;
mod sink;

use std::sync::{Arc, OnceLock};

use control::{Reply, Target};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;

#[cfg(feature = "fuzzing")]
pub use crate::config::fuzz_description;
use crate::config::json::{lacking_route, parse};
use crate::config::{DEFAULT_MMDS_LIMIT, VmConfig};
pub use crate::config::{Description, JsonError, Level, LoggerConfig};
use crate::error::ControlError;
use crate::lifecycle::Controller;
use crate::snapshot::SavedVm;
use bodies::{Action, ActionType, SnapshotCreate, SnapshotSave, VmState, VmUpdate};
pub use log::{Log, LogError};
use metrics::Metrics;
pub use metrics::Startup;
pub use mmds::MAX_LIMIT as MAX_MMDS_LIMIT;
use refusal::{Outcome, Refusal};
pub use sink::Sink;

/// The release of Firecracker whose API this is.
pub const FIRECRACKER_VERSION: &str = "1.12.0";
/// The ID of a VM that is given none.
pub const DEFAULT_ID: &str = "anonymous-instance";
/// The most bytes in a request's body, unless the program chooses.
pub const DEFAULT_MAX_BODY: usize = 51200;

/// What the API needs from a program that waits to be told which VM to run. Errors are for people.
pub trait Launcher: Send + Sync {
    /// Adds the settings that Firecracker has no field for.
    fn configure(&self, config: &mut VmConfig) -> Result<(), String>;

    /// Decrypts the armoured age file that holds a snapshot's key.
    fn unwrap_key(&self, wrapped: &str) -> Result<Vec<u8>, String>;

    /// Builds the VM, and has it run.
    fn launch(&self, config: &VmConfig, saved: Option<SavedVm>) -> Result<Controller, String>;

    /// Changes those settings of the log that are given.
    fn set_logger(&self, logger: &LoggerConfig) -> Result<(), String>;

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
    launcher: Option<Arc<dyn Launcher>>,
    /// Held by each request that changes something before the boot. No `GET` waits for it.
    changing: Mutex<()>,
    draft: Mutex<Description>,
    waiting_metadata: Mutex<Option<mmds::Document>>,
    vm: OnceLock<Controller>,
    metrics: Metrics,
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

    fn route(&self, method: &str, path: &str, body: &[u8]) -> Outcome<Reply> {
        let route = || format!("{method} {path}");
        let early = |act: &dyn Fn() -> Outcome| {
            let _changing = self.changing.lock();
            if self.vm.get().is_some() {
                return Err(Refusal::TooLate(route()));
            }
            act().map(|()| Reply::Done)
        };
        let vm = || self.vm.get().ok_or_else(|| Refusal::TooEarly(route()));
        let done = |()| Reply::Done;
        let segments = segments(path);
        match (method, &segments[..]) {
            ("GET", []) => to_json(json!({
                "app_name": "Firecracker",
                "id": self.id,
                "state": self.state(),
                "vmm_version": FIRECRACKER_VERSION,
            })),
            ("GET", ["version"]) => to_json(json!({
                "firecracker_version": FIRECRACKER_VERSION,
            })),
            ("GET", ["vm", "config"]) => to_json(self.description().in_full()?),
            ("GET", ["machine-config"]) => to_json(self.description().machine_config.in_full()),
            ("GET", ["balloon"]) => to_json(self.description().balloon.ok_or(Refusal::NoBalloon)?),
            ("GET", ["metrics"]) => Ok(Reply::Prometheus(self.prometheus())),
            ("GET", ["mmds"]) => self.metadata().map(Reply::Json),
            ("PUT", ["mmds"]) => self.put_metadata(body).map(done),
            ("PATCH", ["mmds"]) => self.patch_metadata(body).map(done),

            ("PUT", ["machine-config"]) => early(&|| self.put_machine(parse(body)?)),
            ("PATCH", ["machine-config"]) => early(&|| self.patch_machine(parse(body)?)),
            ("PUT", ["boot-source"]) => early(&|| self.put_boot_source(parse(body)?)),
            ("PUT", ["drives", id]) => early(&|| self.put_drive(id, parse(body)?)),
            ("PUT", ["network-interfaces", id]) => early(&|| self.put_interface(id, parse(body)?)),
            ("PUT", ["vsock"]) => early(&|| self.put_vsock(parse(body)?)),
            ("PUT", ["entropy"]) => early(&|| self.put_entropy(parse(body)?)),
            ("PUT", ["balloon"]) => early(&|| self.put_balloon(parse(body)?)),
            ("PUT", ["mmds", "config"]) => early(&|| self.put_mmds_config(parse(body)?)),
            ("PUT", ["logger"]) => early(&|| self.put_logger(parse(body)?)),
            ("PUT", ["metrics"]) => early(&|| self.put_metrics(parse(body)?)),
            ("PUT", ["snapshot", "load"]) => early(&|| {
                self.metrics
                    .time("load_snapshot", || self.load_snapshot(parse(body)?))
            }),

            ("PATCH", ["vm"]) => {
                let vm = vm()?;
                match parse::<VmUpdate>(body)?.state {
                    VmState::Paused => self.metrics.time("pause_vm", || vm.pause())?,
                    VmState::Resumed => self.metrics.time("resume_vm", || vm.resume())?,
                }
                Ok(Reply::Done)
            }
            ("PATCH", ["drives", id]) => after_boot::patch_drive(vm()?, id, parse(body)?).map(done),
            ("PATCH", ["network-interfaces", id]) => {
                after_boot::patch_interface(vm()?, id, parse(body)?).map(done)
            }
            ("PATCH", ["balloon"]) => after_boot::patch_balloon(vm()?, parse(body)?).map(done),
            ("GET", ["balloon", "statistics"]) => to_json(after_boot::statistics(vm()?)?),
            ("PATCH", ["balloon", "statistics"]) => {
                after_boot::patch_statistics(vm()?, parse(body)?).map(done)
            }
            ("PUT", ["snapshot", "create"]) => {
                let (to, vm) = (parse::<SnapshotCreate>(body)?, vm()?);
                let save = || vm.snapshot(&to.snapshot_path, &to.mem_file_path);
                Ok(self.metrics.time("full_create_snapshot", save).map(done)?)
            }
            ("PUT", ["snapshot", "save"]) => {
                let (to, vm) = (parse::<SnapshotSave>(body)?, vm()?);
                let save = || vm.snapshot_in_one_file(&to.path);
                Ok(self.metrics.time("full_create_snapshot", save).map(done)?)
            }
            ("GET", ["snapshot", "progress"]) => {
                let progress = vm()?.memory.upgrade().and_then(|it| it.save_progress());
                let (saved, total) = progress.unwrap_or_default();
                to_json(json!({"saved_bytes": saved, "total_bytes": total}))
            }

            ("PUT", ["actions"]) => match parse::<Action>(body)?.action_type {
                ActionType::InstanceStart => early(&|| self.start()),
                ActionType::SendCtrlAltDel => Ok(vm()?.send_ctrl_alt_del().map(done)?),
                ActionType::FlushMetrics => vm().map(|_| self.flush_metrics()).map(done),
            },
            _ => Err(match lacking_route(&segments) {
                Some(feature) => Refusal::Lacking(route(), feature),
                None => Refusal::NoRoute(route()),
            }),
        }
    }

    fn state(&self) -> &'static str {
        match self.vm.get() {
            None => "Not started",
            Some(vm) if vm.is_paused() || vm.wrapped_key().is_some() => "Paused",
            Some(_) => "Running",
        }
    }

    fn description(&self) -> Description {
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

impl control::Routes for Api {
    fn target(&self) -> Result<Target, String> {
        let vm = self
            .vm
            .get()
            .ok_or("there is no Clear before the microVM is started")?;
        match vm.memory.upgrade() {
            None if vm.config.lock().encryption => Err(text(ControlError::Ended)),
            memory => Ok(Target::new(memory, Arc::new(vm.clone()))),
        }
    }

    fn max_body(&self) -> usize {
        self.max_body
    }

    fn holds_secrets(&self, path: &str) -> bool {
        segments(path) == ["mmds"]
    }

    fn answer(&self, method: &str, path: &str, body: &[u8]) -> Result<Reply, String> {
        let answer = self.route(method, path, body);
        self.metrics
            .count_request(method, &segments(path), answer.is_ok());
        match &answer {
            Ok(_) => tracing::debug!("{method} {path} is done"),
            Err(why) => tracing::debug!("{method} {path} is refused: {why}"),
        }
        answer.map_err(text)
    }
}

fn segments(path: &str) -> Vec<&str> {
    path.split('/').filter(|part| !part.is_empty()).collect()
}

fn to_json(value: impl Serialize) -> Outcome<Reply> {
    Ok(Reply::Json(serde_json::to_value(value)?))
}

fn text(error: impl ToString) -> String {
    error.to_string()
}
