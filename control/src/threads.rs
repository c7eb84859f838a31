//! The threads on which requests wait, in three groups, so that no number of slow requests holds up
//! a lock, and no number of locks a wipe.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::{JoinError, spawn_blocking};

/// The most connections that a server keeps.
pub const MAX_CLIENTS: usize = 64;
const ORDINARY: usize = 16;
const LOCKING: usize = 8;
const WIPING: usize = 2;
// Some client can always be cut off.
const _: () = assert!(ORDINARY + LOCKING + WIPING < MAX_CLIENTS);

#[derive(Clone, Copy)]
pub(crate) enum Group {
    Ordinary,
    /// A lock, an unlock or a ping.
    Locking,
    Wiping,
}

/// The threads that are free in each [`Group`].
pub(crate) type Groups = [Arc<Semaphore>; 3];

pub(crate) fn groups() -> Groups {
    [ORDINARY, LOCKING, WIPING].map(|count| Arc::new(Semaphore::new(count)))
}

/// What a client is doing.
pub(crate) struct Activity {
    pub(crate) connected: Instant,
    pub(crate) is_root: bool,
    /// When its last request started or ended. Bytes that trickle in do not count.
    pub(crate) last_request: Mutex<Instant>,
    pub(crate) is_working: AtomicBool,
    pub(crate) has_had_secrets: AtomicBool,
}

/// A thread works for the client.
struct Working<'client>(&'client Activity);

impl Activity {
    fn working(&self) -> Working<'_> {
        self.is_working.store(true, Relaxed);
        Working(self)
    }
}

impl Drop for Working<'_> {
    fn drop(&mut self) {
        self.0.is_working.store(false, Relaxed);
        *self.0.last_request.lock() = Instant::now();
    }
}

/// One client's way to the threads.
#[derive(Clone)]
pub(crate) struct Threads {
    pub(crate) groups: Groups,
    pub(crate) client: Arc<Activity>,
}

impl Threads {
    /// Waits for a thread of `group`. From then on the client is not cut off until it has its reply.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        group: Group,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        let permit = Arc::clone(&self.groups[group as usize])
            .acquire_owned()
            .await;
        let _working = self.client.working();
        spawn_blocking(move || {
            // The work goes on if the client hangs up, and still counts.
            let _permit = permit;
            work()
        })
        .await
    }
}
