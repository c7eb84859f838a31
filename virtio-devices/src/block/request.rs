//! One block request: a header, data, and a status byte (5.2.6).

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use memory_backend::{Buffer, Memory};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_DISCARD,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};

use super::encryption::Sectors;
use super::image::Staging;
use super::{Disk, SECTOR};
use crate::chain::{Chain, Segments};
use crate::fault::Fault;

pub(super) const HEADER: usize = 16;
const SERIAL: usize = 20;
/// Data passes in pieces of this size, so a request may be larger than Clear.
pub(super) const CHUNK: usize = 64 << 10;

pub(super) struct Request<'a> {
    pub(super) disk: &'a Disk,
    pub(super) memory: &'a dyn Memory,
    pub(super) write_through: bool,
    pub(super) serial: &'a str,
    pub(super) staging: &'a RefCell<Staging>,
    /// Set here, and cleared once the buffers are gone.
    pub(super) is_writing_plaintext: &'a AtomicBool,
}

/// A request that has its status.
pub(super) struct Served {
    pub(super) kind: u32,
    /// The bytes that went to or from the disk.
    pub(super) moved: usize,
    /// The bytes that were written to the chain.
    pub(super) written: usize,
    pub(super) failure: Option<Failure>,
}

/// Why a request did not succeed.
pub(super) enum Failure {
    /// Out of range, or a write to a read-only disk.
    Refused,
    Unsupported,
    Host(io::Error),
    Device(Fault),
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Device(fault)
    }
}

/// A chain whose header has been read.
pub(super) struct Opened<'chain> {
    pub(super) chain: &'chain mut Chain,
    pub(super) kind: u32,
    pub(super) sector: u64,
    status_offset: usize,
    /// The bytes that it had to write to, and to write to or read.
    room: usize,
    data: usize,
}

impl<'chain> Opened<'chain> {
    /// The header passes through `buffer`, from `at`.
    pub(super) fn new(
        chain: &'chain mut Chain,
        buffer: &mut Buffer<'_>,
        at: usize,
    ) -> Result<Self, Fault> {
        let status_offset = (chain.writable.pop_last_byte())
            .ok_or(Fault::Driver("a block request with no status byte"))?;
        chain.readable.load(buffer, at..at + HEADER)?;
        let opened = Self {
            kind: u32::from_le_bytes(std::array::from_fn(|byte| buffer[at + byte])),
            sector: u64::from_le_bytes(std::array::from_fn(|byte| buffer[at + 8 + byte])),
            status_offset,
            room: chain.writable.len(),
            data: chain.writable.len() + chain.readable.len(),
            chain,
        };
        Ok(buffer.check().map(|()| opened)?)
    }

    /// Writes its status.
    pub(super) fn finish(
        self,
        result: Result<(), Failure>,
        memory: &dyn Memory,
    ) -> Result<Served, Fault> {
        let status = match result {
            Ok(()) => VIRTIO_BLK_S_OK,
            Err(Failure::Refused | Failure::Host(_)) => VIRTIO_BLK_S_IOERR,
            Err(Failure::Unsupported) => VIRTIO_BLK_S_UNSUPP,
            Err(Failure::Device(fault)) => return Err(fault),
        };
        memory.write(self.status_offset, &status.to_le_bytes()[..1])?;
        let Chain {
            readable, writable, ..
        } = self.chain;
        Ok(Served {
            kind: self.kind,
            moved: self.data - writable.len() - readable.len(),
            written: self.room - writable.len() + 1,
            failure: result.err(),
        })
    }
}

impl Request<'_> {
    /// Carries out the request and writes its status.
    pub(super) fn serve(&self, chain: &mut Chain) -> Result<Served, Fault> {
        let mut opened = Opened::new(chain, &mut self.memory.buffer(HEADER)?, 0)?;
        let result = self.execute(&mut opened);
        opened.finish(result, self.memory)
    }

    pub(super) fn execute(&self, opened: &mut Opened<'_>) -> Result<(), Failure> {
        match opened.kind {
            VIRTIO_BLK_T_IN => self.read(opened.sector, &mut opened.chain.writable),
            VIRTIO_BLK_T_OUT => self.write(opened.sector, &mut opened.chain.readable),
            VIRTIO_BLK_T_FLUSH => self.disk.flush().map_err(Failure::Host),
            VIRTIO_BLK_T_GET_ID if !self.serial.is_empty() => {
                Ok(self.identify(&mut opened.chain.writable)?)
            }
            VIRTIO_BLK_T_DISCARD if self.disk.takes_discards() => {
                self.discard(&mut opened.chain.readable.clone())
            }
            _ => Err(Failure::Unsupported),
        }
    }

    /// The data is one range: its first sector, the number of sectors, and flags that must be 0.
    fn discard(&self, data: &mut Segments) -> Result<(), Failure> {
        let mut range = self.memory.buffer(HEADER).map_err(Fault::from)?;
        data.load(&mut range, 0..HEADER)?;
        let word = |at: usize| u64::from_le_bytes(std::array::from_fn(|byte| range[at + byte]));
        let (sector, sectors) = (word(0), u32::try_from(word(8)));
        range.check().map_err(Fault::from)?;
        drop(range);
        let sectors = sectors.ok().filter(|_| data.len() == 0);
        let len = sectors.ok_or(Failure::Unsupported)? as usize * 512;
        let bytes = self.bytes_of(sector, len)?;
        self.disk.preserve(&bytes, self.memory);
        self.disk.discard(bytes).map_err(Failure::Host)
    }

    /// Makes the buffer what is to be on the disk. From then on no lock or wipe changes it, since
    /// zeros would land in place of a write that is stuck.
    pub(super) fn prepare_write(
        &self,
        buffer: &mut Buffer<'_>,
        all: &[Sectors],
    ) -> Result<(), Fault> {
        match &self.disk.encryption {
            Some(encryption) => encryption.encrypt(buffer, all)?,
            None if all.is_empty() => return Ok(()),
            None => self.is_writing_plaintext.store(true, SeqCst),
        }
        Ok(buffer.spare_from_wipes()?)
    }

    pub(super) fn decrypt(&self, buffer: &mut Buffer<'_>, all: &[Sectors]) -> Result<(), Fault> {
        let mut encryption = self.disk.encryption.iter();
        Ok(encryption.try_for_each(|it| it.decrypt(buffer, all))?)
    }

    fn identify(&self, data: &mut Segments) -> Result<(), Fault> {
        let len = data.len().min(SERIAL);
        let mut padded = self.memory.buffer(len)?;
        (padded.iter_mut().zip(self.serial.bytes())).for_each(|(to, from)| *to = from);
        data.store(&mut padded, 0..len)
    }

    fn read(&self, sector: u64, data: &mut Segments) -> Result<(), Failure> {
        let bytes = self.bytes_of(sector, data.len())?;
        if self.is_worth_staging(&bytes) {
            return self.read_staged(bytes.start, data);
        }
        self.for_each_chunk(bytes, |buffer, part, offset| {
            self.fill(buffer, offset)?;
            Ok(self.deliver(buffer, part.clone(), offset + part.start as u64, data)?)
        })
    }

    /// Gives the guest a `part` of the buffer, which has the disk's bytes from `offset` on.
    pub(super) fn deliver(
        &self,
        buffer: &mut Buffer<'_>,
        part: Range<usize>,
        offset: u64,
        data: &mut Segments,
    ) -> Result<(), Fault> {
        match self.disk.is_public(offset..offset + part.len() as u64) {
            true => data.store_public(buffer, part),
            false => data.store(buffer, part),
        }
    }

    fn fill(&self, buffer: &mut Buffer<'_>, offset: u64) -> Result<(), Failure> {
        let (place, all) = (self.disk.place_of(offset), 0..buffer.len());
        self.disk.read(buffer, place).map_err(Failure::Host)?;
        Ok(self.decrypt(buffer, &[(all, offset)])?)
    }

    fn write(&self, sector: u64, data: &mut Segments) -> Result<(), Failure> {
        if self.disk.read_only {
            return Err(Failure::Refused);
        }
        let bytes = self.bytes_of(sector, data.len())?;
        self.disk.preserve(&bytes, self.memory);
        if self.is_worth_staging(&bytes) {
            self.write_staged(bytes.start, data)?;
        } else {
            self.write_chunks(bytes, data)?;
            self.is_writing_plaintext.store(false, SeqCst);
        }
        if self.write_through {
            self.disk.flush().map_err(Failure::Host)?;
        }
        Ok(())
    }

    fn write_chunks(&self, bytes: Range<u64>, data: &mut Segments) -> Result<(), Failure> {
        self.for_each_chunk(bytes, |buffer, part, offset| {
            if part.len() < buffer.len() {
                self.fill(buffer, offset)?;
            }
            data.load(buffer, part)?;
            let (place, all) = (self.disk.place_of(offset), 0..buffer.len());
            self.prepare_write(buffer, &[(all, offset)])?;
            self.disk.write(buffer, place).map_err(Failure::Host)?;
            buffer
                .check()
                .map_err(|error| Failure::Device(error.into()))
        })
    }

    /// The bytes of the disk that a request is about, if they exist and are whole sectors.
    pub(super) fn bytes_of(&self, sector: u64, len: usize) -> Result<Range<u64>, Failure> {
        let len = len as u64;
        let end = sector.checked_add(len / SECTOR);
        if !len.is_multiple_of(SECTOR) || end.is_none_or(|end| end > self.disk.sectors()) {
            return Err(Failure::Refused);
        }
        Ok(sector * SECTOR..sector * SECTOR + len)
    }

    /// Calls `transfer` with a buffer that covers whole blocks of the host's disk, the part of it
    /// that the request is about, and the buffer's offset on the disk.
    fn for_each_chunk(
        &self,
        Range { mut start, end }: Range<u64>,
        mut transfer: impl FnMut(&mut Buffer<'_>, Range<usize>, u64) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        while start < end {
            let bytes = start..end.min(start - start % self.disk.alignment() + CHUNK as u64);
            let blocks = self.disk.widen(&bytes);
            let within = |offset| usize::try_from(offset - blocks.start).expect("at most a chunk");
            let mut buffer = (self.memory.buffer(within(blocks.end)))
                .map_err(|error| Failure::Device(error.into()))?;
            transfer(
                &mut buffer,
                within(bytes.start)..within(bytes.end),
                blocks.start,
            )?;
            start = bytes.end;
        }
        Ok(())
    }
}
