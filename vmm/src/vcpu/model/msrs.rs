//! Which model-specific registers a snapshot takes, and how they go back.

use std::ops::RangeInclusive;

use kvm_bindings::kvm_msr_entry as Msr;

use super::Leaf;
use super::features::AMD_COUNTERS;

pub(crate) const TSC: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6E0;
/// KVM has these, but does not list them.
const MTRRS: [RangeInclusive<u32>; 5] = [
    0x200..=0x20F,
    0x250..=0x250,
    0x258..=0x259,
    0x268..=0x26F,
    0x2FF..=0x2FF,
];
/// KVM lists these, but they are of features that no guest is offered, and another model may refuse
/// their values: the abilities of Intel's counters and of VMX, and Hyper-V.
const NOT_THE_GUESTS: [RangeInclusive<u32>; 3] =
    [0x345..=0x345, 0x480..=0x493, 0x4000_0000..=0x4000_01FF];
/// Every AMD CPU has these four and their selectors, with no bit in CPUID.
const AMD_LEGACY_COUNTERS: RangeInclusive<u32> = 0xC001_0000..=0xC001_0007;

/// Those to save, given KVM's list.
pub(crate) fn to_save(listed: &[u32]) -> Vec<u32> {
    let listed = listed.iter().copied().filter(|&index| is_the_guests(index));
    listed.chain(MTRRS.into_iter().flatten()).collect()
}

/// The writes that turn `fresh` into `saved`, once the TSC is back. Only those that differ: some are
/// read-only, and some act on any write.
pub(crate) fn to_restore(saved: &[Msr], fresh: &[Msr]) -> Vec<(u32, u64)> {
    let write = |&Msr { index, data, .. }| match (index, data) {
        (TSC, _) => None,
        // The timer may have fired after the APIC was read. One tick too many is harmless.
        (TSC_DEADLINE, 0) => Some((index, value(saved, TSC))),
        _ => (is_the_guests(index) && data != value(fresh, index)).then_some((index, data)),
    };
    let mut writes: Vec<_> = saved.iter().filter_map(write).collect();
    // It starts a timer, so it comes last.
    writes.sort_by_key(|&(index, _)| index == TSC_DEADLINE);
    writes
}

/// Whether a saved guest counts on performance counters, as earlier releases gave them on AMD.
pub(crate) fn needs_counters(cpuid: &[Leaf], saved: &[Msr]) -> bool {
    let is_in_use = |msr: &Msr| AMD_LEGACY_COUNTERS.contains(&msr.index) && msr.data != 0;
    AMD_COUNTERS.within(cpuid) != 0 || saved.iter().any(is_in_use)
}

/// How far a vCPU's TSC is to be ahead of the first one's. They were read one after another, so
/// less than a second is no difference that the guest has made.
pub(crate) fn tsc_lead(saved: u64, saved_of_first: u64, khz: u32) -> u64 {
    let lead = saved.wrapping_sub(saved_of_first);
    let is_real = lead.cast_signed().unsigned_abs() >= u64::from(khz) * 1000;
    if is_real { lead } else { 0 }
}

pub(crate) fn value(msrs: &[Msr], index: u32) -> u64 {
    let found = msrs.iter().find(|msr| msr.index == index);
    found.map_or(0, |msr| msr.data)
}

fn is_the_guests(index: u32) -> bool {
    !NOT_THE_GUESTS.iter().any(|range| range.contains(&index))
}
