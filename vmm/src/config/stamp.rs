//! What a snapshot keeps of each disk, to tell whether it is still the one that the guest had.

use luks::Origin;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    /// The size that the guest saw, in units of 512 bytes.
    pub(crate) sectors: u64,
    pub(crate) sector_size: u32,
    /// Whose LUKS header the file had.
    pub(crate) luks: Option<Origin>,
    /// The first release kept none.
    pub(crate) file: Option<FileStamp>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileStamp {
    pub(crate) bytes: u64,
    /// The same for each link to a file, and another for a copy.
    pub(crate) identity: String,
    /// It changes with each write.
    pub(crate) version: String,
}

impl Stamp {
    /// For a snapshot that has none. Its guest may have had any LUKS disk that is not ours.
    pub(crate) fn of_size(sectors: u64) -> Self {
        Self {
            sectors,
            sector_size: 512,
            luks: Some(Origin::Foreign),
            file: None,
        }
    }
}
