//! A VM that runs in this process, with its console.

use std::io::{self, Write};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use memory_backend::EncryptedMemory;
use vmm::{Console, Controller, Exit, Host, Vm};

use super::Outcome;

/// It only has to tell slow from hung, on an emulated host too.
const PATIENCE: Duration = Duration::from_secs(900);
const POLL: Duration = Duration::from_millis(200);

/// Dropping it wipes and ends the VM.
pub(super) struct Machine {
    pub(super) controller: Controller,
    pub(super) console: Console,
    memory: Weak<EncryptedMemory>,
    output: Receiver<Vec<u8>>,
    unread: Vec<u8>,
    thread: Option<JoinHandle<Result<Exit, vmm::Error>>>,
}

struct Output(Sender<Vec<u8>>);

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // What comes after the test's end is of no interest.
        let _ = self.0.send(bytes.into());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Machine {
    pub(super) fn start(build: impl FnOnce(Host) -> Result<Vm, vmm::Error>) -> Outcome<Self> {
        let ((sender, output), mut host) = (channel(), Host::default());
        host.console = Box::new(Output(sender));
        let vm = build(host)?;
        Ok(Self {
            controller: vm.controller(),
            console: vm.console(),
            memory: (vm.encrypted_memory().map(Arc::downgrade)).unwrap_or_default(),
            output,
            unread: Vec::new(),
            thread: Some(thread::Builder::new().spawn(|| vm.run())?),
        })
    }

    pub(super) fn memory(&self) -> Outcome<Arc<EncryptedMemory>> {
        Ok(self.memory.upgrade().ok_or("the VM has ended")?)
    }

    /// Takes all that the guest has printed so far.
    pub(super) fn take_output(&mut self) -> Vec<u8> {
        self.unread.extend(self.output.try_iter().flatten());
        std::mem::take(&mut self.unread)
    }

    /// Waits for `marker`, and returns the text before it.
    pub(super) fn until(&mut self, marker: &str) -> Outcome<String> {
        let start = Instant::now();
        loop {
            let mut windows = self.unread.windows(marker.len());
            if let Some(at) = windows.position(|bytes| bytes == marker.as_bytes()) {
                let text = String::from_utf8_lossy(&self.unread[..at]).into();
                self.unread.drain(..at + marker.len());
                return Ok(text);
            } else if start.elapsed() > PATIENCE {
                return Err("the guest does not answer".into());
            } else if let Ok(bytes) = self.output.recv_timeout(POLL) {
                self.unread.extend(bytes);
            } else if let Some(thread) = self.thread.take_if(|thread| thread.is_finished()) {
                let exit = thread.join().map_err(|_| "the VMM has panicked")??;
                return Err(format!("the VM ended early: {exit}").into());
            }
        }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.controller.wipe();
        drop(self.thread.take().map(JoinHandle::join));
    }
}
