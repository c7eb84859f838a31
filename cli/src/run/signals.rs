//! Turns the signals that would end the process into an orderly stop, which wipes Clear.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{io, thread};

use nix::sys::signal::{SigSet, Signal};
use vmm::Stopper;

/// The ending signals, blocked. One that comes early waits.
pub struct Signals(SigSet);

pub struct Watcher {
    has_ended: Arc<AtomicBool>,
}

impl Signals {
    /// Call it before any thread starts, so that all inherit the mask.
    pub fn block() -> nix::Result<Self> {
        let mut ending = Signal::SIGINT | Signal::SIGTERM | Signal::SIGQUIT;
        if !is_ignored(Signal::SIGHUP) {
            ending.add(Signal::SIGHUP);
        }
        // Blocked, these become errors of the call that caused them: a disk past the file size
        // limit, or a read of the terminal from the background.
        (ending | Signal::SIGXFSZ | Signal::SIGTTIN | Signal::SIGTTOU).thread_block()?;
        Ok(Self(ending))
    }

    pub fn stop_on_arrival(self, stopper: Stopper) -> io::Result<Watcher> {
        let has_ended = Arc::new(AtomicBool::new(false));
        let watcher = Watcher {
            has_ended: Arc::clone(&has_ended),
        };
        thread::Builder::new()
            .name("signals".into())
            .spawn(move || {
                while self.0.wait().is_ok() {
                    if has_ended.load(SeqCst) {
                        super::terminal::restore();
                        std::process::exit(1);
                    }
                    stopper.stop();
                }
            })?;
        Ok(watcher)
    }
}

impl Watcher {
    /// Nothing is left to wipe, so from now on a signal ends the process at once.
    pub fn vm_has_ended(&self) {
        self.has_ended.store(true, SeqCst);
    }
}

/// `nohup` ignores SIGHUP, but a blocked signal is delivered even so.
#[allow(unsafe_code)]
fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
