//! The CPU that the guest sees, as pure functions of what the host's KVM offers. So they can be tested
//! on descriptions of CPUs that we cannot run on.

mod features;
pub(crate) mod msrs;
#[cfg(test)]
mod tests;
mod topology;

pub(crate) use features::{check_covers, for_a_new_guest, xsave_components};
pub(crate) use topology::for_vcpu;

/// One leaf or subleaf of CPUID.
pub(crate) type Leaf = kvm_bindings::kvm_cpuid_entry2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

impl Register {
    fn of(self, leaf: &mut Leaf) -> &mut u32 {
        match self {
            Self::Eax => &mut leaf.eax,
            Self::Ebx => &mut leaf.ebx,
            Self::Ecx => &mut leaf.ecx,
            Self::Edx => &mut leaf.edx,
        }
    }
}

/// Some bits of CPUID: the leaf, the subleaf, the register and a mask.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Bits(u32, u32, Register, u32);

impl Bits {
    /// Those of them that `cpuid` has.
    fn within(self, cpuid: &[Leaf]) -> u32 {
        let found = cpuid
            .iter()
            .find(|leaf| (leaf.function, leaf.index) == (self.0, self.1));
        found.map_or(0, |leaf| *self.2.of(&mut leaf.clone()) & self.3)
    }

    fn set(self, cpuid: &mut [Leaf], value: u32) {
        for leaf in cpuid
            .iter_mut()
            .filter(|leaf| (leaf.function, leaf.index) == (self.0, self.1))
        {
            let register = self.2.of(leaf);
            *register = *register & !self.3 | value & self.3;
        }
    }
}

const HYPERVISOR: Bits = Bits(0x1, 0, Register::Ecx, 1 << 31);
const DEADLINE_TIMER: Bits = Bits(0x1, 0, Register::Ecx, 1 << 24);

/// All that a guest could be given here: the list of `KVM_GET_SUPPORTED_CPUID`, and what KVM
/// provides without listing it.
pub(crate) fn available(supported: &[Leaf], has_deadline_timer: bool) -> Vec<Leaf> {
    let mut cpuid = supported.to_vec();
    HYPERVISOR.set(&mut cpuid, !0);
    if has_deadline_timer {
        DEADLINE_TIMER.set(&mut cpuid, !0);
    }
    cpuid
}
