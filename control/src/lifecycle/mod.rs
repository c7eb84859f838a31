//! The one life cycle of a VM, a program and a signer.
//!
//! ```text
//!            lock, SIGUSR1, or no ping in time         a further lock
//!   open ----------------------------------> in part ----------------> locked
//!        <----------------------------------         <----------------
//!            an unlock that reaches all             one that misses some
//! ```
//!
//! The wrapped key is kept from when the first part is locked until the last is unlocked. So a lock
//! or an unlock that misses some loses nothing, and another one finishes it. A wipe ends any state,
//! and waits for nothing here.

pub(crate) mod deadline;
pub(crate) mod error;
pub(crate) mod keys;
pub(crate) mod subject;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};
use std::{io, thread};

use memory_backend::ActionError;
use memory_backend::host::{leave_key_module, overwrite_saved_registers};
use parking_lot::Mutex;

use crate::host::HostRecipients;
use crate::types::Report;
use crate::wrap::Recipients;
use deadline::Deadline;
use error::LifecycleError;
use keys::{Attempt, LockKeys};
use subject::Subject;

/// A timeout does not count the host's sleep, so the deadline for a ping is checked this often.
/// An overdue lock that has missed something is tried again as often.
const CHECK: Duration = Duration::from_millis(250);
/// The least time between two complaints of that.
const QUIET: Duration = Duration::from_secs(5);

/// Gets the wrapped key of a lock, or `None` at an unlock. Its error goes to the one who asked, and
/// undoes nothing.
pub type OnLock = Box<dyn Fn(Option<&str>) -> io::Result<()> + Send + Sync>;

/// How a subject is locked. By default it cannot be.
#[derive(Default)]
pub struct LockSettings {
    /// Those who can undo a lock. With none, it takes [the host's](Lifecycle::follow_host).
    pub recipients: Option<Recipients>,
    /// It is locked when this long passes with no ping, once [`Lifecycle::watch_for_pings`] has run.
    pub ping_period: Option<Duration>,
    /// Is told of each lock once it is in force, and of each unlock.
    pub on_lock: Option<OnLock>,
}

/// Locks, unlocks and wipes a [`Subject`], from any thread. Clones are handles on the same one.
///
/// age copies keys to the heap, so the program's allocator should wipe what is freed.
#[derive(Clone)]
pub struct Lifecycle(Arc<Shared>);

struct Shared {
    subject: Arc<dyn Subject>,
    on_lock: Option<OnLock>,
    /// Whether it was given recipients of its own, which the host's do not replace.
    has_own_recipients: bool,
    /// Those of a lock, and those of a snapshot.
    recipients: Mutex<Option<[Arc<Recipients>; 2]>>,
    /// Held throughout a lock or an unlock, which may be waiting for a TPM.
    progress: Mutex<Progress>,
    /// These, and the recipients, are held only for moments, since a status reads them on the API's one thread.
    keys: Mutex<Option<LockKeys>>,
    deadline: Option<Mutex<Deadline>>,
}

#[derive(Default)]
struct Progress {
    /// Whether the last lock left nothing, and no unlock has come since.
    is_whole: bool,
    /// After an unlock that has missed some: the same keys behind a new first one, for the next lock.
    /// The old one has crossed a socket, so it may still be in RAM.
    renewed: Option<LockKeys>,
    /// See [`LockKeys::prepare`].
    prepared: Option<LockKeys>,
}

/// Locks when a ping is overdue, for as long as it is kept.
#[must_use]
pub struct DeadMan {
    _stop: Sender<()>,
}

impl Lifecycle {
    /// That of `subject`, which is not locked.
    pub fn new(subject: Arc<dyn Subject>, settings: LockSettings) -> Self {
        let own = settings.recipients.map(Arc::new);
        let prepared = own.as_deref().and_then(LockKeys::prepare);
        Self(Arc::new(Shared {
            subject,
            has_own_recipients: own.is_some(),
            recipients: Mutex::new(own.map(|own| [own.clone(), own])),
            progress: Mutex::new(Progress {
                prepared,
                ..Progress::default()
            }),
            keys: Mutex::default(),
            deadline: settings.ping_period.map(Deadline::after).map(Mutex::new),
            on_lock: settings.on_lock,
        }))
    }

    /// What it acts on.
    pub fn subject(&self) -> &dyn Subject {
        &*self.0.subject
    }

    /// Those who can undo a lock.
    fn recipients(&self) -> Option<Arc<Recipients>> {
        Some(self.0.recipients.lock().as_ref()?[0].clone())
    }

    /// Those who can open a snapshot.
    pub fn snapshot_recipients(&self) -> Option<Arc<Recipients>> {
        Some(self.0.recipients.lock().as_ref()?[1].clone())
    }

    /// Takes the recipients of this host, if it is set up and the subject has none of its own. Call it
    /// after [`enrol`](crate::host::enrol), so that no change of them is missed.
    pub fn follow_host(&self) -> Result<(), LifecycleError> {
        let of_host = (!self.0.has_own_recipients).then(HostRecipients::read);
        let of_host = of_host.transpose()?.flatten();
        of_host.map_or(Ok(()), |all| self.take_recipients(&all))
    }

    /// Those of the next lock. It fails during one, which only the earlier recipients can undo.
    pub(crate) fn take_recipients(&self, of_host: &HostRecipients) -> Result<(), LifecycleError> {
        if self.0.has_own_recipients {
            return Ok(());
        }
        let (parsed, _no_lock_begins) = (of_host.parse()?, self.0.progress.lock());
        *self.0.recipients.lock() = Some(parsed.map(Arc::new));
        match self.wrapped_key() {
            Some(_) => Err(LifecycleError::LockedToOthers(self.subject().name())),
            None => Ok(()),
        }
    }

    /// The key of the lock as an armoured age file, while anything may be locked.
    pub fn wrapped_key(&self) -> Option<String> {
        Some(self.0.keys.lock().as_ref()?.first.clone())
    }

    /// Reads the counters. It says `locked` only when all is, and the wrapped key is to be had.
    pub fn report(&self) -> Result<Report, LifecycleError> {
        // First, so that the counters of a locked subject are from after the lock.
        let has_lock = self.0.keys.lock().is_some();
        let mut report = self.subject().report()?;
        report.clear.locked &= has_lock;
        report.clear.can_lock = self.recipients().is_some();
        Ok(report)
    }

    /// Locks whatever is not locked yet. It fails if anything is left, and all else then stays locked.
    pub fn lock(&self) -> Result<(), LifecycleError> {
        self.attempt(&mut self.0.progress.lock(), "")
    }

    fn attempt(&self, progress: &mut Progress, why: &str) -> Result<(), LifecycleError> {
        let (name, keys) = (self.subject().name(), &self.0.keys);
        let recipients = self.recipients().ok_or(LifecycleError::NoRecipient(name))?;
        if let Some(renewed) = progress.renewed.take() {
            *keys.lock() = Some(renewed);
        }
        let recipients = &*recipients;
        let attempt = Attempt {
            recipients,
            keys,
            prepared: progress.prepared.clone(),
        };
        let was_open = attempt.is_first();
        let mut outcome = self.subject().lock(&attempt).map_err(Into::into);
        if !attempt.is_first() {
            // Each of these is done, whatever has failed before it.
            let overwritten = overwrite_saved_registers().map_err(Into::into);
            outcome = overwritten.and(self.tell_host()).and(outcome);
            if was_open {
                tracing::info!("the {name} is locked{why}. `cryptvmm unlock` resumes it.");
            }
        }
        progress.is_whole = outcome.is_ok();
        if progress.is_whole {
            leave_key_module();
        }
        outcome
    }

    /// Resumes the subject, given the unwrapped key. A wrong one changes nothing.
    pub fn unlock(&self, key: &[u8]) -> Result<(), LifecycleError> {
        let (name, progress) = (self.subject().name(), &mut *self.0.progress.lock());
        let lock = self.0.keys.lock().clone().zip(self.recipients());
        let (lock, recipients) = lock.ok_or(LifecycleError::NotLocked(name))?;
        let keys = lock.open(key).ok_or(ActionError::WrongKey)?;
        *progress = Progress::default();
        let outcome = self.subject().unlock(&keys);
        self.restart_deadline();
        if let Err(missed) = outcome {
            progress.renewed = Some(LockKeys::renew(&keys, &recipients)?);
            return Err(missed.into());
        }
        *self.0.keys.lock() = None;
        progress.prepared = LockKeys::prepare(&recipients);
        tracing::info!("the {name} is unlocked");
        self.tell_host()
    }

    fn tell_host(&self) -> Result<(), LifecycleError> {
        let tell = |on_lock: &OnLock| on_lock(self.wrapped_key().as_deref());
        let told = self.0.on_lock.as_ref().map_or(Ok(()), tell);
        told.map_err(LifecycleError::Record)
    }

    /// Returns once the keys and Clear are gone, or says what is left. The subject ends either way.
    pub fn wipe(&self) -> Result<(), LifecycleError> {
        Ok(self.subject().wipe()?)
    }

    /// Puts off the automatic lock. It fails if that is overdue already.
    pub fn ping(&self) -> Result<(), LifecycleError> {
        let (name, deadline) = (self.subject().name(), self.0.deadline.as_ref());
        let deadline = deadline.ok_or(LifecycleError::NoDeadline(name))?;
        deadline.lock().ping().ok_or(LifecycleError::LatePing(name))
    }

    fn restart_deadline(&self) {
        self.0.deadline.iter().for_each(|it| it.lock().restart());
    }

    /// Starts the time for the first ping, and a thread that watches it, if there is a period.
    pub fn watch_for_pings(&self) -> io::Result<DeadMan> {
        let (life, (_stop, stopped)) = (self.clone(), channel());
        self.restart_deadline();
        let watch = move || {
            // Nothing else would lock it.
            if catch_unwind(AssertUnwindSafe(|| life.keep_deadline(&stopped))).is_err() {
                drop(life.wipe());
            }
        };
        if self.0.deadline.is_some() {
            thread::Builder::new().name("pings".into()).spawn(watch)?;
        }
        Ok(DeadMan { _stop })
    }

    /// Locks when a ping is overdue, and keeps at it until nothing is left.
    fn keep_deadline(&self, stopped: &Receiver<()>) {
        let (mut wait, mut complained) = (Duration::ZERO, None::<Instant>);
        while stopped.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
            // Before the look at the clock, so that an unlock is not undone at once.
            let progress = &mut *self.0.progress.lock();
            let left = self.0.deadline.as_ref().and_then(|it| it.lock().left());
            if left.is_none()
                && !progress.is_whole
                && let Err(error) = self.attempt(progress, ", for no ping came")
                && complained.is_none_or(|at| at.elapsed() >= QUIET)
            {
                complained = Some(Instant::now());
                let line = format!("no ping came, but the lock failed: {error}");
                self.subject().complain(line);
            }
            wait = left.map_or(CHECK, |left| left.min(CHECK));
        }
    }
}
