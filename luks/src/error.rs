//! Why a LUKS disk cannot be opened.

use std::io;

/// Its messages follow the name of the disk. None quotes more of a header than a few words.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The disk cannot be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Neither copy of the header can be used.
    #[error(
        "its LUKS2 header is damaged. Nothing has been written to it. Try `cryptsetup repair`, or \
         `cryptsetup luksHeaderRestore` with a backup."
    )]
    Damaged {
        /// Whether what is left of it has a token of ours.
        is_ours: bool,
    },
    /// Only the second copy is left, and it has a token of ours.
    #[error(
        "its first LUKS2 header has been overwritten, but the second is whole. `cryptsetup repair` \
         brings the first back. If it is meant to be a plain disk now, use `wipefs --all`."
    )]
    OnlySecondHeader,
    /// It has the older format.
    #[error("it is LUKS1, and only LUKS2 is supported. Use `cryptsetup convert --type luks2`.")]
    Luks1,
    /// The header is whole, but makes no sense.
    #[error("its LUKS2 header is malformed: {0}")]
    Malformed(&'static str),
    /// It uses something that is not built.
    #[error(
        "it is LUKS2 with {0}, which is not supported. The cipher must be aes-xts-plain64, with a key of 512 bits."
    )]
    Unsupported(String),
    /// The data's end, or a key slot, is missing.
    #[error("it is shorter than its LUKS2 header says")]
    Cut,
    /// The passphrase, or a token's secret, opens no key slot.
    #[error("no key slot opens: the passphrase is wrong, or its slot is damaged")]
    WrongPassphrase,
    /// Likewise, and a slot was not tried.
    #[error(
        "no key slot opens, and slot {0} was not tried, since it would take more than 2 GiB or \
         about a minute. Lower its cost with `cryptsetup luksConvertKey`."
    )]
    TooCostly(u8),
    /// A new header would not fit its place.
    #[error("there are too many recipients or key slots for a LUKS2 header")]
    TooLarge,
}
