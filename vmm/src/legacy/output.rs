//! Carries the guest's serial output to a reader that may be slow, stalled or gone.
//!
//! A slow reader slows the guest down and loses nothing. One that takes nothing for a while
//! loses what does not fit, so that the guest keeps running.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

const CAPACITY: usize = 256 << 10;
const CHUNK: usize = 4096;
const STALL: Duration = Duration::from_secs(2);
/// The guest writes a byte at a time. Waiting this long turns them into one system call.
const GATHER: Duration = Duration::from_millis(2);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    filled: Condvar,
    drained: Condvar,
}

#[derive(Default)]
struct State {
    /// Bytes leave it only once they have been written.
    queue: VecDeque<u8>,
    is_stalled: bool,
    /// To the thread that warns of lost output, until it has.
    alarm: Option<Sender<()>>,
    is_closed: bool,
    /// Output that somebody wanted has been dropped.
    has_lost: bool,
}

/// The serial port's end. Dropping it ends the thread, once all is written.
pub(super) struct Output(Arc<Shared>);

/// Waits for the queue, without holding up the serial port.
pub(super) struct Drain(Arc<Shared>);

impl Output {
    pub(super) fn start(sink: Box<dyn Write + Send>) -> io::Result<(Self, Drain)> {
        let shared = Arc::<Shared>::default();
        let (output, drain) = (Self(Arc::clone(&shared)), Drain(Arc::clone(&shared)));
        // A thread of its own: stderr may be the same stalled pipe, and a vCPU cannot start one.
        let (alarm, rung) = channel();
        shared.state.lock().alarm = Some(alarm);
        thread::Builder::new()
            .name("console-alarm".into())
            .spawn(move || {
                if rung.recv().is_ok() {
                    tracing::warn!("nothing reads the console, so some of its output is lost");
                }
            })?;
        let thread = thread::Builder::new().name("console".into());
        thread.spawn(move || shared.pass_on(sink))?;
        Ok((output, drain))
    }
}

impl Shared {
    fn pass_on(&self, mut sink: Box<dyn Write + Send>) {
        let mut chunk = Vec::with_capacity(CHUNK);
        loop {
            let mut state = self.state.lock();
            state.queue.drain(..chunk.len());
            state.is_stalled = false;
            self.drained.notify_all();
            self.filled.wait_while(&mut state, |state| {
                state.queue.is_empty() && !state.is_closed
            });
            if state.queue.is_empty() {
                return;
            }
            chunk.clear();
            chunk.extend(state.queue.iter().take(CHUNK));
            drop(state);

            // With the reader gone, output goes nowhere, like that of an unplugged port.
            if let Err(error) = write_patiently(&mut *sink, &chunk)
                && error.kind() != io::ErrorKind::BrokenPipe
                && !std::mem::replace(&mut self.state.lock().has_lost, true)
            {
                tracing::warn!("cannot write the console, so its output is lost: {error}");
            }
            if chunk.len() < CHUNK {
                thread::sleep(GATHER);
            }
        }
    }
}

/// Writes and flushes, also to a descriptor that another process has made non-blocking.
fn write_patiently(sink: &mut dyn Write, mut bytes: &[u8]) -> io::Result<()> {
    loop {
        let result = if bytes.is_empty() {
            sink.flush().map(|()| 0)
        } else {
            sink.write(bytes)
        };
        match result {
            Ok(0) => return Ok(()),
            Ok(count) => bytes = &bytes[count..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => thread::sleep(10 * GATHER),
            Err(error) => return Err(error),
        }
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut state = self.0.state.lock();
        while state.queue.len() >= CAPACITY && !state.is_stalled {
            state.is_stalled = self.0.drained.wait_for(&mut state, STALL).timed_out();
        }
        if state.queue.len() < CAPACITY {
            state.queue.extend(bytes);
            self.0.filled.notify_one();
        } else if let Some(alarm) = state.alarm.take() {
            state.has_lost = true;
            let _ = alarm.send(());
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.0.state.lock().is_closed = true;
        self.0.filled.notify_one();
    }
}

impl Drain {
    pub(super) fn has_lost(&self) -> bool {
        self.0.state.lock().has_lost
    }

    pub(super) fn wait(&self, patience: Duration) -> bool {
        let mut state = self.0.state.lock();
        let is_pending = |state: &mut State| !state.queue.is_empty();
        !self
            .0
            .drained
            .wait_while_for(&mut state, is_pending, patience)
            .timed_out()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn piped() -> (Output, Drain, io::PipeReader) {
        let (reader, writer) = io::pipe().unwrap();
        let (output, drain) = Output::start(Box::new(writer)).unwrap();
        (output, drain, reader)
    }

    fn send(output: &mut Output, len: usize) -> Vec<u8> {
        let bytes: Vec<u8> = (0..=250).cycle().take(len).collect();
        bytes
            .iter()
            .for_each(|&byte| output.write_all(&[byte]).unwrap());
        bytes
    }

    #[test]
    fn a_slow_reader_loses_nothing() {
        let (mut output, _, mut reader) = piped();
        let writer = thread::spawn(move || send(&mut output, 3 * CAPACITY));
        let mut received = Vec::new();
        while (&mut reader).take(8192).read_to_end(&mut received).unwrap() > 0 {
            thread::sleep(Duration::from_millis(5));
        }
        assert!(received == writer.join().unwrap());
    }

    #[test]
    fn a_stalled_reader_neither_stops_the_guest_nor_grows_the_queue() {
        let (mut output, drain, mut reader) = piped();
        let sent = send(&mut output, 4 * CAPACITY);
        assert_eq!(output.0.state.lock().queue.len(), CAPACITY);
        assert!(!drain.wait(Duration::from_millis(10)));

        drop(output);
        let mut received = Vec::new();
        reader.read_to_end(&mut received).unwrap();
        assert!(received[..CAPACITY] == sent[..CAPACITY] && received.len() < sent.len());
    }

    #[test]
    fn a_closed_pipe_swallows_everything() {
        let (mut output, drain, _) = piped();
        send(&mut output, 2 * CAPACITY);
        assert!(drain.wait(Duration::MAX));
    }
}
