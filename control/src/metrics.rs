//! `GET /metrics`, in Prometheus' text format. A figure has the same name for every subject.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;

use crate::connections::MAX_HEAD;
use crate::text::metric_label;
use crate::types::Report;

/// How a figure moves.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// It rises and falls.
    Gauge,
    /// It only rises. Its name gets `_total`.
    Counter,
}

/// One metric, under its `name` less `cryptvmm_`. Each sample has its [`labels`].
pub fn family(kind: Kind, name: &str, samples: impl IntoIterator<Item = (String, u64)>) -> String {
    let (name, kind) = match kind {
        Kind::Gauge => (name.into(), "gauge"),
        Kind::Counter => (format!("{name}_total"), "counter"),
    };
    let line = |(labels, value)| format!("cryptvmm_{name}{labels} {value}\n");
    let lines: String = samples.into_iter().map(line).collect();
    format!("# TYPE cryptvmm_{name} {kind}\n{lines}")
}

/// The same, with one sample and no labels.
pub fn single(kind: Kind, name: &str, value: u64) -> String {
    family(kind, name, [(String::new(), value)])
}

/// The labels of a sample, from their names and any texts.
pub fn labels(pairs: &[(&str, &str)]) -> String {
    let pair = |(name, text): &(&str, &str)| format!("{name}=\"{}\"", metric_label(text));
    format!("{{{}}}", Vec::from_iter(pairs.iter().map(pair)).join(","))
}

impl Report {
    /// The figures that rise and fall.
    pub fn gauges(&self) -> Vec<(&'static str, u64)> {
        let clear = &self.clear;
        let of_all = [
            ("pages", clear.pages),
            ("least_pages", clear.least_pages),
            ("most_pages", clear.most_pages),
            ("resident", clear.resident),
            ("peak", clear.peak),
            ("crypt", clear.crypt),
            ("public", clear.public),
            ("warm_keys", clear.warm_keys),
            ("exposed", clear.exposed),
            ("disk_keys", clear.disk_keys),
            ("exposed_disk_keys", clear.exposed_disk_keys),
            ("metadata_bytes", clear.metadata_bytes),
            ("locked", clear.locked.into()),
        ];
        let of_a_program = self.program.iter().flat_map(|program| {
            [
                ("resident_total", program.resident_total),
                ("unprotected", program.unprotected),
                ("processes", program.processes.len()),
            ]
        });
        let all = of_all.into_iter().chain(of_a_program);
        all.map(|(name, value)| (name, value as u64)).collect()
    }

    /// Those that only rise.
    pub fn counters(&self) -> [(&'static str, u64); 8] {
        let clear = &self.clear;
        [
            ("faults", clear.faults),
            ("fault_nanoseconds", clear.fault_nanoseconds),
            ("prefetched", clear.prefetched),
            ("prefetch_hits", clear.prefetch_hits),
            ("evictions", clear.evictions),
            ("bounced", clear.bounced),
            ("hits_seen", clear.hits_seen),
            ("rekeys", clear.rekeys),
        ]
    }

    /// Both, as `cryptvmm_clear_*`.
    pub fn prometheus(&self) -> String {
        let gauge = |(name, value)| single(Kind::Gauge, &format!("clear_{name}"), value);
        let counter = |(name, value)| single(Kind::Counter, &format!("clear_{name}"), value);
        let gauges = self.gauges().into_iter().map(gauge);
        gauges.chain(self.counters().map(counter)).collect()
    }
}

/// Answers `GET /metrics` with a `page`, and nothing else. It makes one page at a time.
pub fn serve(listener: std::net::TcpListener, page: fn() -> String) -> io::Result<Infallible> {
    let answer = move || async move {
        let made = tokio::task::spawn_blocking(page).await;
        made.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    let service = TowerToHyperService::new(Router::new().route("/metrics", get(answer)));
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().max_blocking_threads(1).build()?;
    runtime.block_on(async {
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;
        loop {
            let Ok((client, _)) = listener.accept().await else {
                // It is out of descriptors, until silent clients time out.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new()).max_buf_size(MAX_HEAD);
            tokio::spawn(http.serve_connection(TokioIo::new(client), service.clone()));
        }
    })
}
