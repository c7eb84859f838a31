//! Makes a LUKS2 disk.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use control::Recipients;
use luks::{Layout, NewSlot, Origin, ReadAt, Xts};
use memory_backend::{LockKey, Secret, scrubbed_deeply};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use virtio_devices::block::{Disk, DiskError, GROWTH_STEP};

use super::CreateError;
use super::draft::{Canceller, Draft};

const CHUNK: usize = 1 << 20;
/// So that the progress is true, and the host's cache stays small.
const SYNC_EVERY: u64 = 256 << 20;

/// The settings of an encrypted disk that is to be made.
#[derive(Default)]
pub struct NewDisk {
    /// What the guest sees, in bytes. By default, as much as `from` has.
    pub size: Option<u64>,
    /// A raw image or a block device to copy. The rest of the disk is zeros.
    pub from: Option<PathBuf>,
    /// The age recipients who can open it.
    pub recipients: Vec<String>,
    /// A passphrase that opens it too.
    pub passphrase: Option<String>,
    /// A clone of this can remove the file while it is being made.
    pub canceller: Canceller,
}

impl NewDisk {
    /// Writes all of the disk, which appears at `path` only when it is whole. `progress` gets the
    /// bytes so far, and all of them. Returns the disk's key.
    pub fn create(
        &self,
        path: &Path,
        progress: impl FnMut(u64, u64),
    ) -> Result<Secret, CreateError> {
        let source = self.from.as_deref().map(open_source).transpose()?;
        let source = source.as_ref().map(|(disk, _)| disk);
        let size = self.size_for(source.map(ReadAt::size))?;
        if path.file_name().is_none() || path.symlink_metadata().is_ok() {
            return Err(CreateError::Exists(path.into()));
        }
        let (header, layout, key) = self.header()?;

        let at = |error: io::Error| CreateError::Write(path.into(), error);
        let draft = Draft::new(path, &self.canceller)?;
        match fallocate(
            &draft.file,
            FallocateFlags::empty(),
            0,
            layout.offset + size,
        ) {
            Ok(()) | Err(Errno::OPNOTSUPP) => {}
            Err(error) => return Err(at(error.into())),
        }
        let from = source.zip(self.from.as_deref());
        scrubbed_deeply(|| fill((&draft.file, path), (layout, size), &key, from, progress))?;
        draft.finish(&header).map_err(at)?;
        Ok(key)
    }

    /// Makes a disk that has no size, at once. Its file grows with what a guest writes.
    pub fn create_growing(&self, path: &Path) -> Result<(), CreateError> {
        let (mut header, layout, _) = self.header()?;
        let len = layout.offset + GROWTH_STEP;
        let (place, record) = luks::record_of_length(len);
        header.truncate(usize::try_from(place).expect("it is in the header"));
        header.extend(record);
        let draft = Draft::new(path, &self.canceller)?;
        let made = draft.file.set_len(len).and_then(|()| draft.finish(&header));
        made.map_err(|error| CreateError::Write(path.into(), error))
    }

    fn size_for(&self, source: Option<u64>) -> Result<u64, CreateError> {
        match (self.size, source) {
            (Some(size), Some(source)) if size < source => Err(CreateError::TooSmall(source)),
            _ => match self.size.or(source) {
                None => Err(CreateError::Usage("give --size, or an image with --from")),
                Some(size @ 1..0x4000_0000_0000_0000) => Ok(size.next_multiple_of(512)),
                Some(_) => Err(CreateError::Usage("a disk has from 512 bytes to 4 EiB")),
            },
        }
    }

    fn header(&self) -> Result<(Vec<u8>, Layout, Secret), CreateError> {
        let token = (!self.recipients.is_empty()).then(|| TokenSecret::new(&self.recipients));
        let token = token.transpose()?;
        let mut slots = Vec::from_iter(token.as_ref().map(TokenSecret::slot));
        match self.passphrase.as_deref() {
            Some("") => return Err(CreateError::Usage("the passphrase is empty")),
            Some(passphrase) => slots.push(NewSlot::Passphrase(passphrase.as_bytes())),
            None if slots.is_empty() => {
                return Err(CreateError::Usage(
                    "nobody could open the disk: give --to RECIPIENT or --passphrase-file",
                ));
            }
            None => {}
        }
        Ok(luks::format(&slots)?)
    }
}

/// The random passphrase of a key slot, and the same as an age file.
pub(super) struct TokenSecret {
    secret: String,
    wrapped: String,
}

impl TokenSecret {
    pub(super) fn new(recipients: &[String]) -> Result<Self, CreateError> {
        let random = LockKey::generate().map_err(luks::Error::from)?;
        Ok(Self {
            secret: hex::encode(random.expose()),
            wrapped: Recipients::parse(recipients)?.wrap(random.expose())?,
        })
    }

    pub(super) fn slot(&self) -> NewSlot<'_> {
        let (secret, wrapped) = (self.secret.as_bytes(), self.wrapped.as_str());
        NewSlot::Token { secret, wrapped }
    }
}

/// With a second descriptor, which keeps a device from being mounted. On a file it does nothing.
fn open_source(path: &Path) -> Result<(Disk, File), CreateError> {
    let (disk, at) = (Disk::open(path, true)?, |error| DiskError::new(path, error));
    if Origin::of(&disk).map_err(at)?.is_some() {
        return Err(CreateError::FromLuks(path.into()));
    }
    match File::options()
        .read(true)
        .custom_flags(libc::O_EXCL)
        .open(path)
    {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
            Err(CreateError::FromBusy(path.into()))
        }
        alone => Ok((disk, alone.map_err(at)?)),
    }
}

/// Zeros are encrypted too, since dm-crypt would read a hole as noise.
fn fill(
    (file, path): (&File, &Path),
    (layout, size): (Layout, u64),
    key: &[u8],
    source: Option<(&Disk, &Path)>,
    mut progress: impl FnMut(u64, u64),
) -> Result<(), CreateError> {
    let xts = Xts::new(key.try_into().expect("it has the size"), layout.sector);
    let at = |error| CreateError::Write(path.into(), error);
    let mut room = Secret::new(CHUNK).map_err(at)?;
    let part = |left: u64| usize::try_from(left).unwrap_or(CHUNK).min(CHUNK);
    for offset in (0..size).step_by(CHUNK) {
        let chunk = &mut room[..part(size - offset)];
        chunk.fill(0);
        if let Some((disk, from)) = source.filter(|(disk, _)| offset < disk.size()) {
            let read = disk.read_at(&mut chunk[..part(disk.size() - offset)], offset);
            read.map_err(|error| DiskError::new(from, error))?;
        }
        xts.encrypt(chunk, offset / 512);
        (file.write_all_at(chunk, layout.offset + offset)).map_err(at)?;
        let done = offset + chunk.len() as u64;
        if done.is_multiple_of(SYNC_EVERY) || done == size {
            file.sync_all().map_err(at)?;
        }
        progress(done, size);
    }
    Ok(())
}
