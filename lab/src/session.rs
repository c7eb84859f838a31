//! Watches over one boot of the lab: its streams, its heartbeat and its deadline.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::emulator::Started;
use crate::{Cpu, Error, Lab};
use images::At;

const BEAT: Duration = Duration::from_secs(2);
/// Beats that may go unanswered before the lab counts as frozen; more while it boots.
const SILENT_BEATS: u32 = 30;
const SILENT_BEATS_AT_BOOT: u32 = 90;
/// How many times as long all takes in Bochs.
const BOCHS_SLOWDOWN: u32 = 10;
const CONSOLE_LINES: usize = 80;

enum Event {
    Line(String),
    ControlClosed,
    /// Bytes passed on, of stdout (0) or stderr (1).
    Forwarded(usize, u64),
    OutputFailed(io::Error),
}

/// `ram` is the file for images of the lab's RAM, if any is wanted.
pub(crate) fn run(
    lab: &Lab,
    started: Started,
    (work, ram): (TempDir, Option<&Path>),
    outputs: [&mut (dyn Write + Send); 2],
    observe: &mut dyn FnMut(&str, &Path),
) -> Result<u8, Error> {
    thread::scope(|scope| {
        let last_words = scope.spawn(|| last_lines(started.console));
        let emulator = started.emulator;
        let ports = (started.ports).ok_or_else(|| died("its emulator did not start", false));
        let mut result = ports.and_then(|[control, stdin, stdout, stderr]| {
            let (sender, events) = mpsc::channel();
            for (index, (from, to)) in [stdout, stderr].into_iter().zip(outputs).enumerate() {
                let sender = sender.clone();
                scope.spawn(move || forward(from, to, index, &sender));
            }
            let lines = BufReader::new(control.try_clone().at(&work)?).lines();
            scope.spawn(move || {
                let lines = lines.map_while(Result::ok).map(Event::Line);
                (lines.chain([Event::ControlClosed])).try_for_each(|event| sender.send(event))
            });
            let on_image = &mut |label: &str| match ram {
                Some(ram) => emulator.standing_still(lab, ram, || observe(label, ram)),
                None => Ok(()),
            };
            let status = watch(lab, &events, control, on_image, || {
                // The emulator has read its files, so an interrupt from here on leaves none behind.
                drop(work);
                feed(stdin, lab.inherit_stdin);
            })?;
            let mut dump = ram.filter(|_| lab.dump_ram.is_some()).into_iter();
            dump.try_for_each(|ram| emulator.standing_still(lab, ram, || {}))?;
            Ok(status)
        });
        drop(emulator);
        if let Err(Error::Died { console, .. }) = &mut result {
            *console = last_words.join().unwrap_or_default();
        }
        result
    })
}

/// Follows the lab until the job has ended and all of its output has been passed on.
fn watch(
    lab: &Lab,
    events: &Receiver<Event>,
    mut control: UnixStream,
    on_image: &mut dyn FnMut(&str) -> Result<(), Error>,
    on_start: impl FnOnce(),
) -> Result<u8, Error> {
    let mut on_start = Some(on_start);
    let (mut started, mut next_beat) = (None::<Instant>, Instant::now());
    let (mut silent_beats, mut forwarded, mut ending) = (0, [0, 0], None);
    loop {
        match events.recv_timeout(next_beat.saturating_duration_since(Instant::now())) {
            Ok(Event::Line(line)) => {
                silent_beats = 0;
                if let Some(on_start) = on_start.take() {
                    started = Some(Instant::now());
                    on_start();
                }
                if let Some(label) = line.strip_prefix("image ") {
                    on_image(label)?;
                    // If this fails, the reader of the same socket says so.
                    let _ = control.write_all(b"taken\n");
                }
                ending = ending.or_else(|| parse_exit(&line));
            }
            Ok(Event::Forwarded(index, bytes)) => forwarded[index] += bytes,
            Ok(Event::OutputFailed(error)) => return Err(Error::Output(error)),
            Ok(Event::ControlClosed) | Err(RecvTimeoutError::Disconnected) => {
                return Err(died("its kernel or its emulator ended", started.is_some()));
            }
            Err(RecvTimeoutError::Timeout) => {}
        }
        match ending {
            Some((status, expected)) if expected == forwarded => return Ok(status),
            None if started.is_some_and(|at| at.elapsed() > lab.timeout) => {
                return Err(Error::Deadline(lab.timeout));
            }
            _ => {}
        }
        // Beats are counted, not seconds, so that a stopped or suspended machine kills no lab.
        if Instant::now() >= next_beat {
            next_beat = Instant::now() + BEAT;
            silent_beats += 1;
            let allowed = started.map_or(SILENT_BEATS_AT_BOOT, |_| SILENT_BEATS);
            if silent_beats
                > allowed
                    * if lab.cpu == Cpu::Intel {
                        BOCHS_SLOWDOWN
                    } else {
                        1
                    }
            {
                return Err(died("it froze", started.is_some()));
            }
            let _ = control.write_all(b"\n");
        }
    }
}

/// Reads "exit STATUS STDOUT_BYTES STDERR_BYTES".
fn parse_exit(line: &str) -> Option<(u8, [u64; 2])> {
    let ["exit", status, stdout, stderr] = line.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    Some((
        status.parse().ok()?,
        [stdout.parse().ok()?, stderr.parse().ok()?],
    ))
}

fn forward(mut from: UnixStream, to: &mut dyn Write, index: usize, events: &Sender<Event>) {
    let mut chunk = [0; 16 << 10];
    while let Ok(len @ 1..) = from.read(&mut chunk) {
        let event = match to.write_all(&chunk[..len]).and_then(|()| to.flush()) {
            Ok(()) => Event::Forwarded(index, len as u64),
            Err(error) => Event::OutputFailed(error),
        };
        if events.send(event).is_err() {
            return;
        }
    }
}

/// Copies standard input to the lab, on a thread that may outlive it in a read.
fn feed(mut lab_stdin: UnixStream, inherit: bool) {
    thread::spawn(move || {
        // Its one byte says that the port is connected: until then an end would be lost.
        if lab_stdin.read_exact(&mut [0]).is_ok() && inherit {
            // An unreadable input ends like an empty one.
            let _ = io::copy(&mut io::stdin().lock(), &mut lab_stdin);
        }
        let _ = lab_stdin.shutdown(Shutdown::Write);
        // A full close would make QEMU drop what the lab has not read yet.
        let _ = lab_stdin.read(&mut [0]);
    });
}

fn last_lines(console: impl Read) -> String {
    let mut lines = VecDeque::new();
    for line in BufReader::new(console).split(b'\n').map_while(Result::ok) {
        if lines.len() == CONSOLE_LINES {
            lines.pop_front();
        }
        lines.push_back(String::from_utf8_lossy(&line).trim_end().to_owned());
    }
    Vec::from(lines).join("\n")
}

fn died(reason: &'static str, started: bool) -> Error {
    Error::Died {
        reason,
        started,
        console: String::new(),
    }
}
