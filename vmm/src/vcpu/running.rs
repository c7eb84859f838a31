//! Starts, pauses and stops the vCPUs' threads.
//!
//! A vCPU is paused when it is outside `KVM_RUN` and cannot enter. Its thread need not cooperate,
//! so one that waits for a stuck device holds up neither a lock nor a wipe.
//!
//! KVM finishes an I/O instruction only at the next entry. So before a snapshot each vCPU enters
//! once more, with `immediate_exit` set.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use kvm_ioctls::VcpuFd;
use parking_lot::{Mutex, MutexGuard};
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler, unblock_signal};

use super::clock::Reading;
use super::{FreshVcpus, Vcpu, persist, snapshot};
use crate::arch::registers::{self, Entry};
use crate::devices::Bus;
use crate::error::{During, Error};
use crate::event::Stopper;
use crate::parts::Writer;
use crate::sandbox::{Role, Sandbox};

/// What a vCPU's thread shares with its controller.
#[derive(Default)]
pub(super) struct RunState {
    /// Held while the thread is in `KVM_RUN`, and while the vCPU is paused.
    pub(super) in_kvm: Mutex<()>,
    pub(super) is_stopped: AtomicBool,
    /// It left for I/O, and KVM finishes the instruction only in the next `KVM_RUN`.
    pub(super) is_half_done: AtomicBool,
}

struct Handle {
    /// A second descriptor of the vCPU, with its own view of `kvm_run`.
    fd: VcpuFd,
    xsave_components: u32,
    thread: JoinHandle<()>,
}

impl Handle {
    /// The signal ends a `KVM_RUN` in progress, and the flag ends any later one.
    fn kick(&mut self) {
        self.fd.set_kvm_immediate_exit(1);
        // It fails for a thread that has ended.
        let _ = self.thread.kill(SIGRTMIN());
    }
}

#[derive(Default)]
pub(crate) struct RunningVcpus {
    handles: Vec<Handle>,
    states: Vec<Arc<RunState>>,
}

impl RunningVcpus {
    pub(crate) fn start(
        &mut self,
        (vcpu, second_fd): (Vcpu, VcpuFd),
        bus: Arc<Bus>,
        sandbox: Sandbox,
        stopper: &Stopper,
    ) -> Result<(), Error> {
        // The signal only has to interrupt KVM_RUN.
        extern "C" fn ignore(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
        register_signal_handler(SIGRTMIN(), ignore).during("set up the vCPUs' signal")?;
        let (state, xsave_components) = (Arc::<RunState>::default(), vcpu.xsave_components);
        let (shared, events) = (Arc::clone(&state), stopper.clone());
        let thread = stopper.spawn(vcpu.thread_name.clone(), move || {
            // A parent process may have left it blocked.
            let _ = unblock_signal(SIGRTMIN());
            sandbox.enter(Role::Vcpu).during("confine a vCPU")?;
            vcpu.run(&bus, &shared, &events)
        })?;
        self.states.push(state);
        self.handles.push(Handle {
            fd: second_fd,
            xsave_components,
            thread,
        });
        Ok(())
    }

    /// Waits only for faults that the vCPUs have taken already.
    pub(crate) fn pause(&mut self) -> Paused<'_> {
        self.handles.iter_mut().for_each(Handle::kick);
        Paused {
            outside: self.states.iter().map(|b| b.in_kvm.lock()).collect(),
            since: (self.handles.first()).and_then(|first| Reading::of(&first.fd).ok()),
            handles: &mut self.handles,
            states: &self.states,
        }
    }

    /// From now on no vCPU enters the guest, and no exit of one has any effect.
    pub(crate) fn stop(&mut self) {
        (self.states.iter()).for_each(|state| state.is_stopped.store(true, SeqCst));
        self.handles.iter_mut().for_each(Handle::kick);
    }

    pub(crate) fn take_threads(&mut self) -> impl Iterator<Item = JoinHandle<()>> {
        self.handles.drain(..).map(|handle| handle.thread)
    }
}

/// vCPUs that stand still. Unless they are resumed, they never enter the guest again.
pub(crate) struct Paused<'vcpus> {
    handles: &'vcpus mut [Handle],
    states: &'vcpus [Arc<RunState>],
    outside: Vec<MutexGuard<'vcpus, ()>>,
    since: Option<Reading>,
}

impl Paused<'_> {
    /// Moves the registers from KVM to `out`.
    pub(crate) fn take_state(&mut self, out: &mut impl Write) -> io::Result<()> {
        (self.handles.iter()).try_for_each(|h| persist::take(&h.fd, h.xsave_components, out))
    }

    /// Undoes [`Self::take_state`].
    pub(crate) fn put_state(&mut self, from: &mut impl Read) -> io::Result<()> {
        (self.handles.iter()).try_for_each(|handle| persist::restore(&handle.fd, from))
    }

    /// Lets each vCPU finish any I/O instruction that it is in, and start no other. Returns false
    /// if one has not by `deadline`.
    pub(crate) fn settle(&mut self, deadline: Instant) -> bool {
        (self.states.iter().zip(&mut self.outside)).all(|(state, outside)| {
            while state.is_half_done.load(SeqCst) && Instant::now() < deadline {
                // It is still kicked, so `KVM_RUN` returns before it enters the guest.
                MutexGuard::unlocked_fair(outside, || thread::sleep(Duration::from_micros(100)));
            }
            !state.is_half_done.load(SeqCst)
        })
    }

    /// Copies all of their state, once they have settled.
    pub(crate) fn save(&self, msrs: &[u32], out: &mut Writer<'_>) -> io::Result<()> {
        (self.handles.iter()).try_for_each(|handle| snapshot::save(&handle.fd, msrs, out))
    }

    /// Makes them as they were when they were `fresh`, once they have settled.
    pub(crate) fn reset(&mut self, fresh: &FreshVcpus) -> io::Result<()> {
        self.take_state(&mut io::sink())?;
        fresh.restore(self.handles.iter().map(|handle| &handle.fd))
    }

    /// Has the first start a kernel.
    pub(crate) fn set_entry(&self, entry: Entry) -> Result<(), kvm_ioctls::Error> {
        registers::set_entry(&self.handles[0].fd, entry)
    }

    pub(crate) fn resume(self) -> io::Result<()> {
        let fds: Vec<_> = self.handles.iter().map(|handle| &handle.fd).collect();
        (self.since.iter()).try_for_each(|since| since.catch_up(&fds))?;
        for handle in &mut *self.handles {
            handle.fd.set_kvm_immediate_exit(0);
        }
        Ok(())
    }
}
