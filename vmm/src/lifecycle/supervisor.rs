//! Watches over a running VM: pauses, saves and locks it, and waits for its end.
//!
//! ```text
//!             Pause                 Lock
//!   running --------> paused   running or paused --------> locked
//!           <--------  | ^                       <--------
//!             Resume   '-' Save                     Unlock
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

use kvm_ioctls::VmFd;
use memory_backend::{ActionError, LockKey, Secret, scrubbed_deeply};
use virtio_devices::{Frozen, MmioTransport};

use super::controller::Controller;
use super::power::{Life, PowerOnState};
use crate::devices::Bus;
use crate::error::{ControlError, During};
use crate::event::{Event, Outcome, Reply, Request};
use crate::legacy;
use crate::legacy::Console;
use crate::memory::Ram;
use crate::snapshot::{SnapshotError, state};
use crate::vcpu;
use crate::vcpu::{Paused, RunningVcpus};

/// How long a lock waits for the devices to finish their requests in hand.
const DEVICES: Duration = Duration::from_millis(5);
/// The same for a pause, and for one try at a snapshot. A lock may be waiting behind either.
const PAUSING: Duration = Duration::from_millis(100);

pub(crate) struct Supervisor<'vm> {
    pub(crate) events: &'vm Receiver<Event>,
    pub(crate) controller: &'vm Controller,
    pub(crate) bus: &'vm Bus,
    /// The VM, and the MSRs that its vCPUs may have.
    pub(crate) kvm: (&'vm VmFd, &'vm [u32]),
    pub(crate) cpus: usize,
    pub(crate) ram: &'vm Ram,
    pub(crate) power_on: Option<&'vm PowerOnState>,
    pub(crate) life: RefCell<Life>,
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
            Request::Pause => return self.while_paused(vcpus.pause(), Some(reply)),
            Request::Lock(key) => {
                let mut paused = vcpus.pause();
                let (reply, result) = self.lock(&mut paused, key, reply)?;
                or_end(paused.resume(), "resume the guest")?;
                answer(reply, result);
                return Continue(());
            }
            Request::Unlock(_) => Err(ActionError::NotLocked.into()),
            Request::Resume => Ok(()),
            Request::Settle | Request::Save(_) => Err(SnapshotError::NotPaused.into()),
            Request::CtrlAltDel => {
                self.life.borrow_mut().is_shutting_down = true;
                self.bus.keyboard.press_ctrl_alt_del();
                Ok(())
            }
            Request::Plug(bay, plug) => {
                let config = self.controller.config.lock().clone();
                let (machine, stopper) =
                    ((&config, self.kvm.0, self.ram), &self.controller.stopper);
                let filled = self.bus.bays.fill((bay, *plug), machine, stopper);
                filled.map_err(|error| ControlError::Plug(error.to_string()))
            }
        };
        answer(reply, result);
        Continue(())
    }

    /// Returns when the VM runs again.
    fn while_paused(&self, mut vcpus: Paused<'_>, reply: Option<Reply>) -> Step {
        self.pause_devices(PAUSING);
        self.controller.is_paused.store(true, SeqCst);
        reply.into_iter().for_each(|reply| answer(reply, Ok(())));
        tracing::info!("the VM is paused");
        let reply = loop {
            let Some((request, reply)) = self.next_request(Until::Signal)? else {
                continue;
            };
            let (reply, result) = match request {
                Request::Resume => break reply,
                Request::Lock(key) => self.lock(&mut vcpus, key, reply)?,
                Request::Unlock(_) => (reply, Err(ActionError::NotLocked.into())),
                Request::Pause => (reply, Ok(())),
                Request::Settle => (reply, self.settle(&mut vcpus).map_err(Into::into)),
                Request::Save(file) => match self.save(&mut vcpus, file, reply.clone()) {
                    Ok(()) => continue,
                    Err(error) => (reply, Err(error.into())),
                },
                Request::CtrlAltDel | Request::Plug(..) => (reply, Err(ControlError::Paused)),
            };
            answer(reply, result);
        };
        self.bus
            .transports()
            .iter()
            .for_each(|device| device.resume());
        or_end(vcpus.resume(), "resume the guest")?;
        self.controller.is_paused.store(false, SeqCst);
        answer(reply, Ok(()));
        tracing::info!("the VM is resumed");
        Continue(())
    }

    /// None starts a new request from now. Returns whether all have finished the one in hand.
    fn pause_devices(&self, patience: Duration) -> bool {
        let (now, devices) = (Instant::now(), self.bus.transports());
        devices.iter().for_each(|device| _ = device.pause(now));
        devices.iter().all(|device| device.pause(now + patience))
    }

    pub(super) fn next_request(&self, until: Until) -> Step<Option<(Request, Reply)>> {
        loop {
            let patience = match until {
                Until::Signal => Duration::MAX,
                Until::Deadline(deadline) => deadline.saturating_duration_since(Instant::now()),
            };
            match self.events.recv_timeout(patience) {
                Ok(Event::End(outcome)) => return Break(outcome),
                Ok(Event::Request(request, reply)) => return Continue(Some((request, reply))),
                Ok(Event::Guest(signal)) => {
                    self.note(signal)?;
                    if let Until::Signal = until {
                        return Continue(None);
                    }
                }
                Err(_) if patience.is_zero() => return Continue(None),
                Err(_) => {}
            }
        }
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
    fn save(&self, vcpus: &mut Paused<'_>, file: File, reply: Reply) -> Result<(), SnapshotError> {
        let memory = self
            .ram
            .encrypted
            .clone()
            .ok_or(SnapshotError::NotEncrypted)?;
        let recipients = self.controller.life.snapshot_recipients();
        let recipients = recipients.ok_or(SnapshotError::NoRecipient)?;
        self.settle(vcpus)?;
        let mut config = self.controller.config.lock().clone();
        config.kernel_code = self.ram.guest.memory().kernel_code();
        let key = LockKey::generate().map_err(SnapshotError::Save)?;
        let wrapped_key = recipients.wrap(key.expose()).map_err(io::Error::other);
        let wrapped_key = wrapped_key.map_err(SnapshotError::Save)?;
        let captured = scrubbed_deeply(|| state::capture(&config, self.kvm, vcpus, self.bus));
        let (state, len) = captured.map_err(SnapshotError::Save)?;
        let (unsealed, sealed) = channel::<()>();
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

    /// Returns once the registers are back, with the request that is then to be answered.
    pub(super) fn lock(
        &self,
        vcpus: &mut Paused<'_>,
        key: LockKey,
        reply: Reply,
    ) -> Step<(Reply, Result<(), ControlError>)> {
        let devices = self.bus.transports();
        let len = self.cpus * vcpu::MAX_STATE_BYTES
            + devices.len() * virtio_devices::MAX_STATE_BYTES
            + legacy::MAX_STATE_BYTES;
        let Some(memory) = &self.ram.encrypted else {
            return Continue((reply, Err(ControlError::NotEncrypted)));
        };
        let Ok(mut state) = Secret::new(len) else {
            return Continue((reply, Err(ActionError::NoMemory.into())));
        };
        let mut guest = FrozenGuest::new(vcpus, &devices, &self.bus.console);
        let taken = scrubbed_deeply(|| guest.take_state(&mut state));
        or_end(taken, "save the guest's state")?;
        let locked = memory.lock(key, &state);
        let (state, reply) = if locked.is_ok() {
            drop(state);
            answer(reply, Ok(()));
            self.wait_for_unlock()?
        } else {
            (state, reply)
        };
        let put_back = scrubbed_deeply(|| guest.put_state(&state));
        or_end(put_back, "resume the guest")?;
        Continue((reply, locked.map_err(Into::into)))
    }

    /// Returns the state that was locked, and the request that has brought it back.
    fn wait_for_unlock(&self) -> Step<(Secret, Reply)> {
        loop {
            match self.next_request(Until::Signal)? {
                Some((Request::Unlock(state), reply)) => return Continue((state, reply)),
                Some((_, reply)) => answer(reply, Err(ControlError::Locked)),
                None => {}
            }
        }
    }
}

pub(super) fn answer(reply: Reply, result: Result<(), ControlError>) {
    // It fails only if the one who asked has gone.
    drop(reply.send(result));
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
    fn new(
        vcpus: &'vm mut Paused<'vcpus>,
        devices: &'vm [Arc<MmioTransport>],
        console: &'vm Console,
    ) -> Self {
        let deadline = Instant::now() + DEVICES;
        Self {
            vcpus,
            devices: devices.iter().map(|d| d.freeze(deadline)).collect(),
            console,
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
