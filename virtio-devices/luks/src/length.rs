//! Marks a disk whose file grows with its data, and records how long that file must be.
//!
//! Such a disk reads as zeros past the end of its file. Without the record, a copy that was cut short
//! would pass for a whole one. The record is a line of text in the block of our mark.

use std::io;

use crate::disk::{BINARY, start_of};
use crate::origin::{MARK, MARK_AT};
use crate::{Error, ReadAt};

/// In a sector of its own, which a power cut leaves either old or new.
const RECORD_AT: usize = 512;
const WORDS: &str = "cryptvmm: this file grows, and has at least ";
const DIGITS: usize = 20;

/// The place and the bytes of the block which says that the file has at least `len` bytes.
pub fn record_of_length(len: u64) -> (u64, Vec<u8>) {
    let mut block = MARK.to_vec();
    block.resize(RECORD_AT, 0);
    block.extend(format!("{WORDS}{len:0DIGITS$} bytes\n").bytes());
    block.resize(BINARY, 0);
    (MARK_AT as u64, block)
}

/// Whether the disk's file grows. One that is shorter than it has been is refused.
pub fn grows(disk: &dyn ReadAt) -> Result<bool, Error> {
    match recorded_length(disk)? {
        Some(least) if disk.size() < least => Err(Error::Shortened(least)),
        record => Ok(record.is_some()),
    }
}

fn recorded_length(disk: &dyn ReadAt) -> io::Result<Option<u64>> {
    let line = start_of(disk, MARK_AT + RECORD_AT, WORDS.len() + DIGITS)?;
    let digits = line.strip_prefix(WORDS.as_bytes());
    Ok(digits.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok()))
}
