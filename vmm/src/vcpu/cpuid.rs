//! The CPU that the guest sees: the host's, as one socket.

use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2,
};
use kvm_ioctls::{Cap, Kvm};

const VMX: u32 = 1 << 5;
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
const MULTI_CORE: u32 = 1 << 28;
const SVM: u32 = 1 << 2;
/// It would have KVM touch a page of the guest around each interrupt.
const KVM_PV_EOI: u32 = 1 << 6;
/// Paravirtual async page faults. KVM holds back "page ready" while the guest's APIC is off, and
/// refuses the page until it has said so. Linux turns its APIC off for a moment as it boots, and
/// would spin for ever on a fault from then.
const KVM_ASYNC_FAULTS: u32 = 1 << 4 | 1 << 10 | 1 << 14;
const TOPOLOGY_LEAVES: [u32; 2] = [0xB, 0x1F];

/// What is the same on every vCPU.
pub(super) fn template(kvm: &Kvm) -> Result<CpuId, kvm_ioctls::Error> {
    let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
    let has_deadline_timer = kvm.check_extension(Cap::TscDeadlineTimer);
    for entry in cpuid.as_mut_slice() {
        match entry.function {
            // No nested guests: KVM would write to their pages by references that an eviction
            // does not see.
            0x1 => {
                entry.ecx = entry.ecx & !VMX
                    | HYPERVISOR
                    | if has_deadline_timer { TSC_DEADLINE } else { 0 }
            }
            0x8000_0001 => entry.ecx &= !SVM,
            // No performance counters.
            0xA => (entry.eax, entry.ebx, entry.ecx, entry.edx) = (0, 0, 0, 0),
            0x4000_0001 => entry.eax &= !(KVM_PV_EOI | KVM_ASYNC_FAULTS),
            _ => {}
        }
    }
    // KVM lists only the first level of the topology; the guest needs threads, cores and an end.
    for function in TOPOLOGY_LEAVES {
        if cpuid
            .as_slice()
            .iter()
            .any(|entry| entry.function == function)
        {
            cpuid.retain(|entry| entry.function != function);
            for index in 0..3 {
                let level = kvm_cpuid_entry2 {
                    function,
                    index,
                    flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
                    ..Default::default()
                };
                (cpuid.push(level)).map_err(|_| kvm_ioctls::Error::new(libc::E2BIG))?;
            }
        }
    }
    Ok(cpuid)
}

/// The vector and floating-point components of the XSAVE area that a vCPU has.
pub(super) fn xsave_components(cpuid: &CpuId) -> u32 {
    const X87_AND_SSE: u32 = 0b11;
    const AVX_AND_AVX_512: u32 = 0b1110_0100;
    let mut entries = cpuid.as_slice().iter();
    let leaf = entries.find(|entry| (entry.function, entry.index) == (0xD, 0));
    X87_AND_SSE | leaf.map_or(0, |leaf| leaf.eax & AVX_AND_AVX_512)
}

pub(super) fn for_vcpu(template: &CpuId, index: u8, count: u8, smt: bool) -> CpuId {
    let threads: u32 = if smt && count > 1 { 2 } else { 1 };
    let (id, count) = (u32::from(index), u32::from(count));
    let ids = count.next_power_of_two();
    let mut cpuid = template.clone();
    for entry in cpuid.as_mut_slice() {
        match entry.function {
            0x1 => {
                entry.ebx = entry.ebx & 0xFFFF | ids << 16 | id << 24;
                entry.edx = entry.edx & !MULTI_CORE | if count > 1 { MULTI_CORE } else { 0 };
            }
            // Caches, Intel's and AMD's: the third level is shared by all, the others by a core.
            0x4 | 0x8000_001D if entry.eax & 0x1F != 0 => {
                let sharers = if entry.eax >> 5 & 7 >= 3 {
                    ids
                } else {
                    threads
                };
                let cores = if entry.function == 0x4 {
                    ids / threads
                } else {
                    1
                };
                entry.eax = entry.eax & 0x3FFF | (sharers - 1) << 14 | (cores - 1) << 26;
            }
            function if TOPOLOGY_LEAVES.contains(&function) => {
                let (shift, members, kind) = match entry.index {
                    0 => (threads.ilog2(), threads, 1),
                    1 => (ids.ilog2(), count, 2),
                    _ => (0, 0, 0),
                };
                (entry.eax, entry.ebx, entry.ecx, entry.edx) =
                    (shift, members, kind << 8 | entry.index, id);
            }
            0x8000_0008 => entry.ecx = ids.ilog2() << 12 | (count - 1),
            0x8000_001E => {
                (entry.eax, entry.ebx, entry.ecx) = (id, (id / threads) | (threads - 1) << 8, 0)
            }
            _ => {}
        }
    }
    cpuid
}

/// Checks that a guest which has seen `saved` can go on with `ours`.
pub(super) fn check_covers(
    ours: &[kvm_cpuid_entry2],
    saved: &[kvm_cpuid_entry2],
) -> Result<(), String> {
    /// Leaves, and the bits of EAX to EDX that are features, less those that follow the guest's state.
    const FEATURES: [(u32, u32, [u32; 4]); 7] = [
        (0x1, 0, [0, 0, !(1 << 3 | 1 << 27), !(1 << 9)]),
        (0x7, 0, [0, !0, !(1 << 4), !0]),
        (0x7, 1, [!0, 0, 0, !0]),
        (0xD, 0, [!0, 0, 0, !0]),
        (0xD, 1, [!0, 0, !0, !0]),
        (0x4000_0001, 0, [!0, 0, 0, 0]),
        (0x8000_0001, 0, [0, 0, !0, !0]),
    ];
    let leaf = |list: &[kvm_cpuid_entry2], place| {
        let entry = list.iter().find(|e| (e.function, e.index) == place);
        entry.map_or([0; 4], |e| [e.eax, e.ebx, e.ecx, e.edx])
    };
    if leaf(ours, (0, 0))[1..] != leaf(saved, (0, 0))[1..] {
        return Err("it was made on another vendor's CPU".into());
    }
    for (function, index, masks) in FEATURES {
        let [has, needs] = [ours, saved].map(|list| leaf(list, (function, index)));
        for (at, register) in ["EAX", "EBX", "ECX", "EDX"].into_iter().enumerate() {
            if let bits @ 1.. = needs[at] & !has[at] & masks[at] {
                return Err(format!(
                    "this CPU lacks features that the guest has seen \
                     (CPUID {function:#x}.{index}, {register} bits {bits:#x})"
                ));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_needs_the_same_vendor_and_no_fewer_features() {
        let cpu = |vendor, ecx| {
            let entry = |function, ebx, ecx| kvm_cpuid_entry2 {
                function,
                ebx,
                ecx,
                ..Default::default()
            };
            [entry(0, vendor, 0), entry(1, 0, ecx)]
        };
        const OSXSAVE: u32 = 1 << 27;
        assert_eq!(check_covers(&cpu(1, 0b11), &cpu(1, 0b01 | OSXSAVE)), Ok(()));
        let error = |ours: [_; 2]| check_covers(&ours, &cpu(1, 0b11)).unwrap_err();
        assert!(error(cpu(1, 0b01)).contains("0x1.0, ECX bits 0x2"));
        assert!(error(cpu(2, 0b11)).contains("vendor"));
    }
}
