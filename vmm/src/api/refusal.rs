//! Why a request was refused.

use std::io;
use std::path::PathBuf;

use virtio_devices::balloon::BalloonError;
use virtio_devices::block::DiskError;
use virtio_devices::net::TapError;

use crate::config::{ConfigError, JsonError};
use crate::error::{ControlError, SnapshotError};

/// Why a request was refused: the `fault_message` of a 400. Those that name a route hold its method and path.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it all")]
pub enum Refusal {
    #[error("there is no {0}")]
    NoRoute(String),
    #[error("{0}: cryptvmm has no {1}")]
    Lacking(String, &'static str),
    #[error("{0} is not supported after starting the microVM")]
    TooLate(String),
    #[error("{0} is not supported before starting the microVM")]
    TooEarly(String),
    #[error("the microVM has been started")]
    Started,
    #[error("there is no kernel to start: the boot-source has not been given")]
    NoKernel,
    #[error(
        "a snapshot brings its own machine, so it cannot be loaded once a boot source, a size or a \
         device has been configured"
    )]
    HasAMachine,
    #[error("give {0}")]
    Give(&'static str),
    #[error("{0}: the body has {1:?}, but the path has {2:?}")]
    OtherId(&'static str, String, String),
    #[error("{0}: {1:?} must be made of letters, digits and '_'")]
    BadId(&'static str, String),
    #[error("there is no {0} {1:?}")]
    NoDevice(&'static str, String),
    #[error("{0}: the snapshot has no {1}")]
    NotInSnapshot(&'static str, String),
    #[error("there is no balloon: PUT /balloon adds one before the boot")]
    NoBalloon,
    #[error("the balloon has no statistics: its stats_polling_interval_s is 0")]
    NoStatistics,
    #[error("this VM has no MMDS: only one that was booted in Firecracker's mode has room for it")]
    NoMmds,
    #[error("the metrics have a metrics_path already")]
    MetricsAreSet,
    /// A field, the path in it, and what is wrong with that.
    #[error("{} {}: {}", .0, .1.display(), .2)]
    File(&'static str, PathBuf, io::Error),
    /// In the words of the [`Launcher`](super::Launcher).
    #[error("{0}")]
    Launcher(control::Failure),
    #[error("{}", in_api_words(.0))]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Json(#[from] JsonError),
    #[error(transparent)]
    Reply(#[from] serde_json::Error),
    #[error(transparent)]
    Control(#[from] ControlError),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    Tap(#[from] TapError),
    #[error(transparent)]
    Socket(#[from] control::SocketError),
    #[error(transparent)]
    Balloon(#[from] BalloonError),
    #[error(transparent)]
    Metadata(#[from] mmds::Error),
}

pub(super) type Outcome<T = ()> = Result<T, Refusal>;

fn in_api_words(error: &ConfigError) -> String {
    match error {
        ConfigError::Cpus(_) => error.to_string().replace("--cpus", "vcpu_count"),
        ConfigError::Memory(_) => "mem_size_mib is out of range. Use 2 to 4194304.".into(),
        _ => error.to_string(),
    }
}
