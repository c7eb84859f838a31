//! The ways of learning that the guest's kernel has panicked.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::SeqCst};

use crate::event::Signal;

/// The two events of the pvpanic device (QEMU: `docs/specs/pvpanic.rst`).
const PANICKED: u8 = 1;
const CRASH_KERNEL_STARTS: u8 = 2;
pub(super) const EVENTS: u8 = PANICKED | CRASH_KERNEL_STARTS;
/// It has no second K, so a match that fails starts again from nothing.
const LAST_WORDS: &[u8] = b"Kernel panic - not syncing";

#[derive(Default)]
pub(crate) struct PanicWatch {
    /// Each event is passed on once, so that a guest cannot flood the log.
    reported: AtomicU8,
    /// How much of the last words the console has just printed.
    matched: AtomicUsize,
}

impl PanicWatch {
    /// A write to the pvpanic device.
    pub(super) fn report(&self, events: u8) -> Option<Signal> {
        let new = events & !self.reported.fetch_or(events, SeqCst);
        if new & CRASH_KERNEL_STARTS != 0 {
            tracing::error!("the guest's kernel has panicked, and its crash kernel takes over");
        }
        (new & PANICKED != 0).then_some(Signal::Panic)
    }

    /// Whether the pvpanic device has been told of either event.
    pub(crate) fn has_reported(&self) -> bool {
        self.reported.load(SeqCst) & EVENTS != 0
    }

    /// A byte on the console.
    pub(super) fn overhear(&self, byte: u8) {
        let next = |matched: usize| match *LAST_WORDS.get(matched)? {
            expected if byte == expected => Some(matched + 1),
            _ => Some(usize::from(byte == LAST_WORDS[0])),
        };
        let _ = self.matched.fetch_update(SeqCst, SeqCst, next);
    }

    /// Any program can print them, so this is the last resort.
    pub(crate) fn has_overheard(&self) -> bool {
        self.matched.load(SeqCst) == LAST_WORDS.len()
    }

    pub(crate) fn reset(&self) {
        self.reported.store(0, SeqCst);
        self.matched.store(0, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_reported_once_and_overheard_only_whole() {
        let watch = PanicWatch::default();
        let reports = [2, 1, 1, 3].map(|events| watch.report(events).is_some());
        assert_eq!(reports, [false, true, false, false]);
        for (text, is_heard) in [
            ("Kernel panic - not", false),
            ("Kernel pKernel panic - not syncing: x", true),
        ] {
            text.bytes().for_each(|byte| watch.overhear(byte));
            assert_eq!(watch.has_overheard(), is_heard);
        }
        watch.reset();
        assert!(!watch.has_overheard() && watch.report(1).is_some());
    }
}
