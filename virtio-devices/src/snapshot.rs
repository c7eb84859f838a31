//! Copies a device's state to a snapshot, and from there into a new process.
//!
//! The state is little-endian 64-bit words, and then the configuration space. Snapshots are kept
//! for ever, so the layout changes only with the version of their format.

use std::io::{self, Read, Write};
use std::sync::atomic::Ordering::SeqCst;

use virtio_queue::QueueT;

use crate::MmioTransport;
use crate::persist::{get, get_live, get_registers, put, put_live, put_registers};

impl MmioTransport {
    /// Writes at most [`MAX_STATE_BYTES`](crate::MAX_STATE_BYTES), and changes nothing. Call it
    /// after [`Self::pause`], with the vCPUs stopped.
    pub fn save(&self, out: &mut impl Write) -> io::Result<()> {
        let mut registers = self.registers.lock();
        let live = self.shared.live.lock();
        let config = self.link.config.lock();
        put(out, &[self.kind.into(), registers.queues.len() as u64])?;
        put_registers(out, &mut registers)?;
        put_live(out, live.as_ref())?;
        let words = [
            self.shared.interrupt.causes.load(SeqCst),
            self.shared.needs_reset.load(SeqCst).into(),
            self.link.saved_number.load(SeqCst),
            config.generation,
            config.is_unannounced.into(),
        ];
        put(out, &words.map(u64::from))?;
        put(out, &[config.bytes.len() as u64])?;
        out.write_all(&config.bytes)
    }

    /// Reads what [`Self::save`] wrote, into a new device of the same kind. An interrupt that was
    /// pending is raised again, so restore the interrupt controller first.
    pub fn restore(&self, from: &mut impl Read) -> io::Result<()> {
        let invalid = |what| Err(io::Error::new(io::ErrorKind::InvalidData, what));
        let mut registers = self.registers.lock();
        let mut live = self.shared.live.lock();
        if (get(from)?, get(from)?) != (self.kind, registers.queues.len()) {
            return invalid("the saved device is of another kind");
        }
        get_registers(from, &mut registers)?;
        let saved = get_live(from, self)?;
        if let Some(saved) = &saved {
            if saved.features & !self.offered != 0 {
                return invalid("the guest uses a feature that the device now lacks");
            }
            if !(self.required_queues..=registers.queues.len()).contains(&saved.queues.len())
                || !(saved.queues.iter()).all(|queue| queue.queue.is_valid(self.ram.rings()))
            {
                return invalid("the saved queues do not fit the device or the memory");
            }
        }
        let (causes, needs_reset, kept): (u32, u8, u32) = (get(from)?, get(from)?, get(from)?);
        let (generation, is_unannounced, len): (u32, u8, u8) = (get(from)?, get(from)?, get(from)?);
        let mut bytes = vec![0; len.into()];
        from.read_exact(&mut bytes)?;

        let mut config = self.link.config.lock();
        (config.generation, config.is_unannounced) = (generation, is_unannounced != 0);
        config.is_driven = saved.is_some();
        if !self.link.writable.is_empty() {
            // The driver has a part in it, so it is state. Any other describes today's backend.
            bytes.resize(config.bytes.len(), 0);
            config.bytes = bytes;
        } else if !config.bytes.starts_with(&bytes) {
            config.changed();
        }
        self.link.saved_number.store(kept, SeqCst);
        self.link.was_restored.store(saved.is_some(), SeqCst);
        self.shared.needs_reset.store(needs_reset != 0, SeqCst);
        if causes != 0 {
            self.shared.interrupt.raise(causes);
        }
        *live = saved;
        self.shared.kick();
        Ok(())
    }
}
