//! The bodies of requests, and the names of what Firecracker has and we lack.

use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::RateLimits;

const DIFFS: &str = "diff snapshots, nor the tracking of dirty pages for them";
/// A field, the JSON of the one value that asks for nothing, and the feature that any other needs.
const LACKING: [(&str, &str, &str); 16] = [
    ("allow_mmds_requests", "false", "MMDS"),
    (
        "backend_type",
        r#""File""#,
        "Uffd memory backend, or any other but File",
    ),
    ("cpu-config", "{}", "CPU templates"),
    ("cpu_template", r#""None""#, "CPU templates"),
    ("enable_diff_snapshots", "false", DIFFS),
    (
        "free_page_hinting",
        "false",
        "free page hinting, only free page reporting",
    ),
    ("gdb_socket_path", "null", "GDB server"),
    ("huge_pages", r#""None""#, "huge pages"),
    ("memory-hotplug", "null", "memory hotplug"),
    ("mmds-config", "null", "MMDS"),
    ("mtu", "null", "setting for the MTU"),
    ("pmem", "[]", "pmem devices"),
    ("serial", "null", "settings for the serial port"),
    (
        "snapshot_type",
        r#""Full""#,
        "diff snapshots, only Full ones",
    ),
    ("socket", "null", "vhost-user drives"),
    ("track_dirty_pages", "false", DIFFS),
];

pub(super) fn lacking_route(segments: &[&str]) -> Option<&'static str> {
    let field = match segments {
        ["mmds", ..] => "mmds-config",
        ["hotplug", ..] => "memory-hotplug",
        ["balloon", "hinting", ..] => "free_page_hinting",
        [first @ ("cpu-config" | "pmem" | "serial"), ..] => first,
        _ => return None,
    };
    LACKING.iter().find(|row| row.0 == field).map(|row| row.2)
}

/// Reads a JSON object, in which a null is as good as no field. An error names the field.
pub(super) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, String> {
    // A `Value` would keep the last of two in silence.
    let direct = control::parse_body::<T>(body).err();
    if let Some(error) = direct.filter(|error| error.contains("duplicate field")) {
        return Err(error);
    }
    let mut value = control::parse_body(body)?;
    prune(&mut value)?;
    let typed = control::parse_body(value.to_string().as_bytes());
    // The place is in our rewriting, so it would mislead.
    typed.map_err(|error| {
        error
            .rsplit_once(" at line ")
            .map_or(&*error, |(start, _)| start)
            .into()
    })
}

fn prune(value: &mut Value) -> Result<(), String> {
    match value {
        Value::Array(items) => items.iter_mut().try_for_each(prune),
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            for (field, harmless, feature) in LACKING {
                if fields
                    .remove(field)
                    .is_some_and(|value| value.to_string().as_str() != harmless)
                {
                    return Err(format!("{field}: cryptvmm has no {feature}"));
                }
            }
            fields.values_mut().try_for_each(prune)
        }
        _ => Ok(()),
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct BootSource {
    pub(super) kernel_image_path: PathBuf,
    pub(super) initrd_path: Option<PathBuf>,
    pub(super) boot_args: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct MachineConfig {
    pub(super) vcpu_count: usize,
    pub(super) mem_size_mib: usize,
    #[serde(default)]
    pub(super) smt: bool,
}

impl Default for MachineConfig {
    fn default() -> Self {
        Self {
            vcpu_count: 1,
            mem_size_mib: 128,
            smt: false,
        }
    }
}

impl MachineConfig {
    /// With the fields that Firecracker always gives.
    pub(super) fn in_full(self) -> Value {
        let mut all = json!(self);
        (all["track_dirty_pages"], all["huge_pages"]) = (json!(false), json!("None"));
        all
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PartialMachine {
    pub(super) vcpu_count: Option<usize>,
    pub(super) mem_size_mib: Option<usize>,
    pub(super) smt: Option<bool>,
}

/// Settings of the log. One that is `None` stays as it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct LoggerConfig {
    /// A file or FIFO, in place of stderr.
    pub log_path: Option<PathBuf>,
    /// The least severe messages that are written.
    pub level: Option<Level>,
    /// Whether each line has its level.
    pub show_level: Option<bool>,
    /// Whether it has its source file and line.
    pub show_log_origin: Option<bool>,
    /// Only messages from Rust modules whose path starts with this are written.
    pub module: Option<String>,
}

/// How much is logged, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Level {
    Off,
    Error,
    Warning,
    Info,
    Debug,
    Trace,
}

impl TryFrom<String> for Level {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Ok(match &*text.to_ascii_lowercase() {
            "off" => Self::Off,
            "error" => Self::Error,
            "warn" | "warning" => Self::Warning,
            "info" => Self::Info,
            "debug" => Self::Debug,
            "trace" => Self::Trace,
            _ => {
                return Err(format!(
                    "{text:?} is not Off, Error, Warning, Info, Debug or Trace"
                ));
            }
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct MetricsConfig {
    pub(super) metrics_path: PathBuf,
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
pub(super) struct SnapshotLoad {
    pub(super) snapshot_path: PathBuf,
    pub(super) mem_file_path: Option<PathBuf>,
    pub(super) mem_backend: Option<MemoryBackend>,
    #[serde(default)]
    pub(super) resume_vm: bool,
    #[serde(default)]
    pub(super) clock_realtime: bool,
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
pub(super) fn check_id(field: &str, in_body: &str, in_path: &str) -> Result<(), String> {
    if in_body != in_path {
        Err(format!(
            "{field}: the body has {in_body:?}, but the path has {in_path:?}"
        ))
    } else if in_body.is_empty()
        || in_body.contains(|c: char| !c.is_ascii_alphanumeric() && c != '_')
    {
        Err(format!(
            "{field}: {in_body:?} must be made of letters, digits and '_'"
        ))
    } else {
        Ok(())
    }
}
