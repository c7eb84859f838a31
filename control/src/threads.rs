//! The threads on which requests wait, in three groups, so that no number of slow requests holds up
//! a lock, and no number of locks a wipe.

use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio::task::{JoinError, spawn_blocking};

use crate::connections::{Activity, MAX_CLIENTS};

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

/// The threads that are free in each group.
pub(crate) struct Groups {
    ordinary: Arc<Semaphore>,
    locking: Arc<Semaphore>,
    wiping: Arc<Semaphore>,
}

impl Groups {
    pub(crate) fn new() -> Self {
        let free = |count| Arc::new(Semaphore::new(count));
        Self {
            ordinary: free(ORDINARY),
            locking: free(LOCKING),
            wiping: free(WIPING),
        }
    }
}

/// One client's way to the threads.
#[derive(Clone)]
pub(crate) struct Threads {
    pub(crate) groups: Arc<Groups>,
    pub(crate) client: Arc<Activity>,
}

impl Threads {
    /// Waits for a thread of `group`. From then on the client is not cut off until it has its reply.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        group: Group,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        let free = match group {
            Group::Ordinary => &self.groups.ordinary,
            Group::Locking => &self.groups.locking,
            Group::Wiping => &self.groups.wiping,
        };
        let permit = Arc::clone(free).acquire_owned().await;
        let _working = self.client.working();
        spawn_blocking(move || {
            // The work goes on if the client hangs up, and still counts.
            let _permit = permit;
            work()
        })
        .await
    }
}
