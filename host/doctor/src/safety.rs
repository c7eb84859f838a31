//! Where could this host leave plaintext that cryptvmm cannot reach?

use std::fs::File;
use std::io::ErrorKind;

use memory_backend::host::TPM;
use memory_backend::{KeyRoot, host};

use super::{Check, Verdict, read};

pub(super) fn checks() -> Vec<Check> {
    let has_iommu = std::fs::read_dir("/sys/class/iommu").is_ok_and(|mut all| all.next().is_some());
    let can_hibernate = read("/sys/power/state").contains("disk") && host::has_swap();
    let mut checks = left_behind();
    checks.extend([
        tpm(),
        judge(
            "secret memory",
            host::has_secret_memory(),
            "keys go in memfd_secret memory",
            "no memfd_secret: keys go in ordinary locked memory",
        ),
        judge(
            "hibernation",
            !can_hibernate,
            "not possible now",
            "possible: it writes Clear, and any keys outside memfd_secret, to disk",
        ),
        judge(
            "crash dumps",
            read("/sys/kernel/kexec_crash_loaded") != "1",
            "no crash kernel is loaded",
            "kdump is on: a host crash writes Clear and the keys to disk",
        ),
        judge(
            "iommu",
            has_iommu,
            "present, so the kernel can limit devices' DMA",
            "none: any device that can do DMA can read Clear and the keys",
        ),
        judge(
            "outer host",
            !is_in_a_vm(),
            "no hypervisor shows itself",
            "this host is a VM: a root in the CPU is only as safe as the outer host's memory",
        ),
    ]);
    checks
}

/// With the root in the CPU the key module holds every frame, and these settings do not matter.
fn left_behind() -> Vec<Check> {
    let has_chosen_another = matches!(KeyRoot::chosen(), Ok(Some(root)) if root != KeyRoot::Cpu);
    if !has_chosen_another {
        let detail = "with the root in the CPU, the key module keeps them in place and wipes them";
        return vec![Check::new("frames", Verdict::Ok, detail)];
    }
    let mut init_on_free = judge(
        "init_on_free",
        setup::wipes_freed_pages(),
        "the kernel wipes the frames that it frees",
        "off: with this root, the OOM killer or a kill of the cgroup leaves Clear in free frames",
    );
    let mut compaction = judge(
        "compaction",
        read("/proc/sys/vm/compact_unevictable_allowed") != "1",
        "the kernel does not compact locked pages, but a cpuset or CMA may still move them",
        "vm.compact_unevictable_allowed is 1: the kernel may copy frames that no pipe holds",
    );
    for check in [&mut init_on_free, &mut compaction] {
        check.fix = (check.status != Verdict::Ok).then(String::new);
    }
    let balancing = numa_balancing(&read("/proc/sys/kernel/numa_balancing"));
    vec![init_on_free, compaction, balancing]
}

/// Whether this host is itself a guest, whose hypervisor keeps its debug registers in RAM.
pub fn is_in_a_vm() -> bool {
    let cpuinfo = read("/proc/cpuinfo");
    let flags = cpuinfo.lines().find(|line| line.starts_with("flags"));
    flags.is_some_and(|flags| flags.split_whitespace().any(|flag| flag == "hypervisor"))
}

/// The balancer passes over Clear and the keys, but not over the stacks on which the cipher runs.
/// A kernel with no balancer has no `setting`.
fn numa_balancing(setting: &str) -> Check {
    let is_off = matches!(setting, "" | "0");
    judge(
        "numa balancing",
        is_off,
        "the kernel does not move frames between nodes by itself",
        "kernel.numa_balancing is on: it may copy the cipher's stack, and Clear too where mbind is denied",
    )
}

fn tpm() -> Check {
    match File::options().read(true).write(true).open(TPM) {
        Ok(_) => Check::new(
            "tpm",
            Verdict::Ok,
            "--key-root tpm can keep the root out of RAM",
        ),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            let detail = format!("this user may not open {TPM}, as --key-root tpm must");
            let check = Check::new("tpm", Verdict::Warn, detail);
            match KeyRoot::chosen() {
                Ok(Some(KeyRoot::Tpm(_))) => check.fixable(),
                _ => check,
            }
        }
        Err(_) => Check::new("tpm", Verdict::Warn, "no TPM 2.0, so no --key-root tpm"),
    }
}

fn judge(name: &'static str, is_good: bool, good: &str, bad: &str) -> Check {
    if is_good {
        Check::new(name, Verdict::Ok, good)
    } else {
        Check::new(name, Verdict::Warn, bad)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_mode_of_numa_balancing_is_reported() {
        let is_ok = |setting| numa_balancing(setting).status == Verdict::Ok;
        assert_eq!(["", "0"].map(is_ok), [true; 2]);
        assert_eq!(["1", "2", "3"].map(is_ok), [false; 3]);
    }
}
