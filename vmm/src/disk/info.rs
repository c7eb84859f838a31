//! What a disk's header says. It needs no key, and the disk may be in use.

use std::os::unix::fs::MetadataExt;

use control::Recipients;
use luks::KeySlot;
use serde::Serialize;

use super::{CommandError, Target};

/// An encrypted disk.
#[derive(Debug, Serialize)]
pub struct Info {
    /// As `cryptsetup luksUUID` prints it.
    pub uuid: String,
    /// What the guest sees, in bytes, unless the disk grows by itself.
    pub size: Option<u64>,
    /// The room that a file takes on the host, in bytes.
    pub used: Option<u64>,
    /// Of the key for XTS, which is two keys of AES.
    pub key_bits: Option<u64>,
    /// In bytes.
    pub sector_size: usize,
    /// Its ways in.
    pub slots: Vec<SlotInfo>,
}

/// A key slot.
#[derive(Debug, Serialize)]
pub struct SlotInfo {
    /// Its number.
    pub slot: u8,
    /// The number of its token. With none, it is for a passphrase or a key file.
    pub token: Option<u8>,
    /// Those whom that lists.
    pub recipients: Vec<String>,
    /// How many more it has. An earlier release listed none.
    pub unlisted: usize,
}

impl Target {
    /// Reads the header.
    pub fn info(&self) -> Result<Info, CommandError> {
        let files = self.look()?;
        let header = files.header()?;
        let (layout, grows) = (
            files.at(header.layout())?,
            files.at(luks::grows(&files.data))?,
        );
        let describe = |KeySlot { number, token, .. }| SlotInfo {
            slot: number,
            token: token.as_ref().map(|it| it.number),
            unlisted: token
                .iter()
                .filter(|it| it.recipients.is_empty())
                .map(|it| Recipients::count_in(&it.wrapped))
                .sum(),
            recipients: token.map(|it| it.recipients).unwrap_or_default(),
        };
        let slots = files
            .at(header.slots())?
            .into_iter()
            .filter(|it| it.is_a_way_in);
        let about = self.path.metadata().ok().filter(|it| it.is_file());
        Ok(Info {
            uuid: header.uuid(),
            size: (!grows).then(|| files.len(layout)),
            used: about.map(|it| it.blocks() * 512),
            key_bits: header.key_bytes().map(|it| it.saturating_mul(8)),
            sector_size: layout.sector,
            slots: slots.map(describe).collect(),
        })
    }
}
