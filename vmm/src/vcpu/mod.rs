//! The vCPUs and their threads.

pub(crate) mod clock;
mod model;
mod persist;
mod running;
mod snapshot;

use std::io;
use std::sync::atomic::Ordering::SeqCst;

use kvm_bindings::{CpuId, KVM_CAP_PMU_CAPABILITY, KVM_MAX_CPUID_ENTRIES, kvm_enable_cap};
use kvm_ioctls::{Cap, Kvm, VcpuExit, VcpuFd, VmFd};
use parking_lot::MutexGuard;

pub(crate) use persist::MAX_STATE_BYTES;
use running::RunState;
pub(crate) use running::{Paused, RunningVcpus};
pub(crate) use snapshot::{FreshVcpus, MAX_SAVED_BYTES, SavedVcpu, msr_indices, restore_all};

use crate::arch::registers::{self, Entry};
use crate::config::{Dialect, VmConfig};
use crate::devices::{Bus, Effect};
use crate::error::{During, Error};
use crate::event::{Event, Exit, Signal, Stopper};
use crate::sys::create_vcpu;

pub(crate) struct Vcpu {
    index: u8,
    thread_name: String,
    fd: VcpuFd,
    xsave_components: u32,
}

impl Vcpu {
    /// The first starts at any `entry`; the others wait for it to start them. Each comes with a
    /// second descriptor, for its controller.
    pub(crate) fn create_all(
        kvm: &Kvm,
        vm: &VmFd,
        config: &VmConfig,
        entry: Option<Entry>,
    ) -> Result<Vec<(Self, VcpuFd)>, Error> {
        let count = u8::try_from(config.cpus).expect("the configuration was validated");
        let available = available_features(kvm).during("read KVM's CPU features")?;
        let template = model::for_a_new_guest(&available);
        let create = |index: u8| {
            let (fd, second) = create_vcpu(vm, index)?;
            set_cpuid(&fd, &model::for_vcpu(&template, index, count, config.smt))?;
            registers::set_msrs(&fd)?;
            if let (0, Some(entry)) = (index, entry) {
                registers::set_entry(&fd, entry)?;
            }
            let xsave_components = model::xsave_components(&template);
            let thread_name = match config.dialect {
                // Kata finds the vCPUs by this name, to put them in cgroups.
                Dialect::Firecracker => format!("fc_vcpu {index}"),
                Dialect::Cryptvmm => format!("vcpu{index}"),
            };
            Ok((
                Self {
                    index,
                    thread_name,
                    fd,
                    xsave_components,
                },
                second,
            ))
        };
        let vcpus: io::Result<_> = (0..count).map(create).collect();
        vcpus.during("set up a vCPU")
    }

    /// A vCPU that has reset stays out of the guest until it is resumed.
    fn pass_on(&mut self, signal: Signal, events: &Stopper) {
        if signal != Signal::Panic {
            self.fd.set_kvm_immediate_exit(1);
        }
        events.send(Event::Guest(signal));
    }

    fn run(mut self, bus: &Bus, state: &RunState, events: &Stopper) -> Result<Option<Exit>, Error> {
        loop {
            let in_kvm = state.in_kvm.lock();
            if state.is_stopped.load(SeqCst) {
                return Ok(None);
            }
            let exit = self.fd.run();
            let is_io = exit
                .as_ref()
                .is_ok_and(|exit| !matches!(exit, VcpuExit::Intr));
            state.is_half_done.store(is_io, SeqCst);
            MutexGuard::unlock_fair(in_kvm);
            match exit {
                // The instruction may have been finished on a wiped page.
                _ if state.is_stopped.load(SeqCst) => {}
                Ok(VcpuExit::IoIn(port, data)) => bus.read_port(port, data),
                Ok(VcpuExit::IoOut(port, data)) => match bus.write_port(port, data) {
                    Some(Effect::PowerOff) => return Ok(Some(Exit::PowerOff)),
                    Some(Effect::Signal(signal)) => self.pass_on(signal, events),
                    None => {}
                },
                Ok(VcpuExit::MmioRead(address, data)) => bus.read_memory(address, data),
                Ok(VcpuExit::MmioWrite(address, data)) => bus.write_memory(address, data),
                Ok(VcpuExit::Shutdown) => {
                    tracing::warn!(
                        "the guest reset by a triple fault: a crash, unless it uses reboot=t"
                    );
                    self.pass_on(Signal::TripleFault, events);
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
    }
}

/// Where KVM can, and before there is a vCPU. CPUID alone does not take AMD's oldest four away.
pub(crate) fn turn_off_counters(vm: &VmFd) -> io::Result<()> {
    const DISABLE: u8 = 1;
    if vm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) & i32::from(DISABLE) != 0 {
        vm.enable_cap(&kvm_enable_cap {
            cap: KVM_CAP_PMU_CAPABILITY,
            args: [DISABLE.into(), 0, 0, 0],
            ..Default::default()
        })?;
    }
    Ok(())
}

fn available_features(kvm: &Kvm) -> io::Result<Vec<model::Leaf>> {
    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
    let has_deadline_timer = kvm.check_extension(Cap::TscDeadlineTimer);
    Ok(model::available(supported.as_slice(), has_deadline_timer))
}

fn set_cpuid(vcpu: &VcpuFd, leaves: &[model::Leaf]) -> io::Result<()> {
    Ok(vcpu.set_cpuid2(&CpuId::from_entries(leaves).map_err(io::Error::other)?)?)
}
