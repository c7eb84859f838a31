//! All that KVM knows of a vCPU, for a snapshot. Run this on scrubbed stack.

use std::io;

use kvm_bindings::{
    KVM_MAX_CPUID_ENTRIES, Msrs, kvm_cpuid_entry2, kvm_debugregs, kvm_lapic_state, kvm_mp_state,
    kvm_msr_entry, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs,
};
use kvm_ioctls::{Kvm, VcpuFd};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::model::msrs::{self, TSC};
use super::{available_features, model, set_cpuid};
use crate::arch::msr::{get_msrs, set_msrs};
use crate::parts::{Reader, Writer};
use crate::sys::{set_tsc_offset, set_xsave, tsc_offset};

/// The most bytes that a saved vCPU takes, with room for 512 MSRs.
pub(crate) const MAX_SAVED_BYTES: usize = 24 << 10;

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
    Ok(msrs::to_save(kvm.get_msr_index_list()?.as_slice()))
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

    pub(crate) fn needs_counters(&self) -> bool {
        msrs::needs_counters(&items(self.cpuid), &items(self.msrs))
    }

    fn restore(&self, vcpu: &VcpuFd, first_tsc: &mut Option<FirstTsc>) -> io::Result<()> {
        set_cpuid(vcpu, &items(self.cpuid))?;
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
        let tsc = msrs::value(&items(self.msrs), TSC);
        self.restore_registers(vcpu, &saved, || {
            restore_tsc(vcpu, tsc, saved.tsc_khz, first_tsc)
        })
    }

    /// For a vCPU that has run. Its CPUID cannot change then, and its TSC goes on.
    fn reset(&self, vcpu: &VcpuFd) -> io::Result<()> {
        let saved = Registers::read_from_bytes(self.registers).expect("the size was checked");
        self.restore_registers(vcpu, &saved, || Ok(()))
    }

    fn restore_registers(
        &self,
        vcpu: &VcpuFd,
        saved: &Registers,
        set_tsc: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        vcpu.set_mp_state(saved.run_state)?;
        vcpu.set_regs(&saved.general)?;
        // These hold the APIC's mode, so they precede its state.
        vcpu.set_sregs(&saved.special)?;
        vcpu.set_xcrs(&saved.xcrs)?;
        set_xsave(vcpu, saved.xsave)?;
        vcpu.set_debug_regs(&saved.debug)?;
        // This holds the timer's mode, so it precedes the deadline.
        vcpu.set_lapic(&saved.apic)?;
        set_tsc()?;
        self.restore_msrs(vcpu)?;
        // Last, since setting the registers cancels a pending exception.
        vcpu.set_vcpu_events(&saved.events)?;
        // It tells the guest's watchdogs of the gap, and fails for one that has no kvmclock.
        let _ = vcpu.kvmclock_ctrl();
        Ok(())
    }

    fn restore_msrs(&self, vcpu: &VcpuFd) -> io::Result<()> {
        let saved = items::<kvm_msr_entry>(self.msrs);
        let indices: Vec<_> = saved.iter().map(|msr| msr.index).collect();
        for (index, data) in msrs::to_restore(&saved, &read_msrs(vcpu, &indices)?) {
            set_msrs(vcpu, [index], [data])
                .map_err(|_| io::Error::other(format!("this CPU refuses its MSR {index:#x}")))?;
        }
        Ok(())
    }
}

/// The state of vCPUs that have never run.
pub(crate) struct FreshVcpus(Vec<u8>);

impl FreshVcpus {
    pub(crate) fn of<'a>(
        vcpus: impl ExactSizeIterator<Item = &'a VcpuFd>,
        msrs: &[u32],
    ) -> io::Result<Self> {
        let mut bytes = vec![0; vcpus.len() * MAX_SAVED_BYTES];
        let mut out = Writer(&mut bytes);
        vcpus
            .into_iter()
            .try_for_each(|vcpu| save(vcpu, msrs, &mut out))?;
        Ok(Self(bytes))
    }

    pub(super) fn restore<'a>(
        &self,
        mut vcpus: impl Iterator<Item = &'a VcpuFd>,
    ) -> io::Result<()> {
        let mut from = Reader(&self.0);
        vcpus.try_for_each(|vcpu| SavedVcpu::read(&mut from)?.reset(vcpu))
    }
}

/// Into as many new vCPUs.
pub(crate) fn restore_all<'a>(
    kvm: &Kvm,
    saved: &[SavedVcpu<'_>],
    vcpus: impl Iterator<Item = &'a VcpuFd>,
) -> io::Result<()> {
    let (available, mut first_tsc) = (available_features(kvm)?, None);
    for (saved, vcpu) in saved.iter().zip(vcpus) {
        model::check_covers(&available, &items(saved.cpuid)).map_err(io::Error::other)?;
        saved.restore(vcpu, &mut first_tsc)?;
    }
    Ok(())
}

/// The first vCPU's TSC as it was saved, and the offset from the host's that it now has.
struct FirstTsc {
    saved: u64,
    offset: u64,
}

/// By its offset, where KVM has that: before Linux 6.7 it takes a write of the MSR that is within a
/// second of the present value for an attempt to synchronise, and discards it.
fn restore_tsc(
    vcpu: &VcpuFd,
    saved: u64,
    khz: u32,
    first: &mut Option<FirstTsc>,
) -> io::Result<()> {
    let Ok(offset) = tsc_offset(vcpu) else {
        return set_msrs(vcpu, [TSC], [saved]);
    };
    let [now] = get_msrs(vcpu, [TSC])?;
    let offset = offset.wrapping_add(saved.wrapping_sub(now));
    let first = first.get_or_insert(FirstTsc { saved, offset });
    // With the very same offset, KVM knows that the vCPUs are in step.
    set_tsc_offset(
        vcpu,
        first
            .offset
            .wrapping_add(msrs::tsc_lead(saved, first.saved, khz)),
    )
}

fn items<T: FromBytes>(bytes: &[u8]) -> Vec<T> {
    let item = |bytes| T::read_from_bytes(bytes).expect("a chunk has the size");
    bytes.chunks_exact(size_of::<T>()).map(item).collect()
}
