//! Who is made to overwrite the registers that the kernel has saved. That it works on RAM is shown in
//! the Intel lab. The signal is the whole process's, so this is a program of its own, with one test.
#![allow(unsafe_code)]

use std::fs;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use memory_backend::host::{call_that_may_hang, overwrite_saved_registers, reach_every_thread};
use memory_backend::{ActionError, Config, EncryptedMemory, scrubbed_to};

/// A thread that runs `body`, which calls its argument wherever it is to sleep until it is let go on.
struct Sleeper {
    status: String,
    go_on: Sender<()>,
    has_arrived: Receiver<String>,
    thread: JoinHandle<()>,
}

impl Sleeper {
    fn new(body: fn(&dyn Fn())) -> Self {
        let ((go_on, may_go_on), (arrived, has_arrived)) = (channel(), channel());
        let thread = thread::spawn(move || {
            let task = fs::read_link("/proc/thread-self").unwrap();
            let status = format!("/proc/{}/status", task.display());
            body(&|| {
                arrived.send(status.clone()).unwrap();
                may_go_on.recv().unwrap();
            });
        });
        let status = has_arrived.recv().unwrap();
        let sleeper = Self {
            status,
            go_on,
            has_arrived,
            thread,
        };
        eventually(|| sleeper.field("State:").starts_with('S'));
        sleeper
    }

    fn field(&self, name: &str) -> String {
        let status = fs::read_to_string(&self.status).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(name));
        value.unwrap().trim().into()
    }

    fn switches(&self) -> u64 {
        let count = |name| self.field(name).parse::<u64>().unwrap();
        count("voluntary_ctxt_switches:") + count("nonvoluntary_ctxt_switches:")
    }

    fn end(self) {
        self.go_on.send(()).unwrap();
        self.thread.join().unwrap();
    }
}

fn eventually(mut is_true: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_true() {
        assert!(start.elapsed() < Duration::from_secs(120));
        thread::sleep(Duration::from_millis(1));
    }
}

fn after_secret_work(sleep: &dyn Fn()) {
    scrubbed_to::<256, _>(|| ());
    sleep();
}

/// Whether a lock would succeed while a thread that has used a key waits in `read`, deaf to signals.
fn with_a_hung_thread(read: fn([usize; 4])) -> Result<(), ActionError> {
    let ((reader, mut writer), (arrived, has_arrived)) = (std::io::pipe().unwrap(), channel());
    let hung = thread::spawn(move || {
        scrubbed_to::<256, _>(|| ());
        // SAFETY: the kernel reads the eight bytes of the set.
        unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_BLOCK, &u64::MAX, 0, 8) };
        arrived.send(()).unwrap();
        let (mut byte, file) = (0u8, reader.as_raw_fd().try_into().unwrap());
        read([file, (&raw mut byte).expose_provenance(), 1, 0]);
        byte
    });
    has_arrived.recv().unwrap();
    let outcome = overwrite_saved_registers();
    writer.write_all(&[7]).unwrap();
    assert_eq!(hung.join().unwrap(), 7);
    outcome
}

#[test]
fn a_thread_is_woken_when_asked_and_one_that_is_stuck_is_reported() {
    reach_every_thread();
    let (idle, innocent) = (Sleeper::new(after_secret_work), Sleeper::new(|it| it()));
    let before = (idle.switches(), innocent.switches());
    overwrite_saved_registers().unwrap();
    assert!(idle.switches() > before.0);
    // Its first sleep may have been counted late.
    assert!(innocent.switches() <= before.1 + 1);
    [idle, innocent].into_iter().for_each(Sleeper::end);

    let stuck = Sleeper::new(|sleep| {
        scrubbed_to::<256, _>(sleep);
        sleep();
    });
    let outcome = overwrite_saved_registers();
    assert_eq!(outcome, Err(ActionError::SavedRegisters));
    stuck.go_on.send(()).unwrap();
    stuck.has_arrived.recv().unwrap();
    overwrite_saved_registers().unwrap();
    stuck.end();

    let plainly = |[file, to, len, _]: [usize; 4]| {
        // SAFETY: the arguments are those of a `read`.
        unsafe { libc::syscall(libc::SYS_read, file, to, len) };
    };
    // SAFETY: as above.
    let with_care = |it| _ = unsafe { call_that_may_hang(libc::SYS_read, it) }.unwrap();
    assert_eq!(
        with_a_hung_thread(plainly),
        Err(ActionError::SavedRegisters)
    );
    assert_eq!(with_a_hung_thread(with_care), Ok(()));

    // A memory's keeper asks unbidden.
    let idle = Sleeper::new(after_secret_work);
    let before = idle.switches();
    let _memory = EncryptedMemory::new(Config::new(8 << 20)).unwrap();
    eventually(|| idle.switches() >= before + 2);
    idle.end();

    // The signal meets threads at every point of entering and leaving.
    let start = Instant::now();
    thread::scope(|scope| {
        let work = || (0..200_000).for_each(|_| scrubbed_to::<64, _>(|| ()));
        let workers = [(); 3].map(|()| scope.spawn(work));
        while !workers.iter().all(|worker| worker.is_finished()) {
            overwrite_saved_registers().unwrap();
            assert!(start.elapsed() < Duration::from_secs(600));
            thread::sleep(Duration::from_micros(200));
        }
    });
}
