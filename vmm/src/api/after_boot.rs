//! The requests to a VM that has been started. One that is refused changes nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use luks::Origin;
use virtio_devices::balloon::Balloon;

use super::bodies::{
    BalloonUpdate, PartialDrive, PartialInterface, StatisticsUpdate, check_same_id,
};
use super::refusal::{Outcome, Refusal};
use crate::config::{ConfigError, Medium};
use crate::devices::{PAGES_PER_MIB, set_limits};
use crate::lifecycle::Controller;

pub(super) fn patch_drive(vm: &Controller, id: &str, new: PartialDrive) -> Outcome {
    check_same_id("drive_id", &new.drive_id, id)?;
    if new.path_on_host.is_none() && new.rate_limiter.is_none() {
        return Err(Refusal::Give("path_on_host, rate_limiter or both"));
    }
    let devices = vm.devices()?;
    let index = vm.config.lock().disks.iter().position(|disk| disk.id == id);
    let index = index.ok_or_else(|| Refusal::NoDevice("drive", id.into()))?;
    let handle = &devices.drives[index];
    let _changing = vm.changing.lock();
    if let Some(path) = new.path_on_host {
        let config = vm.config.lock().clone();
        let (mut disk, old) = (config.disks[index].clone(), handle.drive.disk());
        if !old.is_at(&path) {
            // What was said of the file before does not hold for this one.
            (disk.is_plain, disk.is_public) = (false, false);
            (disk.stamp, disk.header) = (None, None);
        } else if old.is_claimed() {
            disk.is_plain |= disk
                .stamp
                .take()
                .is_some_and(|it| it.luks == Some(Origin::Ours));
        }
        (disk.path, disk.medium, disk.must_be_encrypted) = (path, Medium::Path, false);
        handle.swap(&disk, &config)?;
        disk.must_be_encrypted = handle.drive.is_encrypted();
        vm.config.lock().disks[index] = disk;
    }
    if let Some(limits) = new.rate_limiter {
        set_limits(&handle.limiter, limits);
        limits.update(&mut vm.config.lock().disks[index].rate_limiter);
    }
    Ok(())
}

pub(super) fn patch_interface(vm: &Controller, id: &str, new: PartialInterface) -> Outcome {
    check_same_id("iface_id", &new.iface_id, id)?;
    let (devices, mut config) = (vm.devices()?, vm.config.lock());
    let mut all = config.interfaces.iter_mut().zip(&devices.interfaces);
    let found = all.find(|(net, _)| net.id == id);
    let (net, [rx, tx]) = found.ok_or_else(|| Refusal::NoDevice("network interface", id.into()))?;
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

fn balloon(vm: &Controller) -> Outcome<Balloon> {
    vm.devices()?.balloon.clone().ok_or(Refusal::NoBalloon)
}

pub(super) fn patch_balloon(vm: &Controller, new: BalloonUpdate) -> Outcome {
    let (balloon, mut config) = (balloon(vm)?, vm.config.lock());
    if new.amount_mib as usize > config.memory >> 20 {
        return Err(ConfigError::Balloon(new.amount_mib).into());
    }
    balloon.set_target(new.amount_mib * PAGES_PER_MIB);
    (config.balloon.iter_mut()).for_each(|settings| settings.amount_mib = new.amount_mib);
    Ok(())
}

pub(super) fn patch_statistics(vm: &Controller, new: StatisticsUpdate) -> Outcome {
    let (balloon, mut config) = (balloon(vm)?, vm.config.lock());
    let seconds = new.stats_polling_interval_s;
    balloon.set_stats_interval(Duration::from_secs(seconds.into()))?;
    (config.balloon.iter_mut()).for_each(|settings| settings.stats_polling_interval_s = seconds);
    Ok(())
}

pub(super) fn statistics(vm: &Controller) -> Outcome<BTreeMap<&'static str, u64>> {
    let balloon = balloon(vm)?;
    let (options, actual) = (balloon.options(), balloon.actual_pages());
    if options.stats_interval.is_zero() {
        return Err(Refusal::NoStatistics);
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
