//! Random faults where the scheduler puts the threads, against the same on one core, natively.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use benches::{Cell, Samples, Table, bare, touch};
use integration::exec::{compile, under};
use integration::stdout_of;
use memory_backend::{Config, EncryptedMemory, PAGE_SIZE};
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

const ROUNDS: usize = 9;
const PAGES: usize = 16_384;
const TOUCHES: usize = 20_000;

fn in_the_library() -> f64 {
    let memory = EncryptedMemory::new(Config::new(PAGES * PAGE_SIZE)).expect("encrypted memory");
    (0..PAGES).for_each(|page| touch(&memory, page));
    let start = Instant::now();
    (0..TOUCHES).for_each(|_| touch(&memory, fastrand::usize(..PAGES)));
    start.elapsed().as_secs_f64()
}

/// As under `taskset`: the threads and processes that `work` starts stay on its core.
fn on_one_core(work: &(dyn Fn() -> f64 + Sync)) -> f64 {
    let pinned = || {
        let mut cores = CpuSet::new();
        cores.set(sched_getcpu()?)?;
        sched_setaffinity(Pid::from_raw(0), &cores).map(|()| work())
    };
    let seconds = thread::scope(|scope| scope.spawn(pinned).join());
    seconds.expect("the work").expect("a core")
}

fn main() {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let program = compile(folder.path(), "touch", &[]);
    let under_exec = || {
        let mut command = under(&["--clear-pages=1024"], &program);
        let seconds = stdout_of(command.args(["random", &TOUCHES.to_string()]));
        seconds.trim().parse().expect("seconds")
    };
    let order = Vec::from_iter((0..TOUCHES).map(|_| fastrand::usize(..PAGES)));
    let bare = || bare::time_faults(PAGES, 1024, &order) * TOUCHES as f64 / 1e6;
    let kinds: [(_, &(dyn Fn() -> f64 + Sync)); 3] = [
        ("The library", &in_the_library),
        ("exec", &under_exec),
        ("A bare loop", &bare),
    ];
    let method = format!("native, 64 MiB, a Clear of 1024 pages, {ROUNDS} rounds");
    let columns = [
        "Memory",
        "Busy cores",
        "One core, µs",
        "Any core, µs",
        "Ratio",
    ];
    let mut table = Table::new("placement", &method, &columns);
    for busy in [0, thread::available_parallelism().expect("cores").get()] {
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            for _ in 0..busy {
                scope.spawn(|| {
                    while !is_done.load(Relaxed) {
                        std::hint::black_box(());
                    }
                });
            }
            for (name, work) in kinds {
                let each = |seconds: f64| 1e6 * seconds / TOUCHES as f64;
                let round = || (each(on_one_core(work)), each(work()));
                let [one, any, ratio] = Samples::paired(ROUNDS, round).map(Cell::from);
                table.row([name.into(), busy.into(), one, any, ratio]);
            }
            is_done.store(true, Relaxed);
        });
    }
}
