//! Tells whether a disk is or was LUKS, by whatever is left of its header.

use std::io;

use memchr::memmem;
use serde::{Deserialize, Serialize};

use crate::disk::{BINARY, MAGIC, SUBSYSTEM_AT, sizes, start_of};
use crate::{ReadAt, TOKEN_TYPE};

/// What a disk starts with until all of its data has been written.
pub const UNFINISHED: &[u8] = b"cryptvmm: an unfinished disk\n";
pub(crate) const SUBSYSTEM: &[u8] = b"cryptvmm\0";
/// In the last block before the data, which no key slot reaches. It outlasts a wipe of the header.
pub(crate) const MARK: &[u8] = b"cryptvmm: encrypted data follows\n";
pub(crate) const MARK_AT: usize = (16 << 20) - BINARY;
/// We sort the JSON's keys, and `cryptsetup` keeps their order. Nothing else marks a disk of the
/// first release that has only a passphrase.
const OUR_ORDER: &str = r#""digests":{"0":{"digest":""#;

/// Who made a LUKS disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// Another program.
    Foreign,
    /// We did, or it has a token of ours.
    Ours,
}

impl Origin {
    /// `None` for a disk with no trace of LUKS. A LUKS partition inside a disk is none.
    pub fn of(disk: &dyn ReadAt) -> io::Result<Option<Self>> {
        let first = start_of(disk, 0, BINARY)?;
        if first.starts_with(UNFINISHED) || start_of(disk, MARK_AT, MARK.len())? == MARK {
            return Ok(Some(Self::Ours));
        }
        let mut origin = is_luks1(&first).then_some(Self::Foreign);
        for offset in [0].into_iter().chain(sizes()) {
            let copy = start_of(disk, offset, 8 * BINARY)?;
            if is_a_copy(&copy, offset) {
                let is_ours = holds(&copy, SUBSYSTEM_AT, SUBSYSTEM)
                    || has(&copy, &format!("\"{TOKEN_TYPE}\""))
                    || has(&copy, OUR_ORDER);
                origin = origin.max(Some(if is_ours { Self::Ours } else { Self::Foreign }));
            }
        }
        Ok(origin)
    }
}

/// Whether either the magic number or the JSON of a LUKS2 header for `offset` is there.
fn is_a_copy(bytes: &[u8], offset: usize) -> bool {
    let size = match offset {
        0 => String::new(),
        _ => format!("{}\"", offset - BINARY),
    };
    bytes.starts_with(&MAGIC[usize::from(offset > 0)][..6])
        // The first copy of a partition's header may lie where a disk's second would.
        || !bytes.starts_with(MAGIC[0])
            && holds(bytes, BINARY, b"{\"")
            && has(bytes, &format!("\"json_size\":\"{size}"))
}

/// By its magic number, which a re-encryption changes, or by its last key slot, which is past the
/// first sector: that has a state, and 4000 stripes.
pub(crate) fn is_luks1(start: &[u8]) -> bool {
    let [active, free, stripes] = [0x00AC_71F3, 0xDEAD, 4000].map(u32::to_be_bytes);
    start.starts_with(b"LUKS\xba\xbe\0\x01")
        || start.starts_with(b"LUKS\xde\xad")
        || (holds(start, 544, &active) || holds(start, 544, &free)) && holds(start, 588, &stripes)
}

fn holds(bytes: &[u8], at: usize, part: &[u8]) -> bool {
    bytes.get(at..).is_some_and(|rest| rest.starts_with(part))
}

fn has(bytes: &[u8], text: &str) -> bool {
    memmem::find(bytes, text.as_bytes()).is_some()
}
