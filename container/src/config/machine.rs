//! The VM's size, its Clear and its writable disks.

use std::path::PathBuf;

use memory_backend::ClearRange;
use vmm::{DiskConfig, EntropyConfig, MAX_CPUS, OnPanic, OnReboot, VmConfig};

use super::operator::{Choices, Operator};
use super::resources::Limits;
use crate::error::{Error, Result, refuse};

const MIB: usize = 1 << 20;
const DEFAULT_MEMORY: usize = 1024 * MIB;
/// What the guest's kernel needs to boot, beside a 32nd of the limit for its tables.
const FOR_THE_KERNEL: usize = 160 * MIB;
const MOST_CLEAR_PAGES: usize = 16384;
const DEFAULT_SCRATCH: usize = 16 << 30;
const SMALLEST_SCRATCH: usize = 16 * MIB;
/// The kernel says only why it fails, and skips the tests of its ciphers.
const CMDLINE: &str = "quiet loglevel=3 cryptomgr.notests";

pub(super) fn plan(limits: &Limits, choices: &Choices, operator: &Operator) -> Result<VmConfig> {
    let mut vm = VmConfig::new(PathBuf::new());
    let with_kernel = |bytes: usize| (bytes + bytes / 32 + FOR_THE_KERNEL).next_multiple_of(MIB);
    let memory = limits.memory.map(with_kernel).or(choices.memory);
    vm.memory = memory.unwrap_or(DEFAULT_MEMORY);
    let cpus = limits.cpus.map(|cpus| cpus.min(MAX_CPUS));
    vm.cpus = cpus.or(choices.cpus).unwrap_or(1);
    vm.clear_pages = ClearRange::new(vm.clear_pages().least(), MOST_CLEAR_PAGES);
    vm.cmdline = CMDLINE.into();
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
    Ok(vm)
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
                "the volume for {:?} is missing. Make it: cryptvmm disk create {} --size SIZE{}",
                volume.destination,
                volume.file.display(),
                if control::host::is_set_up() {
                    ""
                } else {
                    " --to RECIPIENT"
                }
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
