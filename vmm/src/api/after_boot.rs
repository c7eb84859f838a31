//! The requests to a VM that has been started. One that is refused changes nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use virtio_devices::balloon::Balloon;

use super::bodies::{
    BalloonUpdate, PartialDrive, PartialInterface, SnapshotCreate, StatisticsUpdate, VmState,
    VmUpdate, check_id,
};
use super::text;
use crate::config::ConfigError;
use crate::devices::{PAGES_PER_MIB, set_limits};
use crate::lifecycle::Controller;

pub(super) const NO_BALLOON: &str = "there is no balloon: PUT /balloon adds one before the boot";

type Outcome = Result<(), String>;

pub(super) fn set_state(vm: &Controller, update: VmUpdate) -> Outcome {
    match update.state {
        VmState::Paused => vm.pause().map_err(text),
        VmState::Resumed => vm.resume().map_err(text),
    }
}

pub(super) fn snapshot(vm: &Controller, to: &SnapshotCreate) -> Outcome {
    (vm.snapshot(&to.snapshot_path, &to.mem_file_path)).map_err(text)
}

pub(super) fn patch_drive(vm: &Controller, id: &str, new: PartialDrive) -> Outcome {
    check_id("drive_id", &new.drive_id, id)?;
    if new.path_on_host.is_none() && new.rate_limiter.is_none() {
        return Err("give path_on_host, rate_limiter or both".into());
    }
    let devices = vm.devices().map_err(text)?;
    let index = vm.config.lock().disks.iter().position(|disk| disk.id == id);
    let index = index.ok_or_else(|| format!("there is no drive {id:?}"))?;
    let (drive, limiter) = &devices.drives[index];
    let _changing = vm.changing.lock();
    if let Some(path) = new.path_on_host {
        drive.swap(&path).map_err(text)?;
        vm.config.lock().disks[index].path = path;
    }
    if let Some(limits) = new.rate_limiter {
        set_limits(limiter, limits);
        limits.update(&mut vm.config.lock().disks[index].rate_limiter);
    }
    Ok(())
}

pub(super) fn patch_interface(vm: &Controller, id: &str, new: PartialInterface) -> Outcome {
    check_id("iface_id", &new.iface_id, id)?;
    let (devices, mut config) = (vm.devices().map_err(text)?, vm.config.lock());
    let mut all = config.interfaces.iter_mut().zip(&devices.interfaces);
    let found = all.find(|(net, _)| net.id == id);
    let (net, [rx, tx]) = found.ok_or_else(|| format!("there is no network interface {id:?}"))?;
    for (limits, limiter, recorded) in [
        (new.rx_rate_limiter, rx, &mut net.rx_rate_limiter),
        (new.tx_rate_limiter, tx, &mut net.tx_rate_limiter),
    ] {
        if let Some(limits) = limits {
            set_limits(limiter, limits);
            limits.update(recorded);
        }
    }
    Ok(())
}

fn balloon(vm: &Controller) -> Result<Balloon, String> {
    Ok((vm.devices().map_err(text)?.balloon.clone()).ok_or(NO_BALLOON)?)
}

pub(super) fn patch_balloon(vm: &Controller, new: BalloonUpdate) -> Outcome {
    let (balloon, mut config) = (balloon(vm)?, vm.config.lock());
    if new.amount_mib as usize > config.memory >> 20 {
        return Err(ConfigError::Balloon(new.amount_mib).to_string());
    }
    balloon.set_target(new.amount_mib * PAGES_PER_MIB);
    (config.balloon.iter_mut()).for_each(|settings| settings.amount_mib = new.amount_mib);
    Ok(())
}

pub(super) fn patch_statistics(vm: &Controller, new: StatisticsUpdate) -> Outcome {
    let (balloon, mut config) = (balloon(vm)?, vm.config.lock());
    let seconds = new.stats_polling_interval_s;
    (balloon.set_stats_interval(Duration::from_secs(seconds.into()))).map_err(text)?;
    (config.balloon.iter_mut()).for_each(|settings| settings.stats_polling_interval_s = seconds);
    Ok(())
}

pub(super) fn statistics(vm: &Controller) -> Result<BTreeMap<&'static str, u64>, String> {
    let balloon = balloon(vm)?;
    let (options, actual) = (balloon.options(), balloon.actual_pages());
    if options.stats_interval.is_zero() {
        return Err("the balloon has no statistics: its stats_polling_interval_s is 0".into());
    }
    let sizes = [
        ("target_pages", options.target_pages),
        ("actual_pages", actual),
        ("target_mib", options.target_pages / PAGES_PER_MIB),
        ("actual_mib", actual / PAGES_PER_MIB),
    ];
    let sizes = sizes.map(|(name, size)| (name, size.into()));
    Ok(balloon.statistics().into_iter().chain(sizes).collect())
}
