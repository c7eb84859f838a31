//! Locks all the processes of a program with one key.
//!
//! The wrapped key is kept from before the first process is locked until the last is unlocked. So a
//! lock or an unlock that misses some loses nothing.

use std::collections::HashSet;
use std::time::Duration;

use control::Recipients;
use memory_backend::{KeyPage, LockKey};
use parking_lot::Mutex;
use process::launch::tasks::Task;
use rustix::time::{ClockId, clock_gettime};

use crate::actions::ActionError;
use crate::links::Miss;
use crate::program::Program;

/// A timeout does not count the host's sleep, so the deadline for a ping is checked this often.
const CHECK: Duration = Duration::from_millis(250);

pub(crate) struct Locking {
    recipients: Recipients,
    ping_period: Option<Duration>,
    pinged: Mutex<Duration>,
    /// Held throughout a lock or an unlock, with the number of the last offer in it.
    page: Mutex<(KeyPage, u64)>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    wrapped_key: Option<String>,
    /// The links of the pagers that are known to be locked.
    locked: HashSet<u64>,
}

fn now() -> Duration {
    clock_gettime(ClockId::Boottime)
        .try_into()
        .unwrap_or_default()
}

impl Locking {
    pub(crate) fn new(
        recipients: Recipients,
        ping_period: Option<Duration>,
        page: KeyPage,
    ) -> Self {
        Self {
            recipients,
            ping_period,
            pinged: Mutex::new(now()),
            page: Mutex::new((page, 0)),
            state: Mutex::default(),
        }
    }
}

impl Program {
    fn locking(&self) -> Result<&Locking, ActionError> {
        self.locking.as_ref().ok_or(ActionError::NoRecipient)
    }

    pub(crate) fn wrapped(&self) -> Option<String> {
        self.locking.as_ref()?.state.lock().wrapped_key.clone()
    }

    pub(crate) fn is_locked(&self, process: u32) -> bool {
        let (Some(locking), Some(link)) = (&self.locking, self.links.key_of(process)) else {
            return false;
        };
        locking.state.lock().locked.contains(&link)
    }

    pub(crate) fn lock(&self) -> Result<(), ActionError> {
        let locking = self.locking()?;
        let (page, offer) = &mut *locking.page.lock();
        if self.wrapped().is_some() {
            let mut others = self.processes()?;
            others.retain(|process| !self.is_locked(process.id));
            let missed = others.into_iter().map(|process| (process, Miss::NotLocked));
            return ActionError::unless_none("unlock the rest, and lock again", missed.collect());
        }
        let key = LockKey::generate().map_err(ActionError::Key)?;
        locking.state.lock().wrapped_key = Some(locking.recipients.wrap(key.expose())?);
        *offer += 1;
        let reached = page.offer(*offer, key.expose(), || self.reach_all(Task::Lock(*offer)))?;
        locking.state.lock().locked = reached.links;
        ActionError::unless_none("not everything is locked", reached.missed)
    }

    pub(crate) fn unlock(&self, key: &[u8]) -> Result<(), ActionError> {
        let locking = self.locking()?;
        let (page, offer) = &mut *locking.page.lock();
        self.wrapped().ok_or(ActionError::NotLocked)?;
        // One that does not answer may yet unlock, so none counts as locked unless it says so.
        let were_locked = std::mem::take(&mut locking.state.lock().locked);
        *offer += 1;
        let linked = self.links.processes();
        let mut processes = self.processes()?;
        processes.retain(|process| linked.contains(&process.id));
        let missed = page.offer(*offer, key, || self.ask(processes, Task::Unlock(*offer)));

        let wrong = memory_backend::ActionError::WrongKey;
        let refusers = missed
            .iter()
            .filter(|(_, miss)| *miss == Miss::Failed(wrong.to_string()));
        let refusers: HashSet<_> = refusers
            .filter_map(|(process, _)| self.links.key_of(process.id))
            .collect();
        let mut state = locking.state.lock();
        if !refusers.is_empty() {
            state.locked = were_locked;
            return Err(wrong.into());
        } else if missed.is_empty() {
            state.wrapped_key = None;
        }
        *locking.pinged.lock() = now();
        ActionError::unless_none("not everything is unlocked", missed)
    }

    pub(crate) fn ping(&self) -> Result<(), ActionError> {
        let locking = self
            .locking
            .as_ref()
            .filter(|locking| locking.ping_period.is_some());
        *locking.ok_or(ActionError::NoDeadline)?.pinged.lock() = now();
        Ok(())
    }

    /// Locks whenever a ping is overdue. It returns only if there is no deadline.
    pub(crate) fn watch_for_pings(&self) {
        while let Some(
            locking @ Locking {
                ping_period: Some(period),
                ..
            },
        ) = &self.locking
        {
            let left = period.checked_sub(now().saturating_sub(*locking.pinged.lock()));
            if let Some(left) = left {
                std::thread::sleep(left.min(CHECK));
                continue;
            }
            *locking.pinged.lock() = now();
            if self.wrapped().is_none()
                && let Err(error) = self.lock()
            {
                self.links
                    .complain(format!("no ping came, but the lock failed: {error}"));
            }
        }
    }
}
