//! Measurements of the demo guest.
//!
//! They run on hardware KVM, in a network namespace of their own, where this user has that; and
//! otherwise in the lab, on the instruction clock. There a guest under network load hangs now and
//! then (docs/lab.md), so trials are short and those that are left start again.

mod inside;
pub mod tools;

use std::collections::VecDeque;
use std::env::current_exe;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

pub use inside::serve_if_relaunched;
use integration::{built, cryptvmm};
use serde::{Deserialize, Serialize};

const ROLE: &str = "trials";
/// In real time a beat takes some 5 s, and minutes once a hung guest all but stops the lab's clock.
const BEAT: Duration = Duration::from_millis(250);
const SILENCE: Duration = Duration::from_secs(60);
const ATTEMPTS: usize = 8;

/// Whether guests run on hardware. The lab's KVM looks like it, from inside.
pub static IS_NATIVE: LazyLock<bool> = LazyLock::new(|| {
    !std::path::Path::new("/run/lab").exists()
        && vmm::kvm::check().is_ok()
        && memory_backend::host::check_userfaultfd().is_ok()
});

/// What a guest does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Work {
    /// Requests for a small page, one at a time, with a connection for each.
    Http,
    /// The same with a full TLS handshake: X25519, and an RSA key of 2048 bits.
    Https,
    /// Rows inserted into a table with an index on random text.
    Sqlite,
    /// KiB of programs compressed with `bzip2 -9`.
    Bzip2,
    /// MiB copied from one part of a disk to another, through the guest's page cache.
    Disk,
    /// MiB that the guest receives over TCP.
    Receive,
    /// MiB that its nginx sends from a file.
    Send,
    /// A boot, as far as nginx's first answer.
    Boot,
    /// Milliseconds for which `advise` first watches [`Work::Http`].
    Advise,
    /// The same for [`Work::Sqlite`], done over and over.
    AdviseSqlite,
    /// And for [`Work::Bzip2`].
    AdviseBzip2,
}

impl Work {
    /// The work that it watches, if it is advice.
    pub fn watched(self) -> Option<Self> {
        match self {
            Self::Advise => Some(Self::Http),
            Self::AdviseSqlite => Some(Self::Sqlite),
            Self::AdviseBzip2 => Some(Self::Bzip2),
            _ => None,
        }
    }
}

/// A guest's RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ram {
    /// `--encryption off`
    Plain,
    /// A Clear of this many pages, with the default policy.
    Adaptive(usize),
    /// The same with `--public-pages off`.
    Strict(usize),
    /// And also with `--policy fifo`, as in the papers.
    Fifo(usize),
    /// The default policy, with the root in the CPU and not in memory.
    CpuRoot(usize),
    /// Plain RAM in QEMU's `microvm`, and not in our monitor.
    Qemu,
}

impl Ram {
    /// The size of Clear.
    pub fn pages(self) -> Option<usize> {
        match self {
            Self::Plain | Self::Qemu => None,
            Self::Adaptive(pages)
            | Self::Strict(pages)
            | Self::Fifo(pages)
            | Self::CpuRoot(pages) => Some(pages),
        }
    }
}

/// One timed round. The first of its kind in a row of them follows one that is not timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trial {
    /// What is done.
    pub work: Work,
    /// On what.
    pub ram: Ram,
    /// How much of it, in the work's units.
    pub amount: usize,
}

impl Trial {
    /// A round that takes some seconds of real time.
    pub fn new(work: Work, ram: Ram) -> Self {
        let in_the_lab = match (work, ram) {
            (Work::Http, Ram::Strict(..768) | Ram::Fifo(..1024)) => 3,
            (Work::Http, Ram::Adaptive(..512) | Ram::Strict(..1024) | Ram::Fifo(..1536)) => 20,
            (Work::Http, _) => 300,
            (Work::Https, Ram::Adaptive(..2048)) => 5,
            (Work::Https, _) => 20,
            (Work::Sqlite, _) => 10_000,
            (Work::Bzip2, _) => 300,
            (Work::Disk | Work::Receive | Work::Send, _) => 8,
            (Work::Boot, _) => 1,
            (Work::Advise | Work::AdviseSqlite | Work::AdviseBzip2, _) => 500,
        };
        let scale = match work {
            _ if !*IS_NATIVE => 1,
            Work::Boot => 1,
            Work::Http | Work::Https => 100,
            Work::Disk | Work::Receive | Work::Send => 4,
            _ => 20,
        };
        let amount = in_the_lab * scale;
        Self { work, ram, amount }
    }
}

/// What a trial took.
#[derive(Debug, Serialize, Deserialize)]
pub struct Outcome {
    /// The time.
    pub seconds: f64,
    /// Faults meanwhile.
    pub faults: u64,
    /// Pages brought in meanwhile, by faults and on guesses.
    pub opened: u64,
    /// The VMM's resident memory afterwards, apart from the guest's RAM, Clear and the arena.
    pub own_kib: usize,
    /// The part of that which is not the shared code of the program and its libraries.
    pub private_kib: usize,
    /// For [`Work::Advise`].
    pub advice: Option<control::Advice>,
}

/// Where guests run, in words.
pub fn place() -> &'static str {
    if *IS_NATIVE {
        "on hardware KVM"
    } else {
        "EMULATED, in the lab, on the instruction clock"
    }
}

/// Runs `trials` in their order. Neighbours with the same policy share a boot.
pub fn run(trials: &[Trial], mut report: impl FnMut(Trial, Outcome)) {
    let (mut left, mut failures) = (VecDeque::from_iter(trials.iter().copied()), 0);
    let folder = tempfile::tempdir().expect("a temporary folder");
    tools::pack(folder.path());
    while !left.is_empty() {
        let mut host = if *IS_NATIVE {
            let mut isolated = Command::new("unshare");
            isolated.args(["--map-root-user", "--net"]);
            isolated
        } else {
            let mut lab = cryptvmm(&["lab", "--clock=instructions", "--timeout=1000000"]);
            lab.arg("--");
            lab
        };
        let plan = serde_json::json!(left).to_string();
        std::fs::write(folder.path().join(ROLE), plan).expect("a temporary file");
        host.arg(current_exe().expect("own path"));
        host.envs(built().environment(ROLE));
        follow(host.current_dir(&folder), |outcome| {
            report(left.pop_front().expect("a trial"), outcome);
            failures = 0;
        });
        if let Some(trial) = left.front() {
            failures += 1;
            assert!(!*IS_NATIVE && failures < ATTEMPTS, "{trial:?} failed");
            eprintln!("The guest hung or failed in {trial:?}. Starting the lab again.");
        }
    }
}

/// Passes on each outcome that `host` prints, until it ends or falls silent.
fn follow(host: &mut Command, mut report: impl FnMut(Outcome)) {
    let host = host.stdin(Stdio::null()).stdout(Stdio::piped());
    let mut host = host.spawn().expect("the benchmark's host");
    let output = BufReader::new(host.stdout.take().expect("a pipe"));
    let (sender, lines) = channel();
    thread::spawn(move || (output.lines().map_while(Result::ok)).try_for_each(|l| sender.send(l)));
    let mut patience = integration::PATIENCE;
    while let Ok(line) = lines.recv_timeout(patience) {
        patience = SILENCE;
        if !line.is_empty() {
            report(serde_json::from_str(&line).expect("an outcome"));
        }
    }
    let _ = host.kill();
    let _ = host.wait();
}
