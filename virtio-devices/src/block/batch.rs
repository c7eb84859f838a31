//! Serves several small reads and writes at once, in one buffer.
//!
//! Nothing is in flight between two batches, so a pause, a lock and a snapshot need know nothing of it.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use memory_backend::{Buffer, MAX_BUFFER, PAGE_SIZE};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};

use super::SECTOR;
use super::encryption::Sectors;
use super::request::{Failure, HEADER, Opened, Request, Served};
use crate::chain::Chain;
use crate::fault::Fault;
use crate::sys::aio::{Aio, DEPTH, Transfer};

/// Whether the chains can be served as one batch.
pub(super) fn fits(batch: &[Chain]) -> bool {
    let data =
        |chain: &Chain| (chain.readable.len() + chain.writable.len()).saturating_sub(HEADER + 1);
    batch.len() <= DEPTH && batch.iter().map(data).sum::<usize>() <= MAX_BUFFER - PAGE_SIZE
}

/// A request that can go with others.
struct Member {
    index: usize,
    is_write: bool,
    part: Range<usize>,
    offset: u64,
}

impl Request<'_> {
    /// Serves a batch that [`fits`]. What is no read or write of whole blocks follows the rest.
    pub(super) fn serve_all(
        &self,
        chains: &mut [Chain],
        aio: &mut Aio,
    ) -> Result<Vec<Served>, Fault> {
        let mut headers = self.memory.buffer(HEADER * chains.len())?;
        let open = |(index, chain)| Opened::new(chain, &mut headers, index * HEADER);
        let mut all = (chains.iter_mut().enumerate().map(open)).collect::<Result<Vec<_>, _>>()?;
        drop(headers);

        let (members, mut results) = (self.members(&all), Vec::new());
        results.resize_with(all.len(), || None);
        for Member { offset, part, .. } in members.iter().filter(|it| it.is_write) {
            self.disk
                .preserve(&(*offset..offset + part.len() as u64), self.memory);
        }
        let len = members.last().map_or(0, |last| last.part.end);
        let mut buffer = self.memory.buffer(len)?;
        let outcomes = self.transfer(&members, &mut all, &mut buffer, aio)?;
        drop(buffer);
        self.is_writing_plaintext.store(false, SeqCst);
        for (member, outcome) in members.iter().zip(outcomes) {
            results[member.index] = Some(outcome);
        }
        let finish = |(mut opened, result): (Opened<'_>, Option<_>)| {
            let result = result.unwrap_or_else(|| self.execute(&mut opened));
            opened.finish(result, self.memory)
        };
        all.into_iter().zip(results).map(finish).collect()
    }

    fn members(&self, all: &[Opened<'_>]) -> Vec<Member> {
        let (disk, mut end) = (self.disk, 0);
        let member = |(index, opened): (usize, &Opened<'_>)| {
            let (is_write, len) = match opened.kind {
                VIRTIO_BLK_T_IN => (false, opened.chain.writable.len()),
                VIRTIO_BLK_T_OUT if !disk.read_only && !self.write_through => {
                    (true, opened.chain.readable.len())
                }
                _ => return None,
            };
            let bytes = self.bytes_of(opened.sector, len).ok()?;
            (disk.widen(&bytes) == bytes).then(|| {
                end += len;
                Member {
                    index,
                    is_write,
                    part: end - len..end,
                    offset: opened.sector * SECTOR,
                }
            })
        };
        all.iter().enumerate().filter_map(member).collect()
    }

    /// Returns how each member has fared.
    fn transfer(
        &self,
        members: &[Member],
        all: &mut [Opened<'_>],
        buffer: &mut Buffer<'_>,
        aio: &mut Aio,
    ) -> Result<Vec<Result<(), Failure>>, Fault> {
        let of_kind = |is_write| members.iter().filter(move |it| it.is_write == is_write);
        let sectors = |is_write| -> Vec<Sectors> {
            (of_kind(is_write).map(|it| (it.part.clone(), it.offset))).collect()
        };
        for write in of_kind(true) {
            (all[write.index].chain.readable).load(buffer, write.part.clone())?;
        }
        self.prepare_write(buffer, &sectors(true))?;

        let mut rest = &mut buffer[..];
        let transfer = |member: &Member| Transfer {
            bytes: rest.split_off_mut(..member.part.len()).unwrap_or_default(),
            offset: self.disk.place_of(member.offset),
            is_write: member.is_write,
            is_done: false,
        };
        let mut transfers: Vec<_> = members.iter().map(transfer).collect();
        self.disk.transfer(aio, &mut transfers);
        // What was refused or cut short is done again by itself, which also tells why.
        let complete = |transfer: Transfer<'_>| match transfer {
            Transfer { is_done: true, .. } => Ok(()),
            Transfer { is_write: true, .. } => self.disk.write(transfer.bytes, transfer.offset),
            _ => self.disk.read(transfer.bytes, transfer.offset),
        };
        let outcomes = transfers.into_iter().map(complete);
        let outcomes: Vec<_> = outcomes.map(|it| it.map_err(Failure::Host)).collect();

        self.decrypt(buffer, &sectors(false))?;
        for (read, outcome) in members.iter().zip(&outcomes) {
            if !read.is_write && outcome.is_ok() {
                let data = &mut all[read.index].chain.writable;
                self.deliver(buffer, read.part.clone(), read.offset, data)?;
            }
        }
        Ok(buffer.check().map(|()| outcomes)?)
    }
}
