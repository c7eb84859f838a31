//! Whether this host has a KVM that is safe to use.

use std::{fs, io};

use kvm_ioctls::Kvm;

/// Why KVM cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum KvmError {
    /// `/proc/cpuinfo` shows neither `vmx` nor `svm`.
    #[error("no usable KVM: this CPU offers no hardware virtualisation (no vmx or svm flag)")]
    NoHardware,
    /// The kernel's module is not loaded.
    #[error("no usable KVM: /dev/kvm does not exist")]
    NoDriver {
        /// The module for this CPU.
        module: &'static str,
    },
    /// `/dev/kvm` cannot be opened.
    #[error("cannot open /dev/kvm: {0}")]
    Open(io::Error),
}

/// Checks that this process could start a VM. It creates none.
pub fn check() -> Result<(), KvmError> {
    open().map(drop)
}

pub(crate) fn open() -> Result<Kvm, KvmError> {
    // Without either flag, a /dev/kvm is a software one such as PVM. Those are made for special
    // guests, and a stock kernel can bring the host down, so it is not even opened.
    let module = fs::read_to_string("/proc/cpuinfo")
        .map_or_else(|_| module_for_this_cpu(), |cpuinfo| module_for(&cpuinfo))
        .ok_or(KvmError::NoHardware)?;
    Kvm::new().map_err(|error| match error.errno() {
        libc::ENOENT | libc::ENODEV | libc::ENXIO => KvmError::NoDriver { module },
        _ => KvmError::Open(error.into()),
    })
}

fn module_for(cpuinfo: &str) -> Option<&'static str> {
    let flags = cpuinfo.lines().find(|line| line.starts_with("flags"))?;
    flags.split_whitespace().find_map(|flag| match flag {
        "vmx" => Some("kvm_intel"),
        "svm" => Some("kvm_amd"),
        _ => None,
    })
}

/// For a jail, which has no `/proc`.
fn module_for_this_cpu() -> Option<&'static str> {
    let cpu = raw_cpuid::CpuId::new();
    let has_vmx = cpu.get_feature_info().is_some_and(|leaf| leaf.has_vmx());
    let has_svm =
        (cpu.get_extended_processor_and_feature_identifiers()).is_some_and(|l| l.has_svm());
    (has_vmx.then_some("kvm_intel")).or(has_svm.then_some("kvm_amd"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_vmx_or_svm_flag_counts() {
        assert_eq!(module_for("flags\t: fpu vmx sse\n"), Some("kvm_intel"));
        assert_eq!(
            module_for("model name: vmx\nflags\t: fpu svm\n"),
            Some("kvm_amd")
        );
        assert_eq!(module_for("flags\t: svm_lock vmmcall hypervisor\n"), None);
        assert_eq!(module_for(""), None);
    }
}
