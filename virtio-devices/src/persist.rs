//! Holds a device still, and takes its state out so that it can be sealed.

use std::io::{self, Read, Write};
use std::time::Instant;

use parking_lot::MutexGuard;
use virtio_queue::{Queue, QueueState};

use crate::MmioTransport;
use crate::mmio::Registers;
use crate::shared::Live;

/// The most bytes that a device's state takes.
pub const MAX_STATE_BYTES: usize = 1024;

/// A device that does nothing. vCPUs that touch it wait until this is dropped.
pub struct Frozen<'device> {
    transport: &'device MmioTransport,
    registers: Option<MutexGuard<'device, Registers>>,
    live: Option<MutexGuard<'device, Option<Live>>>,
}

impl MmioTransport {
    /// Waits until `deadline` for the request in hand. A worker that is still busy then keeps its
    /// queues' addresses and positions, and goes on until it needs the memory.
    pub fn freeze(&self, deadline: Instant) -> Frozen<'_> {
        Frozen {
            transport: self,
            registers: self.registers.try_lock_until(deadline),
            live: self.shared.live.try_lock_until(deadline),
        }
    }
}

impl Frozen<'_> {
    /// Moves the state to `out`, and leaves the device as after a reset.
    pub fn take_state(&mut self, out: &mut impl Write) -> io::Result<()> {
        if let Some(registers) = self.registers.as_deref_mut() {
            put_registers(out, registers)?;
            *registers = Registers::new(registers.queues.len());
        }
        if let Some(live) = self.live.as_deref_mut() {
            put_live(out, live.take().as_ref())?;
        }
        Ok(())
    }

    /// Undoes [`Self::take_state`].
    pub fn put_state(&mut self, from: &mut impl Read) -> io::Result<()> {
        if let Some(registers) = self.registers.as_deref_mut() {
            get_registers(from, registers)?;
        }
        if let Some(live) = self.live.as_deref_mut() {
            *live = get_live(from, self.transport)?;
        }
        self.transport.shared.kick();
        Ok(())
    }
}

pub(crate) fn put_registers(out: &mut impl Write, registers: &mut Registers) -> io::Result<()> {
    put(out, &[registers.accepted])?;
    put(out, &registers.selectors().map(|word| (*word).into()))?;
    (registers.queues.iter()).try_for_each(|queue| put_queue(out, queue))
}

pub(crate) fn get_registers(from: &mut impl Read, registers: &mut Registers) -> io::Result<()> {
    registers.accepted = get(from)?;
    for word in registers.selectors() {
        *word = get(from)?;
    }
    for queue in &mut registers.queues {
        *queue = get_queue(from)?;
    }
    Ok(())
}

pub(crate) fn put_live(out: &mut impl Write, live: Option<&Live>) -> io::Result<()> {
    let (features, queues) = live.map_or((0, &[][..]), |live| (live.features, &live.queues));
    put(out, &[features, queues.len() as u64])?;
    (queues.iter()).try_for_each(|queue| put_queue(out, &queue.queue))
}

pub(crate) fn get_live(from: &mut impl Read, of: &MmioTransport) -> io::Result<Option<Live>> {
    let (features, count): (_, u8) = (get(from)?, get(from)?);
    let queues = (0..count).map(|_| get_queue(from).map(|queue| of.virtqueue(queue)));
    let queues = queues.collect::<io::Result<Vec<_>>>()?;
    Ok((count > 0).then_some(Live { queues, features }))
}

pub(crate) fn put(out: &mut impl Write, words: &[u64]) -> io::Result<()> {
    (words.iter()).try_for_each(|word| out.write_all(&word.to_le_bytes()))
}

pub(crate) fn get<T: TryFrom<u64>>(from: &mut impl Read) -> io::Result<T> {
    let mut word = [0; 8];
    from.read_exact(&mut word)?;
    T::try_from(u64::from_le_bytes(word)).map_err(|_| io::ErrorKind::InvalidData.into())
}

fn put_queue(out: &mut impl Write, queue: &Queue) -> io::Result<()> {
    let state = queue.state();
    let counts = [
        state.max_size,
        state.size,
        state.next_avail,
        state.next_used,
    ];
    put(out, &counts.map(u64::from))?;
    put(out, &[state.event_idx_enabled, state.ready].map(u64::from))?;
    put(out, &[state.desc_table, state.avail_ring, state.used_ring])
}

fn get_queue(from: &mut impl Read) -> io::Result<Queue> {
    let state = QueueState {
        max_size: get(from)?,
        size: get(from)?,
        next_avail: get(from)?,
        next_used: get(from)?,
        event_idx_enabled: get::<u8>(from)? != 0,
        ready: get::<u8>(from)? != 0,
        desc_table: get(from)?,
        avail_ring: get(from)?,
        used_ring: get(from)?,
    };
    Queue::try_from(state).map_err(|_| io::ErrorKind::InvalidData.into())
}
