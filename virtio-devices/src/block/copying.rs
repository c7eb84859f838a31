//! Copies a disk as it is at one moment, while its guest goes on.
//!
//! The copy goes from the start of the file to its end. A write of the guest's ahead of it first has its
//! pieces copied. Ciphertext is copied as it is, and plaintext only through the bounce frames.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use luks::{ReadAt, runs_of_data};
use memory_backend::{Memory, PAGE_SIZE};
use parking_lot::MutexGuard;

use super::backend::{Copying, Disk};
use super::request::CHUNK;

const PIECE: u64 = CHUNK as u64;
/// A write of the guest's waits for no more than this.
const STEP: u64 = 16 * PIECE;

/// Dropping it gives up.
pub struct DiskCopy(Arc<Disk>);

impl DiskCopy {
    /// The device of `from` must stand still. `to` has no data yet. If it is
    /// [encrypted](Disk::encrypted), it gets the data under its own key, and otherwise the file as it is.
    pub fn begin(from: Arc<Disk>, to: Disk, memory: &dyn Memory) -> Self {
        if from.encryption.is_none() {
            to.announce();
        }
        *from.copying.lock() = Some(Copying {
            failure: to.lengthen(to.place_of(from.size())).err(),
            to,
            len: from.size(),
            cursor: 0,
            ahead: Default::default(),
            staging: Default::default(),
        });
        if from.growth().is_some() {
            // The record of its length changes with no request.
            from.preserve_places(from.place_of(0) - 1..from.place_of(0), memory);
        }
        Self(from)
    }

    /// Returns when the copy is durable. `progress` gets the bytes of the file so far.
    pub fn finish(self, memory: &dyn Memory, progress: impl Fn(u64)) -> io::Result<()> {
        let mut held = self.0.copying.lock();
        while let Some(copy) = held.as_mut().filter(|it| it.cursor < it.len) {
            // What is a hole now was one then, or else has been copied.
            let start = self.0.next_data(copy.cursor).unwrap_or(copy.len);
            let end = (start - start % PIECE + STEP).min(copy.len);
            self.0.copy_missing(copy, start..end, memory);
            copy.cursor = if copy.failure.is_some() {
                copy.len
            } else {
                end
            };
            copy.ahead = copy.ahead.split_off(&copy.cursor);
            progress(copy.cursor);
            MutexGuard::bump(&mut held);
        }
        let copy = held.take().ok_or(io::ErrorKind::NotFound)?;
        drop(held);
        copy.failure.map_or_else(|| copy.to.flush(), Err)
    }
}

impl Drop for DiskCopy {
    fn drop(&mut self) {
        *self.0.copying.lock() = None;
    }
}

impl Disk {
    /// Call it before these `bytes` of the guest's change, with no buffer of the `memory` in hand.
    pub(super) fn preserve(&self, bytes: &Range<u64>, memory: &dyn Memory) {
        self.preserve_places(self.place_of(bytes.start)..self.place_of(bytes.end), memory);
    }

    fn preserve_places(&self, places: Range<u64>, memory: &dyn Memory) {
        if let Some(copy) = &mut *self.copying.lock() {
            let places = places.start.max(copy.cursor)..places.end.min(copy.len);
            self.copy_missing(copy, places, memory);
        }
    }

    fn copy_missing(&self, copy: &mut Copying, places: Range<u64>, memory: &dyn Memory) {
        let is_ciphertext = self.encryption.is_some() && copy.to.encryption.is_none();
        let mut start = places.start - places.start % PIECE;
        while !places.is_empty() && start < places.end && copy.failure.is_none() {
            let most = if is_ciphertext { STEP } else { PIECE };
            let pieces = (start..places.end.min(start + most)).step_by(CHUNK);
            let len = CHUNK * pieces.take_while(|&it| copy.ahead.insert(it)).count();
            let left = usize::try_from(copy.len - start).unwrap_or(len);
            let part = len.min(left.next_multiple_of(PAGE_SIZE));
            copy.failure = match is_ciphertext {
                _ if len == 0 => None,
                true => self
                    .copy_as_it_is(&copy.to, copy.staging.room(part), start)
                    .err(),
                false => self.copy_plaintext(&copy.to, (start, part), memory).err(),
            };
            start += len.max(CHUNK) as u64;
        }
    }

    fn copy_as_it_is(&self, to: &Self, room: &mut [u8], place: u64) -> io::Result<()> {
        self.read(room, place)?;
        runs_of_data(room, 4 * PAGE_SIZE).try_for_each(|(at, run)| to.write(run, place + at as u64))
    }

    /// A lock in the middle of it spoils the copy.
    fn copy_plaintext(
        &self,
        to: &Self,
        (place, len): (u64, usize),
        memory: &dyn Memory,
    ) -> io::Result<()> {
        let mut buffer = memory.buffer(len).map_err(io::Error::other)?;
        match self.encryption.as_ref().zip(to.encryption.as_ref()) {
            None => self.copy_as_it_is(to, &mut buffer, place)?,
            Some((old, new)) => {
                let all = [(0..len, place - self.place_of(0))];
                self.read(&mut buffer, place)?;
                let changed = old
                    .decrypt(&mut buffer, &all)
                    .and_then(|()| new.encrypt(&mut buffer, &all));
                changed.map_err(io::Error::other)?;
                to.write(&buffer, to.place_of(all[0].1))?;
            }
        }
        buffer.check().map_err(io::Error::other)
    }
}
