//! `GET /metrics`, as Prometheus text. What a VM has too has the same name.

use control::Report;

pub(crate) fn text(Report { clear, program, .. }: Report) -> String {
    let program = program.unwrap_or_default();
    let gauges = [
        ("pages", clear.pages),
        ("resident", clear.resident),
        ("peak", clear.peak),
        ("crypt", clear.crypt),
        ("warm_keys", clear.warm_keys),
        ("exposed", clear.exposed),
        ("metadata_bytes", clear.metadata_bytes),
        ("locked", clear.locked.into()),
        ("resident_total", program.resident_total),
        ("unprotected", program.unprotected),
        ("processes", program.processes.len()),
    ];
    let counters = [
        ("faults_total", clear.faults),
        ("fault_nanoseconds_total", clear.fault_nanoseconds),
        ("prefetched_total", clear.prefetched),
        ("evictions_total", clear.evictions),
        ("rekeys_total", clear.rekeys),
    ];
    let gauges = gauges.map(|(name, value)| (name, "gauge", value as u64));
    let counters = counters.map(|(name, value)| (name, "counter", value));
    let line = |(name, kind, value)| {
        format!("# TYPE cryptvmm_clear_{name} {kind}\ncryptvmm_clear_{name} {value}\n")
    };
    gauges.into_iter().chain(counters).map(line).collect()
}
