//! An i8042 controller with a keyboard that can type only Ctrl-Alt-Del, and no mouse.

use std::collections::VecDeque;
use std::io;

use parking_lot::Mutex;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

/// Linux gives up on a controller that it cannot empty in 16 reads.
const CAPACITY: usize = 15;

// The status register.
const OUTPUT_FULL: u8 = 1;
const PASSED_AND_UNLOCKED: u8 = 1 << 2 | 1 << 4;
// The configuration byte.
const INTERRUPTS: u8 = 1;
const TRANSLATES: u8 = 1 << 6;
// Commands to the controller.
const READ_CONFIG: u8 = 0x20;
const WRITE_CONFIG: u8 = 0x60;
const TEST_MOUSE_PORT: u8 = 0xA9;
const TEST_SELF: u8 = 0xAA;
const TEST_KEYBOARD_PORT: u8 = 0xAB;
const READ_PINS: u8 = 0xD0;
const WRITE_PINS: u8 = 0xD1;
const LOOP_KEYBOARD: u8 = 0xD2;
const LOOP_MOUSE: u8 = 0xD3;
const WRITE_MOUSE: u8 = 0xD4;
// Commands to the keyboard, and its answer.
const IDENTIFY: u8 = 0xF2;
const RESET: u8 = 0xFF;
const ACK: u8 = 0xFA;

/// The three keys going down and coming up, in scan code sets 1 and 2.
const TRANSLATED: &[u8] = &[0x1D, 0x38, 0xE0, 0x53, 0xE0, 0xD3, 0xB8, 0x9D];
const RAW: &[u8] = &[
    0x14, 0x11, 0xE0, 0x71, 0xE0, 0xF0, 0x71, 0xF0, 0x11, 0xF0, 0x14,
];

pub(crate) struct Keyboard {
    chip: Mutex<Chip>,
    pub(crate) interrupt: EventFd,
}

struct Chip {
    config: u8,
    /// The command whose parameter comes next, or 0.
    command: u8,
    output: VecDeque<u8>,
}

impl Chip {
    fn new() -> Self {
        Self {
            config: INTERRUPTS | TRANSLATES,
            command: 0,
            output: VecDeque::new(),
        }
    }

    /// All or nothing.
    fn queue(&mut self, bytes: &[u8]) -> bool {
        let fits = self.output.len() + bytes.len() <= CAPACITY;
        self.output.extend(bytes.iter().filter(|_| fits));
        fits
    }
}

impl Keyboard {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            chip: Mutex::new(Chip::new()),
            interrupt: EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?,
        })
    }

    pub(crate) fn reset(&self) {
        *self.chip.lock() = Chip::new();
    }

    /// Keys that the guest has not read yet are as good as new ones.
    pub(crate) fn press_ctrl_alt_del(&self) {
        let mut chip = self.chip.lock();
        let is_translated = chip.config & TRANSLATES != 0;
        chip.queue(if is_translated { TRANSLATED } else { RAW });
        self.signal(&chip);
    }

    pub(crate) fn status(&self) -> u8 {
        let is_empty = self.chip.lock().output.is_empty();
        PASSED_AND_UNLOCKED | if is_empty { 0 } else { OUTPUT_FULL }
    }

    pub(crate) fn read(&self) -> u8 {
        let mut chip = self.chip.lock();
        let byte = chip.output.pop_front().unwrap_or(0);
        self.signal(&chip);
        byte
    }

    /// A driver polls for the answers to these, so they raise no interrupt.
    pub(crate) fn command(&self, command: u8) {
        let mut chip = self.chip.lock();
        chip.command = 0;
        let answer = match command {
            READ_CONFIG => chip.config,
            TEST_SELF => 0x55,
            TEST_KEYBOARD_PORT => 0,
            // Its clock line is stuck. With no answer, a driver would wait.
            TEST_MOUSE_PORT => 1,
            READ_PINS => 0b11,
            WRITE_CONFIG | WRITE_PINS..=WRITE_MOUSE => return chip.command = command,
            _ => return,
        };
        chip.output.truncate(CAPACITY - 1);
        chip.output.push_front(answer);
    }

    pub(crate) fn write(&self, byte: u8) {
        let mut chip = self.chip.lock();
        let answer: &[u8] = match (std::mem::take(&mut chip.command), byte) {
            (WRITE_CONFIG, _) => {
                chip.config = byte;
                &[]
            }
            (WRITE_PINS | WRITE_MOUSE, _) => &[],
            // Not marked as the mouse's, which tells a driver at once that there is none.
            (LOOP_KEYBOARD | LOOP_MOUSE, _) => &[byte],
            (_, IDENTIFY) => &[ACK, 0xAB, 0x83],
            (_, RESET) => &[ACK, 0xAA],
            _ => &[ACK],
        };
        chip.queue(answer);
        self.signal(&chip);
    }

    fn signal(&self, chip: &Chip) {
        if chip.config & INTERRUPTS != 0 && !chip.output.is_empty() {
            // It fails only on a full counter, and then an interrupt is pending anyway.
            let _ = self.interrupt.write(1);
        }
    }

    pub(crate) fn save(&self) -> Vec<u8> {
        let chip = self.chip.lock();
        let output = chip.output.iter().copied();
        [chip.config, chip.command]
            .into_iter()
            .chain(output)
            .collect()
    }

    pub(crate) fn restore(&self, state: &[u8]) -> io::Result<()> {
        let Some((&[config, command], output)) = state.split_first_chunk() else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let mut chip = self.chip.lock();
        (chip.config, chip.command) = (config, command);
        chip.output = output.iter().copied().take(CAPACITY).collect();
        self.signal(&chip);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(keyboard: &Keyboard) -> Vec<u8> {
        let next = || (keyboard.status() & OUTPUT_FULL != 0).then(|| keyboard.read());
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn the_keys_arrive_in_the_set_that_the_driver_chose_with_an_interrupt_for_each_byte() {
        let keyboard = Keyboard::new().unwrap();
        for (config, keys) in [(INTERRUPTS | TRANSLATES, TRANSLATED), (INTERRUPTS, RAW)] {
            keyboard.command(WRITE_CONFIG);
            keyboard.write(config);
            keyboard.press_ctrl_alt_del();
            let restored = Keyboard::new().unwrap();
            restored.restore(&keyboard.save()).unwrap();
            for keyboard in [&keyboard, &restored] {
                assert_eq!(drain(keyboard), keys);
                assert_eq!(keyboard.interrupt.read().unwrap(), keys.len() as u64);
            }
        }
    }

    #[test]
    fn whatever_a_guest_does_the_queue_is_bounded_and_the_controller_answers() {
        let (keyboard, mut rng) = (Keyboard::new().unwrap(), fastrand::Rng::with_seed(8));
        for _ in 0..20_000 {
            match rng.u8(..8) {
                0 => keyboard.press_ctrl_alt_del(),
                1 => drop(keyboard.read()),
                2..5 => keyboard.command(rng.u8(..)),
                _ => keyboard.write(rng.u8(..)),
            }
            assert!(keyboard.chip.lock().output.len() <= CAPACITY);
        }
        keyboard.command(TEST_SELF);
        assert_eq!(keyboard.read(), 0x55);
    }
}
