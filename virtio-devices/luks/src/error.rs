//! Why a LUKS disk cannot be opened.

use std::io;

/// Its messages follow the name of the disk. None quotes more of a header than a few words.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The disk cannot be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Neither copy of the header can be used.
    #[error(
        "its LUKS2 header is damaged. Nothing has been written to it. Try `cryptsetup repair`, or \
         `cryptsetup luksHeaderRestore` with a backup."
    )]
    Damaged,
    /// Only the second copy is left.
    #[error(
        "its first LUKS2 header has been overwritten, but the second is whole. `cryptsetup repair` \
         brings the first back."
    )]
    OnlySecondHeader,
    /// Its making was cut short.
    #[error("`cryptvmm disk create` did not finish it. Run that again.")]
    Unfinished,
    /// The header is past a limit.
    #[error("its LUKS2 header is too large: the limit is {0}")]
    OverLimit(&'static str),
    /// The data is in another file.
    #[error(
        "it is a detached LUKS2 header or a backup of one, and has no data. Give the disk with the data, \
         and this as its header: --disk DATA,header=FILE, or --header FILE for `cryptvmm disk`."
    )]
    Detached,
    /// Its data is under two keys.
    #[error(
        "it is in the middle of a re-encryption. Finish that with `cryptsetup reencrypt --resume-only`."
    )]
    Reencrypting,
    /// It has the older format.
    #[error("it is LUKS1, and only LUKS2 is supported. Use `cryptsetup convert --type luks2`.")]
    Luks1,
    /// The header is whole, but makes no sense.
    #[error("its LUKS2 header is malformed: {0}")]
    Malformed(&'static str),
    /// It uses something that is not built.
    #[error(
        "it is LUKS2 with {0}, which is not supported. The cipher must be aes-xts-plain64, with a key of 256 or 512 bits."
    )]
    Unsupported(String),
    /// The data's end, or a key slot, is missing.
    #[error("it is shorter than its LUKS2 header says: it was cut, or is a detached header")]
    Cut,
    /// The file has lost its end.
    #[error("it has been cut short, as by a copy that did not finish. It had {0} bytes or more.")]
    Shortened(u64),
    /// The passphrase opens no key slot.
    #[error("no key slot opens: the passphrase is wrong, or its slot is damaged")]
    WrongPassphrase,
    /// The key slots that a token names are gone.
    #[error("the identity has been revoked: its key slot was removed from the disk")]
    Revoked,
    /// They are there, and the token's secret opens none.
    #[error("the identity has been revoked by a change of its key slot, or that slot is damaged")]
    StaleToken,
    /// Nothing can open it.
    #[error("all of its key slots have been erased. Only a backup of its header can open it.")]
    Erased,
    /// No key slot opens, and a slot was not tried.
    #[error(
        "no key slot opens, and slot {0} was not tried, since it would take more than 2 GiB or \
         about a minute. Lower its cost with `cryptsetup luksConvertKey`."
    )]
    TooCostly(u8),
    /// A change would not fit.
    #[error(
        "its LUKS2 header has no room for another key. `cryptvmm disk rekey` gives it a larger one."
    )]
    Full,
    /// A new header would not fit its place.
    #[error("there are too many recipients or key slots for a LUKS2 header")]
    TooLarge,
}
