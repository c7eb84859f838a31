//! `cryptvmm metrics`

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use control::metrics::Kind::{Counter, Gauge};
use control::metrics::{family, labels, serve, single};

use crate::messages::print;

/// Prometheus waits for ten.
const PATIENCE: Duration = Duration::from_secs(8);

#[derive(clap::Args)]
pub struct Args {
    /// Serve them as /metrics, to anyone who can reach this address, such as 127.0.0.1:9477
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: Option<SocketAddr>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let Some(address) = args.listen else {
        print(page().trim_end())?;
        return Ok(ExitCode::SUCCESS);
    };
    let listener = TcpListener::bind(address);
    match serve(
        listener.context(format!("cannot listen on {address}"))?,
        page,
    )? {}
}

fn page() -> String {
    let (status, mut all) = (keyring::status(PATIENCE), BTreeMap::<_, Vec<_>>::new());
    for one in &status.members {
        let (member, pid) = (&one.member, one.member.pid.to_string());
        let about = labels(&[
            ("kind", member.kind.word()),
            ("name", &member.name),
            ("pid", &pid),
        ]);
        let mut add = |kind, name: String, value| {
            all.entry((name, kind))
                .or_default()
                .push((about.clone(), value));
        };
        add(Gauge, "up".into(), one.clear.is_some().into());
        if let Some(report) = &one.clear {
            let gauges = report.gauges().into_iter().map(|it| (Gauge, it));
            for (kind, (name, value)) in gauges.chain(report.counters().map(|it| (Counter, it))) {
                add(kind, format!("clear_{name}"), value);
            }
        }
    }
    let of_the_host = [
        Some(single(Gauge, "host_unlisted", status.unlisted.len() as u64)),
        status
            .keyring
            .is_locked()
            .map(|it| single(Gauge, "host_locked", it.into())),
    ];
    let of_members = all
        .into_iter()
        .map(|((name, kind), samples)| family(kind, &name, samples));
    of_the_host
        .into_iter()
        .flatten()
        .chain(of_members)
        .collect()
}
