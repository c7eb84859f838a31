//! A VM that runs: containers are let in and sent away, and at last it is stopped.

use std::collections::HashSet;
use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::channel;
use std::thread;
use std::time::{Duration, Instant};

use container_protocol::{Answer, Halt, Machine, Request, receive, send};
use memory_backend::ClearRange;
use parking_lot::Mutex;
use vmm::{ControlError, Controller};

use super::bays::Bays;
use super::boot::BootConsole;
use super::mount_points;
use super::tenant::{Ending, Tenant};
use crate::agent::outcome;
use crate::error::{During, Error, Result, printable, refuse};
use crate::kept::Kept;
use crate::locks;

/// How long a guest may take to write out its volumes, before it is wiped all the same.
const WRITE_OUT: Duration = Duration::from_secs(60);
const ENDING: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// Why a guest has not written out its volumes.
#[derive(Debug, thiserror::Error)]
enum Unwritten {
    #[error("the VM was locked")]
    Locked,
    #[error("the guest did not answer")]
    Silent,
    /// In the agent's words.
    #[error("{0}")]
    Agent(String),
    #[error(transparent)]
    Resume(#[from] ControlError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<Unwritten> for Ending {
    fn from(why: Unwritten) -> Self {
        Self::Failed(format!("writes that were not synced may be lost: {why}"))
    }
}

/// What is left to do before the first container is made.
pub(super) struct Boot {
    /// Where the agent calls, and what it is then told.
    pub(super) greeting: Option<(UnixListener, Machine)>,
    /// The size that Clear shrinks to.
    pub(super) final_clear: Option<ClearRange>,
}

pub(super) struct Guest {
    pub(super) vm: Controller,
    pub(super) console: BootConsole,
    /// Held while a container comes or goes.
    door: Mutex<(Boot, Bays)>,
    /// The agent's own connection, and the containers that write to a disk. It is held while the guest stops.
    writing: Mutex<(Option<UnixStream>, HashSet<String>)>,
    /// Why this process has wiped the VM, if it has.
    pub(super) ending: Mutex<Option<Ending>>,
}

impl Guest {
    pub(super) fn new(vm: Controller, console: BootConsole, boot: Boot) -> Self {
        Self {
            door: Mutex::new((boot, Bays::new(vm.clone()))),
            writing: Mutex::default(),
            ending: Mutex::default(),
            vm,
            console,
        }
    }

    /// Makes the container. If that fails in a pod, no other meets what is left of it.
    pub(super) fn admit(&self, tenant: &Tenant, hostname: String) -> Result<()> {
        if self.vm.is_locked() {
            return refuse("the pod's VM is locked, and a lock holds until an unlock");
        }
        let (boot, bays) = &mut *self.door.lock();
        if tenant.is_leaving() {
            return Err(Error::Stopped(tenant.folder.id.clone()));
        }
        self.make(tenant, hostname, boot, bays).inspect_err(|_| {
            if tenant.plan.pod.is_some() {
                let _ = self.remove(tenant, bays);
            }
        })
    }

    fn make(
        &self,
        tenant: &Tenant,
        hostname: String,
        boot: &mut Boot,
        bays: &mut Bays,
    ) -> Result<()> {
        let (plan, id, agent) = (&tenant.plan, &tenant.folder.id, tenant.folder.agent());
        if plan.pod.is_some() {
            // A device that the boot had found could not be taken back without the agent.
            self.greet(boot)?;
        }
        locks::check_start(id, &plan.disks())?;
        let (mut container, kept) = plan.as_of_now();
        tenant.make_drafts(&kept)?;
        plan.mount_points
            .iter()
            .for_each(|point| _ = mount_points::make(point));
        (container.id, container.hostname) = (id.clone(), hostname);
        container.devices = bays.fill(id, plan, &kept)?;
        tenant.folder.publish_api()?;
        self.greet(boot)?;
        agent.call(&Request::Prepare(container.devices.clone()))?;
        if let Some(pages) = boot.final_clear {
            let machine = self.vm.lifecycle().subject();
            machine.resize(pages).during("shrink Clear")?;
            boot.final_clear = None;
        }
        // From now on the host's kernel would fill the gaps in Crypt, to make huge pages.
        let _ = rustix::thread::disable_transparent_huge_pages(true);
        agent.call(&Request::Make(container.into()))?;
        // A stop waits, so that it leaves no plaintext half removed.
        let (_, writers) = &mut *self.writing.lock();
        kept.iter().try_for_each(Kept::finish)?;
        writers.extend(tenant.writes_to_a_disk().then(|| id.clone()));
        Ok(())
    }

    /// Waits for the boot, unless that is over. No container can use a VM in which this has failed.
    fn greet(&self, boot: &mut Boot) -> Result<()> {
        let Some((listener, machine)) = boot.greeting.take() else {
            return Ok(());
        };
        let attempt = || {
            let (agent, _) = listener.accept().during("hear from the agent")?;
            self.console.close();
            outcome(send(&agent, &machine).and_then(|()| receive(&agent)))?;
            self.writing.lock().0 = Some(agent);
            Ok(())
        };
        attempt().inspect_err(|error: &Error| self.end_with(Ending::Failed(error.to_string())))
    }

    fn remove(&self, tenant: &Tenant, bays: &mut Bays) -> Result<()> {
        let (id, mut removed) = (&tenant.folder.id, Ok(()));
        let its = bays.only_of(id);
        if !its.is_empty() {
            tenant.pass_on_last_words();
            removed = tenant.folder.agent().call(&Request::Remove(its));
        }
        bays.take_back(id);
        self.writing.lock().1.remove(id);
        tenant.release_disks();
        removed
    }

    /// Removes a container from a VM that goes on. Its engine does not wait for one that stands still.
    pub(super) fn dismiss(&self, tenant: &Tenant) {
        let (done, outcome) = channel();
        thread::scope(|scope| {
            let work = move || done.send(self.remove(tenant, &mut self.door.lock().1));
            let (worker, start) = (
                thread::Builder::new().spawn_scoped(scope, work),
                Instant::now(),
            );
            let unwritten = loop {
                match outcome.recv_timeout(LOOK_EVERY) {
                    Ok(removed) => break removed.err().map(|it| Unwritten::Agent(it.to_string())),
                    _ if self.vm.is_locked() => break Some(Unwritten::Locked),
                    _ if self.vm.is_paused() || worker.is_err() || start.elapsed() > WRITE_OUT => {
                        break Some(Unwritten::Silent);
                    }
                    _ => {}
                }
            };
            // If the VM has ended under the container, the reason for that is on its way.
            let (is_in_doubt, start) = (
                matches!(unwritten, Some(Unwritten::Agent(_))),
                Instant::now(),
            );
            while is_in_doubt && !tenant.is_answered() && start.elapsed() < ENDING {
                thread::sleep(LOOK_EVERY);
            }
            let unwritten = unwritten.filter(|_| tenant.writes_to_a_disk());
            tenant.answer(&unwritten.map_or(Ending::Stopped, Ending::from));
            tenant.hang_up();
        });
    }

    pub(super) fn end_with(&self, ending: Ending) {
        self.ending.lock().get_or_insert(ending);
        self.vm.wipe();
    }

    /// Wipes, once the disks that are kept have been written out.
    pub(super) fn stop(&self) {
        let (agent, writers) = &mut *self.writing.lock();
        let with_volumes = agent.take().filter(|_| !writers.is_empty());
        let written = with_volumes.map_or(Ok(()), |agent| self.write_out(&agent));
        self.end_with(match written {
            Ok(()) => Ending::Stopped,
            // A wipe from outside has come first, and is why the guest is silent.
            Err(_) if matches!(self.vm.pause(), Err(ControlError::Ended)) => Ending::Wiped,
            Err(why) => why.into(),
        });
    }

    fn write_out(&self, agent: &UnixStream) -> Result<(), Unwritten> {
        if self.vm.is_locked() {
            return Err(Unwritten::Locked);
        } else if self.vm.is_paused() {
            self.vm.resume()?;
        }
        // Each byte of a slow answer could start the socket's own timeout again.
        let (answered, answer) = channel::<Answer<()>>();
        let agent = agent.try_clone()?;
        let ask = move || {
            send(&agent, &Halt)
                .and_then(|()| receive(&agent))
                .map(|it| answered.send(it))
        };
        thread::Builder::new().spawn(ask)?;
        let answer = answer
            .recv_timeout(WRITE_OUT)
            .map_err(|_| Unwritten::Silent)?;
        answer.map_err(|reason| Unwritten::Agent(printable(&reason)))
    }
}
