//! `GET /metrics`, in Prometheus' text format.

use control::text::metric_label;

use crate::{KeyStatus, Signer};

struct PerKey {
    name: &'static str,
    value: fn(&KeyStatus) -> Option<u64>,
}

const PER_KEY: [PerKey; 5] = [
    PerKey {
        name: "signatures_total",
        value: |key| Some(key.signatures),
    },
    PerKey {
        name: "refusals_total",
        value: |key| Some(key.refusals),
    },
    PerKey {
        name: "last_signature_timestamp_seconds",
        value: |key| key.last_signed,
    },
    PerKey {
        name: "certificate_expiry_timestamp_seconds",
        value: |key| key.expires,
    },
    PerKey {
        name: "retired",
        value: |key| Some(key.retired.into()),
    },
];

pub(super) fn text(signer: &Signer, is_locked: bool) -> String {
    let keys = signer.status();
    let per_key = PER_KEY.iter().map(|PerKey { name, value }| {
        let sample = |key| Some((labels(key), value(key)?));
        family(name, keys.iter().filter_map(sample))
    });
    let single = |name, value| family(name, [(String::new(), value)]);
    let of_all = [
        single("locked", is_locked.into()),
        single("log_missed_total", signer.missed_log_lines()),
    ];
    per_key.chain(of_all).collect()
}

fn family(name: &str, samples: impl IntoIterator<Item = (String, u64)>) -> String {
    let is_counter = name.ends_with("_total");
    let kind = if is_counter { "counter" } else { "gauge" };
    let line = |(labels, value)| format!("cryptvmm_signer_{name}{labels} {value}\n");
    let lines: String = samples.into_iter().map(line).collect();
    format!("# TYPE cryptvmm_signer_{name} {kind}\n{lines}")
}

fn labels(key: &KeyStatus) -> String {
    let (label, id, kind) = (metric_label(&key.label), &key.id, &key.kind);
    format!(r#"{{key="{label}",id="{id}",type="{kind}"}}"#)
}
