//! What a signal does to a process that has, or will have, one VM.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use control::Signals;
use vmm::Controller;

use super::terminal;

/// Nothing is left to wipe, so a signal ends the process at once.
pub(super) static VM_HAS_ENDED: AtomicBool = AtomicBool::new(false);

/// `quit` is called for a signal that would wipe, when there is no `vm` yet.
pub fn obey(
    signals: Signals,
    vm: impl Fn() -> Option<Controller> + Clone + Send + 'static,
    quit: impl Fn() + Send + 'static,
) -> io::Result<()> {
    let to_lock = vm.clone();
    let end = move |_| {
        if VM_HAS_ENDED.load(SeqCst) {
            terminal::restore();
            std::process::exit(1);
        }
        vm().map_or_else(&quit, |vm| vm.wipe());
    };
    signals.obey_with(move || Some(to_lock()?.lifecycle().clone()), end)
}
