//! Which request does what.

use control::{Failure, Lifecycle, Reply};
use serde::Serialize;
use serde_json::json;

use super::after_boot;
use super::bodies::{Action, ActionType, SnapshotCreate, SnapshotSave, VmState, VmUpdate};
use super::refusal::{Outcome, Refusal};
use super::state::{Api, FIRECRACKER_VERSION};
use crate::config::MetricsConfig;
use crate::config::json::{lacking_route, parse};
use crate::error::ControlError;

impl Api {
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
            ("PUT", ["metrics"]) => {
                early(&|| self.put_metrics(parse::<MetricsConfig>(body)?.metrics_path))
            }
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
            ("PUT", ["snapshot", "backup"]) => Ok(vm()?
                .back_up(&parse::<SnapshotSave>(body)?.path)
                .map(done)?),
            ("PUT", ["disks", "grow"]) => to_json(json!({"found": vm()?.lengthen(&parse(body)?)?})),
            ("GET", ["snapshot", "progress"]) => {
                let (vm, size) = (vm()?, |(done, all)| (done as u64, all as u64));
                let progress = vm.memory.upgrade().and_then(|it| it.save_progress());
                let progress = progress.map(size).or(*vm.copied.lock());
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
}

impl control::Routes for Api {
    fn target(&self) -> Result<Lifecycle, Failure> {
        let life = self.vm.get().ok_or(ControlError::NotStarted)?.lifecycle();
        life.subject().memory().map(|_| life.clone())
    }

    fn max_body(&self) -> usize {
        self.max_body
    }

    fn holds_secrets(&self, path: &str) -> bool {
        segments(path) == ["mmds"]
    }

    fn answer(&self, method: &str, path: &str, body: &[u8]) -> Result<Reply, Failure> {
        let answer = self.route(method, path, body);
        self.metrics
            .count_request(method, &segments(path), answer.is_ok());
        match &answer {
            Ok(_) => tracing::debug!("{method} {path} is done"),
            Err(why) => tracing::debug!("{method} {path} is refused: {why}"),
        }
        Ok(answer?)
    }
}

fn segments(path: &str) -> Vec<&str> {
    path.split('/').filter(|part| !part.is_empty()).collect()
}

fn to_json(value: impl Serialize) -> Outcome<Reply> {
    Ok(Reply::Json(serde_json::to_value(value)?))
}
