//! `GET /metrics`, in Prometheus' text format.

use control::Report;
use control::metrics::Kind::{Counter, Gauge};
use control::metrics::{family, labels, single};

use crate::store::{KeyStatus, Signer};

pub(super) fn text(signer: &Signer, report: &Report) -> String {
    let keys = signer.status();
    let per_key = |kind, name: &str, value: fn(&KeyStatus) -> Option<u64>| {
        let sample = |key: &KeyStatus| {
            let which = labels(&[("key", &key.label), ("id", &key.id), ("type", &key.kind)]);
            Some((which, value(key)?))
        };
        family(
            kind,
            &format!("signer_{name}"),
            keys.iter().filter_map(sample),
        )
    };
    [
        per_key(Counter, "signatures", |key| Some(key.signatures)),
        per_key(Counter, "refusals", |key| Some(key.refusals)),
        per_key(Gauge, "last_signature_timestamp_seconds", |key| {
            key.last_signed
        }),
        per_key(Gauge, "certificate_expiry_timestamp_seconds", |key| {
            key.expires
        }),
        per_key(Gauge, "retired", |key| Some(key.retired.into())),
        single(Gauge, "signer_locked", report.clear.locked.into()),
        single(Counter, "signer_log_missed", signer.missed_log_lines()),
        report.prometheus(),
    ]
    .concat()
}
