//! The part that runs beside the guest: boots it, and times its work.

use std::io::{Read, Write};
use std::mem::discriminant;
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::sync::mpsc::channel;
use std::thread;
use std::time::{Duration, Instant};

use images::{GUEST_ADDRESS, HOST_ADDRESS};
use integration::{Guest, Launch, built, fetch, role, stdout_of};

use super::tools::{ARCHIVE, RUN};
use super::{BEAT, IS_NATIVE, Outcome, ROLE, Ram, Trial, Work};

const BOOT_CLEAR: usize = 32_768;
const MIB: usize = 1 << 20;
/// Ten times the slowest request. On the lab's clock, each second of a hung guest takes twenty.
const HUNG: Duration = Duration::from_secs(3);

/// Call it first in `main`. In the process that [`run`](super::run) starts, it does not return.
pub fn serve_if_relaunched() {
    if role().as_deref() != Some(ROLE) {
        return;
    }
    thread::spawn(|| {
        loop {
            thread::sleep(BEAT);
            println!();
        }
    });
    let plan = std::fs::read(ROLE).expect("the trials");
    let trials: Vec<Trial> = serde_json::from_slice(&plan).expect("the trials");
    let shares_a_boot = |one: &Trial, next: &Trial| {
        discriminant(&one.ram) == discriminant(&next.ram)
            && ![one.work, next.work].contains(&Work::Boot)
    };
    for trials in trials.chunk_by(shares_a_boot) {
        let report = |outcome: Outcome| println!("{}", serde_json::json!(outcome));
        match trials[0] {
            Trial {
                work: Work::Boot,
                ram,
                ..
            } => report(boot(ram)),
            Trial { ram, .. } => Bench::start(ram).run(trials, report),
        }
    }
    std::process::exit(0);
}

fn launch(ram: Ram, clear_pages: usize, more: &[&str]) -> Launch {
    let clear = format!("--clear-pages={clear_pages}");
    let flags = match ram {
        Ram::Plain => vec!["--encryption=off"],
        Ram::Adaptive(_) => vec![&clear, "--key-root=memory"],
        Ram::Strict(_) => vec![&clear, "--key-root=memory", "--public-pages=off"],
        Ram::Fifo(_) => vec![
            &clear,
            "--key-root=memory",
            "--public-pages=off",
            "--policy=fifo",
        ],
        Ram::CpuRoot(_) => vec![&clear, "--key-root=cpu"],
        Ram::Qemu => return qemu(),
    };
    Guest::linux(&[&flags, more].concat())
}

/// The same guest on the same tap, without vhost. It has no disks, so it can only serve HTTP.
fn qemu() -> Launch {
    let (mut qemu, image) = (Command::new("qemu-system-x86_64"), &built().guest);
    let machine = "-M microvm,rtc=off -accel kvm -cpu host -m 256 -nodefaults -display none \
        -serial stdio -global virtio-mmio.force-legacy=false -device virtio-net-device,netdev=net \
        -netdev tap,id=net,ifname=tap0,script=no,downscript=no -append";
    qemu.args(machine.split(' ')).arg("console=ttyS0 quiet");
    qemu.arg("-kernel").arg(image.kernel());
    qemu.arg("-initrd").arg(image.initrd());
    drop(Guest::linux(&[]).with_tap());
    Launch::at(qemu, "".as_ref())
}

fn boot(ram: Ram) -> Outcome {
    let launch = launch(ram, ram.pages().unwrap_or(0), &[]).with_tap();
    let start = Instant::now();
    let mut guest = launch.start();
    guest.console.until("nginx serves");
    fetch("/").expect("nginx's answer");
    outcome(&guest, ram, (0, 0), start.elapsed().as_secs_f64())
}

/// Faults, and pages opened.
fn counters(guest: &Guest, ram: Ram) -> (u64, u64) {
    let status = ram.pages().map(|_| guest.status());
    status.map_or((0, 0), |s| (s.faults, s.faults + s.prefetched))
}

fn outcome(guest: &Guest, ram: Ram, before: (u64, u64), seconds: f64) -> Outcome {
    let after = counters(guest, ram);
    let maps = std::fs::read_to_string(guest.proc("smaps")).expect("the VMM's memory map");
    Outcome {
        seconds,
        faults: after.0 - before.0,
        opened: after.1 - before.1,
        own_kib: own_kib(&maps, "Rss"),
        private_kib: own_kib(&maps, "Anonymous"),
        advice: None,
    }
}

/// Clear is what a userfaultfd watches, and the guest's RAM and the arena are the only large maps.
fn own_kib(smaps: &str, counted: &str) -> usize {
    const LARGE_KIB: usize = 128 << 10;
    let (mut total, mut size, mut resident) = (0, 0, 0);
    for (field, value) in smaps.lines().filter_map(|line| line.split_once(':')) {
        let kib = || value.trim_end_matches("kB").trim().parse().expect("a size");
        match field {
            "Size" => size = kib(),
            _ if field == counted => resident = kib(),
            "VmFlags" if size < LARGE_KIB && !value.contains(" um") => total += resident,
            _ => {}
        }
    }
    total
}

struct Bench {
    guest: Guest,
    _disk: tempfile::NamedTempFile,
}

impl Bench {
    fn start(ram: Ram) -> Self {
        // In the lab the current folder is the outer machine's, whose disk takes no lab time.
        let folder = if *IS_NATIVE { "." } else { "/run" };
        let disk = tempfile::NamedTempFile::new_in(folder).expect("a temporary file");
        let noise: Vec<_> = (0..MIB).map(|_| fastrand::u8(..)).collect();
        (0..64).for_each(|_| (&disk).write_all(&noise).expect("room for a disk"));
        let disks = [format!("{ARCHIVE},ro"), disk.path().display().to_string()];
        let flags = ["--disk", &disks[0], "--disk", &disks[1]];
        let launch = launch(ram, BOOT_CLEAR, &flags);
        if ram == Ram::Qemu {
            let guest = launch.start().booted();
            return Self { guest, _disk: disk };
        }
        let launch = launch.with_tap();
        let mut guest = launch.start().booted();
        let set_up = "tar -xf /dev/vda -C / && nginx -c /opt/nginx.conf && sleep 5 && echo ready";
        assert_eq!(guest.shell(set_up), "ready");
        Self { guest, _disk: disk }
    }

    fn run(&mut self, trials: &[Trial], report: impl Fn(Outcome)) {
        let mut has_served = false;
        for rounds in trials.chunk_by(Trial::eq) {
            let trial = rounds[0];
            let is_http = [Work::Http, Work::Advise].contains(&trial.work);
            if is_http && !std::mem::replace(&mut has_served, true) {
                if trial.ram.pages().is_some() {
                    self.guest.api().resize(BOOT_CLEAR).expect("resize");
                }
                // Closed connections linger. Until the guest has its fill of them, its working set grows.
                requests(1100, "http");
            }
            if let Some(pages) = trial.ram.pages() {
                self.guest.api().resize(pages).expect("resize");
            }
            self.prepare(trial);
            for _ in rounds {
                let before = counters(&self.guest, trial.ram);
                let advice = (trial.work.watched()).map(|work| self.advise(work, trial));
                let seconds = self.time(trial);
                let outcome = outcome(&self.guest, trial.ram, before, seconds);
                report(Outcome { advice, ..outcome });
            }
        }
    }

    fn prepare(&mut self, trial: Trial) {
        let Trial { work, amount, .. } = trial;
        let fill = match work {
            Work::Bzip2 | Work::AdviseBzip2 => {
                let kib = Trial::new(Work::Bzip2, trial.ram).amount;
                format!("cat /opt/lib* /lib/lib* | head -c {}", kib << 10)
            }
            Work::Send => format!("head -c {} /dev/vdb", amount * MIB),
            Work::Advise | Work::AdviseSqlite => return,
            _ => "true".into(),
        };
        self.guest.shell(&format!("{fill} >/srv/data"));
        self.time(trial);
    }

    /// Does the work, and returns its seconds.
    fn time(&mut self, Trial { work, amount, .. }: Trial) -> f64 {
        match work {
            Work::Http => requests(amount, "http"),
            Work::Https => requests(amount, "https"),
            Work::Sqlite | Work::Bzip2 => self.in_the_guest(&job(work, amount)),
            Work::Disk => self.in_the_guest(&format!(
                "dd if=/dev/vdb of=/dev/vdb bs=256k count={0} seek={0} conv=fsync 2>/dev/null",
                4 * amount
            )),
            Work::Receive => {
                let listener = TcpListener::bind((HOST_ADDRESS, 0)).expect("the tap's address");
                let port = listener.local_addr().expect("a port").port();
                let sender = thread::spawn(move || {
                    let mut stream = listener.accept()?.0;
                    let chunk = vec![7; MIB];
                    (0..amount).try_for_each(|_| stream.write_all(&chunk))?;
                    stream.shutdown(std::net::Shutdown::Write)?;
                    stream.read(&mut [0])
                });
                let sink = "dd of=/dev/null bs=64k";
                let seconds =
                    self.in_the_guest(&format!("nc {HOST_ADDRESS} {port} -e {sink} 2>/dev/null"));
                sender.join().expect("the sender").expect("the guest reads");
                seconds
            }
            Work::Send => {
                let (start, (sender, fetched)) = (Instant::now(), channel());
                thread::spawn(move || sender.send(fetch("/data")));
                let file = fetched.recv_timeout(HUNG).expect("a guest that answers");
                assert_eq!(file.expect("the file").len(), amount * MIB);
                start.elapsed().as_secs_f64()
            }
            Work::Boot | Work::Advise | Work::AdviseSqlite | Work::AdviseBzip2 => 0.0,
        }
    }

    fn in_the_guest(&mut self, command: &str) -> f64 {
        let line = format!("start=$EPOCHREALTIME; {command} && echo $start $EPOCHREALTIME");
        let output = self.guest.shell(&line);
        match output
            .split(' ')
            .map(str::parse)
            .collect::<Vec<Result<f64, _>>>()[..]
        {
            [Ok(start), Ok(end)] => end - start,
            _ => panic!("{command}: {output}"),
        }
    }

    /// Watches the same rounds of `work` that are timed.
    fn advise(&mut self, work: Work, trial: Trial) -> control::Advice {
        let (api, period) = (self.guest.api(), Duration::from_millis(trial.amount as u64));
        let spawn = || ab(1_000_000, "http").stdout(Stdio::null()).spawn();
        let load = (work == Work::Http).then(|| spawn().expect("ab"));
        let watcher = thread::spawn(move || {
            thread::sleep(period / 4);
            let advice = api.advise_until_settled(period, drop);
            // A round in a small Clear could take an hour to end.
            api.resize(BOOT_CLEAR).expect("resize");
            advice
        });
        while load.is_none() && !watcher.is_finished() {
            self.time(Trial::new(work, trial.ram));
        }
        let advice = watcher.join().expect("the watcher");
        if let Some(mut load) = load {
            assert!(matches!(load.try_wait(), Ok(None)), "the load has stopped");
            drop(load.kill().and_then(|()| load.wait()));
        }
        advice.expect("advice")
    }
}

/// The guest's command for [`Work::Sqlite`] or [`Work::Bzip2`].
fn job(work: Work, amount: usize) -> String {
    match work {
        Work::Sqlite => format!(
            "rm -f /tmp/db && {RUN}sqlite3 /tmp/db 'create table t(a, b); \
             create index i on t(b); insert into t \
             select value, hex(randomblob(16)) from generate_series(1, {amount})'"
        ),
        _ => format!("{RUN}bzip2 -9 </srv/data >/dev/null"),
    }
}

fn ab(count: usize, scheme: &str) -> Command {
    let mut ab = Command::new("ab");
    ab.args([
        "-q",
        "-s",
        &HUNG.as_secs().to_string(),
        "-n",
        &count.to_string(),
    ]);
    ab.arg(format!("{scheme}://{GUEST_ADDRESS}/"));
    ab
}

fn requests(count: usize, scheme: &str) -> f64 {
    let report = stdout_of(&mut ab(count, scheme));
    count as f64 * crate::ab::seconds_each(&report, count)
}

#[cfg(test)]
mod tests {
    #[test]
    fn own_memory_leaves_out_the_guest_the_arena_and_clear_and_nothing_else() {
        let map = |size, resident, flags| {
            format!("1-2 rw-p 0 00:00 0\nSize: {size} kB\nRss: {resident} kB\nVmFlags: {flags}\n")
        };
        let maps = [
            map(5000, 3000, "rd ex"),
            map(262_144, 90_000, "rd wr hg"),
            map(4352, 100, "rd wr um nh"),
            map(2048, 16, "rd wr nh"),
        ];
        assert_eq!(super::own_kib(&maps.concat(), "Rss"), 3016);
    }
}
