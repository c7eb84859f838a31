//! The counters, as Firecracker's lines of JSON and as Prometheus text.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use control::metrics::Kind::{self, Counter, Gauge};
use control::metrics::{family, labels};
use serde_json::json;

use super::metrics::fields;
use super::state::{Api, FIRECRACKER_VERSION};

struct Sample {
    group: &'static str,
    id: Option<String>,
    name: String,
    value: u64,
    kind: Kind,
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
                if sample.kind == Counter {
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
        let about = labels(&[
            ("id", &self.id),
            ("state", self.state()),
            ("version", env!("CARGO_PKG_VERSION")),
            ("api_version", FIRECRACKER_VERSION),
        ]);
        let mut text = family(Gauge, "info", [(about, 1)]);
        let missed = self.metrics.output.lock().missed;
        let mut samples = self.samples(missed);
        samples.sort_by_key(|sample| (sample.group, sample.name.clone()));
        for same in samples.chunk_by(|a, b| (a.group, &a.name) == (b.group, &b.name)) {
            let name = match same[0].kind {
                Counter => same[0].name.trim_end_matches("_count"),
                Gauge => &same[0].name,
            };
            let labelled = same.iter().map(|Sample { id, value, .. }| {
                let labels = id.as_ref().map(|id| labels(&[("id", id)]));
                (labels.unwrap_or_default(), *value)
            });
            text += &family(same[0].kind, &format!("{}_{name}", same[0].group), labelled);
        }
        text
    }

    fn samples(&self, missed_metrics: u64) -> Vec<Sample> {
        let mut samples = Vec::new();
        let mut add = |group, id: &Option<String>, kind, values: &[(&str, u64)]| {
            samples.extend(values.iter().map(|&(name, value)| Sample {
                group,
                id: id.clone(),
                name: name.into(),
                value,
                kind,
            }));
        };
        let micros = |time: Duration| time.as_micros().try_into().unwrap_or(u64::MAX);
        if let Some(startup) = self.startup.get() {
            let times = [
                ("process_startup_time_us", micros(startup.time)),
                ("process_startup_time_cpu_us", micros(startup.cpu_time)),
            ];
            add("api_server", &None, Gauge, &times);
        }
        if let Some(launcher) = &self.launcher {
            let missed = [
                ("missed_log_count", launcher.missed_log_lines()),
                ("missed_metrics_count", missed_metrics),
            ];
            add("logger", &None, Counter, &missed);
        }
        for ((group, name), &total) in &*self.metrics.requests.lock() {
            add(group, &None, Counter, &[(name, total)]);
        }
        for (name, &time) in &*self.metrics.latencies.lock() {
            let both = [
                (*name, micros(time)),
                (&format!("vmm_{name}"), micros(time)),
            ];
            add("latencies_us", &None, Gauge, &both);
        }
        let Some(vm) = self.vm.get() else {
            return samples;
        };
        if let Ok(Some(store)) = vm.metadata() {
            add("mmds", &None, Counter, &store.counters());
        }
        if let Ok(report) = vm.lifecycle().report() {
            add("clear", &None, Gauge, &report.gauges());
            add("clear", &None, Counter, &report.counters());
        }
        for ((kind, id), counters) in &*vm.counters {
            add(kind, id, Counter, &counters.read());
        }
        samples
    }
}
