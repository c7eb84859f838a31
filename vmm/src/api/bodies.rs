//! The bodies of requests that are no part of a configuration file.

use std::path::PathBuf;

use serde::Deserialize;

use super::refusal::{Outcome, Refusal};
use crate::config::RateLimits;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PartialMachine {
    pub(super) vcpu_count: Option<usize>,
    pub(super) mem_size_mib: Option<usize>,
    pub(super) smt: Option<bool>,
    pub(super) track_dirty_pages: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Action {
    pub(super) action_type: ActionType,
}

#[derive(Deserialize)]
pub(super) enum ActionType {
    FlushMetrics,
    InstanceStart,
    SendCtrlAltDel,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct VmUpdate {
    pub(super) state: VmState,
}

#[derive(Deserialize)]
pub(super) enum VmState {
    Paused,
    Resumed,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PartialDrive {
    pub(super) drive_id: String,
    pub(super) path_on_host: Option<PathBuf>,
    pub(super) rate_limiter: Option<RateLimits>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PartialInterface {
    pub(super) iface_id: String,
    pub(super) rx_rate_limiter: Option<RateLimits>,
    pub(super) tx_rate_limiter: Option<RateLimits>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct BalloonUpdate {
    pub(super) amount_mib: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct StatisticsUpdate {
    pub(super) stats_polling_interval_s: u16,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SnapshotCreate {
    pub(super) snapshot_path: PathBuf,
    pub(super) mem_file_path: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SnapshotSave {
    pub(super) path: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SnapshotLoad {
    pub(super) snapshot_path: PathBuf,
    pub(super) mem_file_path: Option<PathBuf>,
    pub(super) mem_backend: Option<MemoryBackend>,
    #[serde(default)]
    pub(super) resume_vm: bool,
    #[serde(default)]
    pub(super) clock_realtime: bool,
    #[serde(default)]
    pub(super) track_dirty_pages: bool,
    /// The older name of that.
    #[serde(default)]
    pub(super) enable_diff_snapshots: bool,
    #[serde(default)]
    pub(super) drive_overrides: Vec<DriveOverride>,
    #[serde(default)]
    pub(super) network_overrides: Vec<NetworkOverride>,
    pub(super) vsock_override: Option<VsockOverride>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct MemoryBackend {
    pub(super) backend_path: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct DriveOverride {
    pub(super) drive_id: String,
    pub(super) path_on_host: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NetworkOverride {
    pub(super) iface_id: String,
    pub(super) host_dev_name: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct VsockOverride {
    pub(super) uds_path: PathBuf,
}

/// Checks the ID in a body against the one in its path.
pub(super) fn check_same_id(field: &'static str, in_body: &str, in_path: &str) -> Outcome {
    if in_body != in_path {
        return Err(Refusal::OtherId(field, in_body.into(), in_path.into()));
    }
    Ok(())
}

/// The same for a new device. As in Firecracker, only a file can give one any ID at all.
pub(super) fn check_new_id(field: &'static str, in_body: &str, in_path: &str) -> Outcome {
    check_same_id(field, in_body, in_path)?;
    if in_body.contains(|c: char| !c.is_ascii_alphanumeric() && c != '_') {
        return Err(Refusal::BadId(field, in_body.into()));
    }
    Ok(())
}
