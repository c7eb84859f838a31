//! Tells whether one file can stand for another, so that it may be removed.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;

/// Whether both are of one kind, with the same bytes or the same target. It looks into no folder, and
/// follows no link.
pub fn have_same_content(one: &Path, other: &Path) -> io::Result<bool> {
    let (ours, theirs) = (fs::symlink_metadata(one)?, fs::symlink_metadata(other)?);
    Ok(match ours.file_type() {
        kind if kind != theirs.file_type() => false,
        kind if kind.is_symlink() => fs::read_link(one)? == fs::read_link(other)?,
        kind if kind.is_file() => ours.len() == theirs.len() && have_same_bytes(one, other)?,
        _ => true,
    })
}

fn have_same_bytes(one: &Path, other: &Path) -> io::Result<bool> {
    let (mut one, mut other) = (
        BufReader::new(File::open(one)?),
        BufReader::new(File::open(other)?),
    );
    loop {
        let (ours, theirs) = (one.fill_buf()?, other.fill_buf()?);
        let len = ours.len().min(theirs.len());
        if len == 0 || ours[..len] != theirs[..len] {
            return Ok(ours.is_empty() && theirs.is_empty());
        }
        one.consume(len);
        other.consume(len);
    }
}
