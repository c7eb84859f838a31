//! The sections of a configuration file that describe no device.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct BootSource {
    pub(crate) kernel_image_path: PathBuf,
    pub(crate) initrd_path: Option<PathBuf>,
    pub(crate) boot_args: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct MachineConfig {
    pub(crate) vcpu_count: usize,
    pub(crate) mem_size_mib: usize,
    #[serde(default)]
    pub(crate) smt: bool,
    #[serde(default)]
    pub(crate) track_dirty_pages: bool,
}

impl Default for MachineConfig {
    fn default() -> Self {
        Self {
            vcpu_count: 1,
            mem_size_mib: 128,
            smt: false,
            track_dirty_pages: false,
        }
    }
}

impl MachineConfig {
    /// With the fields that Firecracker always gives.
    pub(crate) fn in_full(self) -> Value {
        let mut all = json!(self);
        all["huge_pages"] = json!("None");
        all
    }
}

/// Settings of the log. One that is `None` stays as it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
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

/// Text that is no [`Level`].
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not Off, Error, Warning, Info, Debug or Trace")]
pub struct LevelError(String);

impl TryFrom<String> for Level {
    type Error = LevelError;

    fn try_from(text: String) -> Result<Self, LevelError> {
        Ok(match &*text.to_ascii_lowercase() {
            "off" => Self::Off,
            "error" => Self::Error,
            "warn" | "warning" => Self::Warning,
            "info" => Self::Info,
            "debug" => Self::Debug,
            "trace" => Self::Trace,
            _ => return Err(LevelError(text)),
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct MetricsConfig {
    pub(crate) metrics_path: PathBuf,
}
