//! Serves a large request to an encrypted disk in few transfers.
//!
//! Plaintext must fit in the bounce reserve, a chunk at a time. Ciphertext need not, so that of
//! several chunks is gathered in ordinary memory. The transfers saved pay for the cipher.

use std::ops::Range;

use super::request::{CHUNK, Failure, Request};
use crate::chain::Segments;
use crate::fault::Fault;

const STAGE: usize = 4 * CHUNK;

impl Request<'_> {
    /// Whether a request for these `bytes` of the disk can be staged, and would gain by it.
    pub(super) fn is_worth_staging(&self, bytes: &Range<u64>) -> bool {
        self.disk.encryption.is_some()
            && bytes.end - bytes.start > CHUNK as u64
            && self.disk.widen(bytes) == *bytes
    }

    pub(super) fn read_staged(&self, start: u64, data: &mut Segments) -> Result<(), Failure> {
        self.for_each_stage(start, data.len(), |stage, offset| {
            let place = self.disk.place_of(offset);
            self.disk.read(stage, place).map_err(Failure::Host)?;
            for (chunk, offset) in stage.chunks(CHUNK).zip((offset..).step_by(CHUNK)) {
                let mut buffer = self.memory.buffer(chunk.len()).map_err(Fault::from)?;
                buffer.copy_from_slice(chunk);
                self.decrypt(&mut buffer, &[(0..chunk.len(), offset)])?;
                data.store(&mut buffer, 0..chunk.len())?;
            }
            Ok(())
        })
    }

    pub(super) fn write_staged(&self, start: u64, data: &mut Segments) -> Result<(), Failure> {
        self.for_each_stage(start, data.len(), |stage, offset| {
            for (chunk, offset) in stage.chunks_mut(CHUNK).zip((offset..).step_by(CHUNK)) {
                let mut buffer = self.memory.buffer(chunk.len()).map_err(Fault::from)?;
                data.load(&mut buffer, 0..chunk.len())?;
                self.prepare_write(&mut buffer, &[(0..chunk.len(), offset)])?;
                chunk.copy_from_slice(&buffer);
                buffer.check().map_err(Fault::from)?;
            }
            let place = self.disk.place_of(offset);
            self.disk.write(stage, place).map_err(Failure::Host)
        })
    }

    fn for_each_stage(
        &self,
        start: u64,
        len: usize,
        mut transfer: impl FnMut(&mut [u8], u64) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let mut staging = self.staging.borrow_mut();
        (0..len)
            .step_by(STAGE)
            .try_for_each(|done| transfer(staging.room(STAGE.min(len - done)), start + done as u64))
    }
}
