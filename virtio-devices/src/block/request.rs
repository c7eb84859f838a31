//! One block request: a header, data, and a status byte (5.2.6).

use std::io;
use std::ops::Range;

use memory_backend::{Buffer, Memory};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_FLUSH,
    VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};

use super::{Disk, SECTOR};
use crate::chain::{Chain, Segments};
use crate::device::Fault;

const HEADER: usize = 16;
const SERIAL: usize = 20;
/// Data passes in pieces of this size, so a request may be larger than Clear.
const CHUNK: u64 = 64 << 10;

pub(super) struct Request<'a> {
    pub(super) disk: &'a Disk,
    pub(super) memory: &'a dyn Memory,
    pub(super) write_through: bool,
    pub(super) serial: &'a str,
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

impl Request<'_> {
    /// Carries out the request and writes its status.
    pub(super) fn serve(&self, chain: &mut Chain) -> Result<Served, Fault> {
        let status_offset = (chain.writable.pop_last_byte())
            .ok_or(Fault::Driver("a block request with no status byte"))?;
        let room = chain.writable.len();
        let (kind, sector) = self.header(&mut chain.readable)?;
        let data = room + chain.readable.len();
        let result = match kind {
            VIRTIO_BLK_T_IN => self.read(sector, &mut chain.writable),
            VIRTIO_BLK_T_OUT => self.write(sector, &mut chain.readable),
            VIRTIO_BLK_T_FLUSH => self.disk.flush().map_err(Failure::Host),
            VIRTIO_BLK_T_GET_ID if !self.serial.is_empty() => {
                self.identify(&mut chain.writable).map_err(Failure::Device)
            }
            _ => Err(Failure::Unsupported),
        };
        let status = match result {
            Ok(()) => VIRTIO_BLK_S_OK,
            Err(Failure::Refused | Failure::Host(_)) => VIRTIO_BLK_S_IOERR,
            Err(Failure::Unsupported) => VIRTIO_BLK_S_UNSUPP,
            Err(Failure::Device(fault)) => return Err(fault),
        };
        self.memory
            .write(status_offset, &status.to_le_bytes()[..1])?;
        Ok(Served {
            kind,
            moved: data - chain.writable.len() - chain.readable.len(),
            written: room - chain.writable.len() + 1,
            failure: result.err(),
        })
    }

    fn identify(&self, data: &mut Segments) -> Result<(), Fault> {
        let len = data.len().min(SERIAL);
        let mut padded = self.memory.buffer(len)?;
        (padded.iter_mut().zip(self.serial.bytes())).for_each(|(to, from)| *to = from);
        data.store(&mut padded, 0..len)
    }

    fn header(&self, readable: &mut Segments) -> Result<(u32, u64), Fault> {
        let mut header = self.memory.buffer(HEADER)?;
        readable.load(&mut header, 0..HEADER)?;
        let kind = u32::from_le_bytes(std::array::from_fn(|at| header[at]));
        let sector = u64::from_le_bytes(std::array::from_fn(|at| header[8 + at]));
        header.check()?;
        Ok((kind, sector))
    }

    fn read(&self, sector: u64, data: &mut Segments) -> Result<(), Failure> {
        self.for_each_chunk(sector, data.len(), |buffer, part, offset| {
            self.disk.read(buffer, offset).map_err(Failure::Host)?;
            data.store(buffer, part).map_err(Failure::Device)
        })
    }

    fn write(&self, sector: u64, data: &mut Segments) -> Result<(), Failure> {
        if self.disk.read_only {
            return Err(Failure::Refused);
        }
        self.for_each_chunk(sector, data.len(), |buffer, part, offset| {
            if part.len() < buffer.len() {
                // The rest is other sectors, which writing the request again would not repair.
                buffer.limit_secret(part.clone());
                self.disk.read(buffer, offset).map_err(Failure::Host)?;
            }
            data.load(buffer, part).map_err(Failure::Device)?;
            self.disk.write(buffer, offset).map_err(Failure::Host)?;
            buffer
                .check()
                .map_err(|error| Failure::Device(error.into()))
        })?;
        if self.write_through {
            self.disk.flush().map_err(Failure::Host)?;
        }
        Ok(())
    }

    /// Calls `transfer` with a buffer that covers whole blocks of the host's disk, the part of it
    /// that the request is about, and the buffer's offset on the disk.
    fn for_each_chunk(
        &self,
        sector: u64,
        len: usize,
        mut transfer: impl FnMut(&mut Buffer<'_>, Range<usize>, u64) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let len = len as u64;
        let end = sector.checked_add(len / SECTOR);
        if !len.is_multiple_of(SECTOR) || end.is_none_or(|end| end > self.disk.sectors()) {
            return Err(Failure::Refused);
        }
        let (mut start, end) = (sector * SECTOR, sector * SECTOR + len);
        while start < end {
            let bytes = start..end.min(start - start % self.disk.alignment + CHUNK);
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
