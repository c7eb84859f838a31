//! Streams of bytes between the Intel lab and the outside, through a piece of the lab's RAM.
//!
//! Bochs has no virtio, and its serial ports are too slow for files. Each direction of each stream has
//! a mailbox, and one byte that says whether it is full. Both sides poll those bytes.
//!
//! The lab's relay is built from this file too, so it uses nothing but the standard library.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread;
use std::time::Duration;

/// The streams. Number `n` has mailbox `2 * n` into the lab, and the next one out of it.
pub const STREAMS: [&str; 6] = ["control", "stdin", "stdout", "stderr", "outer", "folder"];
/// The physical address of the MiB that the lab's kernel leaves alone.
pub const ADDRESS: u64 = 128 << 20;

const MAILBOXES: usize = 2 * STREAMS.len();
/// A mailbox has a length and that many bytes. None is the end of the stream.
const MAILBOX_BYTES: usize = 68 << 10;
const EMPTY: u8 = 0;
const FULL: u8 = 1;
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

/// One side's handle on all mailboxes.
#[derive(Clone)]
pub struct Mailboxes {
    memory: Arc<File>,
    start: u64,
    to_poller: Sender<Waiter>,
}

struct Waiter {
    mailbox: usize,
    state: u8,
    wake: Sender<()>,
}

impl Mailboxes {
    /// Those at `start` in `memory`. Every wait ends once that cannot be read.
    pub fn new(memory: File, start: u64) -> Self {
        let (memory, (to_poller, waiters)) = (Arc::new(memory), channel());
        let polled = Arc::clone(&memory);
        thread::spawn(move || poll(&polled, start, &waiters));
        Self {
            memory,
            start,
            to_poller,
        }
    }

    /// Passes all of `from` through `mailbox`.
    pub fn send(&self, mailbox: usize, mut from: impl Read) -> io::Result<()> {
        let mut letter = vec![0; MAILBOX_BYTES];
        loop {
            let len = from.read(&mut letter[8..]).unwrap_or(0);
            letter[..8].copy_from_slice(&len.to_le_bytes());
            self.memory
                .write_all_at(&letter[..8 + len], self.offset(mailbox))?;
            self.set(mailbox, FULL)?;
            if len == 0 {
                return Ok(());
            }
            self.wait_for(mailbox, EMPTY)?;
        }
    }

    /// Writes all that comes through `mailbox` to `to`.
    pub fn receive(&self, mailbox: usize, mut to: impl Write) -> io::Result<()> {
        let (mut len, mut letter) = ([0; 8], vec![0; MAILBOX_BYTES - 8]);
        loop {
            self.wait_for(mailbox, FULL)?;
            self.memory.read_exact_at(&mut len, self.offset(mailbox))?;
            let letter = letter.get_mut(..usize::from_le_bytes(len));
            let letter = letter.ok_or(io::ErrorKind::InvalidData)?;
            if letter.is_empty() {
                return Ok(());
            }
            self.memory
                .read_exact_at(letter, self.offset(mailbox) + 8)?;
            self.set(mailbox, EMPTY)?;
            to.write_all(letter)?;
        }
    }

    fn offset(&self, mailbox: usize) -> u64 {
        self.start + (4096 + mailbox * MAILBOX_BYTES) as u64
    }

    fn set(&self, mailbox: usize, state: u8) -> io::Result<()> {
        self.memory
            .write_all_at(&[state], self.start + mailbox as u64)
    }

    fn wait_for(&self, mailbox: usize, state: u8) -> io::Result<()> {
        let (wake, woken) = channel();
        let waiter = Waiter {
            mailbox,
            state,
            wake,
        };
        // If the poller has ended, the waiter is dropped.
        let _ = self.to_poller.send(waiter);
        woken.recv().map_err(io::Error::other)
    }
}

/// One thread polls for all, and ever more rarely while nothing happens.
fn poll(memory: &File, start: u64, new: &Receiver<Waiter>) -> io::Result<()> {
    let (mut waiters, mut pause) = (Vec::new(), SHORTEST_PAUSE);
    loop {
        match new.recv_timeout(pause) {
            Ok(waiter) => {
                waiters.push(waiter);
                pause = SHORTEST_PAUSE;
            }
            Err(RecvTimeoutError::Timeout) => pause = (pause * 5 / 4).min(LONGEST_PAUSE),
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
        let mut states = [0; MAILBOXES];
        memory.read_exact_at(&mut states, start)?;
        for waiter in waiters.extract_if(.., |it: &mut Waiter| states[it.mailbox] == it.state) {
            let _ = waiter.wake.send(());
        }
    }
}
