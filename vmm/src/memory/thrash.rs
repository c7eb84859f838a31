//! Tells the user, once, that the guest spends its time on faults.

use std::sync::Weak;
use std::thread::sleep;
use std::time::{Duration, Instant};

use memory_backend::{EncryptedMemory, Thrashing};

/// The body of a thread, which ends with the warning or with the memory.
pub(crate) fn watch(memory: &Weak<EncryptedMemory>) {
    let mut thrashing = Thrashing::default();
    while let Some(stats) = memory.upgrade().map(|memory| memory.stats()) {
        if let Some(thrash) = thrashing.observe(stats, Instant::now()) {
            return tracing::warn!(
                "the guest is thrashing: {thrash} `cryptvmm advise --api-sock PATH` shows what \
                 size it needs."
            );
        }
        sleep(Duration::from_secs(1));
    }
}
