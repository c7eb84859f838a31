//! The serial port, with input that waits until the guest's driver is there to take it.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::output::{Drain, Output};

const INPUT_CAPACITY: usize = 64 << 10;

// Registers and bits of the 16550.
const DATA: u8 = 0;
const INTERRUPT_ENABLE: u8 = 1;
const INTERRUPT_ID: u8 = 2;
const LINE_CONTROL: u8 = 3;
const MODEM_CONTROL: u8 = 4;
const LINE_STATUS: u8 = 5;
const RECEIVE_INTERRUPT: u8 = 1;
const NO_INTERRUPT: u8 = 1;
const DATA_AVAILABLE: u8 = 1 << 2;
const DIVISOR_LATCH: u8 = 1 << 7;
const REQUEST_TO_SEND: u8 = 1 << 1;
const LOOPBACK: u8 = 1 << 4;
const DATA_READY: u8 = 1;

struct Line(EventFd);

impl Trigger for Line {
    type E = std::convert::Infallible;

    fn trigger(&self) -> Result<(), Self::E> {
        // It fails only on a full counter, and then an interrupt is pending anyway.
        let _ = self.0.write(1);
        Ok(())
    }
}

/// A handle on the guest's serial console.
#[derive(Clone)]
pub struct Console(Arc<Shared>);

struct Shared {
    port: Mutex<Port>,
    input_taken: Condvar,
    drain: Drain,
}

struct Port {
    uart: Serial<Line, NoEvents, Output>,
    /// Input that is not in the UART's FIFO yet.
    waiting: VecDeque<u8>,
}

impl Console {
    pub(crate) fn new(sink: Box<dyn Write + Send>) -> io::Result<Self> {
        let (output, drain) = Output::start(sink)?;
        let line = Line(EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?);
        Ok(Self(Arc::new(Shared {
            port: Mutex::new(Port {
                uart: Serial::new(line, output),
                waiting: VecDeque::new(),
            }),
            input_taken: Condvar::new(),
            drain,
        })))
    }

    /// Types `bytes`. Nothing is lost: while 64 KiB wait for the guest, so does the caller.
    pub fn send(&self, bytes: &[u8]) {
        let mut port = self.0.port.lock();
        for chunk in bytes.chunks(4096) {
            let is_full = |port: &mut Port| port.waiting.len() >= INPUT_CAPACITY;
            self.0.input_taken.wait_while(&mut port, is_full);
            port.waiting.extend(chunk);
            self.refill(&mut port);
        }
    }

    /// Waits up to `patience` for the guest's output to be written, and says whether it was.
    pub fn drain(&self, patience: Duration) -> bool {
        self.0.drain.wait(patience)
    }

    pub(crate) fn with_interrupt<T>(&self, work: impl FnOnce(&EventFd) -> T) -> T {
        work(&self.0.port.lock().uart.interrupt_evt().0)
    }

    pub(crate) fn read(&self, register: u8) -> u8 {
        let mut port = self.0.port.lock();
        if register != INTERRUPT_ID {
            return port.uart.read(register);
        }
        // A driver reads this last when it has emptied the FIFO, to see whether it is done.
        self.refill(&mut port);
        let cause = port.uart.read(INTERRUPT_ID);
        // The model forgets the cause at the first byte read; the chip holds it to the last.
        if cause & NO_INTERRUPT != 0 && port.has_data() && port.wants_interrupts() {
            return cause & !NO_INTERRUPT | DATA_AVAILABLE;
        }
        cause
    }

    pub(crate) fn write(&self, register: u8, value: u8) {
        let mut port = self.0.port.lock();
        // Neither the output nor the interrupt line can fail.
        let _ = port.uart.write(register, value);
        if register != DATA {
            self.refill(&mut port);
        }
    }

    /// Linux empties the FIFO when it probes the port and again when it opens it. It raises RTS
    /// only after that, and drops it when it wants a pause.
    fn refill(&self, port: &mut Port) {
        let modem = port.uart.read(MODEM_CONTROL) & (REQUEST_TO_SEND | LOOPBACK);
        if modem == REQUEST_TO_SEND && port.wants_interrupts() && !port.has_data() {
            let taken = port.uart.enqueue_raw_bytes(port.waiting.as_slices().0);
            port.waiting.drain(..taken.unwrap_or(0));
            if port.waiting.len() <= INPUT_CAPACITY / 2 {
                self.0.input_taken.notify_all();
            }
        }
    }
}

impl Port {
    fn has_data(&mut self) -> bool {
        self.uart.read(LINE_STATUS) & DATA_READY != 0
    }

    fn wants_interrupts(&mut self) -> bool {
        self.uart.read(LINE_CONTROL) & DIVISOR_LATCH == 0
            && self.uart.read(INTERRUPT_ENABLE) & RECEIVE_INTERRUPT != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_waits_for_the_driver_and_all_of_a_large_paste_arrives() {
        let console = Console::new(Box::new(io::sink())).unwrap();
        let paste: Vec<u8> = (0..=250).cycle().take(4 * INPUT_CAPACITY).collect();
        console.send(&paste[..100]);
        console.write(INTERRUPT_ENABLE, 0x0F);
        assert_eq!(
            console.read(LINE_STATUS) & DATA_READY,
            0,
            "a probe sees no input"
        );
        console.write(MODEM_CONTROL, 0x0B);

        let mut rng = fastrand::Rng::with_seed(11);
        let mut received = Vec::new();
        std::thread::scope(|scope| {
            scope.spawn(|| console.send(&paste[100..]));
            while received.len() < paste.len() {
                assert!(console.0.port.lock().waiting.len() < INPUT_CAPACITY + 4096);
                if console.read(INTERRUPT_ID) & DATA_AVAILABLE == 0 {
                    continue;
                }
                // A handler may stop before the FIFO is empty.
                for _ in 0..rng.usize(1..100) {
                    if console.read(LINE_STATUS) & DATA_READY != 0 {
                        received.push(console.read(DATA));
                    }
                }
            }
        });
        assert!(received == paste);
    }
}
