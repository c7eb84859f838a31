//! Databases under load, ended in every way at random moments. No commit that was acknowledged is
//! lost, and the lab's disk never holds a row.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::process::{Command, Stdio};

use aho_corasick::AhoCorasick;
use integration::containers::{RUN, import_changed, install_engines, set_up_host, with_engines};
use integration::{Stream, observe_in_lab, role, sh};
use serde_json::Value;

use super::outcome;

const ROUNDS: u64 = 50;
/// The lab loses its power in these rounds, and is started again.
const POWER_CUTS: [u64; 2] = [17, 34];
/// How many commits each round has had acknowledged. It outlasts a power cut.
const JOURNAL: &str = "acknowledged";

/// Each script runs in the container. `$1` names the round, and rows hold the MD5 sum of `$0`.
struct Database {
    image: &'static str,
    place: &'static str,
    serve: &'static str,
    /// It fails until the server is ready.
    ask: &'static str,
    prepare: &'static str,
    /// It prints a line with only digits for each commit, for ever.
    load: &'static str,
    /// It prints a line for each round: its name, and its count of rows.
    count: &'static str,
}

const POSTGRES: Database = Database {
    image: "postgres",
    place: "/var/lib/postgresql/data",
    serve: "[ -e PG_VERSION ] || initdb .; exec postgres -D . -k /tmp",
    ask: "psql -c select",
    prepare: r#"pgbench -i -I dtp; psql -v ON_ERROR_STOP=1 -c "
        insert into pgbench_branches values (1, 0);
        insert into pgbench_tellers select n, 1, 0 from generate_series(1, 10) n;
        insert into pgbench_accounts select n, 1, 0 from generate_series(1, 100) n;
        alter table pgbench_history add round text default current_setting('application_name'),
                                    add word text default md5('$0')""#,
    load: r"{ pgbench --show-script tpcb-like 2>&1 | sed '/^--/d; s/100000/100/'; echo '\shell echo 1'; } |
        PGAPPNAME=$1 pgbench -n -f - -T 99999",
    count: "psql -AtF ' ' -c 'select round, count(*) from pgbench_history
        where (select sum(delta) from pgbench_history) = (select sum(abalance) from pgbench_accounts) group by 1'",
};

const REDIS: Database = Database {
    image: "redis",
    place: "/data",
    serve: "exec redis-server --appendonly yes --appendfsync always",
    ask: "redis-cli -e dbsize",
    prepare: "",
    load: "redis-cli -r -1 rpush $1 $(printf $0 | md5sum | cut -c-32)",
    count: "for round in $(redis-cli keys '*'); do echo $round $(redis-cli llen $round); done",
};

#[test]
#[ignore = "test-full"]
fn postgresql_under_pgbench_loses_no_commit() {
    prove(&POSTGRES);
}

#[test]
#[ignore = "test-full"]
fn redis_with_appendfsync_always_loses_no_commit() {
    prove(&REDIS);
}

fn prove(database: &Database) {
    if role().is_some() {
        return database.survive();
    }
    let with_a_disk = |lab: &mut lab::Lab| {
        with_engines(lab);
        lab.modules.extend(["ext4", "loop"].map(String::from));
        lab.retries += 2;
    };
    let mut copies = BTreeMap::new();
    observe_in_lab(with_a_disk, |label, _, folder| {
        let word = sh(&format!("printf {label} | md5sum | cut -c-32"));
        let disk = fs::read(folder.join("disk")).unwrap();
        copies.insert(
            label.to_owned(),
            AhoCorasick::new([word.trim()])
                .unwrap()
                .find_iter(&disk)
                .count(),
        );
    });
    println!("copies of a row on the lab's disk: {copies:?}");
    assert!(copies["ours"] == 0 && copies["crun"] >= 20);
}

/// Puts all that the engine and the host keep on one disk of the lab.
fn boot_host() {
    install_engines();
    sh("[ -e disk ] || { truncate -s 1G disk; mkfs.ext4 -q disk; }; mkdir /run/disk; mount -o loop disk /run/disk
        for folder in /var/tmp /var/lib/containers /var/lib/cryptvmm; do
            mkdir -p /run/disk$folder; mount --bind /run/disk$folder $folder
        done");
    match fs::exists(JOURNAL).unwrap() {
        true => _ = sh("cp key /run/key; cryptvmm unlock --identity /run/key"),
        false => set_up_host(),
    }
}

fn acknowledged() -> Vec<u64> {
    let journal = fs::read_to_string(JOURNAL).unwrap();
    journal.lines().map(|line| line.parse().unwrap()).collect()
}

fn note(commits: usize) {
    let mut journal = File::options().append(true).open(JOURNAL).unwrap();
    writeln!(journal, "{commits}")
        .and_then(|()| journal.sync_all())
        .unwrap();
}

impl Database {
    fn survive(&self) {
        boot_host();
        if !fs::exists(JOURNAL).unwrap() {
            let place = self.place;
            let instructions = [
                "USER postgres",
                "ENV PGHOST=/tmp",
                "STOPSIGNAL SIGINT",
                &format!("WORKDIR {place}"),
            ];
            import_changed(
                self.image,
                &format!("install -d -o 70 -g 70 -m 700 .{place}"),
                &instructions,
            );
            self.create(RUN, "ours");
            sh(&format!("cp /run/key key; touch {JOURNAL}; sync"));
        }
        for round in acknowledged().len() as u64..ROUNDS {
            self.check();
            self.suffer(round, &mut fastrand::Rng::with_seed(round));
        }
        self.check();
        let image = |label| {
            sh(&format!("podman stop -t 600 {label}; sync; sync disk"));
            lab::request_image(label).unwrap();
        };
        image("ours");
        self.create("podman run", "crun");
        let (mut client, mut commits) = self.load("crun", 0);
        (0..20).for_each(|_| _ = commits.until("\n"));
        image("crun");
        client.wait().unwrap();
    }

    fn create(&self, run: &str, name: &str) {
        let Self {
            image,
            place,
            serve,
            ..
        } = self;
        sh(&format!(
            "{run} -d --name {name} --network none -v {name}:{place} {image} sh -c '{serve}'"
        ));
        self.once_up(name, self.prepare);
    }

    /// Runs `script` once the server is ready. It fails if the container ends first.
    fn once_up(&self, name: &str, script: &str) -> String {
        let wait = format!("until {} >/dev/null 2>&1; do sleep 1; done", self.ask);
        fs::write("/run/script", format!("{wait}\n{script}")).unwrap();
        sh(&format!(
            "podman exec {name} sh -ec \"$(cat /run/script)\" {name}"
        ))
    }

    fn load(&self, name: &str, round: u64) -> (std::process::Child, Stream) {
        let mut podman = Command::new("podman");
        podman.args([
            "exec",
            name,
            "sh",
            "-c",
            self.load,
            name,
            &round.to_string(),
        ]);
        let mut client = podman
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let commits = Stream::collect(client.stdout.take().unwrap());
        (client, commits)
    }

    /// Starts the database if it has ended, and finds in it all that it has acknowledged.
    fn check(&self) {
        sh("podman start ours");
        let counts = self.once_up("ours", self.count);
        let pair = |line: &str| {
            line.split_once(' ')
                .map(|(a, b)| (a.parse().unwrap(), b.parse().unwrap()))
        };
        let stored: BTreeMap<usize, u64> = counts.lines().filter_map(pair).collect();
        for (round, commits) in acknowledged().into_iter().enumerate() {
            assert!(
                stored.get(&round) >= Some(&commits),
                "round {round} had {commits}: {stored:?}"
            );
        }
    }

    fn suffer(&self, round: u64, rng: &mut fastrand::Rng) {
        let (mut client, mut commits) = self.load("ours", round);
        let count = |text: String| text.lines().filter(|it| it.parse::<u64>().is_ok()).count();
        (0..rng.usize(2..40)).for_each(|_| _ = commits.until("\n"));
        assert!(count(commits.text()) > 0);
        if POWER_CUTS.contains(&round) {
            note(count(commits.text()));
            fs::write("/proc/sysrq-trigger", "b").unwrap();
        }
        let status: Value = serde_json::from_str(&sh("cryptvmm status --json")).unwrap();
        let kill_vm = format!("kill -KILL {}", status["members"][0]["pid"]);
        let unlock = "cryptvmm unlock --identity /run/key";
        let ends = [
            "podman restart -t 600 ours".into(),
            "podman kill ours".into(),
            format!("{kill_vm}; podman wait ours"),
            format!("cryptvmm lock; {unlock}; podman kill ours"),
            format!("cryptvmm lock; cryptvmm wipe; podman wait ours; {unlock}"),
            "cryptvmm ctl --container ours wipe; podman wait ours".into(),
        ];
        let end: &String = &ends[usize::try_from(round).unwrap() % ends.len()];
        let (status, _, said) = outcome(&format!("set -e; {end}"));
        assert_eq!(status, 0, "{end}: {said}");
        client.wait().unwrap();
        note(count(commits.whole()));
        println!(
            "round {round}: {} commits, then {end}",
            acknowledged().last().unwrap()
        );
    }
}
