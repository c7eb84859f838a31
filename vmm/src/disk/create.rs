//! Makes a LUKS2 disk.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use control::Recipients;
use luks::{Formatted, NewSlot, Origin, ReadAt, Xts};
use memory_backend::{LockKey, Secret, scrubbed_deeply};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use virtio_devices::block::{Disk, DiskError, GROWTH_STEP};

use super::CommandError;
use super::draft::{Canceller, Draft};
use super::pump::{Pump, Sink};

/// The settings of an encrypted disk that is to be made.
#[derive(Default)]
pub struct NewDisk {
    /// What the guest sees, in bytes. By default, as much as `from` has.
    pub size: Option<u64>,
    /// A raw image or a block device to copy. The rest of the disk takes no room until it is written.
    pub from: Option<PathBuf>,
    /// The age recipients who can open it.
    pub recipients: Vec<String>,
    /// A passphrase that opens it too.
    pub passphrase: Option<String>,
    /// A clone of this can remove the file while it is being made.
    pub canceller: Canceller,
}

impl NewDisk {
    /// Makes the disk, which appears at `path` only when it is whole. `progress` gets the bytes of
    /// `from` so far, and all of them. Returns the disk's key.
    pub fn create(
        &self,
        path: &Path,
        mut progress: impl FnMut(u64, u64) + Send,
    ) -> Result<Secret, CommandError> {
        let source = self.from.as_deref().map(open_source).transpose()?;
        let source = source.as_ref().map(|(disk, _)| disk);
        let size = self.size_for(source.map(ReadAt::size))?;
        if path.file_name().is_none() || path.symlink_metadata().is_ok() {
            return Err(CommandError::Exists(path.into()));
        }
        let (mut header, layout, key) = self.header()?;
        record_length(&mut header, layout.offset + size, false);

        let draft = Draft::new(path, &self.canceller)?;
        let disk = draft.as_disk(layout.offset + size)?;
        if let Some(source) = source.filter(|it| it.size() > 0) {
            let len = source.size().next_multiple_of(512);
            match fallocate(&draft.file, FallocateFlags::empty(), layout.offset, len) {
                Ok(()) | Err(Errno::OPNOTSUPP) => {}
                Err(error) => return Err(CommandError::Write(path.into(), error.into())),
            }
            let cipher = |bytes: &mut [u8], offset| {
                scrubbed_deeply(|| Xts::new(&key, layout.sector).encrypt(bytes, offset / 512));
                Ok(())
            };
            let pump = Pump {
                from: (source, 0),
                len,
                cipher: &cipher,
                // A file system counts on its zeros, and dm-crypt would read a hole as noise.
                keeps_holes: false,
                to: Sink::Disk((&disk, layout.offset)),
                canceller: &self.canceller,
            };
            pump.run(&mut progress)?;
        }
        draft.finish(&header).map(|()| key)
    }

    /// Makes a disk that has no size, at once. Its file grows with what a guest writes.
    pub fn create_growing(&self, path: &Path) -> Result<(), CommandError> {
        let (mut header, layout, _) = self.header()?;
        let len = layout.offset + GROWTH_STEP;
        record_length(&mut header, len, true);
        let draft = Draft::new(path, &self.canceller)?;
        draft.as_disk(len).and_then(|_| draft.finish(&header))
    }

    fn size_for(&self, source: Option<u64>) -> Result<u64, CommandError> {
        match (self.size, source) {
            (Some(size), Some(source)) if size < source => Err(CommandError::TooSmall(source)),
            _ => match self.size.or(source) {
                None => Err(CommandError::Usage("give --size, or an image with --from")),
                Some(size @ 1..0x4000_0000_0000_0000) => Ok(size.next_multiple_of(512)),
                Some(_) => Err(CommandError::Usage("a disk has from 512 bytes to 4 EiB")),
            },
        }
    }

    fn header(&self) -> Result<Formatted, CommandError> {
        let recipients = Recipients::parse_any(&self.recipients)?;
        let token = recipients.as_ref().map(TokenSecret::new).transpose()?;
        let mut slots = Vec::from_iter(token.as_ref().map(TokenSecret::slot));
        match self.passphrase.as_deref() {
            Some("") => return Err(CommandError::Usage("the passphrase is empty")),
            Some(passphrase) => slots.push(NewSlot::Passphrase(passphrase.as_bytes())),
            None if slots.is_empty() => {
                return Err(CommandError::Usage(
                    "nobody could open the disk: give --to RECIPIENT or --passphrase-file",
                ));
            }
            None => {}
        }
        Ok(luks::format(&slots)?)
    }
}

/// Records in `header` that its file has `len` bytes, and whether it `grows`.
pub(super) fn record_length(header: &mut Vec<u8>, len: u64, grows: bool) {
    let (place, record) = if grows {
        luks::record_of_length(len)
    } else {
        luks::record_of_size(len)
    };
    header.truncate(usize::try_from(place).expect("it is in the header"));
    header.extend(record);
}

/// The random passphrase of a key slot, the same as an age file, and that file's recipients.
pub(crate) struct TokenSecret {
    secret: String,
    wrapped: String,
    recipients: Vec<String>,
}

impl TokenSecret {
    pub(crate) fn new(recipients: &Recipients) -> Result<Self, CommandError> {
        scrubbed_deeply(|| {
            let random = LockKey::generate().map_err(luks::Error::from)?;
            Ok(Self {
                secret: hex::encode(random.expose()),
                wrapped: recipients.wrap(random.expose())?,
                recipients: recipients.texts().into(),
            })
        })
    }

    pub(super) fn unlisted(secret: String, wrapped: String) -> Self {
        Self {
            secret,
            wrapped,
            recipients: Vec::new(),
        }
    }

    pub(crate) fn slot(&self) -> NewSlot<'_> {
        NewSlot::Token {
            secret: self.secret.as_bytes(),
            wrapped: &self.wrapped,
            recipients: &self.recipients,
        }
    }
}

/// With a second descriptor, which keeps a device from being mounted. On a file it does nothing.
fn open_source(path: &Path) -> Result<(Disk, File), CommandError> {
    let (disk, at) = (Disk::open(path, true)?, |error| DiskError::new(path, error));
    if Origin::of(&disk).map_err(at)?.is_some() {
        return Err(CommandError::FromLuks(path.into()));
    }
    match File::options()
        .read(true)
        .custom_flags(libc::O_EXCL)
        .open(path)
    {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
            Err(CommandError::FromBusy(path.into()))
        }
        alone => Ok((disk, alone.map_err(at)?)),
    }
}
