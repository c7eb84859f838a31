//! The host's side of a disk: an image, which may be encrypted, or bytes that the program supplies.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memory_backend::PAGE_SIZE;
use memory_backend::host::OnDisk;
use parking_lot::Mutex;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use super::growth::Growth;
use super::image::{Image, Staging};
use super::problem::Problem;
use super::{Encryption, SECTOR};
use crate::sys::aio::{Aio, Transfer};

/// Why a disk cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("disk {}: {problem}", path.display())]
pub struct DiskError {
    path: PathBuf,
    problem: Problem,
}

impl DiskError {
    /// For a `cause` that is not the file's own.
    pub fn new(path: &Path, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        at(path)(io::Error::other(cause).into())
    }
}

fn at(path: &Path) -> impl FnOnce(Problem) -> DiskError {
    let path = path.into();
    |problem| DiskError { path, problem }
}

/// The bytes of a read-only disk that is no file. It is called on the device's thread, which may be
/// in a sandbox.
pub trait Source: Send + Sync + std::fmt::Debug {
    /// The length: a whole number of sectors.
    fn size(&self) -> u64;

    /// Fills `buffer`, which is in the bounce frames and holds zeros.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    /// Whether these `bytes` of the disk are no secret.
    fn is_public(&self, _bytes: Range<u64>) -> bool {
        false
    }
}

/// A copy of a disk as it was at one moment, which is made while the guest writes to that disk.
pub(super) struct Copying {
    pub(super) to: Disk,
    /// The length of the file at that moment.
    pub(super) len: u64,
    /// All before this has been copied, and so have the pieces that start at these places.
    pub(super) cursor: u64,
    pub(super) ahead: BTreeSet<u64>,
    pub(super) staging: Staging,
    /// It spoils the copy, and is none of the guest's concern.
    pub(super) failure: Option<io::Error>,
}

enum Medium {
    Image(Image),
    Source(Arc<dyn Source>),
}

/// An open disk. It stays locked against other VMs until it is dropped.
pub struct Disk {
    medium: Medium,
    pub(super) path: PathBuf,
    pub(super) read_only: bool,
    /// Without this it has no lock, and cannot be written.
    pub(super) is_claimed: bool,
    pub(super) encryption: Option<Arc<Encryption>>,
    is_public: bool,
    /// It goes on when the same file is measured again.
    pub(super) copying: Arc<Mutex<Option<Copying>>>,
}

impl Disk {
    /// Opens a raw image or a block device.
    pub fn open(path: &Path, read_only: bool) -> Result<Self, DiskError> {
        let image = Image::open(path, read_only).map_err(at(path))?;
        Ok(Self::new(Medium::Image(image), path, read_only))
    }

    /// Only looks at it, so another VM may still have it. It takes no write until
    /// [`Drive::claim_all`](super::Drive::claim_all).
    pub fn open_unclaimed(path: &Path, read_only: bool) -> Result<Self, DiskError> {
        let image = Image::open_unclaimed(path).map_err(at(path))?;
        Ok(Self {
            is_claimed: false,
            ..Self::new(Medium::Image(image), path, read_only)
        })
    }

    /// A disk in `file`, which nobody else has. Messages call it `name`.
    pub fn in_file(file: File, name: &Path) -> Result<Self, DiskError> {
        let image = Image::of(file).map_err(at(name))?;
        Ok(Self::new(Medium::Image(image), name, false))
    }

    /// A read-only disk with the bytes of `source`.
    pub fn served(source: Arc<dyn Source>, name: &Path) -> Self {
        Self::new(Medium::Source(source), name, true)
    }

    fn new(medium: Medium, path: &Path, read_only: bool) -> Self {
        Self {
            medium,
            path: path.into(),
            read_only,
            is_claimed: true,
            encryption: None,
            is_public: false,
            copying: Arc::default(),
        }
    }

    /// Gives the guest the plaintext of this disk's data.
    pub fn encrypted(mut self, encryption: Encryption) -> Self {
        self.encryption = Some(Arc::new(encryption));
        self
    }

    /// Says whether all that its file holds is public. An encrypted disk never is.
    pub fn public_if(self, is_public: bool) -> Self {
        Self { is_public, ..self }
    }

    /// Whether the guest may keep these `bytes` outside Clear.
    pub(super) fn is_public(&self, bytes: Range<u64>) -> bool {
        match &self.medium {
            _ if self.encryption.is_some() => false,
            Medium::Image(_) => self.is_public,
            Medium::Source(source) => source.is_public(bytes),
        }
    }

    /// The same file opened again, and locked.
    pub(super) fn claimed(&self) -> Result<Self, DiskError> {
        let new = Self::open(&self.path, self.read_only)?;
        if self.encryption.is_some() && !self.is_at(&self.path) {
            return Err(at(&self.path)(Problem::Replaced));
        }
        Ok(self.with_medium(new.medium, &self.path, true))
    }

    /// If `path` is this disk's file, which is still locked: the same disk with its size read again.
    pub(super) fn measured_again(&self, path: &Path) -> Option<Result<Self, DiskError>> {
        let again = self.image().filter(|_| self.is_at(path))?.measured_again();
        let disk = |image| self.with_medium(Medium::Image(image), path, self.is_claimed);
        Some(again.map(disk).map_err(at(path)))
    }

    /// Refuses a `successor` that would have the guest write plaintext where it has not so far.
    pub(super) fn check_successor(&self, successor: &Self) -> Result<(), DiskError> {
        match (&self.encryption, &successor.encryption) {
            (Some(_), None) => Err(at(&successor.path)(Problem::NotEncrypted)),
            _ => Ok(()),
        }
    }

    fn with_medium(&self, medium: Medium, path: &Path, is_claimed: bool) -> Self {
        Self {
            is_claimed,
            encryption: self.encryption.clone(),
            is_public: self.is_public,
            copying: Arc::clone(&self.copying),
            ..Self::new(medium, path, self.read_only)
        }
    }

    /// Whether `path` leads to its file.
    pub fn is_at(&self, path: &Path) -> bool {
        self.image().is_some_and(|image| image.is_at(path))
    }

    /// What messages call it.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its file or device, if it has one.
    pub fn file(&self) -> Option<&File> {
        self.image().map(|image| &image.file)
    }

    /// False while it is [only looked at](Self::open_unclaimed).
    pub fn is_claimed(&self) -> bool {
        self.is_claimed
    }

    fn image(&self) -> Option<&Image> {
        match &self.medium {
            Medium::Image(image) => Some(image),
            Medium::Source(_) => None,
        }
    }

    /// Warns of what the user may not expect.
    pub(super) fn announce(&self) {
        let (name, Some(image)) = (self.path.display(), self.image()) else {
            return;
        };
        let tail = image.len() % SECTOR;
        if self.is_claimed && tail != 0 {
            tracing::warn!(
                "disk {name}: the guest will not see its last {tail} bytes, which are less than a sector"
            );
        }
        if self.is_claimed && image.is_cached() && self.encryption.is_none() {
            tracing::warn!(
                "disk {name}: its file system does not bypass the host's page cache, so what the \
                 guest reads and writes stays there. `cryptvmm disk create` makes an encrypted disk."
            );
        }
    }

    /// The size that the guest sees, in units of 512 bytes.
    pub fn sectors(&self) -> u64 {
        let len = luks::ReadAt::size(self);
        self.encryption.as_ref().map_or(len, |it| it.len_in(len)) / SECTOR
    }

    /// What offsets and lengths of I/O must be multiples of.
    pub(super) fn alignment(&self) -> u64 {
        let of_file = self.image().and_then(|image| image.direct_alignment);
        let of_cipher = self.encryption.as_ref().map(|it| it.layout.sector as u64);
        of_file.max(of_cipher).unwrap_or(SECTOR)
    }

    /// The smallest aligned range around `bytes`.
    pub(super) fn widen(&self, bytes: &Range<u64>) -> Range<u64> {
        let alignment = self.alignment();
        bytes.start - bytes.start % alignment..bytes.end.next_multiple_of(alignment)
    }

    /// Where the guest's `offset` is in the file.
    pub(super) fn place_of(&self, offset: u64) -> u64 {
        offset + self.encryption.as_ref().map_or(0, |it| it.layout.offset)
    }

    /// Reads an aligned range of the file as it is, which may reach past its end.
    pub fn read(&self, buffer: &mut [u8], place: u64) -> io::Result<()> {
        match &self.medium {
            Medium::Image(image) => image.read(buffer, place),
            Medium::Source(source) => source.read_at(buffer, place),
        }
    }

    /// Writes one likewise.
    pub fn write(&self, buffer: &[u8], place: u64) -> io::Result<()> {
        let image = self.image().ok_or(io::ErrorKind::ReadOnlyFilesystem)?;
        self.make_room(place + buffer.len() as u64)?;
        image.write(buffer, place)
    }

    /// The first place from `place` on that may lie in no hole of the file.
    pub fn next_data(&self, place: u64) -> Option<u64> {
        match self.file().map(|file| seek(file, SeekFrom::Data(place))) {
            Some(Err(Errno::NXIO)) => None,
            Some(Ok(found)) => Some(found),
            _ => Some(place),
        }
    }

    /// Makes its file that long, unless it is, and reads its length again.
    pub fn lengthen(&self, len: u64) -> io::Result<()> {
        let image = self.image().filter(|_| !self.read_only && self.is_claimed);
        let image = image.ok_or(io::ErrorKind::ReadOnlyFilesystem)?;
        image.lengthen(len)?;
        OnDisk(&image.file).sync_data()
    }

    /// Does as many of `transfers` as it can at once. They lie inside the disk.
    pub(super) fn transfer(&self, aio: &mut Aio, transfers: &mut [Transfer<'_>]) {
        let writes = transfers.iter().filter(|it| it.is_write);
        let end = writes.map(|it| it.offset + it.bytes.len() as u64).max();
        if let (Some(image), Ok(())) = (self.image(), self.make_room(end.unwrap_or(0))) {
            aio.run(&image.file, transfers);
        }
    }

    pub(super) fn growth(&self) -> Option<(&Growth, &Image)> {
        let growth = self.encryption.as_ref()?.growth.as_ref();
        growth.zip(self.image())
    }

    fn make_room(&self, end: u64) -> io::Result<()> {
        let growth = self.growth();
        growth.map_or(Ok(()), |(growth, image)| growth.make_room(image, end))
    }

    pub(super) fn takes_discards(&self) -> bool {
        self.growth().is_some() && !self.read_only
    }

    /// Frees the whole blocks among these `bytes` of the guest's, if the disk grows.
    pub(super) fn discard(&self, bytes: Range<u64>) -> io::Result<()> {
        let start = bytes.start.next_multiple_of(self.alignment());
        let end = bytes.end - bytes.end % self.alignment();
        match self.growth() {
            Some((growth, image)) if start < end => {
                let places = self.place_of(start)..self.place_of(end);
                growth.discard(image, places, self.place_of(SECTOR))
            }
            _ => Ok(()),
        }
    }

    /// Whether [`Self::transfer`] would be any faster than one after another.
    pub(super) fn has_depth(&self) -> bool {
        self.image().is_some_and(|it| it.direct_alignment.is_some())
    }

    /// Makes all that was written durable.
    pub fn flush(&self) -> io::Result<()> {
        match self.image() {
            Some(image) if !self.read_only && self.is_claimed => OnDisk(&image.file).sync_data(),
            _ => Ok(()),
        }
    }
}

/// The file as it is, at any alignment, for its header.
impl luks::ReadAt for Disk {
    fn size(&self) -> u64 {
        match &self.medium {
            Medium::Image(image) => image.len(),
            Medium::Source(source) => source.size(),
        }
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let skipped = usize::try_from(offset % PAGE_SIZE as u64).expect("less than a page");
        let len = (skipped + buffer.len()).next_multiple_of(PAGE_SIZE);
        let mut staging = Staging::default();
        let room = staging.room(len);
        self.read(room, offset - skipped as u64)?;
        buffer.copy_from_slice(&room[skipped..][..buffer.len()]);
        Ok(())
    }
}
