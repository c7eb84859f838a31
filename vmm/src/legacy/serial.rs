//! The serial port, with input that waits until the guest's driver is there to take it.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use vm_superio::serial::{NoEvents, SerialState};
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::output::{Drain, Output};

const INPUT_CAPACITY: usize = 64 << 10;
/// Whether the state was taken, nine registers, and the FIFO with its length.
pub(crate) const MAX_STATE_BYTES: usize = 11 + 64;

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

#[derive(Clone)]
struct Line(Arc<EventFd>);

impl Trigger for Line {
    type E = std::convert::Infallible;

    fn trigger(&self) -> Result<(), Self::E> {
        // It fails only on a full counter, and then an interrupt is pending anyway.
        let _ = self.0.write(1);
        Ok(())
    }
}

/// Lets the output pass from one model of the chip to the next.
struct Wire(Option<Output>);

impl Write for Wire {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (self.0.as_mut()).map_or(Ok(bytes.len()), |output| output.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A handle on the guest's serial console.
#[derive(Clone)]
pub struct Console(Arc<Shared>);

struct Shared {
    port: Mutex<Port>,
    input_taken: Condvar,
    thawed: Condvar,
    drain: Drain,
}

struct Port {
    uart: Serial<Line, NoEvents, Wire>,
    /// Its state has been taken, so vCPUs wait. Input still queues, so that the escape key works.
    is_frozen: bool,
    /// Input that is not in the UART's FIFO yet.
    waiting: VecDeque<u8>,
}

impl Console {
    pub(crate) fn new(sink: Box<dyn Write + Send>) -> io::Result<Self> {
        let (output, drain) = Output::start(sink)?;
        let line = Line(Arc::new(EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?));
        Ok(Self(Arc::new(Shared {
            port: Mutex::new(Port {
                uart: Serial::new(line, Wire(Some(output))),
                is_frozen: false,
                waiting: VecDeque::new(),
            }),
            input_taken: Condvar::new(),
            thawed: Condvar::new(),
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

    /// Whether output was dropped because its reader stalled or a write failed. A reader that has
    /// closed its end does not count.
    pub fn has_lost_output(&self) -> bool {
        self.0.drain.has_lost()
    }

    pub(crate) fn with_interrupt<T>(&self, work: impl FnOnce(&EventFd) -> T) -> T {
        work(&self.0.port.lock().uart.interrupt_evt().0)
    }

    /// Moves the chip's state to `out`, unless a vCPU that waits for a stalled reader still has the
    /// port at `deadline`.
    pub(crate) fn take_state(&self, out: &mut impl Write, deadline: Instant) -> io::Result<()> {
        let Some(mut port) = self.0.port.try_lock_until(deadline) else {
            return out.write_all(&[0]);
        };
        port.save(out)?;
        port.is_frozen = true;
        port.replace(&SerialState::default())
    }

    /// Copies the chip's state to `out`, for [`Self::put_state`].
    pub(crate) fn save(&self, out: &mut impl Write) -> io::Result<()> {
        self.0.port.lock().save(out)
    }

    /// Undoes [`Self::take_state`].
    pub(crate) fn put_state(&self, from: &mut impl Read) -> io::Result<()> {
        let mut next = || {
            let mut byte = [0];
            from.read_exact(&mut byte).map(|()| byte[0])
        };
        if next()? == 0 {
            return Ok(());
        }
        let (len, mut state) = (next()?, SerialState::default());
        for register in registers(&mut state) {
            *register = next()?;
        }
        state.in_buffer = (0..len).map(|_| next()).collect::<io::Result<_>>()?;
        let mut port = self.0.port.lock();
        port.replace(&state)?;
        port.is_frozen = false;
        self.refill(&mut port);
        self.0.thawed.notify_all();
        Ok(())
    }

    /// Input that has not reached the chip goes on waiting.
    pub(crate) fn reset(&self) -> io::Result<()> {
        self.0.port.lock().replace(&SerialState::default())
    }

    /// Releases any vCPU that waits for the state of a VM that has ended while it was locked.
    pub(crate) fn unplug(&self) {
        // If the port is busy, it is not frozen.
        if let Some(mut port) = self.0.port.try_lock_for(Duration::from_millis(100)) {
            port.is_frozen = false;
            self.0.thawed.notify_all();
        }
    }

    fn thawed_port(&self) -> MutexGuard<'_, Port> {
        let mut port = self.0.port.lock();
        self.0.thawed.wait_while(&mut port, |port| port.is_frozen);
        port
    }

    pub(crate) fn read(&self, register: u8) -> u8 {
        let mut port = self.thawed_port();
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
        let mut port = self.thawed_port();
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

fn registers(state: &mut SerialState) -> [&mut u8; 9] {
    [
        &mut state.baud_divisor_low,
        &mut state.baud_divisor_high,
        &mut state.interrupt_enable,
        &mut state.interrupt_identification,
        &mut state.line_control,
        &mut state.line_status,
        &mut state.modem_control,
        &mut state.modem_status,
        &mut state.scratch,
    ]
}

impl Port {
    fn save(&self, out: &mut impl Write) -> io::Result<()> {
        let mut state = self.uart.state();
        let len = u8::try_from(state.in_buffer.len()).map_err(io::Error::other)?;
        out.write_all(&[1, len])?;
        out.write_all(&registers(&mut state).map(|register| *register))?;
        out.write_all(&state.in_buffer)
    }

    fn replace(&mut self, state: &SerialState) -> io::Result<()> {
        let (line, wire) = (self.uart.interrupt_evt().clone(), self.uart.writer_mut());
        let uart = Serial::from_state(state, line, NoEvents, Wire(wire.0.take()));
        self.uart = uart.map_err(|_| io::ErrorKind::InvalidData)?;
        Ok(())
    }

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
    fn input_waits_for_the_driver_and_all_of_a_large_paste_arrives_across_locks() {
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
                if rng.u8(..20) == 0 {
                    let (mut state, soon) = ([0; MAX_STATE_BYTES], Instant::now());
                    console.take_state(&mut &mut state[..], soon).unwrap();
                    assert!(state[0] == 0 || !console.0.port.lock().has_data());
                    console.put_state(&mut &state[..]).unwrap();
                }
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
