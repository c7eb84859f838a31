//! Which of the host's features a new guest gets, and which a restored one needs.

use super::Register::{Eax, Ebx, Ecx, Edx};
use super::{Bits, Leaf};

const HIDDEN: &[Bits] = &[
    // VMX and SVM. KVM would write to a nested guest's pages by references that an eviction does not
    // see.
    Bits(0x1, 0, Ecx, 1 << 5),
    Bits(0x8000_0001, 0, Ecx, 1 << 2),
    // Paravirtual EOI, which would have KVM touch a page of the guest around each interrupt.
    Bits(0x4000_0001, 0, Eax, 1 << 6),
    // Paravirtual async page faults. KVM holds back "page ready" while the guest's APIC is off, and
    // refuses the page until it has said so. Linux turns its APIC off for a moment as it boots, and
    // would spin for ever on a fault from then.
    Bits(0x4000_0001, 0, Eax, 1 << 4 | 1 << 10 | 1 << 14),
    // AMX and XFD. The tiles outgrow the 4 KiB that a lock or a snapshot takes from KVM. Hosts from
    // 5.17 to 6.3 also list half of their state, on which a guest faults in XSETBV.
    Bits(0x7, 0, Edx, 1 << 22 | 1 << 24 | 1 << 25),
    Bits(0x7, 1, Eax, 1 << 21),
    Bits(0x7, 1, Edx, 1 << 8),
    Bits(0xD, 0, Eax, 1 << 17 | 1 << 18),
    Bits(0xD, 1, Eax, 1 << 4),
    // CET. The shadow stack's pointer is in no structure that a snapshot takes.
    Bits(0x7, 0, Ecx, 1 << 7),
    Bits(0x7, 0, Edx, 1 << 20),
    Bits(0x7, 1, Edx, 1 << 18),
    Bits(0xD, 1, Ecx, 1 << 11 | 1 << 12),
    // WAITPKG. A vCPU that waits with it keeps the host's core, which the pager may need.
    Bits(0x7, 0, Ecx, 1 << 5),
    // Cores of two kinds. A vCPU runs on either.
    Bits(0x7, 0, Edx, 1 << 15),
    // Performance monitoring, whose registers differ between models and stop a restore: Intel's
    // trace and branch records, and AMD's sampling and counters.
    PDCM_AND_DEBUG_STORE[0],
    PDCM_AND_DEBUG_STORE[1],
    Bits(0x7, 0, Ebx, 1 << 25),
    Bits(0x7, 0, Edx, 1 << 19),
    Bits(0x7, 1, Eax, 1 << 8),
    Bits(0xD, 1, Ecx, 1 << 8 | 1 << 15),
    Bits(0x8000_0001, 0, Ecx, 1 << 10 | 1 << 24 | 1 << 28),
    AMD_COUNTERS,
];
/// The leaves that describe those: counters, trace, the core's kind, branch records, tiles and SVM.
const HIDDEN_LEAVES: [u32; 9] = [
    0xA,
    0x14,
    0x1A,
    0x1C,
    0x1D,
    0x1E,
    0x23,
    0x8000_000A,
    0x8000_0022,
];

pub(super) const AMD_COUNTERS: Bits = Bits(0x8000_0001, 0, Ecx, 1 << 23);
/// No guest has ever had Intel's counters, and without those these do nothing.
const PDCM_AND_DEBUG_STORE: [Bits; 2] = [
    Bits(0x1, 0, Ecx, 1 << 2 | 1 << 4 | 1 << 15),
    Bits(0x1, 0, Edx, 1 << 21),
];
/// They say that the x87 saves less. A guest that believes so can move to any CPU.
const LESSER_X87: Bits = Bits(0x7, 0, Ebx, 1 << 6 | 1 << 13);
/// ERMS. It says only that `rep movsb` is fast, which works on any CPU.
const FAST_STRINGS: Bits = Bits(0x7, 0, Ebx, 1 << 9);
/// Only some versions of KVM imitate it on AMD.
const ARCH_CAPABILITIES: Bits = Bits(0x7, 0, Edx, 1 << 29);
const USER_COMPONENTS: Bits = Bits(0xD, 0, Eax, !0);
const SUPERVISOR_COMPONENTS: Bits = Bits(0xD, 1, Ecx, !0);
/// The sizes of the XSAVE area: for what is enabled, which KVM keeps up to date, and for all.
const XSAVE_SIZES: [Bits; 2] = [Bits(0xD, 0, Ebx, !0), Bits(0xD, 0, Ecx, !0)];
/// With the x87, SSE and the header.
const SMALLEST_XSAVE: u32 = 576;

/// What a restore compares. Left out are the bits that follow the guest's state or its topology.
const FEATURES: &[Bits] = &[
    Bits(0x1, 0, Ecx, !(1 << 3 | 1 << 27 | PDCM_AND_DEBUG_STORE[0].3)),
    Bits(0x1, 0, Edx, !(1 << 9 | 1 << 28 | PDCM_AND_DEBUG_STORE[1].3)),
    Bits(0x7, 0, Ebx, !(LESSER_X87.3 | FAST_STRINGS.3)),
    Bits(0x7, 0, Ecx, !(1 << 4)),
    Bits(0x7, 0, Edx, !0),
    Bits(0x7, 1, Eax, !0),
    Bits(0x7, 1, Edx, !0),
    Bits(0x7, 2, Edx, !0),
    USER_COMPONENTS,
    Bits(0xD, 0, Edx, !0),
    Bits(0xD, 1, Eax, !0),
    SUPERVISOR_COMPONENTS,
    Bits(0xD, 1, Edx, !0),
    Bits(0x4000_0001, 0, Eax, !0),
    Bits(0x8000_0001, 0, Ecx, !0),
    Bits(0x8000_0001, 0, Edx, !0),
    Bits(0x8000_0007, 0, Edx, !0),
    Bits(0x8000_0008, 0, Ebx, !0),
    Bits(0x8000_0021, 0, Eax, !0),
    Bits(0x8000_0021, 0, Ecx, !0),
];

/// Why a snapshot cannot go on on this CPU.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Mismatch {
    #[error("it was made on another vendor's CPU")]
    Vendor,
    #[error(
        "this CPU lacks features that the guest has seen (CPUID {:#x}.{}, {} bits {:#x})",
        .0.0, .0.1, format!("{:?}", .0.2).to_uppercase(), .0.3
    )]
    Lacks(Bits),
}

/// What is the same on each of its vCPUs.
pub(crate) fn for_a_new_guest(available: &[Leaf]) -> Vec<Leaf> {
    let mut cpuid = available.to_vec();
    HIDDEN.iter().for_each(|bits| bits.set(&mut cpuid, 0));
    if vendor(&cpuid) == *b"GenuineIntel" {
        LESSER_X87.set(&mut cpuid, !0);
    } else {
        ARCH_CAPABILITIES.set(&mut cpuid, 0);
    }

    let user = USER_COMPONENTS.within(&cpuid);
    let all = user | SUPERVISOR_COMPONENTS.within(&cpuid);
    let has =
        |components: u32, leaf: &Leaf| components.checked_shr(leaf.index).unwrap_or(0) & 1 == 1;
    let is_component = |leaf: &Leaf| leaf.function == 0xD && leaf.index > 1;
    cpuid.retain(|leaf| !is_component(leaf) || has(all, leaf));
    let in_area = cpuid
        .iter()
        .filter(|leaf| is_component(leaf) && has(user, leaf));
    let size = in_area
        .map(|leaf| leaf.ebx + leaf.eax)
        .max()
        .unwrap_or(SMALLEST_XSAVE);
    XSAVE_SIZES
        .iter()
        .for_each(|bits| bits.set(&mut cpuid, size));

    for leaf in cpuid
        .iter_mut()
        .filter(|leaf| HIDDEN_LEAVES.contains(&leaf.function))
    {
        (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (0, 0, 0, 0);
    }
    cpuid
}

/// Checks that a guest which has seen `saved` can go on here. One from an earlier release may have
/// seen what is now hidden, and keeps it.
pub(crate) fn check_covers(available: &[Leaf], saved: &[Leaf]) -> Result<(), Mismatch> {
    if vendor(available) != vendor(saved) {
        return Err(Mismatch::Vendor);
    }
    for &bits @ Bits(function, index, register, _) in FEATURES {
        if let lacking @ 1.. = bits.within(saved) & !bits.within(available) {
            return Err(Mismatch::Lacks(Bits(function, index, register, lacking)));
        }
    }
    Ok(())
}

/// The vector and floating-point components of the XSAVE area that a vCPU has.
pub(crate) fn xsave_components(cpuid: &[Leaf]) -> u32 {
    const X87_AND_SSE: u32 = 0b11;
    const AVX_AND_AVX_512: u32 = 0b1110_0100;
    X87_AND_SSE | USER_COMPONENTS.within(cpuid) & AVX_AND_AVX_512
}

fn vendor(cpuid: &[Leaf]) -> Vec<u8> {
    let part = |register| Bits(0, 0, register, !0).within(cpuid).to_le_bytes();
    [Ebx, Edx, Ecx].map(part).concat()
}
