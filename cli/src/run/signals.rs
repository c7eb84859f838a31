//! Turns the signals that would end the process into a wipe and an orderly stop, and SIGUSR1 into a
//! lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{io, thread};

use nix::sys::signal::{SigSet, Signal};
use vmm::Controller;

use crate::sys::is_ignored;

/// The signals that are acted on, blocked. One that comes early waits.
pub struct Signals(SigSet);

pub struct Watcher {
    has_ended: Arc<AtomicBool>,
}

impl Signals {
    /// Call it before any thread starts, so that all inherit the mask.
    pub fn block() -> nix::Result<Self> {
        let mut ending = Signal::SIGINT | Signal::SIGTERM | Signal::SIGQUIT | Signal::SIGUSR2;
        if !is_ignored(Signal::SIGHUP) {
            ending.add(Signal::SIGHUP);
        }
        let all = ending | Signal::SIGUSR1;
        // Blocked, these become errors of the call that caused them: a disk past the file size
        // limit, or a read of the terminal from the background.
        (all | Signal::SIGXFSZ | Signal::SIGTTIN | Signal::SIGTTOU).thread_block()?;
        Ok(Self(all))
    }

    pub fn next(&self) -> nix::Result<Signal> {
        self.0.wait()
    }

    /// `quit` is called for a signal that would wipe, when there is no `vm` yet.
    pub fn act_on_arrival(
        self,
        vm: impl Fn() -> Option<Controller> + Clone + Send + 'static,
        quit: impl Fn() + Send + 'static,
    ) -> io::Result<Watcher> {
        let has_ended = Arc::new(AtomicBool::new(false));
        let watcher = Watcher {
            has_ended: Arc::clone(&has_ended),
        };
        thread::Builder::new()
            .name("signals".into())
            .spawn(move || {
                while let Ok(signal) = self.next() {
                    if signal == Signal::SIGUSR1 {
                        lock(vm.clone());
                        continue;
                    } else if has_ended.load(SeqCst) {
                        super::terminal::restore();
                        std::process::exit(1);
                    }
                    // A VM that is being built may be waiting for its identity.
                    control::stop_waiting_for_input();
                    vm().map_or_else(&quit, |vm| vm.wipe());
                }
            })?;
        Ok(watcher)
    }
}

/// On a thread of its own, so that a wipe never waits behind it.
fn lock(vm: impl FnOnce() -> Option<Controller> + Send + 'static) {
    let refused = |error: &dyn std::error::Error| tracing::error!("SIGUSR1 did not lock: {error}");
    let thread = thread::Builder::new().name("lock".into());
    let lock = move || match vm() {
        Some(vm) => vm.lock().unwrap_or_else(|error| refused(&error)),
        None => tracing::error!("SIGUSR1 found no VM to lock"),
    };
    if let Err(error) = thread.spawn(lock) {
        refused(&error);
    }
}

impl Watcher {
    /// Nothing is left to wipe, so from now on a signal ends the process at once.
    pub fn vm_has_ended(&self) {
        self.has_ended.store(true, SeqCst);
    }
}
