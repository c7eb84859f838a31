//! The way in for fuzzers and property tests.

use crate::disk::BINARY;
use crate::slot::Allowance;
use crate::{Header, ReadAt};

/// Reads `disk` as it is, and then with `json` in a header whose checksum holds.
pub fn fuzz_header(mut disk: Vec<u8>, json: &[u8]) -> bool {
    drop(Header::find(&disk));
    let Ok(copies) = crate::create::both_copies(json, 4 * BINARY, None) else {
        return false;
    };
    disk.resize(disk.len().max(copies.len()), 0);
    disk[..copies.len()].copy_from_slice(&copies);
    let Ok(Some(mut header)) = Header::find(&disk) else {
        return false;
    };
    drop((header.check(), header.slots(), header.without_slots(&[0])));
    header.allowance = Allowance(50_000);
    let slots = header.tokens().pop().map(|token| token.slots);
    let opened = header.open(b"fuzz", slots.as_deref());
    opened.is_ok_and(|(layout, _)| {
        assert!(layout.offset >= copies.len() as u64);
        assert!(layout.offset + layout.len.unwrap_or(0) <= disk.size());
        true
    })
}
