//! The containers of one VM. The first to start has it booted, and it ends with the last to leave.

use std::io::Read;
use std::sync::Arc;
use std::thread;

use container_protocol::{receive, send};
use parking_lot::{Condvar, Mutex};

use super::guest::Guest;
use super::tenant::{Ending, Tenant};
use crate::error::{During, Error, Result};

#[derive(Default)]
pub(super) struct House {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    tenants: Vec<Arc<Tenant>>,
    /// The first to start. The VM has its settings.
    founder: Option<Arc<Tenant>>,
    guest: Option<Arc<Guest>>,
    /// Those who are about to become tenants, and a sandbox that keeps the VM between its containers.
    holds: usize,
    is_closed: bool,
}

/// Keeps the house open.
pub(super) struct Hold(Arc<House>);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.state.lock().holds -= 1;
        self.0.close_if_empty();
    }
}

pub(super) fn on_thread(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = thread::Builder::new().name(name.into());
    thread.spawn(body).map(drop).during("start a thread")
}

impl House {
    /// `None` if it is too late.
    pub(super) fn hold(self: &Arc<Self>) -> Option<Hold> {
        let mut state = self.state.lock();
        state.holds += usize::from(!state.is_closed);
        (!state.is_closed).then(|| Hold(Arc::clone(self)))
    }

    pub(super) fn tenants(&self) -> Vec<Arc<Tenant>> {
        self.state.lock().tenants.clone()
    }

    /// Serves it on a thread of its own, until its link closes.
    pub(super) fn take_in(self: &Arc<Self>, tenant: Tenant) -> Result<()> {
        let (house, tenant, mut state) = (Arc::clone(self), Arc::new(tenant), self.state.lock());
        let served = Arc::clone(&tenant);
        on_thread("proxy", move || {
            if let Ok(hostname) = receive(&served.link) {
                let (its_house, tenant) = (Arc::clone(&house), Arc::clone(&served));
                match on_thread("agent", move || its_house.start(&tenant, hostname)) {
                    Ok(()) => _ = (&served.link).read(&mut [0]),
                    Err(error) => *served.failure.lock() = Some(error.into()),
                }
            }
            house.leave(&served);
        })?;
        state.tenants.push(tenant);
        Ok(())
    }

    fn start(&self, tenant: &Arc<Tenant>, hostname: String) {
        let mut state = self.state.lock();
        let founder = Arc::clone(state.founder.get_or_insert_with(|| Arc::clone(tenant)));
        self.changed.notify_all();
        self.changed
            .wait_while(&mut state, |it| it.guest.is_none() && !it.is_closed);
        let guest = state.guest.clone().filter(|_| !state.is_closed);
        drop(state);
        let made = guest
            .ok_or_else(|| Error::Stopped(tenant.folder.id.clone()))
            .and_then(|guest| {
                tenant.plan.check_fits(&founder.plan)?;
                guest.admit(tenant, hostname)
            });
        match made {
            Ok(()) => _ = send(&tenant.link, &None::<Ending>),
            Err(_) if tenant.is_leaving() => {}
            Err(error) => {
                *tenant.failure.lock() = Some(error.into());
                self.leave(tenant);
            }
        }
    }

    fn leave(&self, tenant: &Arc<Tenant>) {
        if !tenant.begin_to_leave() || self.close_if_empty() {
            return;
        }
        let guest = self.state.lock().guest.clone();
        guest.inspect(|guest| guest.dismiss(tenant));
        tenant.release_disks();
        tenant.answer(&Ending::Stopped);
        tenant.hang_up();
        self.state
            .lock()
            .tenants
            .retain(|it| !Arc::ptr_eq(it, tenant));
    }

    /// Nothing is kept for a later container in a VM that is locked. Returns whether it is closed.
    fn close_if_empty(&self) -> bool {
        let mut state = self.state.lock();
        let is_locked = state.guest.as_ref().is_some_and(|it| it.vm.is_locked());
        let is_empty = state.tenants.iter().all(|it| it.is_leaving());
        state.is_closed |= is_empty && (state.holds == 0 || is_locked);
        let is_closed = state.is_closed;
        drop(state);
        if is_closed {
            self.close();
        }
        is_closed
    }

    /// Stops the VM in the orderly way, and lets no more in.
    pub(super) fn close(&self) {
        self.shut().inspect(|guest| guest.stop());
    }

    /// Only lets no more in.
    pub(super) fn shut(&self) -> Option<Arc<Guest>> {
        let mut state = self.state.lock();
        state.is_closed = true;
        self.changed.notify_all();
        state.guest.clone()
    }

    /// `None` if all have left first.
    pub(super) fn await_founder(&self) -> Option<Arc<Tenant>> {
        let mut state = self.state.lock();
        self.changed
            .wait_while(&mut state, |it| it.founder.is_none() && !it.is_closed);
        state.founder.clone().filter(|_| !state.is_closed)
    }

    pub(super) fn open(&self, guest: &Arc<Guest>) {
        let mut state = self.state.lock();
        state.guest = Some(Arc::clone(guest));
        self.changed.notify_all();
        if state.is_closed {
            guest.end_with(Ending::Stopped);
        }
    }
}
