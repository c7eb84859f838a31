//! The block device as the guest sees it.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO,
    VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use super::image::Staging;
use super::request::{Failure, Request, Served};
use super::{Cache, Disk, Drive, DriveOptions, batch};
use crate::chain::Chain;
use crate::device::{Handler, Turn};
use crate::fault::Fault;
use crate::limiter::Throttle;
use crate::queue::Virtqueue;
use crate::sys::aio::Aio;
use crate::{Counters, Device};

const FLUSH: u64 = 1 << VIRTIO_BLK_F_FLUSH;
const COUNTERS: &[&str] = &[
    "read_bytes",
    "read_count",
    "write_bytes",
    "write_count",
    "flush_count",
    "execute_fails",
    "rate_limiter_throttled_events",
];

impl Device {
    /// A block device on `disk`.
    pub fn block(disk: Disk) -> Self {
        Self::drive(&Drive::new(disk, DriveOptions::default()))
    }

    /// A block device on whichever disk is in `drive`.
    pub fn drive(drive: &Drive) -> Self {
        let can_flush = drive.options.cache == Cache::Writeback;
        Self {
            kind: VIRTIO_ID_BLOCK,
            features: u64::from(can_flush) << VIRTIO_BLK_F_FLUSH
                | 1 << VIRTIO_BLK_F_SEG_MAX
                | u64::from(drive.disk().takes_discards()) << VIRTIO_BLK_F_DISCARD
                | u64::from(drive.options.sector_size.is_some()) << VIRTIO_BLK_F_BLK_SIZE
                | u64::from(drive.disk().read_only) << VIRTIO_BLK_F_RO,
            link: Arc::clone(&drive.link),
            queues: 1,
            optional_queues: 0,
            counters: Counters::new(COUNTERS),
            handler: Box::new(Block {
                drive: drive.clone(),
                throttle: Throttle::new(drive.options.limiter.clone()),
                aio: None,
                staging: RefCell::default(),
                has_warned: false,
            }),
        }
    }
}

struct Block {
    drive: Drive,
    throttle: Throttle,
    /// Made when it is first wanted, since its end takes the kernel some time. A host may have none.
    aio: Option<Option<Aio>>,
    staging: RefCell<Staging>,
    has_warned: bool,
}

/// Adds to the `first` chain those that are waiting and can go with it.
fn gather(first: Chain, queue: &mut Virtqueue) -> Result<Vec<Chain>, Fault> {
    let mut chains = vec![first];
    while batch::fits(&chains)
        && let Some(next) = queue.pop_if_offered()?
    {
        chains.push(next);
    }
    if chains.len() > 1 && !batch::fits(&chains) {
        chains.pop();
        queue.put_back();
    }
    Ok(chains)
}

impl Handler for Block {
    fn process(&mut self, turn: Turn<'_>) -> Result<bool, Fault> {
        let queue = &mut turn.queues[0];
        self.throttle.timeout = None;
        let Some(first) = queue.pop()? else {
            return Ok(false);
        };
        if !self.throttle.admits() {
            turn.counters.add("rate_limiter_throttled_events", 1);
            queue.put_back();
            return Ok(false);
        }
        let (disk, options) = (self.drive.disk(), &self.drive.options);
        let mut chains = match self.aio {
            Some(None) => vec![first],
            _ if !disk.has_depth() || self.throttle.has_limits() => vec![first],
            _ => gather(first, queue)?,
        };
        let request = Request {
            disk: &disk,
            memory: queue.ram.memory(),
            // A driver that cannot ask for a flush gets one with every write (5.2.6.2).
            write_through: options.cache == Cache::Writeback && turn.features & FLUSH == 0,
            serial: &options.serial,
            staging: &self.staging,
            is_writing_plaintext: &self.drive.is_writing_plaintext,
        };
        let aio = (chains.len() > 1).then(|| self.aio.get_or_insert_with(|| Aio::new().ok()));
        let served = match aio {
            Some(Some(aio)) => request.serve_all(&mut chains, aio),
            _ => chains.iter_mut().map(|it| request.serve(it)).collect(),
        };
        self.drive.is_writing_plaintext.store(false, SeqCst);
        let Some(all) = queue.unless_locked(served)? else {
            (1..chains.len()).for_each(|_| queue.put_back());
            return Ok(true);
        };
        for served in &all {
            self.throttle.charge(served.moved);
            count(served, turn.counters);
            if let Some(Failure::Host(error)) = &served.failure
                && !std::mem::replace(&mut self.has_warned, true)
            {
                let name = disk.path.display();
                tracing::warn!("disk {name}: {error}; the guest gets an I/O error");
            }
        }
        queue.complete_all(chains.iter().zip(all.iter().map(|served| served.written)))?;
        Ok(true)
    }

    fn timeout(&self) -> Option<Duration> {
        self.throttle.timeout
    }
}

fn count(served: &Served, counters: &Counters) {
    match served.kind {
        _ if served.failure.is_some() => counters.add("execute_fails", 1),
        VIRTIO_BLK_T_IN => {
            counters.add("read_count", 1);
            counters.add("read_bytes", served.moved);
        }
        VIRTIO_BLK_T_OUT => {
            counters.add("write_count", 1);
            counters.add("write_bytes", served.moved);
        }
        VIRTIO_BLK_T_FLUSH => counters.add("flush_count", 1),
        _ => {}
    }
}
