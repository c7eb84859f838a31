//! Reads the small files that a user names. Any of them may be a FIFO that nobody writes to.
//!
//! A process that must wipe before it ends blocks the signals that would end it. So a wait here
//! gives up by itself when one of those comes, and the error lets the caller unwind.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR2};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::fs::{Mode, OFlags};

/// How often a wait looks at [`IS_ENDING`], in milliseconds.
const RECHECK: u8 = 50;

const MAX_FILE: u64 = 1 << 20;

static IS_ENDING: AtomicBool = AtomicBool::new(false);

/// Makes every wait for input fail, now and later. It is for a thread that has taken a signal,
/// which the waits then no longer see.
pub(crate) fn stop_waiting_for_input() {
    IS_ENDING.store(true, SeqCst);
}

/// Waits until `input` can be read. It fails if a blocked signal asks the process to end, and
/// leaves that signal pending.
pub fn wait_for_input(input: impl AsFd) -> io::Result<()> {
    let ending = SIGINT | SIGTERM | SIGHUP | SIGQUIT | SIGUSR2;
    let signals = SignalFd::with_flags(&ending, SfdFlags::SFD_CLOEXEC)?;
    loop {
        let mut waits =
            [input.as_fd(), signals.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
        match poll(&mut waits, RECHECK) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let [has_input, has_signal] = waits.map(|it| it.any() != Some(false));
        if has_input {
            return Ok(());
        } else if has_signal || IS_ENDING.load(SeqCst) {
            return Err(io::Error::other("a signal ended the wait for it"));
        }
    }
}

/// All of the file at `path`, which is refused if it has over `most` bytes.
pub fn read_file(path: &Path, most: u64) -> io::Result<Vec<u8>> {
    // Opening a FIFO would otherwise wait for a writer.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    read_all(rustix::fs::open(path, flags, Mode::empty())?.into(), most)
}

/// A small file that holds a secret.
pub fn read_secret(path: &Path) -> io::Result<Vec<u8>> {
    if path == Path::new("-") {
        // Past the standard buffer, which is never freed and so never wiped.
        read_all(io::stdin().as_fd().try_clone_to_owned()?.into(), MAX_FILE)
    } else {
        read_file(path, MAX_FILE)
    }
}

fn read_all(file: File, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    Patient(file).take(most + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > most {
        return Err(io::Error::other(format!("it is over {most} bytes")));
    }
    Ok(bytes)
}

struct Patient(File);

impl Read for Patient {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            wait_for_input(&self.0)?;
            match self.0.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result,
            }
        }
    }
}
