//! The runtime's messages. Its stderr is the container's, so only warnings and errors go there.

use std::fmt::{self, Write as _};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::OnceLock;
use std::time::SystemTime;

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

use crate::error::{During, Result};
use crate::words::in_annotations;

/// The log of the one container that this process serves.
static OWN: OnceLock<File> = OnceLock::new();

/// How the lines of the engine's log look.
#[derive(Clone, Copy, Debug, Default)]
pub enum LogFormat {
    /// The time, the level and the message.
    #[default]
    Text,
    /// An object with `time`, `level` and `msg`, as containerd and podman read it.
    Json,
}

/// A layer for `tracing` that writes to the engine's log, the container's own and stderr.
#[derive(Default)]
pub struct Log(Option<(File, LogFormat)>);

fn append_to(path: &Path) -> Result<File> {
    let file = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path);
    file.during(format_args!("open the log {}", path.display()))
}

impl Log {
    /// With the engine's log at `path`.
    pub fn to(path: &Path, format: LogFormat) -> Result<Self> {
        Ok(Self(Some((append_to(path)?, format))))
    }
}

pub(crate) fn also_to(path: &Path) -> Result<()> {
    append_to(path).map(|file| _ = OWN.set(file))
}

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let level = match *event.metadata().level() {
            Level::ERROR => "error",
            Level::WARN => "warning",
            Level::INFO => "info",
            _ => return,
        };
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| _ = write!(message, "{value:?}"));
        if event.metadata().target().starts_with("vmm") {
            message = in_annotations(message);
        }
        let message = control::text::OneLine(message).to_string();
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let line = |format| match format {
            LogFormat::Text => format!("{time} {level}: {message}\n"),
            LogFormat::Json => {
                let object = serde_json::json!({"level": level, "msg": message, "time": time});
                format!("{object}\n")
            }
        };
        let engines = self.0.as_ref().map(|(file, format)| (file, *format));
        for (mut file, format) in engines
            .into_iter()
            .chain(OWN.get().zip(Some(LogFormat::Text)))
        {
            let _ = file.write_all(line(format).as_bytes());
        }
        if level != "info" {
            let _ = io::stderr().write_all(format!("cryptvmm: {level}: {message}\n").as_bytes());
        }
    }
}
