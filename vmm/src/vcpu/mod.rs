//! The vCPUs and their threads.

mod cpuid;
pub(crate) mod registers;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use kvm_ioctls::{Kvm, VcpuExit, VcpuFd, VmFd};
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

use crate::boot::Entry;
use crate::bus::Bus;
use crate::error::During;
use crate::{Error, Exit, Stopper};

pub(crate) struct Vcpu {
    index: u8,
    fd: VcpuFd,
}

impl Vcpu {
    /// The first starts at `entry`; the others wait for it to start them.
    pub(crate) fn create_all(
        kvm: &Kvm,
        vm: &VmFd,
        count: usize,
        entry: &Entry,
    ) -> Result<Vec<Self>, Error> {
        let count = u8::try_from(count).expect("the configuration was validated");
        let template = cpuid::template(kvm).during("read KVM's CPU features")?;
        let create = |index: u8| {
            let fd = vm.create_vcpu(index.into())?;
            fd.set_cpuid2(&cpuid::for_vcpu(&template, index, count))?;
            registers::set_msrs(&fd)?;
            if index == 0 {
                registers::set_entry(&fd, *entry)?;
            }
            Ok(Self { index, fd })
        };
        let vcpus: Result<_, kvm_ioctls::Error> = (0..count).map(create).collect();
        vcpus.during("set up a vCPU")
    }

    fn run(mut self, bus: &Bus, stop: &AtomicBool) -> Result<Option<Exit>, Error> {
        while !stop.load(SeqCst) {
            match self.fd.run() {
                Ok(VcpuExit::IoIn(port, data)) => bus.read_port(port, data),
                Ok(VcpuExit::IoOut(port, data)) => {
                    if let Some(exit) = bus.write_port(port, data) {
                        return Ok(Some(exit));
                    }
                }
                Ok(VcpuExit::MmioRead(address, data)) => bus.read_memory(address, data),
                Ok(VcpuExit::MmioWrite(address, data)) => bus.write_memory(address, data),
                Ok(VcpuExit::Shutdown) => {
                    tracing::warn!(
                        "the guest reset by a triple fault: a crash, unless it uses reboot=t"
                    );
                    return Ok(Some(Exit::Reboot));
                }
                Ok(VcpuExit::Intr) => {}
                // A signal, or a vCPU that has just been started by another.
                Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {}
                other => {
                    // An exit's own fields may hold the guest's bytes.
                    let reason = match other {
                        Ok(VcpuExit::FailEntry(code, _)) => {
                            format!("the CPU refused its state ({code:#x})")
                        }
                        Ok(VcpuExit::InternalError) => {
                            "KVM cannot emulate what the guest did".into()
                        }
                        Ok(_) => "KVM made an exit that is not handled".into(),
                        Err(error) => error.to_string(),
                    };
                    let index = self.index;
                    return Err(Error::Vcpu { index, reason });
                }
            }
        }
        Ok(None)
    }
}

/// Dropping it stops and closes every vCPU.
pub(crate) struct RunningVcpus {
    threads: Vec<JoinHandle<()>>,
    stop: Arc<AtomicBool>,
}

impl RunningVcpus {
    pub(crate) fn start(
        vcpus: impl Iterator<Item = Vcpu>,
        bus: &Arc<Bus>,
        stopper: &Stopper,
    ) -> Result<Self, Error> {
        // The signal only has to interrupt KVM_RUN.
        extern "C" fn ignore(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
        register_signal_handler(SIGRTMIN(), ignore).during("set up the vCPUs' signal")?;
        let mut running = Self {
            threads: Vec::new(),
            stop: Arc::default(),
        };
        for vcpu in vcpus {
            let (bus, stop) = (Arc::clone(bus), Arc::clone(&running.stop));
            let name = format!("vcpu{}", vcpu.index);
            running.threads.push(stopper.spawn(name, move || {
                // A parent process may have left it blocked.
                let _ = vmm_sys_util::signal::unblock_signal(SIGRTMIN());
                vcpu.run(&bus, &stop)
            })?);
        }
        Ok(running)
    }
}

impl Drop for RunningVcpus {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
        // Again and again, since a signal that lands just before KVM_RUN is lost.
        while !self.threads.iter().all(JoinHandle::is_finished) {
            for thread in &self.threads {
                // It fails for a thread that has ended.
                let _ = thread.kill(SIGRTMIN());
            }
            thread::sleep(Duration::from_millis(1));
        }
        self.threads
            .drain(..)
            .for_each(|thread| drop(thread.join()));
    }
}
