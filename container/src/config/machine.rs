//! The VM's size, its Clear and its keys.

use std::path::PathBuf;

use memory_backend::{ClearRange, PAGE_SIZE};
use vmm::{BalloonConfig, EntropyConfig, MAX_CPUS, OnPanic, OnReboot, VmConfig};

use super::operator::{Choices, Operator};
use super::resources::Limits;
use super::sandbox::InPod;
use super::storage::Storage;
use crate::error::{Error, Result, refuse};
use crate::words::in_annotations;

const MIB: usize = 1 << 20;
const DEFAULT_MEMORY: usize = 1024 * MIB;
/// What the guest's kernel needs to boot, beside a 32nd of the limit for its tables.
const FOR_THE_KERNEL: usize = 160 * MIB;
/// What the processes of a pod need on the host, beside its RAM and its Clear.
const FOR_THE_HOST: usize = 32 * MIB;
const MOST_CLEAR_PAGES: usize = 16384;
const BAYS_OF_A_POD: usize = 48;
/// The kernel says only why it fails, skips the tests of its ciphers, and seldom wakes an idle guest.
const CMDLINE: &str = "quiet loglevel=3 cryptomgr.notests nowatchdog tsc=nowatchdog \
                       sysctl.vm.compaction_proactiveness=0 sysctl.vm.stat_interval=30";

pub(super) fn plan(
    limits: &Limits,
    choices: &Choices,
    operator: &Operator,
    storage: &Storage,
    pod: Option<&InPod>,
) -> Result<VmConfig> {
    let mut vm = VmConfig::new(PathBuf::new());
    let with_kernel = |bytes: usize| {
        let bytes = bytes.min(usize::MAX / 2);
        (bytes + bytes / 32 + FOR_THE_KERNEL).next_multiple_of(MIB)
    };
    let memory = match pod.map(|it| it.memory) {
        None => limits.memory.map(with_kernel).or(choices.memory),
        Some((0, _)) => choices.memory,
        Some((known, room)) if room.is_some() || choices.memory.is_some() => {
            choices.memory.max(Some(with_kernel(known)))
        }
        Some((known, _)) => Some(with_kernel(known) - FOR_THE_KERNEL + DEFAULT_MEMORY),
    };
    vm.memory = memory.unwrap_or(DEFAULT_MEMORY);
    let needed = pod.map_or(limits.cpus, |it| it.cpus);
    let needed = needed.map(|cpus| cpus.min(MAX_CPUS));
    let cpus = if pod.is_some() {
        needed.max(choices.cpus)
    } else {
        needed.or(choices.cpus)
    };
    vm.cpus = cpus.unwrap_or(1);
    vm.clear_pages = ClearRange::new(vm.clear_pages().least(), MOST_CLEAR_PAGES);
    vm.cmdline = CMDLINE.into();
    vm.entropy = Some(EntropyConfig::default());
    vm.balloon = Some(BalloonConfig::default());
    vm.bays = storage.device_count().max(pod.map_or(0, |_| BAYS_OF_A_POD));
    vm.scratch_folder = operator.scratch_folder.clone();
    if let Some(volumes) = &operator.volumes {
        vm.disk_keys.identity = volumes.identity.clone();
        vm.disk_keys.passphrase_file = volumes.passphrase_file.clone();
        vm.disk_keys.or_keyring = true;
    }
    choices
        .settings
        .apply_to(&mut vm)
        .map_err(|error| Error::Refused(in_annotations(error)))?;
    if let Some(room) = pod.and_then(|it| it.memory.1) {
        vm.memory = vm.memory.min(fitting_in(room, &vm));
    }
    // To start a container again is the engine's job.
    (vm.on_reboot, vm.on_panic) = (OnReboot::Exit, OnPanic::Fail);
    vm.validate()
        .map_err(|error| Error::Refused(in_annotations(error)))?;
    if vm.memory < FOR_THE_KERNEL {
        return refuse(format_args!(
            "cryptvmm.memory is too small. Use at least {}M.",
            FOR_THE_KERNEL / MIB
        ));
    }
    Ok(vm)
}

/// The most RAM that keeps `vm` within `room` on the host, which would otherwise kill the whole pod.
/// Tags and page tables take under a 64th.
fn fitting_in(room: usize, vm: &VmConfig) -> usize {
    let clear = vm.clear_pages().most().min(MOST_CLEAR_PAGES) * PAGE_SIZE;
    let left = room.saturating_sub(clear + FOR_THE_HOST + room / 64);
    (left - left % MIB).max(FOR_THE_KERNEL)
}
