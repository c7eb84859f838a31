//! All that KVM knows of a vCPU, for a snapshot. Run this on scrubbed stack.

use std::io;

use kvm_bindings::{
    CpuId, KVM_MAX_CPUID_ENTRIES, Msrs, kvm_cpuid_entry2, kvm_debugregs, kvm_lapic_state,
    kvm_mp_state, kvm_msr_entry, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs,
};
use kvm_ioctls::{Kvm, VcpuFd};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::cpuid;
use crate::arch::msr::set_msrs;
use crate::parts::{Reader, Writer};
use crate::sys::set_xsave;

/// The most bytes that a saved vCPU takes, with room for 512 MSRs.
pub(crate) const MAX_SAVED_BYTES: usize = 24 << 10;

const TSC: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6E0;
/// KVM has these, but does not list them.
const MTRRS: [std::ops::RangeInclusive<u32>; 5] = [
    0x200..=0x20F,
    0x250..=0x250,
    0x258..=0x259,
    0x268..=0x26F,
    0x2FF..=0x2FF,
];
/// KVM lists Hyper-V's, which the guest is not offered.
const HYPER_V: std::ops::Range<u32> = 0x4000_0000..0x4000_0200;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Registers {
    run_state: kvm_mp_state,
    tsc_khz: u32,
    events: kvm_vcpu_events,
    general: kvm_regs,
    special: kvm_sregs,
    debug: kvm_debugregs,
    xcrs: kvm_xcrs,
    apic: kvm_lapic_state,
    xsave: [u32; 1024],
}

/// The MSRs that a guest on this host may have.
pub(crate) fn msr_indices(kvm: &Kvm) -> Result<Vec<u32>, kvm_ioctls::Error> {
    let mut indices = kvm.get_msr_index_list()?.as_slice().to_vec();
    indices.retain(|index| !HYPER_V.contains(index));
    indices.extend(MTRRS.into_iter().flatten());
    // The deadline means nothing until the TSC is back.
    indices.sort_by_key(|&index| index == TSC_DEADLINE);
    Ok(indices)
}

/// The vCPU must have no instruction half done.
pub(super) fn save(vcpu: &VcpuFd, indices: &[u32], out: &mut Writer<'_>) -> io::Result<()> {
    let registers = Registers {
        // These two first: they take in a pending INIT, and deliver an exception's payload.
        run_state: vcpu.get_mp_state()?,
        events: vcpu.get_vcpu_events()?,
        tsc_khz: vcpu.get_tsc_khz().unwrap_or(0),
        general: vcpu.get_regs()?,
        special: vcpu.get_sregs()?,
        debug: vcpu.get_debug_regs()?,
        xcrs: vcpu.get_xcrs()?,
        apic: vcpu.get_lapic()?,
        xsave: vcpu.get_xsave()?.region,
    };
    out.part(registers.as_bytes())?;
    out.part(
        vcpu.get_cpuid2(KVM_MAX_CPUID_ENTRIES)?
            .as_slice()
            .as_bytes(),
    )?;
    out.part(read_msrs(vcpu, indices)?.as_bytes())
}

/// Those that the vCPU lacks are left out.
fn read_msrs(vcpu: &VcpuFd, mut indices: &[u32]) -> io::Result<Vec<kvm_msr_entry>> {
    let entry = |&index| kvm_msr_entry {
        index,
        ..Default::default()
    };
    let mut found = Vec::new();
    while !indices.is_empty() {
        let batch: Vec<_> = indices.iter().take(128).map(entry).collect();
        let mut msrs = Msrs::from_entries(&batch).map_err(io::Error::other)?;
        let count = vcpu.get_msrs(&mut msrs)?;
        found.extend(&msrs.as_slice()[..count]);
        indices = &indices[batch.len().min(count + 1)..];
    }
    Ok(found)
}

/// One vCPU of a snapshot.
pub(crate) struct SavedVcpu<'state> {
    registers: &'state [u8],
    cpuid: &'state [u8],
    msrs: &'state [u8],
}

impl<'state> SavedVcpu<'state> {
    pub(crate) fn read(from: &mut Reader<'state>) -> io::Result<Self> {
        Ok(Self {
            registers: from.one::<Registers>()?,
            cpuid: from.list::<kvm_cpuid_entry2>()?,
            msrs: from.list::<kvm_msr_entry>()?,
        })
    }

    /// Into a new vCPU, which has this host's CPUID.
    pub(crate) fn restore(&self, vcpu: &VcpuFd) -> io::Result<()> {
        let features = items::<kvm_cpuid_entry2>(self.cpuid);
        let ours = vcpu.get_cpuid2(KVM_MAX_CPUID_ENTRIES)?;
        cpuid::check_covers(ours.as_slice(), &features).map_err(io::Error::other)?;
        vcpu.set_cpuid2(&CpuId::from_entries(&features).map_err(io::Error::other)?)?;

        let saved = Registers::read_from_bytes(self.registers).expect("the size was checked");
        // Two hosts of one model measure slightly different rates, which KVM tolerates.
        if saved.tsc_khz != 0 && vcpu.get_tsc_khz().ok() != Some(saved.tsc_khz) {
            let rate = saved.tsc_khz;
            vcpu.set_tsc_khz(rate).map_err(|error| {
                io::Error::other(format!(
                    "this CPU cannot give it its TSC of {rate} kHz: {error}"
                ))
            })?;
        }
        vcpu.set_mp_state(saved.run_state)?;
        vcpu.set_regs(&saved.general)?;
        // These hold the APIC's mode, so they precede its state.
        vcpu.set_sregs(&saved.special)?;
        vcpu.set_xcrs(&saved.xcrs)?;
        set_xsave(vcpu, saved.xsave)?;
        vcpu.set_debug_regs(&saved.debug)?;
        // This holds the timer's mode, so it precedes the deadline.
        vcpu.set_lapic(&saved.apic)?;
        self.restore_msrs(vcpu)?;
        // Last, since setting the registers cancels a pending exception.
        vcpu.set_vcpu_events(&saved.events)?;
        // It tells the guest's watchdogs of the gap, and fails for one that has no kvmclock.
        let _ = vcpu.kvmclock_ctrl();
        Ok(())
    }

    /// Writes only those that differ: some are read-only, and some act on any write.
    fn restore_msrs(&self, vcpu: &VcpuFd) -> io::Result<()> {
        let saved = items::<kvm_msr_entry>(self.msrs);
        let indices: Vec<_> = saved.iter().map(|msr| msr.index).collect();
        let fresh = read_msrs(vcpu, &indices)?;
        let value = |list: &[kvm_msr_entry], index| {
            (list.iter().find(|msr| msr.index == index)).map_or(0, |msr| msr.data)
        };
        for &kvm_msr_entry { index, data, .. } in &saved {
            let data = match (index, data) {
                // The timer may have fired after the APIC was read. One tick too many is harmless.
                (TSC_DEADLINE, 0) => value(&saved, TSC),
                _ if data == value(&fresh, index) => continue,
                _ => data,
            };
            set_msrs(vcpu, [index], [data])
                .map_err(|_| io::Error::other(format!("this CPU refuses its MSR {index:#x}")))?;
        }
        Ok(())
    }
}

fn items<T: FromBytes>(bytes: &[u8]) -> Vec<T> {
    let item = |bytes| T::read_from_bytes(bytes).expect("a chunk has the size");
    bytes.chunks_exact(size_of::<T>()).map(item).collect()
}
