//! What containers cost beside crun, in the lab. Arguments choose the parts:
//! `start`, `fio` and `tree`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, stderr, stdout};
use std::process::{Command, Stdio};
use std::time::Instant;

use benches::guest::tools::{RUN as TOOL, gather};
use benches::{Cell, Samples, Table, result_path};
use integration::containers::{RUN, image, import, install_engines};
use integration::containers::{set_operators_file, set_up_host, with_engines};
use integration::{Guest, built, lab_for, role, sh};
use lab::Clock;
use serde_json::{Value, json};

/// The variable that gives the number of rounds, in place of three.
const ROUNDS: &str = "ROUNDS";
/// A start often waits, and the instruction clock then jumps by seconds.
const PARTS: [(&str, fn(), Clock); 3] = [
    ("start", start, Clock::Wall),
    ("fio", fio, Clock::Instructions),
    ("tree", tree, Clock::Wall),
];
const JOBS: [(&str, &str); 5] = [
    ("Writes of 1 MiB", "--rw=write --bs=1M --end_fsync=1"),
    ("Reads of 1 MiB", "--rw=read --bs=1M"),
    (
        "Random reads of 4 KiB, 32 at once",
        "--rw=randread --bs=4k --iodepth=32",
    ),
    (
        "Random writes of 4 KiB, 32 at once",
        "--rw=randwrite --bs=4k --iodepth=32",
    ),
    (
        "Random writes of 8 KiB, each synced",
        "--rw=randwrite --bs=8k --fdatasync=1 --io_size=1M",
    ),
];
const OURS: &str = "cryptvmm-oci";
const LAB: &str = "in the lab: EMULATED";

fn main() {
    let is_named = |name: &str| std::env::args().any(|word| word == name);
    let is_any_named = PARTS.iter().any(|(name, ..)| is_named(name));
    for (name, part, clock) in PARTS {
        match role() {
            _ if is_any_named && !is_named(name) => {}
            None => launch(name, clock),
            Some(_) => measure(part),
        }
    }
}

fn launch(part: &str, clock: Clock) {
    let own = std::env::current_exe().expect("own path");
    let mut lab = lab_for(vec![own.into(), part.into()], "bench");
    with_engines(&mut lab);
    lab.modules.extend(["ext4", "loop"].map(String::from));
    (lab.clock, lab.folder) = (clock, result_path(""));
    lab.memory_mib = 6144;
    lab.environment
        .push(("RESULTS".into(), result_path("").into()));
    let rounds = std::env::var_os(ROUNDS).map(|count| (ROUNDS.into(), count));
    lab.environment.extend(rounds);
    gather(&result_path("fio"), "fio", &lab.folder);
    assert_eq!(lab.run(&mut stdout(), &mut stderr()).expect("the lab"), 0);
}

fn rounds() -> usize {
    std::env::var(ROUNDS).map_or(3, |count| count.parse().expect("ROUNDS is a number"))
}

fn measure(part: fn()) {
    install_engines();
    set_up_host();
    set_operators_file(json!({"allow": ["encryption"]}));
    import("busybox", &[]);
    // The lab reads each program from the outer machine once.
    let guest = images::container_guest(false).expect("the guest");
    for file in [&guest.kernel(), &guest.initrd(), &built().binary] {
        fs::read(file).expect("a file of the runtime");
    }
    first_output("crun", "--rm busybox");
    part();
}

/// The seconds to a container's first output, and the most MiB that its VM's process has had by then.
/// `words` are the flags of `podman run`, and the image.
fn first_output(runtime: &str, words: &str) -> (f64, f64) {
    let mut podman = Command::new("podman");
    podman
        .args(["--runtime", runtime, "run", "-i"])
        .args(words.split(' '));
    podman
        .args(["/bin/sh", "-c", "echo up; cat"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let (start, mut line) = (Instant::now(), String::new());
    let mut podman = podman.spawn().expect("podman");
    let mut output = BufReader::new(podman.stdout.take().expect("its output"));
    output.read_line(&mut line).expect("a line");
    let seconds = start.elapsed().as_secs_f64();
    let status: Value = serde_json::from_str(&sh("cryptvmm status --json")).expect("a status");
    let peak = status["members"][0]["pid"].as_u64().map(|pid| {
        sh(&format!(
            "awk '/^VmHWM/ {{print $2 / 1024}}' /proc/{pid}/status"
        ))
    });
    assert!(podman.wait().expect("its end").success() && line == "up\n");
    sh("podman rm --all; podman volume rm --all");
    (
        seconds,
        peak.map_or(0.0, |mib| mib.trim().parse().expect("a number")),
    )
}

fn start() {
    let cases = [
        (
            "--rm, encryption off",
            "--rm --annotation=cryptvmm.encryption=off",
        ),
        ("--rm", "--rm"),
        ("A new layer", "--name=kept"),
        ("A new layer and a new volume", "-v=db:/data"),
        ("--rm and a read-only folder", "--rm -v=/run/lab:/lab:ro"),
    ];
    let method = format!("podman run busybox, {} rounds, {LAB}", rounds());
    let mut table = Table::new(
        "container",
        &method,
        &["With", "crun, s", "Ours, s", "Ratio"],
    );
    for (name, flags) in cases {
        let time = |runtime| first_output(runtime, &format!("{flags} busybox")).0;
        let [theirs, ours, ratio] =
            Samples::paired(rounds(), || (time("crun"), time(OURS))).map(Cell::from);
        table.row([name.into(), theirs, ours, ratio]);
    }
}

fn fio() {
    sh("cp -r fio /run/fio; cd /run; truncate -s 2G host; mkfs.ext4 -q host; mkdir disk; mount -o loop host disk
        cd disk; mkdir volume crun; truncate -s 1G plain; mkfs.ext4 -q -E lazy_itable_init=0 plain");
    let mount = "-d --network none -v /run/fio:/opt:ro";
    sh(&format!(
        "podman run {mount} --name crun -v /run/disk/crun:/data busybox sleep 99999
        {RUN} {mount} --name ours -v /run/disk/volume:/data busybox sleep 99999"
    ));
    let flags = [
        "--memory=1G",
        "--clear-pages=1024..16384",
        "--disk=/run/disk/plain",
        "--share=/run/fio,ro",
    ];
    let mut plain = Guest::linux(&flags).start().booted();
    plain.shell("mkdir -p /opt /data; mount -t virtiofs share0 /opt; mount /dev/vda /data");

    // One fio does all, since its own start is slow here. The first round lets Clear grow.
    let jobs = JOBS
        .map(|(_, job)| format!(" --name=a --stonewall {job}"))
        .concat();
    let common = "--filename=/data/a --size=8M --direct=1 --ioengine=libaio --thread --minimal";
    // The fields are the milliseconds of the reads and of the writes.
    let script = format!(
        "{TOOL}fio {common}{} | cut -d\\; -f9,50",
        jobs.repeat(1 + rounds())
    );
    fs::write("/run/fio/jobs", script).expect("a file");
    let inside = |name| sh(&format!("podman exec {name} sh /opt/jobs"));
    let [theirs, base, ours] =
        [inside("crun"), plain.shell("sh /opt/jobs"), inside("ours")].map(|output| {
            let time = |line: &str| {
                line.split(';')
                    .map(|it| it.parse::<f64>().expect(&output))
                    .sum::<f64>()
            };
            Vec::from_iter(output.lines().skip(JOBS.len()).map(time))
        });

    let method = format!(
        "fio with direct I/O on a file of 8 MiB, {} rounds, {LAB}, on the instruction clock",
        rounds()
    );
    let columns = [
        "Work",
        "crun, ms",
        "Our plain disk, ms",
        "A volume, ms",
        "Ratio",
    ];
    let mut table = Table::new("container-fio", &method, &columns);
    for (index, (name, _)) in JOBS.into_iter().enumerate() {
        let of_job = |all: &Vec<f64>| {
            Samples::from_iter(all.iter().skip(index).step_by(JOBS.len()).copied())
        };
        let ratio = of_job(&ours).map(|time| time / of_job(&base).median());
        let [theirs, base, ours] = [&theirs, &base, &ours].map(|all| of_job(all).into());
        table.row([name.into(), theirs, base, ours, ratio.into()]);
    }
    sh("podman rm --all --force --time 0");
}

fn tree() {
    sh(&format!(
        "mkdir /run/tree; mount -t tmpfs -o nr_inodes=0 tmpfs /run/tree; cp -a {:?}/. /run/tree",
        image("busybox")
    ));
    let columns = [
        "Files",
        "As",
        "crun, s",
        "Ours, s",
        "Our process at its peak, MiB",
    ];
    let (mut table, mut made) = (
        Table::new("container-tree", &format!("one round, {LAB}"), &columns),
        0,
    );
    for count in [0, 100_000, 1_000_000] {
        for number in made..count {
            let folder = format!("/run/tree/files/{}", number / 1000);
            (number % 1000 == 0).then(|| fs::create_dir_all(&folder).expect("a folder"));
            File::create(format!("{folder}/{number}"))
                .and_then(|it| it.set_len(1))
                .expect("a file");
        }
        made = count;
        for (role, words) in [
            ("The image", "--rm --rootfs /run/tree"),
            ("A read-only mount", "--rm -v=/run/tree:/tree:ro busybox"),
        ] {
            let ((theirs, _), (ours, peak)) =
                (first_output("crun", words), first_output(OURS, words));
            let [theirs, ours, peak] =
                [theirs, ours, peak].map(|it| Samples::from_iter([it]).into());
            table.row([count.into(), role.into(), theirs, ours, peak]);
        }
    }
}
