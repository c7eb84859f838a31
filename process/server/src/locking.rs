//! Locks all the processes of a program, for one key to unlock.
//!
//! The wrapped keys are kept from before the first process is locked until the last is unlocked. So a
//! lock or an unlock that misses some loses nothing, and another one finishes it.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use control::{LockKeys, Recipients};
use memory_backend::{KeyPage, LockKey};
use parking_lot::Mutex;
use process::launch::link::{Answer, Task};
use rustix::time::{ClockId, clock_gettime};

use crate::actions::ActionError;
use crate::census::Process;
use crate::links::{Miss, Outcome};
use crate::program::Program;

/// A timeout does not count the host's sleep, so the deadline for a ping is checked this often.
/// An overdue lock that has missed a process is tried again as often.
const CHECK: Duration = Duration::from_millis(250);

pub(crate) struct Locking {
    recipients: Recipients,
    ping_period: Option<Duration>,
    pinged: Mutex<Duration>,
    /// Held throughout a lock or an unlock.
    page: Mutex<Offers>,
    state: Mutex<State>,
}

struct Offers {
    page: KeyPage,
    last: u64,
}

impl Offers {
    /// `work` gets the number under which the pagers find `key`.
    fn offer<T>(&mut self, key: &[u8], work: impl FnOnce(u64) -> T) -> T {
        self.last += 1;
        self.page.offer(self.last, key, || work(self.last))
    }
}

#[derive(Default)]
struct State {
    keys: Option<LockKeys>,
    /// After an unlock that has missed some: the same keys behind a new first one, for the next lock.
    /// The old one has crossed a socket, so it may still be in RAM.
    renewed: Option<LockKeys>,
    /// The links of the pagers that are known to be locked.
    locked: HashSet<u64>,
    /// Whether the last lock reached every process, and no unlock has come since.
    is_whole: bool,
    /// Whether a ping has been missed since the last unlock.
    is_overdue: bool,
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
            page: Mutex::new(Offers { page, last: 0 }),
            state: Mutex::default(),
        }
    }

    /// A key that the unlock will have.
    fn new_key(&self) -> Result<LockKey, ActionError> {
        let key = LockKey::generate().map_err(ActionError::Key)?;
        let state = &mut *self.state.lock();
        state.keys = state.renewed.take().or(state.keys.take());
        match &mut state.keys {
            Some(keys) => keys.add(key.expose())?,
            keys => *keys = Some(LockKeys::new(&key, &self.recipients)?),
        }
        Ok(key)
    }

    fn renew(&self, keys: &[Vec<u8>]) -> Result<LockKeys, ActionError> {
        let first = LockKey::generate().map_err(ActionError::Key)?;
        let mut renewed = LockKeys::new(&first, &self.recipients)?;
        keys.iter().try_for_each(|key| renewed.add(key))?;
        Ok(renewed)
    }
}

impl Program {
    fn locking(&self) -> Result<&Locking, ActionError> {
        self.locking.as_ref().ok_or(ActionError::NoRecipient)
    }

    pub(crate) fn wrapped(&self) -> Option<String> {
        let state = self.locking.as_ref()?.state.lock();
        Some(state.keys.as_ref()?.wrapped().into())
    }

    pub(crate) fn is_all_locked(&self) -> io::Result<bool> {
        let Some(locking) = self.locking.as_ref().filter(|_| self.wrapped().is_some()) else {
            return Ok(false);
        };
        let others = self.ask_the_others(locking)?;
        Ok(others
            .iter()
            .all(|(_, answer)| *answer == Ok(Answer::IsLocked)))
    }

    /// How it stands with the processes that are not known to be locked.
    fn ask_the_others(&self, locking: &Locking) -> io::Result<Vec<(Process, Outcome)>> {
        let (mut others, locked) = (self.processes()?, locking.state.lock().locked.clone());
        let link_of = |process: &Process| self.links.key_of(process.id);
        others.retain(|process| !link_of(process).is_some_and(|link| locked.contains(&link)));
        let mut answers = self.links.ask(&others, Task::FinishLock);
        let with_answer = |process: Process| answers.remove(&process.id).map(|it| (process, it));
        Ok(others.into_iter().filter_map(with_answer).collect())
    }

    pub(crate) fn lock(&self) -> Result<(), ActionError> {
        let locking = self.locking()?;
        self.lock_with(locking, &mut locking.page.lock())
    }

    fn lock_with(&self, locking: &Locking, offers: &mut Offers) -> Result<(), ActionError> {
        let others = self.wrapped().map(|_| self.ask_the_others(locking));
        let needs_a_key = |(_, answer): &(Process, Outcome)| *answer == Ok(Answer::NeedsAKey);
        let missed: Vec<_> = match others.transpose()? {
            // Each key is kept until the unlock, so none is made that no process would take.
            Some(others) if !others.iter().any(needs_a_key) => {
                let miss = |(process, answer): (_, Outcome)| Some((process, answer.err()?));
                others.into_iter().filter_map(miss).collect()
            }
            _ => {
                let key = locking.new_key()?;
                self.links.hold_newcomers(true);
                let reached = offers.offer(key.expose(), |it| self.reach_all(Task::Lock(it)))?;
                locking.state.lock().locked.extend(reached.links);
                reached.missed
            }
        };
        // One that was locked by an earlier attempt may have been stopped since.
        let locked = locking.state.lock().locked.clone();
        let is_open = |(process, _): &(Process, Miss)| {
            let link = self.links.key_of(process.id);
            !link.is_some_and(|link| locked.contains(&link))
        };
        let missed = Vec::from_iter(missed.into_iter().filter(is_open));
        locking.state.lock().is_whole = missed.is_empty();
        ActionError::unless_none("not everything is locked", missed)
    }

    pub(crate) fn unlock(&self, key: &[u8]) -> Result<(), ActionError> {
        let locking = self.locking()?;
        let offers = &mut *locking.page.lock();
        let keys = {
            let mut state = locking.state.lock();
            let keys = state.keys.as_ref().ok_or(ActionError::NotLocked)?.open(key);
            let keys = keys.ok_or(memory_backend::ActionError::WrongKey)?;
            // One that does not answer may yet unlock, so none counts as locked unless it says so.
            state.locked.clear();
            (state.is_whole, state.is_overdue) = (false, false);
            keys
        };
        self.links.hold_newcomers(false);
        let linked = self.links.processes();
        let mut processes = self.processes()?;
        processes.retain(|process| linked.contains(&process.id));

        let (mut missed, mut refusers) = (Vec::new(), Vec::new());
        for key in &keys {
            let all = offers.offer(key, |it| self.ask(processes, Task::Unlock(it)));
            let has_answered = |(_, miss): &(Process, Miss)| matches!(miss, Miss::Failed(_));
            let unreached: Vec<_>;
            (refusers, unreached) = all.into_iter().partition(has_answered);
            missed.extend(unreached);
            processes = Vec::from_iter(refusers.iter().map(|(process, _)| process.clone()));
        }
        missed.extend(refusers);
        *locking.pinged.lock() = now();
        match missed.is_empty() {
            true => *locking.state.lock() = State::default(),
            false => locking.state.lock().renewed = Some(locking.renew(&keys)?),
        }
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

    /// Locks when a ping is overdue, and keeps at it until every process is locked. It returns only
    /// if there is no deadline.
    pub(crate) fn watch_for_pings(&self) {
        let Some((locking, period)) =
            (self.locking.as_ref()).and_then(|it| Some((it, it.ping_period?)))
        else {
            return;
        };
        loop {
            let mut offers = locking.page.lock();
            let left = period.checked_sub(now().saturating_sub(*locking.pinged.lock()));
            let must_lock = {
                let mut state = locking.state.lock();
                state.is_overdue |= left.is_none();
                state.is_overdue && !state.is_whole
            };
            if must_lock && let Err(error) = self.lock_with(locking, &mut offers) {
                self.links
                    .complain(format!("no ping came, but the lock failed: {error}"));
            }
            drop(offers);
            std::thread::sleep(left.map_or(CHECK, |left| left.min(CHECK)));
        }
    }
}
