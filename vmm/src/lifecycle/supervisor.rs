//! Watches over a running VM: pauses, saves and locks it, and waits for its end.
//!
//! ```text
//!             Pause            Lock, or no ping in time
//!   running --------> paused   running or paused --------> locked
//!           <--------  | ^                       <--------
//!             Resume   '-' Save                Unlock, with its key
//! ```

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::{Duration, Instant};

use control::Recipients;
use kvm_ioctls::VmFd;
use memory_backend::{EncryptedMemory, LockKey, Secret, scrubbed_deeply};
use virtio_devices::Frozen;

use super::restart::{Life, PowerOnState};
use crate::devices::Bus;
use crate::error::{ControlError, During};
use crate::event::{Event, Outcome, Reply, Request};
use crate::legacy;
use crate::legacy::Console;
use crate::lifecycle::Controller;
use crate::memory::Ram;
use crate::snapshot::{SnapshotError, state};
use crate::vcpu;
use crate::vcpu::{Paused, RunningVcpus, clock};

/// How long a lock waits for the devices to finish their requests in hand.
const DEVICES: Duration = Duration::from_millis(5);
/// The same for a pause, and for one try at a snapshot. A lock may be waiting behind either.
const PAUSING: Duration = Duration::from_millis(100);
/// How long a lock waits for a request that has read the metadata, and still works on its copy.
const METADATA: Duration = Duration::from_millis(500);
/// A timeout does not count the host's sleep, so the deadline for a ping is checked this often.
const CHECK: Duration = Duration::from_millis(250);
/// From the start of an overdue lock that fails to the next. One that meets a pin takes five seconds.
const RETRY: Duration = Duration::from_secs(6);

/// Gets the wrapped key of a lock, or `None` at an unlock. Its error goes to the one who asked, and
/// undoes nothing.
pub type OnLock = Box<dyn Fn(Option<&str>) -> io::Result<()> + Send + Sync>;

pub(crate) struct Supervisor<'vm> {
    pub(crate) events: &'vm Receiver<Event>,
    pub(crate) controller: &'vm Controller,
    pub(crate) bus: &'vm Bus,
    /// The VM, and the MSRs that its vCPUs may have.
    pub(crate) kvm: (&'vm VmFd, &'vm [u32]),
    pub(crate) cpus: usize,
    pub(crate) locking: Option<(&'vm Arc<EncryptedMemory>, &'vm Recipients)>,
    pub(crate) ping_period: Option<Duration>,
    pub(crate) ram: &'vm Ram,
    pub(crate) power_on: Option<&'vm PowerOnState>,
    pub(crate) life: RefCell<Life>,
    pub(crate) on_lock: &'vm OnLock,
}

/// What ends the wait for a request, if none comes.
#[derive(Clone, Copy)]
pub(super) enum Until {
    /// The guest has signalled something.
    Signal,
    Deadline(Instant),
}

/// It breaks when the VM must end.
pub(super) type Step<T = ()> = ControlFlow<Outcome, T>;

impl Supervisor<'_> {
    pub(crate) fn watch(&self, vcpus: &mut RunningVcpus) -> Outcome {
        *self.controller.pinged.lock() = clock::now();
        loop {
            let step = match self.controller.is_paused() {
                true => self.while_paused(vcpus.pause(), None),
                false if self.life.borrow().must_restart => self.restart(vcpus),
                false => self.serve_one(vcpus),
            };
            if let Break(outcome) = step {
                return outcome.map(|exit| self.true_exit(exit));
            }
        }
    }

    fn serve_one(&self, vcpus: &mut RunningVcpus) -> Step {
        let Some((request, reply)) = self.next_request(Until::Signal)? else {
            return Continue(());
        };
        let result = match request {
            Request::Pause => return self.while_paused(vcpus.pause(), reply),
            Request::Lock => match self.prepare_lock() {
                Ok(prepared) => {
                    let mut paused = vcpus.pause();
                    let (reply, result) = self.lock(&mut paused, prepared, reply)?;
                    or_end(paused.resume(), "resume the guest")?;
                    answer(reply, result);
                    return Continue(());
                }
                Err(error) => Err(error),
            },
            Request::Unlock(_) => Err(ControlError::NotLocked),
            Request::Ping => self.accept_ping(),
            Request::Resume => Ok(()),
            Request::Settle | Request::Save(_) => Err(SnapshotError::NotPaused.into()),
            Request::CtrlAltDel => {
                self.life.borrow_mut().is_shutting_down = true;
                self.bus.keyboard.press_ctrl_alt_del();
                Ok(())
            }
        };
        answer(reply, result);
        Continue(())
    }

    /// Returns when the VM runs again.
    fn while_paused(&self, mut vcpus: Paused<'_>, reply: Option<Reply>) -> Step {
        self.pause_devices(PAUSING);
        self.controller.is_paused.store(true, SeqCst);
        answer(reply, Ok(()));
        tracing::info!("the VM is paused");
        let reply = loop {
            let Some((request, reply)) = self.next_request(Until::Signal)? else {
                continue;
            };
            let (reply, result) = match request {
                Request::Resume => break reply,
                Request::Lock => self.lock_if_possible(&mut vcpus, reply)?,
                Request::Unlock(_) => (reply, Err(ControlError::NotLocked)),
                Request::Ping => (reply, self.accept_ping()),
                Request::Pause => (reply, Ok(())),
                Request::Settle => (reply, self.settle(&mut vcpus).map_err(Into::into)),
                Request::Save(file) => match self.save(&mut vcpus, file, reply.clone()) {
                    Ok(()) => continue,
                    Err(error) => (reply, Err(error.into())),
                },
                Request::CtrlAltDel => (reply, Err(ControlError::Paused)),
            };
            answer(reply, result);
        };
        self.bus.virtio.iter().for_each(|device| device.resume());
        or_end(vcpus.resume(), "resume the guest")?;
        self.controller.is_paused.store(false, SeqCst);
        answer(reply, Ok(()));
        tracing::info!("the VM is resumed");
        Continue(())
    }

    /// None starts a new request from now. Returns whether all have finished the one in hand.
    fn pause_devices(&self, patience: Duration) -> bool {
        let (now, devices) = (Instant::now(), &self.bus.virtio);
        devices.iter().for_each(|device| _ = device.pause(now));
        devices.iter().all(|device| device.pause(now + patience))
    }

    /// A lock that nobody waits for, when a ping is overdue.
    pub(super) fn next_request(&self, until: Until) -> Step<Option<(Request, Option<Reply>)>> {
        loop {
            let mut patience = match until {
                Until::Signal => Duration::MAX,
                Until::Deadline(deadline) => deadline.saturating_duration_since(Instant::now()),
            };
            let is_over = patience.is_zero();
            if let Some(period) = self.ping_period {
                let mut pinged = self.controller.pinged.lock();
                let Some(left) = period.checked_sub(clock::now().saturating_sub(*pinged)) else {
                    // If the lock fails, the next is due after a short time, whatever the period.
                    *pinged = clock::now().saturating_sub(period.saturating_sub(RETRY));
                    return Continue(Some((Request::Lock, None)));
                };
                patience = patience.min(left).min(CHECK);
            }
            match self.events.recv_timeout(patience) {
                Ok(Event::End(outcome)) => return Break(outcome),
                Ok(Event::Request(request, reply)) => {
                    return Continue(Some((request, Some(reply))));
                }
                Ok(Event::Guest(signal)) => {
                    self.note(signal)?;
                    if let Until::Signal = until {
                        return Continue(None);
                    }
                }
                Err(_) if is_over => return Continue(None),
                Err(_) => {}
            }
        }
    }

    pub(super) fn accept_ping(&self) -> Result<(), ControlError> {
        self.ping_period.map(drop).ok_or(ControlError::NoDeadline)
    }

    /// Waits a moment for the I/O that a pause has left in hand.
    pub(super) fn settle(&self, vcpus: &mut Paused<'_>) -> Result<(), SnapshotError> {
        if !vcpus.settle(Instant::now() + PAUSING) {
            Err(SnapshotError::Busy("a vCPU"))
        } else if !self.pause_devices(PAUSING) {
            Err(SnapshotError::Busy("a device"))
        } else {
            Ok(())
        }
    }

    /// Returns once the state is sealed. Another thread writes the pages and answers, so that no lock
    /// waits for a disk.
    fn save(
        &self,
        vcpus: &mut Paused<'_>,
        file: File,
        reply: Option<Reply>,
    ) -> Result<(), SnapshotError> {
        let (memory, recipients) = self.locking.ok_or(SnapshotError::NoRecipient)?;
        self.settle(vcpus)?;
        let config = self.controller.config.lock().clone();
        let (key, wrapped_key) = new_key(recipients).map_err(SnapshotError::Save)?;
        let captured = scrubbed_deeply(|| state::capture(&config, self.kvm, vcpus, self.bus));
        let (state, len) = captured.map_err(SnapshotError::Save)?;
        let (memory, (unsealed, sealed)) = (Arc::clone(memory), channel::<()>());
        let write = move || {
            let saving = memory.begin_save(key, wrapped_key.as_bytes(), &state[..len]);
            drop((state, unsealed));
            let result = saving.and_then(|saving| saving.write_to(&file));
            let failed = |error| SnapshotError::Save(io::Error::other(error)).into();
            answer(reply, result.map_err(failed));
        };
        let thread = thread::Builder::new().name("snapshot".into());
        thread.spawn(write).map_err(SnapshotError::Save)?;
        // It ends with an error when the sender is dropped.
        let _ = sealed.recv();
        Ok(())
    }

    /// For vCPUs that are paused anyway.
    pub(super) fn lock_if_possible(
        &self,
        vcpus: &mut Paused<'_>,
        reply: Option<Reply>,
    ) -> Step<(Option<Reply>, Result<(), ControlError>)> {
        match self.prepare_lock() {
            Ok(prepared) => self.lock(vcpus, prepared, reply),
            Err(error) => Continue((reply, Err(error))),
        }
    }

    /// Returns once the registers are back, with the request that is then to be answered.
    fn lock(
        &self,
        vcpus: &mut Paused<'_>,
        (memory, key, wrapped_key, mut state): Prepared<'_>,
        reply: Option<Reply>,
    ) -> Step<(Option<Reply>, Result<(), ControlError>)> {
        let mut guest = FrozenGuest::new(vcpus, self.bus);
        or_end(
            scrubbed_deeply(|| guest.take_state(&mut state)),
            "save the guest's state",
        )?;
        if let Err(error) = memory.lock(key, &state) {
            or_end(
                scrubbed_deeply(|| guest.put_state(&state)),
                "resume the guest",
            )?;
            return Continue((reply, Err(error.into())));
        }
        drop(state);
        if let Ok(Some(store)) = self.controller.metadata() {
            store.settle(METADATA);
        }
        *self.controller.wrapped_key.lock() = Some(wrapped_key);
        let why = if reply.is_some() {
            ""
        } else {
            ", for no ping came"
        };
        answer(reply, self.finish_lock());
        tracing::info!("the VM is locked{why}. `cryptvmm ctl unlock` resumes it.");

        let (state, reply) = self.wait_for_key(memory)?;
        or_end(
            scrubbed_deeply(|| guest.put_state(&state)),
            "resume the guest",
        )?;
        *self.controller.wrapped_key.lock() = None;
        *self.controller.pinged.lock() = clock::now();
        tracing::info!("the VM is unlocked");
        Continue((Some(reply), self.tell_host()))
    }

    /// The last steps of a lock, which stays in force if they fail.
    fn finish_lock(&self) -> Result<(), ControlError> {
        let overwritten = memory_backend::host::overwrite_saved_registers();
        let told = self.tell_host();
        overwritten.map_err(ControlError::from).and(told)?;
        self.controller.check_no_write_is_stuck()
    }

    fn tell_host(&self) -> Result<(), ControlError> {
        (self.on_lock)(self.controller.wrapped_key().as_deref()).map_err(ControlError::Record)
    }

    /// All that can be refused, which comes before the guest is disturbed.
    fn prepare_lock(&self) -> Result<Prepared<'_>, ControlError> {
        let (memory, recipients) = self.locking.ok_or(ControlError::NoRecipient)?;
        let failed = |error: io::Error| ControlError::Key(error.to_string());
        let (key, wrapped_key) = new_key(recipients).map_err(failed)?;
        let len = self.cpus * vcpu::MAX_STATE_BYTES
            + self.bus.virtio.len() * virtio_devices::MAX_STATE_BYTES
            + legacy::MAX_STATE_BYTES;
        let state = Secret::new(len).map_err(failed)?;
        Ok((memory, key, wrapped_key, state))
    }

    /// Returns the state that was locked, and the request that unlocked it.
    fn wait_for_key(&self, memory: &EncryptedMemory) -> Step<(Secret, Reply)> {
        loop {
            match self.events.recv().expect("the VM holds a sender") {
                Event::End(outcome) => return Break(outcome),
                Event::Guest(signal) => self.note(signal)?,
                Event::Request(Request::Lock, reply) => answer(Some(reply), self.finish_lock()),
                Event::Request(Request::Ping, reply) => answer(Some(reply), self.accept_ping()),
                Event::Request(Request::Unlock(key), reply) => match memory.unlock(&key) {
                    Ok(state) => return Continue((state, reply)),
                    Err(error) => answer(Some(reply), Err(error.into())),
                },
                Event::Request(_, reply) => answer(Some(reply), Err(ControlError::Locked)),
            }
        }
    }
}

/// The memory, a key, that key wrapped, and room for the machine's state.
type Prepared<'vm> = (&'vm EncryptedMemory, LockKey, String, Secret);

fn new_key(recipients: &Recipients) -> io::Result<(LockKey, String)> {
    let key = LockKey::generate()?;
    let wrapped = recipients.wrap(key.expose()).map_err(io::Error::other)?;
    Ok((key, wrapped))
}

/// With nobody asking, an error goes to the log.
pub(super) fn answer(reply: Option<Reply>, result: Result<(), ControlError>) {
    match (reply, result) {
        // It fails only if the one who asked has gone.
        (Some(reply), result) => drop(reply.send(result)),
        (None, Err(error)) => tracing::error!("no ping came, but the lock failed: {error}"),
        (None, Ok(())) => {}
    }
}

/// A guest whose state is in doubt must not go on.
pub(super) fn or_end(result: io::Result<()>, action: &'static str) -> Step {
    (result.during(action)).map_or_else(|error| Break(Err(error)), Continue)
}

/// A guest that stands still.
struct FrozenGuest<'vm, 'vcpus> {
    vcpus: &'vm mut Paused<'vcpus>,
    devices: Vec<Frozen<'vm>>,
    console: &'vm Console,
    deadline: Instant,
}

impl<'vm, 'vcpus> FrozenGuest<'vm, 'vcpus> {
    fn new(vcpus: &'vm mut Paused<'vcpus>, bus: &'vm Bus) -> Self {
        let deadline = Instant::now() + DEVICES;
        Self {
            vcpus,
            devices: bus.virtio.iter().map(|d| d.freeze(deadline)).collect(),
            console: &bus.console,
            deadline,
        }
    }

    fn take_state(&mut self, mut out: &mut [u8]) -> io::Result<()> {
        self.console.take_state(&mut out, self.deadline)?;
        (self.devices.iter_mut()).try_for_each(|device| device.take_state(&mut out))?;
        self.vcpus.take_state(&mut out)
    }

    fn put_state(&mut self, mut from: &[u8]) -> io::Result<()> {
        self.console.put_state(&mut from)?;
        (self.devices.iter_mut()).try_for_each(|device| device.put_state(&mut from))?;
        self.vcpus.put_state(&mut from)
    }
}
