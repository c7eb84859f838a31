//! The VM's size, its Clear and its writable disks.

use std::path::PathBuf;

use oci_spec::runtime::{LinuxCpu, LinuxResources};
use vmm::{DiskConfig, EntropyConfig, MAX_CPUS, OnPanic, OnReboot, VmConfig};

use super::operator::{Choices, Operator};
use crate::error::{Error, Result, refuse};

const MIB: usize = 1 << 20;
const DEFAULT_MEMORY: usize = 1024 * MIB;
/// What the guest's kernel needs to boot, beside a 32nd of the limit for its tables.
const FOR_THE_KERNEL: usize = 160 * MIB;
const DEFAULT_CLEAR_PAGES: usize = 16384;
const DEFAULT_SCRATCH: usize = 16 << 30;
const SMALLEST_SCRATCH: usize = 16 * MIB;
/// The kernel says only why it fails, and skips the tests of its ciphers.
const CMDLINE: &str = "quiet loglevel=3 cryptomgr.notests";

/// The machine, and the files of the container's cgroup in the guest.
pub(super) fn plan(
    resources: Option<&LinuxResources>,
    choices: &Choices,
    operator: &Operator,
) -> Result<(VmConfig, Vec<(String, String)>)> {
    let (mut vm, mut limits) = (VmConfig::new(PathBuf::new()), Vec::new());
    let positive = |number: i64| usize::try_from(number).ok().filter(|&number| number > 0);
    let resources = resources.cloned().unwrap_or_default();
    let mut limit = |name: &str, value: String| limits.push((name.to_owned(), value));

    vm.memory = choices.memory.unwrap_or(DEFAULT_MEMORY);
    if let Some(bytes) = resources
        .memory()
        .and_then(|memory| positive(memory.limit()?))
    {
        vm.memory = (bytes + bytes / 32 + FOR_THE_KERNEL).next_multiple_of(MIB);
        limit("memory.max", bytes.to_string());
    }
    let cpu = resources.cpu().clone().unwrap_or_default();
    let period = cpu
        .period()
        .and_then(|period| positive(period.try_into().ok()?));
    let quota = cpu.quota().and_then(positive).zip(period.or(Some(100_000)));
    let by_quota = quota.map(|(quota, period)| {
        limit("cpu.max", format!("{quota} {period}"));
        quota.div_ceil(period)
    });
    let by_engine = by_quota.into_iter().chain(cpus_in_set(&cpu)?).min();
    vm.cpus = by_engine
        .map(|cpus| cpus.min(MAX_CPUS))
        .or(choices.cpus)
        .unwrap_or(1);
    if let Some(pids) = resources.pids().and_then(|pids| positive(pids.limit())) {
        limit("pids.max", pids.min(4 << 20).to_string());
    }

    (vm.cmdline, vm.clear_pages) = (CMDLINE.into(), Some(DEFAULT_CLEAR_PAGES));
    vm.entropy = Some(EntropyConfig::default());
    add_disks(&mut vm, choices, operator)?;
    choices
        .settings
        .apply_to(&mut vm)
        .map_err(|error| Error::Refused(error.to_string()))?;
    // To start a container again is the engine's job.
    (vm.on_reboot, vm.on_panic) = (OnReboot::Exit, OnPanic::Fail);
    vm.validate()
        .map_err(|error| Error::Refused(error.to_string()))?;
    if vm.memory < FOR_THE_KERNEL {
        return refuse(format_args!(
            "cryptvmm.memory is too small. Use at least {}M.",
            FOR_THE_KERNEL / MIB
        ));
    }
    Ok((vm, limits))
}

/// How many CPUs a list such as `0-2,7` has.
fn cpus_in_set(cpu: &LinuxCpu) -> Result<Option<usize>> {
    let Some(list) = cpu.cpus().as_deref().filter(|list| !list.is_empty()) else {
        return Ok(None);
    };
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let [first, last] = [first, last].map(|number| number.trim().parse::<u16>().ok());
        Some(usize::from(last?.checked_sub(first?)?) + 1)
    };
    match list.split(',').map(count).sum() {
        None => refuse(format_args!(
            "linux.resources.cpu.cpus: {list:?} is not a list of CPUs"
        )),
        cpus => Ok(cpus),
    }
}

fn add_disks(vm: &mut VmConfig, choices: &Choices, operator: &Operator) -> Result<()> {
    let scratch = choices.scratch_size.unwrap_or(DEFAULT_SCRATCH);
    if scratch < SMALLEST_SCRATCH {
        return refuse("cryptvmm.scratch_size is too small. Use at least 16M.");
    }
    vm.disks
        .push(DiskConfig::scratch((scratch - scratch % MIB) as u64));
    vm.scratch_folder = operator.scratch_folder.clone();
    for volume in &choices.volumes {
        if !volume.file.exists() {
            return refuse(format_args!(
                "the volume for {:?} is missing. Make it: cryptvmm disk create {} --size SIZE --to RECIPIENT",
                volume.destination,
                volume.file.display()
            ));
        }
        let mut disk = DiskConfig::new(&volume.file, volume.read_only);
        disk.must_be_encrypted = true;
        vm.disks.push(disk);
    }
    if let Some(volumes) = operator
        .volumes
        .as_ref()
        .filter(|_| !choices.volumes.is_empty())
    {
        vm.disk_keys.identity = volumes.identity.clone();
        vm.disk_keys.passphrase_file = volumes.passphrase_file.clone();
    }
    Ok(())
}
