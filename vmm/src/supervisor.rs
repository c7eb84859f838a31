//! Watches over a running VM: locks and unlocks it, and waits for its end.
//!
//! ```text
//!             Lock, or no ping in time
//!   running ----------------------------> locked
//!           <----------------------------
//!                Unlock, with its key
//! ```

use std::io;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use control::Recipients;
use memory_backend::{EncryptedMemory, LockKey, Secret, scrubbed_deeply};
use virtio_devices::Frozen;

use crate::bus::Bus;
use crate::controller::{Reply, Request};
use crate::error::During;
use crate::exit::{Event, Outcome};
use crate::vcpu::{Paused, RunningVcpus, clock};
use crate::{Console, Controller, LockError, legacy, vcpu};

/// How long a lock waits for the devices to finish their requests in hand.
const DEVICES: Duration = Duration::from_millis(5);
/// A timeout does not count the host's sleep, so the deadline for a ping is checked this often.
const CHECK: Duration = Duration::from_millis(250);

pub(crate) struct Supervisor<'vm> {
    pub(crate) events: &'vm Receiver<Event>,
    pub(crate) controller: &'vm Controller,
    pub(crate) bus: &'vm Bus,
    pub(crate) cpus: usize,
    pub(crate) locking: Option<(&'vm EncryptedMemory, &'vm Recipients)>,
    pub(crate) ping_period: Option<Duration>,
}

impl Supervisor<'_> {
    pub(crate) fn watch(&self, vcpus: &mut RunningVcpus) -> Outcome {
        let mut pinged = clock::now();
        loop {
            let (request, reply) = match self.next_event(pinged) {
                Some(Event::End(outcome)) => return outcome,
                Some(Event::Request(request, reply)) => (request, Some(reply)),
                None => (Request::Lock, None),
            };
            match request {
                Request::Unlock(_) => {
                    answer(reply, Err(LockError::NotLocked));
                    continue;
                }
                Request::Ping => answer(reply, self.accept_ping()),
                Request::Lock => {
                    if let Break(outcome) = self.lock(vcpus, reply) {
                        return outcome;
                    }
                }
            }
            pinged = clock::now();
        }
    }

    /// Returns `None` when a ping is overdue.
    fn next_event(&self, pinged: Duration) -> Option<Event> {
        let Some(period) = self.ping_period else {
            return Some(self.events.recv().expect("the VM holds a sender"));
        };
        loop {
            let left = period.checked_sub(clock::now().saturating_sub(pinged))?;
            if let Ok(event) = self.events.recv_timeout(left.min(CHECK)) {
                return Some(event);
            }
        }
    }

    fn accept_ping(&self) -> Result<(), LockError> {
        self.ping_period.map(drop).ok_or(LockError::NoDeadline)
    }

    /// Returns when the VM runs again, or must end.
    fn lock(&self, vcpus: &mut RunningVcpus, reply: Option<Reply>) -> ControlFlow<Outcome> {
        // All that can be refused comes before the guest is disturbed.
        let (memory, key, wrapped_key, mut state) = match self.prepare() {
            Ok(prepared) => prepared,
            Err(error) => {
                answer(reply, Err(error));
                return Continue(());
            }
        };
        let mut still = Still::new(vcpus, self.bus);
        or_end(
            scrubbed_deeply(|| still.take_state(&mut state)),
            "save the guest's state",
        )?;
        if let Err(error) = memory.lock(key, &state) {
            answer(reply, Err(error.into()));
            return or_end(
                scrubbed_deeply(|| still.put_state(&state)),
                "resume the guest",
            );
        }
        drop(state);
        *self.controller.wrapped_key.lock() = Some(wrapped_key);
        let why = if reply.is_some() {
            ""
        } else {
            ", for no ping came"
        };
        answer(reply, Ok(()));
        tracing::info!("the VM is locked{why}. `cryptvmm ctl unlock` resumes it.");

        let (state, reply) = self.wait_for_key(memory)?;
        or_end(
            scrubbed_deeply(|| still.put_state(&state)),
            "resume the guest",
        )?;
        *self.controller.wrapped_key.lock() = None;
        drop(still);
        answer(Some(reply), Ok(()));
        tracing::info!("the VM is unlocked");
        Continue(())
    }

    fn prepare(&self) -> Result<(&EncryptedMemory, LockKey, String, Secret), LockError> {
        let (memory, recipients) = self.locking.ok_or(LockError::NoRecipient)?;
        let failed = |error: &dyn std::error::Error| LockError::Key(error.to_string());
        let key = LockKey::generate().map_err(|error| failed(&error))?;
        let wrapped_key = (recipients.wrap(key.expose())).map_err(|error| failed(&error))?;
        let len = self.cpus * vcpu::MAX_STATE_BYTES
            + self.bus.virtio.len() * virtio_devices::MAX_STATE_BYTES
            + legacy::MAX_STATE_BYTES;
        let state = Secret::new(len).map_err(|error| failed(&error))?;
        Ok((memory, key, wrapped_key, state))
    }

    /// Returns the state that was locked, and the request that unlocked it.
    fn wait_for_key(&self, memory: &EncryptedMemory) -> ControlFlow<Outcome, (Secret, Reply)> {
        loop {
            match self.events.recv().expect("the VM holds a sender") {
                Event::End(outcome) => return Break(outcome),
                Event::Request(Request::Lock, reply) => answer(Some(reply), Ok(())),
                Event::Request(Request::Ping, reply) => answer(Some(reply), self.accept_ping()),
                Event::Request(Request::Unlock(key), reply) => match memory.unlock(&key) {
                    Ok(state) => return Continue((state, reply)),
                    Err(error) => answer(Some(reply), Err(error.into())),
                },
            }
        }
    }
}

/// With nobody asking, an error goes to the log.
fn answer(reply: Option<Reply>, result: Result<(), LockError>) {
    match (reply, result) {
        // It fails only if the one who asked has gone.
        (Some(reply), result) => drop(reply.send(result)),
        (None, Err(error)) => tracing::error!("no ping came, but the lock failed: {error}"),
        (None, Ok(())) => {}
    }
}

/// A guest whose state is in doubt must not go on.
fn or_end(result: io::Result<()>, action: &'static str) -> ControlFlow<Outcome> {
    (result.during(action)).map_or_else(|error| Break(Err(error)), Continue)
}

/// A guest that stands still.
struct Still<'vm> {
    vcpus: Paused<'vm>,
    devices: Vec<Frozen<'vm>>,
    console: &'vm Console,
    deadline: Instant,
}

impl<'vm> Still<'vm> {
    fn new(vcpus: &'vm mut RunningVcpus, bus: &'vm Bus) -> Self {
        let vcpus = vcpus.pause();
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
