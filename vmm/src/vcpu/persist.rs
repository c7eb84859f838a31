//! Takes a stopped vCPU's registers out of KVM, and puts them back.
//!
//! They go back into the same vCPU, so what holds no data of the guest's stays in KVM: the APIC,
//! the processor's mode, and any I/O instruction that is half done. Run all of this on scrubbed
//! stack.

use std::io::{self, Read, Write};

use kvm_bindings::{kvm_debugregs, kvm_regs, kvm_sregs, kvm_vcpu_events};
use kvm_ioctls::VcpuFd;
use zerocopy::{FromBytes, IntoBytes};

use crate::arch::msr::{get_msrs, set_msrs};
use crate::sys::set_xsave;

/// The most bytes that a vCPU's state takes.
pub(crate) const MAX_STATE_BYTES: usize = size_of::<State>();

/// SYSENTER's three, SYSCALL's four, and the kernel's GS base.
const MSRS: [u32; 8] = [
    0x174,
    0x175,
    0x176,
    0xC000_0081,
    0xC000_0082,
    0xC000_0083,
    0xC000_0084,
    0xC000_0102,
];
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE_ACTIVE: u64 = 1 << 10;

// Places in the XSAVE area, in 32-bit words.
const X87_CONTROL: usize = 0;
const MXCSR: usize = 6;
const COMPONENTS_IN_USE: usize = 128;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct State {
    events: kvm_vcpu_events,
    general: kvm_regs,
    special: kvm_sregs,
    debug: kvm_debugregs,
    msrs: [u64; MSRS.len()],
    xsave: [u32; 1024],
}

impl State {
    fn read(vcpu: &VcpuFd) -> io::Result<Self> {
        Ok(Self {
            // First, since this delivers a pending exception's payload to CR2 or DR6.
            events: vcpu.get_vcpu_events()?,
            general: vcpu.get_regs()?,
            special: vcpu.get_sregs()?,
            debug: vcpu.get_debug_regs()?,
            msrs: get_msrs(vcpu, MSRS)?,
            xsave: vcpu.get_xsave()?.region,
        })
    }

    fn write(&self, vcpu: &VcpuFd) -> io::Result<()> {
        vcpu.set_sregs(&self.special)?;
        vcpu.set_regs(&self.general)?;
        vcpu.set_debug_regs(&self.debug)?;
        set_msrs(vcpu, MSRS, self.msrs)?;
        set_xsave(vcpu, self.xsave)?;
        // Last, since setting the registers cancels a pending exception.
        Ok(vcpu.set_vcpu_events(&self.events)?)
    }

    /// `components` are all those of the XSAVE area that the vCPU has.
    fn blanked(mut self, components: u32) -> Self {
        (self.general, self.debug.db, self.msrs) = Default::default();
        let special = &mut self.special;
        (special.fs.base, special.gs.base, special.tr.base) = (0, 0, 0);
        (special.gdt.base, special.idt.base, special.cr2) = (0, 0, 0);
        // With 32-bit PAE paging, KVM would load tables from wherever it points.
        if special.efer & EFER_LONG_MODE_ACTIVE != 0 || special.cr4 & CR4_PAE == 0 {
            special.cr3 = 0;
        }
        let old = std::mem::replace(&mut self.xsave, [0; 1024]);
        (self.xsave[X87_CONTROL], self.xsave[MXCSR]) = (old[X87_CONTROL], old[MXCSR]);
        // The kernel overwrites only the components that are marked as in use.
        self.xsave[COMPONENTS_IN_USE] = old[COMPONENTS_IN_USE] | components;
        self
    }
}

/// Writes the registers to `out`, and overwrites KVM's copy.
pub(super) fn take(vcpu: &VcpuFd, components: u32, out: &mut impl Write) -> io::Result<()> {
    let mut state = State::read(vcpu)?;
    out.write_all(state.as_mut_bytes())?;
    state.blanked(components).write(vcpu)?;
    // The kernel frees the buffers of the first reading unwiped. A second one reuses them.
    State::read(vcpu).map(drop)
}

pub(super) fn restore(vcpu: &VcpuFd, from: &mut impl Read) -> io::Result<()> {
    let mut state = <State as zerocopy::FromZeros>::new_zeroed();
    from.read_exact(state.as_mut_bytes())?;
    state.write(vcpu)
}
