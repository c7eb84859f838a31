//! What the API itself counts, and where its lines of metrics go.

pub(super) mod fields;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::refusal::{Outcome, Refusal};
use super::sink::Sink;

/// How long the process took until its API was ready.
#[derive(Clone, Copy, Debug, Default)]
pub struct Startup {
    /// On the clock.
    pub time: Duration,
    /// On a CPU.
    pub cpu_time: Duration,
}

#[derive(Default)]
pub(super) struct Metrics {
    pub(super) output: Mutex<Output>,
    /// Totals, by group and name.
    pub(super) requests: Mutex<BTreeMap<(&'static str, String), u64>>,
    /// How long the last action of each kind took.
    pub(super) latencies: Mutex<BTreeMap<&'static str, Duration>>,
}

#[derive(Default)]
pub(super) struct Output {
    pub(super) sink: Option<Sink>,
    /// Each counter's total in the last line that was written.
    pub(super) written: BTreeMap<(String, String), u64>,
    pub(super) missed: u64,
}

impl Metrics {
    pub(super) fn open(&self, path: &Path) -> Outcome {
        let mut output = self.output.lock();
        if output.sink.is_some() {
            return Err(Refusal::MetricsAreSet);
        }
        let failed = |error| Refusal::File("metrics_path", path.into(), error);
        output.sink = Some(Sink::open(path).map_err(failed)?);
        Ok(())
    }

    /// Counts a request, if Firecracker has a field for it.
    pub(super) fn count_request(&self, method: &str, segments: &[&str], is_done: bool) {
        let Some((group, stem)) = fields::of_request(method, segments) else {
            return;
        };
        let mut requests = self.requests.lock();
        *requests
            .entry((group, format!("{stem}_count")))
            .or_default() += 1;
        if !is_done && method != "GET" {
            *requests
                .entry((group, format!("{stem}_fails")))
                .or_default() += 1;
        }
    }

    /// Notes how long `action` takes, if it succeeds.
    pub(super) fn time<E>(
        &self,
        name: &'static str,
        action: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let start = Instant::now();
        action()?;
        self.latencies.lock().insert(name, start.elapsed());
        Ok(())
    }
}
