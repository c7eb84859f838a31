//! The counters, as Firecracker's lines of JSON and as Prometheus text.

mod fields;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use control::text::metric_label;
use parking_lot::Mutex;
use serde_json::json;

use super::refusal::{Outcome, Refusal};
use super::{Api, FIRECRACKER_VERSION, Sink};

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
    output: Mutex<Output>,
    /// Totals, by group and name.
    requests: Mutex<BTreeMap<(&'static str, String), u64>>,
    /// How long the last action of each kind took.
    latencies: Mutex<BTreeMap<&'static str, Duration>>,
}

#[derive(Default)]
struct Output {
    sink: Option<Sink>,
    /// Each counter's total in the last line that was written.
    written: BTreeMap<(String, String), u64>,
    missed: u64,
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

struct Sample {
    group: &'static str,
    id: Option<String>,
    name: String,
    value: u64,
    /// It only rises.
    is_counter: bool,
}

impl Api {
    /// Writes a line of JSON to the `metrics_path`, if there is one. As in Firecracker, a counter
    /// is what has been added since the line before.
    pub fn flush_metrics(&self) {
        let output = &mut *self.metrics.output.lock();
        let Some(sink) = &mut output.sink else {
            return;
        };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (mut line, mut totals) = (fields::all_zero(), BTreeMap::new());
        line["utc_timestamp_ms"] = json!(now.as_millis());
        for sample in self.samples(output.missed) {
            let own = sample.id.map(|id| format!("{}_{id}", sample.group));
            if let Some(own) = own.as_ref().filter(|own| line.get(own).is_none()) {
                line[own] = fields::zero_group(sample.group);
            }
            for group in own.into_iter().chain([sample.group.into()]) {
                if sample.is_counter {
                    *totals.entry((group, sample.name.clone())).or_default() += sample.value;
                } else {
                    line[group][&sample.name] = sample.value.into();
                }
            }
        }
        for (key, &total) in &totals {
            let before = output.written.get(key).copied().unwrap_or(0);
            line[&key.0][&key.1] = u64::saturating_sub(total, before).into();
        }
        if sink.write_line(&line.to_string()) {
            output.written = totals;
        } else {
            output.missed += 1;
        }
    }

    pub(super) fn prometheus(&self) -> String {
        let (id, state, version) = (
            metric_label(&self.id),
            self.state(),
            env!("CARGO_PKG_VERSION"),
        );
        let mut text = format!(
            "# TYPE cryptvmm_info gauge\ncryptvmm_info{{id=\"{id}\",state=\"{state}\",\
             version=\"{version}\",api_version=\"{FIRECRACKER_VERSION}\"}} 1\n"
        );
        let missed = self.metrics.output.lock().missed;
        let mut samples = self.samples(missed);
        samples.sort_by_key(|sample| (sample.group, sample.name.clone()));
        for family in samples.chunk_by(|a, b| (a.group, &a.name) == (b.group, &b.name)) {
            let Sample {
                group,
                name,
                is_counter,
                ..
            } = &family[0];
            let (name, kind) = match is_counter {
                true => (
                    format!("{}_total", name.trim_end_matches("_count")),
                    "counter",
                ),
                false => (name.clone(), "gauge"),
            };
            // A string takes any write.
            let _ = writeln!(text, "# TYPE cryptvmm_{group}_{name} {kind}");
            for Sample { id, value, .. } in family {
                let labels = id
                    .as_ref()
                    .map(|id| format!("{{id=\"{}\"}}", metric_label(id)));
                let _ = writeln!(
                    text,
                    "cryptvmm_{group}_{name}{} {value}",
                    labels.unwrap_or_default()
                );
            }
        }
        text
    }

    fn samples(&self, missed_metrics: u64) -> Vec<Sample> {
        const COUNTER: bool = true;
        const GAUGE: bool = false;
        let mut samples = Vec::new();
        let mut add = |group, id: &Option<String>, is_counter, values: &[(&str, u64)]| {
            samples.extend(values.iter().map(|&(name, value)| Sample {
                group,
                id: id.clone(),
                name: name.into(),
                value,
                is_counter,
            }));
        };
        let micros = |time: Duration| time.as_micros().try_into().unwrap_or(u64::MAX);
        if let Some(startup) = self.startup.get() {
            let times = [
                ("process_startup_time_us", micros(startup.time)),
                ("process_startup_time_cpu_us", micros(startup.cpu_time)),
            ];
            add("api_server", &None, GAUGE, &times);
        }
        if let Some(launcher) = &self.launcher {
            let missed = [
                ("missed_log_count", launcher.missed_log_lines()),
                ("missed_metrics_count", missed_metrics),
            ];
            add("logger", &None, COUNTER, &missed);
        }
        for ((group, name), &total) in &*self.metrics.requests.lock() {
            add(group, &None, COUNTER, &[(name, total)]);
        }
        for (name, &time) in &*self.metrics.latencies.lock() {
            let both = [
                (*name, micros(time)),
                (&format!("vmm_{name}"), micros(time)),
            ];
            add("latencies_us", &None, GAUGE, &both);
        }
        let Some(vm) = self.vm.get() else {
            return samples;
        };
        if let Ok(Some(store)) = vm.metadata() {
            add("mmds", &None, COUNTER, &store.counters());
        }
        if let Some(stats) = vm.memory.upgrade().map(|memory| memory.stats()) {
            let sizes = [
                ("pages", stats.pages),
                ("resident", stats.resident),
                ("peak", stats.peak),
                ("crypt", stats.crypt),
                ("warm_keys", stats.warm_keys),
                ("exposed", stats.exposed),
                ("disk_keys", stats.kept_keys),
                ("exposed_disk_keys", stats.exposed_keys),
                ("metadata_bytes", stats.metadata_bytes),
                ("locked", vm.wrapped_key().is_some().into()),
            ];
            add(
                "clear",
                &None,
                GAUGE,
                &sizes.map(|(name, size)| (name, size as u64)),
            );
            let events = [
                ("faults", stats.faults),
                ("fault_nanoseconds", stats.fault_nanoseconds),
                ("prefetched", stats.prefetched),
                ("prefetch_hits", stats.prefetch_hits),
                ("evictions", stats.evictions),
                ("bounced", stats.bounced),
                ("hits_seen", stats.hits_seen),
                ("rekeys", stats.rekeys),
            ];
            add("clear", &None, COUNTER, &events);
        }
        for ((kind, id), counters) in &*vm.counters {
            add(kind, id, COUNTER, &counters.read());
        }
        samples
    }
}
