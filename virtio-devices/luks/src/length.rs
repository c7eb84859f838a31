//! Records how long a disk's file must be, and marks one that grows with its data.
//!
//! Without the record, a copy that was cut short would pass for a whole disk.
//! The record is a line of text in the block of our mark.

use std::io;

use crate::disk::{BINARY, start_of};
use crate::origin::{MARK, MARK_AT};
use crate::{Error, ReadAt};

/// In a sector of its own, which a power cut leaves either old or new.
const RECORD_AT: usize = 512;
const WORDS: &str = "cryptvmm: this file grows, and has at least ";
const WORDS_WITH_A_SIZE: &str = "cryptvmm: this file has at least ";
const DIGITS: usize = 20;

/// The place and the bytes of the block which says that the file grows, and has at least `len` bytes.
pub fn record_of_length(len: u64) -> (u64, Vec<u8>) {
    record(WORDS, len)
}

/// The same for a file that does not grow.
pub fn record_of_size(len: u64) -> (u64, Vec<u8>) {
    record(WORDS_WITH_A_SIZE, len)
}

fn record(words: &str, len: u64) -> (u64, Vec<u8>) {
    let mut block = MARK.to_vec();
    block.resize(RECORD_AT, 0);
    block.extend(format!("{words}{len:0DIGITS$} bytes\n").bytes());
    block.resize(BINARY, 0);
    (MARK_AT as u64, block)
}

/// Whether the disk's file grows. One that is shorter than it has been is refused.
pub fn grows(disk: &dyn ReadAt) -> Result<bool, Error> {
    let growing = recorded_length(disk, WORDS)?;
    match growing.or(recorded_length(disk, WORDS_WITH_A_SIZE)?) {
        Some(least) if disk.size() < least => Err(Error::Shortened(least)),
        _ => Ok(growing.is_some()),
    }
}

fn recorded_length(disk: &dyn ReadAt, words: &str) -> io::Result<Option<u64>> {
    let line = start_of(disk, MARK_AT + RECORD_AT, words.len() + DIGITS)?;
    let digits = line.strip_prefix(words.as_bytes());
    Ok(digits.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok()))
}
