//! The disk that a command is for.

use std::fmt::Display;
use std::path::PathBuf;

use luks::{Header, Layout, ReadAt, Writes};
use virtio_devices::block::{Disk, DiskError, Staging};

use super::CommandError;
use super::key::{self, Key};
use crate::config::DiskKeys;

/// An encrypted disk that exists, and the means to open it.
#[derive(Default)]
pub struct Target {
    /// Its file or device.
    pub path: PathBuf,
    /// The file with its header, if that is detached.
    pub header: Option<PathBuf>,
    /// What opens it.
    pub keys: DiskKeys,
}

/// The same, open.
pub(super) struct Files {
    pub(super) data: Disk,
    detached: Option<Disk>,
}

impl Target {
    /// Refuses at once a disk that is in use. A `reader` shares it with other readers.
    pub(super) fn claim(&self, is_reader: bool) -> Result<Files, DiskError> {
        self.open_with(|path| Disk::open(path, is_reader))
    }

    /// Whoever has it.
    pub(super) fn look(&self) -> Result<Files, DiskError> {
        self.open_with(|path| Disk::open_unclaimed(path, true))
    }

    fn open_with(
        &self,
        open: impl Fn(&PathBuf) -> Result<Disk, DiskError>,
    ) -> Result<Files, DiskError> {
        Ok(Files {
            data: open(&self.path)?,
            detached: self.header.as_ref().map(open).transpose()?,
        })
    }

    pub(super) fn refusal(&self, why: impl Display) -> CommandError {
        CommandError::Refused(self.path.clone(), why.to_string())
    }
}

impl Files {
    fn with_header(&self) -> &Disk {
        self.detached.as_ref().unwrap_or(&self.data)
    }

    /// Names the disk in an error of its header's.
    pub(super) fn at<T>(&self, result: Result<T, luks::Error>) -> Result<T, DiskError> {
        result.map_err(|error| DiskError::new(self.with_header().path(), error))
    }

    pub(super) fn header(&self) -> Result<Header<'_>, DiskError> {
        let found = key::header_of(&self.data, self.detached.as_ref());
        let found = self.at(found)?.ok_or("it is not encrypted");
        found.map_err(|why| DiskError::new(self.with_header().path(), why))
    }

    pub(super) fn key(&self, keys: &DiskKeys) -> Result<Key, DiskError> {
        self.header()
            .and_then(|_| key::of(&self.data, self.detached.as_ref(), keys))
    }

    /// The bytes of data that its file has.
    pub(super) fn len(&self, layout: Layout) -> u64 {
        let len = layout
            .len
            .unwrap_or(self.data.size().saturating_sub(layout.offset));
        len - len % layout.sector as u64
    }

    /// Makes each write durable before the next.
    pub(super) fn amend(&self, writes: Result<Writes, luks::Error>) -> Result<(), CommandError> {
        let (disk, mut staging) = (self.with_header(), Staging::default());
        for (place, bytes) in self.at(writes)? {
            let aligned = staging.room(bytes.len());
            aligned.copy_from_slice(&bytes);
            let written = disk.write(aligned, place).and_then(|()| disk.flush());
            written.map_err(|error| CommandError::Write(disk.path().into(), error))?;
        }
        Ok(())
    }
}
