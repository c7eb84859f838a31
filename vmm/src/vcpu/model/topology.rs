//! The vCPUs as one socket of equal cores.

use kvm_bindings::KVM_CPUID_FLAG_SIGNIFCANT_INDEX;

use super::Leaf;

const MULTI_CORE: u32 = 1 << 28;
const TOPOLOGY_LEAVES: [u32; 2] = [0xB, 0x1F];

/// The leaves of one of `count` vCPUs.
pub(crate) fn for_vcpu(template: &[Leaf], index: u8, count: u8, smt: bool) -> Vec<Leaf> {
    let threads: u32 = if smt && count > 1 { 2 } else { 1 };
    let (id, count) = (u32::from(index), u32::from(count));
    let ids = count.next_power_of_two();
    let mut cpuid = with_three_levels(template);
    for entry in &mut cpuid {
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

/// KVM lists only the first level, or the host's. The guest needs threads, cores and an end.
fn with_three_levels(template: &[Leaf]) -> Vec<Leaf> {
    let mut cpuid = template.to_vec();
    cpuid.retain(|leaf| !TOPOLOGY_LEAVES.contains(&leaf.function));
    for function in TOPOLOGY_LEAVES {
        if template.iter().any(|leaf| leaf.function == function) {
            cpuid.extend((0..3).map(|index| Leaf {
                function,
                index,
                flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
                ..Default::default()
            }));
        }
    }
    cpuid
}
