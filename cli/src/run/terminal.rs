//! Feeds standard input to the guest. A terminal is made raw, and has an escape key.

use std::io::{self, IsTerminal, stdin};
use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::termios::{LocalFlags, SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use nix::unistd::{getpgrp, read, tcgetpgrp};
use parking_lot::Mutex;
use vmm::{Console, Stopper};

const CTRL_A: u8 = 1;
/// How often to look whether job control has given or taken the terminal.
const RECHECK_MS: u16 = 500;

enum Mode {
    Untouched,
    Raw { before: Termios },
    Restored,
}

static MODE: Mutex<Mode> = Mutex::new(Mode::Untouched);

/// Restores the terminal when dropped.
pub struct Attached;

impl Drop for Attached {
    fn drop(&mut self) {
        restore();
    }
}

pub fn attach(console: Console, stopper: Stopper) -> io::Result<Attached> {
    let attached = Attached;
    let is_terminal = stdin().is_terminal();
    if is_terminal && claim() {
        tracing::info!("Ctrl-A x ends the VM");
    }
    let reader = thread::Builder::new().name("stdin".into());
    reader.spawn(move || forward(is_terminal, &console, &stopper))?;
    Ok(attached)
}

/// Puts the terminal back as it was, for good.
pub fn restore() {
    if let Mode::Raw { before } = std::mem::replace(&mut *MODE.lock(), Mode::Restored)
        && is_in_foreground()
    {
        // A terminal that has gone needs no restoring.
        let _ = tcsetattr(stdin(), SetArg::TCSANOW, &before);
    }
}

/// Makes the terminal raw if it is ours, and says whether it is. A shell undoes that whenever it
/// sees us stopped.
fn claim() -> bool {
    let mut mode = MODE.lock();
    let (Ok(now), true) = (tcgetattr(stdin()), is_in_foreground()) else {
        return false;
    };
    match *mode {
        Mode::Restored => return false,
        Mode::Raw { .. } if !now.local_flags.contains(LocalFlags::ICANON) => return true,
        Mode::Raw { .. } => {}
        Mode::Untouched => {
            *mode = Mode::Raw {
                before: now.clone(),
            }
        }
    }
    let mut raw = now.clone();
    cfmakeraw(&mut raw);
    // Our own messages still need their line ends turned into CR LF.
    raw.output_flags = now.output_flags;
    tcsetattr(stdin(), SetArg::TCSANOW, &raw).is_ok()
}

/// A terminal that is not our controlling one has no job control.
fn is_in_foreground() -> bool {
    tcgetpgrp(stdin()).map_or(true, |group| group == getpgrp())
}

/// Runs to the end of the input. The guest goes on without it.
fn forward(is_terminal: bool, console: &Console, stopper: &Stopper) {
    let (input, mut escape, mut chunk) = (stdin(), Escape::default(), [0; 4096]);
    let timeout = if is_terminal {
        RECHECK_MS.into()
    } else {
        PollTimeout::NONE
    };
    loop {
        if is_terminal && !claim() {
            thread::sleep(Duration::from_millis(RECHECK_MS.into()));
            continue;
        }
        if poll(
            &mut [PollFd::new(input.as_fd(), PollFlags::POLLIN)],
            timeout,
        ) == Ok(0)
        {
            continue;
        }
        match read(&input, &mut chunk) {
            Err(Errno::EINTR | Errno::EAGAIN) => {}
            Err(Errno::EIO) if !is_in_foreground() => {}
            Ok(0) | Err(_) => return,
            Ok(len) if !is_terminal => console.send(&chunk[..len]),
            Ok(len) => match escape.filter(&chunk[..len]) {
                Some(typed) => console.send(&typed),
                None => return stopper.stop(),
            },
        }
    }
}

#[derive(Default)]
struct Escape {
    after_ctrl_a: bool,
}

impl Escape {
    /// What the guest gets of `keys`, or `None` for the sequence that ends the VM.
    fn filter(&mut self, keys: &[u8]) -> Option<Vec<u8>> {
        let mut typed = Vec::new();
        for &key in keys {
            match (std::mem::take(&mut self.after_ctrl_a), key) {
                (false, CTRL_A) => self.after_ctrl_a = true,
                (true, b'x' | b'X') => return None,
                (false, _) | (true, CTRL_A) => typed.push(key),
                (true, _) => typed.extend([CTRL_A, key]),
            }
        }
        Some(typed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ctrl_a_x_ends_the_vm_and_no_other_key_is_lost() {
        let mut escape = Escape::default();
        assert_eq!(
            escape.filter(b"x\x01\x01x\x01b\x03").unwrap(),
            b"x\x01x\x01b\x03"
        );
        assert_eq!(escape.filter(b"a\x01").unwrap(), b"a");
        assert_eq!(escape.filter(b"x"), None);
    }
}
