//! The devices that KVM itself runs: the interrupt controllers, the timer and the clock.

use std::io;
use std::time::SystemTime;

use kvm_bindings::{kvm_clock_data, kvm_irqchip, kvm_pit_state2};
use kvm_ioctls::VmFd;
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Chips {
    /// The two 8259s and the I/O APIC.
    controllers: [kvm_irqchip; 3],
    timer: kvm_pit_state2,
    /// kvmclock, and the time since 1970 when it was read, in nanoseconds.
    clock: u64,
    saved_at: u64,
}

impl Chips {
    pub(crate) fn of(vm: &VmFd) -> io::Result<Self> {
        let mut controllers = [kvm_irqchip::default(); 3];
        for (id, controller) in (0..).zip(&mut controllers) {
            controller.chip_id = id;
            vm.get_irqchip(controller)?;
        }
        Ok(Self {
            controllers,
            timer: vm.get_pit2()?,
            clock: vm.get_clock()?.clock,
            saved_at: now(),
        })
    }

    pub(crate) fn restore(&self, vm: &VmFd, advance_clock: bool) -> io::Result<()> {
        let away = now().saturating_sub(self.saved_at);
        vm.set_pit2(&self.timer)?;
        vm.set_clock(&kvm_clock_data {
            clock: (self.clock).saturating_add(if advance_clock { away } else { 0 }),
            ..Default::default()
        })?;
        // The second 8259 before the first, on which KVM would raise again what the second still has.
        let mut controllers = self.controllers.iter().rev();
        Ok(controllers.try_for_each(|controller| vm.set_irqchip(controller))?)
    }
}

fn now() -> u64 {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}
