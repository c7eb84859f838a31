//! What other threads tell the one that runs a VM: a request, or the reason why it ends.

use std::fmt;
use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};

use memory_backend::{LockKey, Secret};

use crate::config::Plug;
use crate::error::{ControlError, During, Error};

/// Why a VM ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The guest powered off.
    PowerOff,
    /// The guest rebooted. Under [`OnPanic::Exit`](crate::OnPanic::Exit) that may follow a panic.
    Reboot,
    /// A [`Stopper`] asked, or a [`Controller`](crate::Controller) wiped it.
    Stopped,
    /// The guest's kernel panicked or triple-faulted, under [`OnPanic::Fail`](crate::OnPanic::Fail).
    Panic,
}

/// What a guest says of itself that need not end the VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    Reboot,
    /// It resets the machine too.
    TripleFault,
    Panic,
}

impl fmt::Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::PowerOff => "the guest powered off",
            Self::Reboot => "the guest rebooted",
            Self::Stopped => "the VM was stopped",
            Self::Panic => "the VM ends after its guest's crash",
        })
    }
}

pub(crate) type Outcome = Result<Exit, Error>;

/// What the thread in [`Vm::run`](crate::Vm::run) waits for.
pub(crate) enum Event {
    End(Outcome),
    Guest(Signal),
    Request(Request, Reply),
}

pub(crate) enum Request {
    Lock(LockKey),
    /// With the state that the lock had sealed, once the memory is unlocked.
    Unlock(Secret),
    Pause,
    Resume,
    /// Succeeds once a paused VM has no I/O in hand.
    Settle,
    Save(File),
    CtrlAltDel,
    /// With the number of the bay.
    Plug(usize, Box<Plug>),
}

pub(crate) type Reply = Sender<Result<(), ControlError>>;

/// Ends a VM from any thread.
#[derive(Clone, Debug)]
pub struct Stopper(Sender<Event>);

impl Stopper {
    pub(crate) fn new() -> (Self, Receiver<Event>) {
        let (sender, receiver) = channel();
        (Self(sender), receiver)
    }

    /// Makes [`Vm::run`](crate::Vm::run) stop the guest, wipe its memory and return.
    pub fn stop(&self) {
        self.send(Event::End(Ok(Exit::Stopped)));
    }

    pub(crate) fn send(&self, event: Event) {
        // It fails only if the VM has ended already.
        let _ = self.0.send(event);
    }

    /// Waits for the answer.
    pub(crate) fn ask(&self, request: Request) -> Result<(), ControlError> {
        let (reply, answer) = channel();
        self.send(Event::Request(request, reply));
        answer.recv().unwrap_or(Err(ControlError::Ended))
    }

    /// Starts a thread that ends the VM if it returns an exit, fails or panics.
    pub(crate) fn spawn(
        &self,
        name: String,
        body: impl FnOnce() -> Result<Option<Exit>, Error> + Send + 'static,
    ) -> Result<JoinHandle<()>, Error> {
        let stopper = self.clone();
        let builder = thread::Builder::new().name(name.clone());
        let guarded = move || {
            let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Error::Panic(name)));
            if let Some(outcome) = result.transpose() {
                stopper.send(Event::End(outcome));
            }
        };
        builder.spawn(guarded).during("start a thread")
    }
}
