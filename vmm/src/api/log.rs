//! A program's messages. They go to stderr, for stdout may be the guest's console; or to a file or
//! FIFO, in Firecracker's format.

use std::fmt::{self, Write as _};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use control::text::OneLine;
use parking_lot::Mutex;
use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

use super::sink::Sink;
use crate::config::{Level, LoggerConfig};

/// The log's file cannot be opened.
#[derive(Debug, thiserror::Error)]
#[error("log_path {}: {}", .0.display(), .1)]
pub struct LogError(PathBuf, io::Error);

/// A layer for `tracing`, with the settings of `PUT /logger`. Its clones share them.
#[derive(Clone)]
pub struct Log(Arc<Mutex<State>>);

struct State {
    sink: Option<Sink>,
    id: String,
    level: Level,
    module: String,
    show_level: bool,
    show_origin: bool,
    missed: u64,
}

impl Default for Log {
    /// To stderr, from the level `Info` up.
    fn default() -> Self {
        Self(Arc::new(Mutex::new(State {
            sink: None,
            id: String::new(),
            level: Level::Info,
            module: String::new(),
            show_level: false,
            show_origin: false,
            missed: 0,
        })))
    }
}

impl Log {
    /// Changes the settings that are given, or none of them. `id` is the VM's name in each line.
    pub fn configure(&self, id: &str, new: &LoggerConfig) -> Result<(), LogError> {
        let open = |path: &Path| Sink::open(path).map_err(|error| LogError(path.into(), error));
        let sink = new.log_path.as_deref().map(open).transpose()?;
        let mut log = self.0.lock();
        log.id = id.into();
        log.sink = sink.or(log.sink.take());
        log.level = new.level.unwrap_or(log.level);
        log.module = new.module.clone().unwrap_or(log.module.clone());
        log.show_level = new.show_level.unwrap_or(log.show_level);
        log.show_origin = new.show_log_origin.unwrap_or(log.show_origin);
        Ok(())
    }

    /// How many lines a FIFO has had no room for.
    pub fn missed_lines(&self) -> u64 {
        self.0.lock().missed
    }
}

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let about = event.metadata();
        let (level, prefix) = match *about.level() {
            tracing::Level::ERROR => (Level::Error, "error"),
            tracing::Level::WARN => (Level::Warning, "warning"),
            tracing::Level::INFO => (Level::Info, "cryptvmm"),
            tracing::Level::DEBUG => (Level::Debug, "cryptvmm"),
            _ => (Level::Trace, "cryptvmm"),
        };
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| _ = write!(message, "{value:?}"));
        let message = OneLine(message);

        let mut log = self.0.lock();
        let is_wanted = level <= log.level && about.target().starts_with(&log.module);
        // Whoever started the process may never read its log, and must learn why it ended.
        let is_for_stderr = level == Level::Error || (is_wanted && log.sink.is_none());
        if is_wanted && log.sink.is_some() {
            let time = humantime::format_rfc3339_nanos(SystemTime::now()).to_string();
            let thread = std::thread::current();
            let mut tags = format!("{}:{}", log.id, thread.name().unwrap_or("-"));
            if log.show_level {
                tags += &format!(":{}", about.level());
            }
            if let (true, Some(file), Some(line)) = (log.show_origin, about.file(), about.line()) {
                tags += &format!(":{file}:{line}");
            }
            let (time, tags) = (time.trim_end_matches('Z'), OneLine(tags));
            let line = format!("{time} [{tags}] {message}");
            let is_written = log.sink.as_mut().is_some_and(|sink| sink.write_line(&line));
            log.missed += u64::from(!is_written);
        }
        drop(log);
        if is_for_stderr {
            // With stderr gone there is nobody left to tell.
            let _ = io::stderr().write_all(format!("{prefix}: {message}\n").as_bytes());
        }
    }
}
