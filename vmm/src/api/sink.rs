//! A file or FIFO that takes whole lines, and never makes its writer wait for a reader.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

/// Where the log or the metrics go.
pub struct Sink {
    file: File,
    /// The end of a line whose start has been written.
    rest: Vec<u8>,
}

impl Sink {
    /// Appends to `path`, or makes a file there.
    pub fn open(path: &Path) -> io::Result<Self> {
        // A FIFO that is open for reading too needs no other reader, now or later.
        let is_fifo = path.metadata().is_ok_and(|it| it.file_type().is_fifo());
        let mut options = File::options();
        options.read(is_fifo).append(true).create(true);
        Ok(Self {
            file: options
                .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
                .open(path)?,
            rest: Vec::new(),
        })
    }

    /// Writes `line` and a newline. Returns false if there was no room, and it was dropped.
    pub fn write_line(&mut self, line: &str) -> bool {
        if !self.rest.is_empty() {
            self.write_rest();
        }
        if !self.rest.is_empty() {
            return false;
        }
        self.rest = [line.as_bytes(), b"\n"].concat();
        let has_begun = self.write_rest() > 0;
        if !has_begun {
            self.rest.clear();
        }
        has_begun
    }

    fn write_rest(&mut self) -> usize {
        let count = self.file.write(&self.rest).unwrap_or(0);
        self.rest.drain(..count).len()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_fifo_that_fills_up_drops_lines_and_tears_none() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("fifo");
        assert!(
            std::process::Command::new("mkfifo")
                .arg(&path)
                .status()
                .unwrap()
                .success()
        );
        let (mut sink, mut rng) = (Sink::open(&path).unwrap(), fastrand::Rng::with_seed(2));
        let mut reader = Sink::open(&path).unwrap().file;
        let (mut accepted, mut received, mut dropped) = (String::new(), Vec::new(), 0);
        for round in 0..500 {
            let line = format!("{round} {}", "x".repeat(rng.usize(..10_000)));
            if sink.write_line(&line) {
                accepted += &(line + "\n");
            } else {
                dropped += 1;
            }
            if rng.u8(..30) == 0 || round == 499 {
                // It ends when the FIFO is empty.
                reader.read_to_end(&mut received).unwrap_err();
            }
        }
        received.extend(&sink.rest);
        assert!(received == accepted.as_bytes() && (50..450).contains(&dropped));
    }
}
