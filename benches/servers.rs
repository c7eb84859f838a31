//! What servers cost as containers with the default settings, against `encryption=off`.
//!
//! It runs in the lab, on the instruction clock, where load from the network can hang a guest. So
//! each client runs in its server's container, and needs room in Clear too. Arguments choose servers.

use std::io::{stderr, stdout};

use benches::guest::tools::{RUN as TOOL, gather};
use benches::{Cell, Samples, Table, result_path};
use control::ClearStatus;
use integration::containers::{RUN, import, install_engines, once_up};
use integration::containers::{set_operators_file, with_engines};
use integration::{lab_for, role, sh};
use serde_json::json;

/// Together they outlast the calm after which Clear tries a smaller size.
const ROUNDS: usize = 3;

struct Server {
    image: &'static str,
    start: &'static str,
    /// What it says once it serves.
    ready: &'static str,
    /// The command for the client's data, if it needs any.
    prepare: Option<&'static str>,
    /// The client, up to the number of its requests.
    client: &'static str,
    requests: usize,
    address: &'static str,
}

const SERVERS: [Server; 3] = [
    Server {
        image: "nginx",
        start: "nginx sh -c 'exec nginx >/dev/null'",
        ready: "start worker process",
        prepare: None,
        client: "ab -q -c 4 -n",
        requests: 12_000,
        address: "http://127.0.0.1/",
    },
    Server {
        image: "redis",
        start: "redis redis-server --save ''",
        ready: "Ready to accept",
        prepare: None,
        client: "redis-benchmark -q -c 4 -r 100000 -d 100 -t set -n",
        requests: 60_000,
        address: "",
    },
    Server {
        image: "postgres",
        start: "--user postgres -e PGDATA=/tmp/db postgres sh -c 'initdb --no-sync; exec postgres -k /tmp'",
        ready: "ready to accept",
        prepare: Some("pgbench -h /tmp -q -i -s 1"),
        client: "pgbench -h /tmp -n -t",
        requests: 1500,
        address: "",
    },
];

fn main() {
    if role().is_some() {
        return measure();
    }
    let own = std::env::current_exe().expect("own path");
    let command = [own.into()].into_iter().chain(std::env::args_os().skip(1));
    let mut lab = lab_for(command.collect(), "bench");
    with_engines(&mut lab);
    (lab.clock, lab.folder) = (lab::Clock::Instructions, result_path(""));
    lab.environment
        .push(("RESULTS".into(), result_path("").into()));

    let postgres = lab::postgres().expect("PostgreSQL");
    let programs = format!(
        "ab redis-benchmark '{}'/usr/lib/postgresql/*/bin/pgbench",
        postgres.display()
    );
    gather(
        &result_path("clients"),
        &programs,
        &postgres.join("libraries"),
    );
    assert_eq!(lab.run(&mut stdout(), &mut stderr()).expect("the lab"), 0);
}

impl Server {
    /// The seconds of each round.
    fn time(&self, flags: &str) -> Samples {
        let mount = "-v \"$PWD/clients:/opt:ro\" --annotation cryptvmm.ephemeral=/";
        sh(&format!(
            "{RUN} -d --name it {mount} {flags} {}",
            self.start
        ));
        once_up(
            "it",
            &format!("podman logs it 2>&1 | grep '{}'", self.ready),
        );
        let Self {
            client, address, ..
        } = self;
        let load = |requests| format!("{TOOL}{client} {requests} {address} >/dev/null");
        let prepare = self.prepare.map(|it| format!("{TOOL}{it} 2>/dev/null;"));
        let script = format!(
            "{} {}; for round in $(seq {ROUNDS}); do echo $EPOCHREALTIME; {}; done; echo $EPOCHREALTIME",
            prepare.unwrap_or_default(),
            load(self.requests / 4),
            load(self.requests),
        );
        let times = sh(&format!("podman exec it sh -ec '{script}'"));
        let times = Vec::from_iter(times.lines().map(|it| it.parse::<f64>().expect("a time")));
        times.windows(2).map(|pair| pair[1] - pair[0]).collect()
    }
}

fn measure() {
    install_engines();
    set_operators_file(json!({"allow": ["encryption", "ephemeral"]}));
    let method = format!("{ROUNDS} rounds, in the lab: EMULATED, on the instruction clock");
    let columns = [
        "Server",
        "Encryption off, each second",
        "Slowdown",
        "Peak of Clear",
        "Public pages",
    ];
    let mut table = Table::new("servers", &method, &columns);
    let is_named = |server: &Server| std::env::args().any(|word| word == server.image);
    let is_chosen = |server: &&Server| is_named(server) || !SERVERS.iter().any(is_named);
    for server in SERVERS.iter().filter(is_chosen) {
        import(server.image, &[]);
        let ours = server.time("");
        let status = sh("cryptvmm ctl --container $(podman ps -q) status --json");
        let status: ClearStatus = serde_json::from_str(&status).expect("a status");
        sh("podman rm --force --time 0 it");
        let plain = server.time("--annotation cryptvmm.encryption=off");
        sh("podman rm --force --time 0 it");
        let baseline = plain.median();
        table.row([
            Cell::from(server.image),
            plain.map(|seconds| server.requests as f64 / seconds).into(),
            ours.map(|seconds| seconds / baseline).into(),
            status.peak.into(),
            status.public.into(),
        ]);
    }
}
