//! Keeps a guest off the host's debug registers, where the CPU root's master is.
//!
//! KVM lends the real registers to a guest that touches them, unless the monitor debugs that guest
//! with hardware breakpoints. So we do, with none set. The guest then reads back what it wrote, but
//! its own hardware breakpoints never fire, and its debug exceptions come to us.

use kvm_bindings::{
    KVM_GUESTDBG_ENABLE, KVM_GUESTDBG_INJECT_DB, KVM_GUESTDBG_USE_HW_BP, kvm_guest_debug,
};
use kvm_ioctls::{Error, VcpuFd};

const DR7_NO_BREAKPOINT: u64 = 0x400;
/// BD, BS and BT, which the CPU never clears.
const DR6_STICKY: u64 = 0b111 << 13;

pub(super) fn keep_off_the_hosts_registers(vcpu: &VcpuFd) -> Result<(), Error> {
    control(vcpu, 0)
}

/// Delivers a debug exception, such as that of a single step, whose causes are in `dr6`.
pub(super) fn give_back(vcpu: &VcpuFd, dr6: u64) -> Result<(), Error> {
    let mut registers = vcpu.get_debug_regs()?;
    registers.dr6 = dr6 | registers.dr6 & DR6_STICKY;
    vcpu.set_debug_regs(&registers)?;
    control(vcpu, KVM_GUESTDBG_INJECT_DB)
}

fn control(vcpu: &VcpuFd, more: u32) -> Result<(), Error> {
    let mut debug = kvm_guest_debug {
        control: KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_USE_HW_BP | more,
        ..kvm_guest_debug::default()
    };
    debug.arch.debugreg[7] = DR7_NO_BREAKPOINT;
    vcpu.set_guest_debug(&debug)
}
