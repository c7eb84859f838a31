//! What follows a guest's reboot or panic: the VM's end, or a restart.
//!
//! A restart keeps the process, and with it the sockets, the disks and the published ports. It resets
//! the vCPUs and the devices, and destroys every page of the guest's, and so every key that they had.

use std::ops::ControlFlow::{Break, Continue};
use std::time::{Duration, Instant};

use memory_backend::{AccessError, ActionError, PAGE_SIZE, scrubbed_deeply};

use super::power::next_delay;
use super::supervisor::{Step, Supervisor, Until, answer, or_end};
use crate::arch::boot::Plan;
use crate::arch::generation;
use crate::config::settings::{OnPanic, OnReboot};
use crate::error::{ControlError, During, Error};
use crate::event::{Exit, Request, Signal};
use crate::layout::{WARM_BOOT, WARM_BOOT_FLAG};
use crate::vcpu::{Paused, RunningVcpus};

/// So many pages are destroyed between two looks for a request, such as a lock.
const SLICE: usize = 4096;

impl Supervisor<'_> {
    /// Notes `signal`, and ends the VM if that is what follows. A restart waits until the VM is neither
    /// paused nor locked.
    pub(super) fn note(&self, signal: Signal) -> Step {
        let mut life = self.life.borrow_mut();
        if life.must_restart {
            return Continue(());
        }
        let (on_reboot, on_panic) = {
            let config = self.controller.config.lock();
            (config.on_reboot, config.on_panic)
        };
        if signal == Signal::TripleFault && self.is_a_crash_by_triple_fault() {
            life.has_panicked = true;
        } else if signal == Signal::Panic || self.has_marked_a_panic() {
            if !std::mem::replace(&mut life.has_panicked, true) {
                tracing::error!("the guest's kernel has panicked");
            }
        } else if self.bus.panic.has_overheard() && !life.has_panicked {
            tracing::error!("the guest reboots, and its console has told of a kernel panic");
        }
        match (life.has_panicked, on_panic, signal) {
            (true, OnPanic::Fail, _) => return Break(Ok(Exit::Panic)),
            // Its own `panic=` decides.
            (true, OnPanic::Exit, Signal::Panic) => return Continue(()),
            _ if life.is_shutting_down => return Break(Ok(Exit::Reboot)),
            (true, OnPanic::Restart, _) => {}
            (false, ..) if on_reboot == OnReboot::Restart => {}
            _ => return Break(Ok(Exit::Reboot)),
        }
        life.must_restart = true;
        Continue(())
    }

    /// A guest that powers off from its crash kernel has panicked all the same.
    pub(super) fn true_exit(&self, exit: Exit) -> Exit {
        let must_fail = self.controller.config.lock().on_panic == OnPanic::Fail;
        match exit {
            Exit::PowerOff if must_fail && self.bus.panic.has_reported() => Exit::Panic,
            _ => exit,
        }
    }

    /// Under [`OnPanic::Exit`] it is a reboot, as under Firecracker.
    fn is_a_crash_by_triple_fault(&self) -> bool {
        let config = self.controller.config.lock();
        config.on_panic != OnPanic::Exit && !config.reboots_by_triple_fault()
    }

    /// At a reboot. With `reboot=panic_warm`, Linux sets the BIOS's flag, and needs no driver for
    /// pvpanic. A guest whose own `reboot=` rules that out has only its console to say it.
    fn has_marked_a_panic(&self) -> bool {
        let (mut flag, memory) = ([0; 2], self.ram.guest.memory());
        let (marks_panics, on_panic) = {
            let config = self.controller.config.lock();
            (config.marks_panics(), config.on_panic)
        };
        if self.bus.panic.has_reported() {
            true
        } else if marks_panics {
            memory.read(WARM_BOOT_FLAG, &mut flag).is_ok() && flag == WARM_BOOT.to_le_bytes()
        } else {
            on_panic == OnPanic::Fail && self.bus.panic.has_overheard()
        }
    }

    pub(super) fn restart(&self, vcpus: &mut RunningVcpus) -> Step {
        let delay = {
            let mut life = self.life.borrow_mut();
            life.delay = next_delay(life.delay, life.last_restart.map(|at| at.elapsed()));
            life.delay
        };
        match delay {
            Duration::ZERO => tracing::info!("the VM restarts"),
            _ => tracing::warn!("the guest did not last a minute, so the VM restarts in {delay:?}"),
        }
        let (mut vcpus, ready_at) = (vcpus.pause(), Instant::now() + delay);
        while self.settle(&mut vcpus).is_err() {
            self.serve_until(&mut vcpus, Instant::now())?;
        }
        or_end(
            scrubbed_deeply(|| self.reset(&mut vcpus)),
            "reset the machine",
        )?;
        let config = self.controller.config.lock().clone();
        let pages = config.memory / PAGE_SIZE;
        for first in (0..pages).step_by(SLICE) {
            let discarded = self.ram.discard.discard(first..pages.min(first + SLICE));
            self.unless_wiped(discarded, "wipe the guest's memory")?;
            self.serve_until(&mut vcpus, Instant::now())?;
        }
        // Those of the disks' keys and of the metadata are left.
        if let Some(memory) = &self.ram.encrypted {
            let rekeyed = memory.rekey().map_err(|_| AccessError::Wiped);
            self.unless_wiped(rekeyed, "replace the keys")?;
        }
        self.serve_until(&mut vcpus, ready_at)?;

        let load = || -> Result<(), Error> {
            let entry = Plan::new(&config)?.load(&self.ram.guest, &config)?;
            generation::renew(self.ram.guest.memory()).during("make the generation ID")?;
            // KVM delivers a device's interrupt on a thread of its own, perhaps after the reset.
            self.reset_chips()
                .during("reset the interrupt controllers")?;
            vcpus.set_entry(entry).during("set up a vCPU")
        };
        if let Err(error) = load() {
            // A wipe makes the loading fail too.
            self.serve_until(&mut vcpus, Instant::now())?;
            return Break(Err(error));
        }
        let mut life = self.life.borrow_mut();
        (life.has_panicked, life.last_restart) = (false, Some(Instant::now()));
        life.must_restart = false;
        self.bus
            .transports()
            .iter()
            .for_each(|device| device.resume());
        or_end(vcpus.resume(), "start the guest")
    }

    fn reset(&self, vcpus: &mut Paused<'_>) -> std::io::Result<()> {
        let power_on = self.power_on.expect("the VM can restart");
        (self.bus.transports().iter()).for_each(|device| device.reset_from_outside());
        self.bus.keyboard.reset();
        self.bus.panic.reset();
        self.bus.console.reset()?;
        // First, so that the timer reaches no vCPU that has been reset.
        self.reset_chips()?;
        vcpus.reset(&power_on.vcpus)
    }

    fn reset_chips(&self) -> std::io::Result<()> {
        let power_on = self.power_on.expect("the VM can restart");
        power_on.chips.restore(self.kvm.0, true)
    }

    fn unless_wiped(&self, result: Result<(), AccessError>, action: &'static str) -> Step {
        match result {
            Err(AccessError::Wiped) => Break(Ok(Exit::Stopped)),
            result => or_end(result.map_err(std::io::Error::other), action),
        }
    }

    /// Answers those requests that make sense while there is no guest.
    fn serve_until(&self, vcpus: &mut Paused<'_>, deadline: Instant) -> Step {
        while let Some((request, reply)) = self.next_request(Until::Deadline(deadline))? {
            let (reply, result) = match request {
                Request::Lock(key) => self.lock(vcpus, key, reply)?,
                Request::Unlock(_) => (reply, Err(ActionError::NotLocked.into())),
                Request::Resume => (reply, Ok(())),
                Request::Plug(..) => (reply, Err(ControlError::Restarting)),
                Request::CtrlAltDel => {
                    answer(reply, Ok(()));
                    return Break(Ok(Exit::Reboot));
                }
                Request::Pause | Request::Settle | Request::Save(_) => {
                    (reply, Err(ControlError::Restarting))
                }
            };
            answer(reply, result);
        }
        Continue(())
    }
}
