//! `cryptvmm run --restore`

use std::path::Path;

use anyhow::{Result, anyhow};
use vmm::snapshot::SavedVm;
use vmm::{Dialect, VmConfig};

use crate::Usage;

/// Opens the snapshot, and returns its machine with the disks, taps, ports and socket that are `given`.
pub fn open(path: &Path, given: VmConfig) -> Result<(VmConfig, SavedVm)> {
    let unwrap = |wrapped: &str| given.disk_keys.unwrap(wrapped).map_err(|e| e.to_string());
    let mut saved = SavedVm::open_one_file(path, unwrap).map_err(|error| anyhow!(error))?;
    (saved.resume, saved.advance_clock) = (true, true);

    let mut config = saved.config();
    let check = |flag: &str, given: usize, saved: usize| {
        if given == 0 || given == saved {
            return Ok(());
        }
        Err(Usage(format!(
            "the snapshot has {saved} of what {flag} gives. Give as many, in their order, or none."
        )))
    };
    check("--disk", given.disks.len(), config.disks.len())?;
    check("--tap", given.taps.len(), config.interfaces.len())?;
    check(
        "--vsock",
        given.vsock.iter().len(),
        config.vsock.iter().len(),
    )?;
    for (disk, new) in config.disks.iter_mut().zip(given.disks) {
        if new.read_only && !disk.read_only {
            let name = new.path.display();
            return Err(Usage(format!(
                "the saved guest writes to its disk, so {name} cannot be ,ro"
            ))
            .into());
        }
        if new.is_plain && disk.must_be_encrypted
            || new
                .sector_size
                .is_some_and(|it| Some(it) != disk.sector_size)
        {
            let name = new.path.display();
            return Err(Usage(format!(
                "the saved guest must see {name} as it did before. Leave out ,plain and ,sector."
            ))
            .into());
        }
        disk.is_plain = new.is_plain;
        disk.use_copy(new.path);
    }
    for (interface, tap) in config.interfaces.iter_mut().zip(given.taps) {
        interface.tap = tap;
    }
    if let Some((vsock, new)) = config.vsock.as_mut().zip(given.vsock) {
        vsock.uds_path = new.uds_path;
    }
    if !given.publish.is_empty() {
        if config.publish.is_empty() {
            return Err(Usage(
                "the saved VM had no --publish, so it has no interface for one".into(),
            )
            .into());
        }
        config.publish = given.publish;
    }
    (config.api_sock, config.disk_keys) = (given.api_sock, given.disk_keys);
    (config.dialect, config.disk_keys_must_open) = (Dialect::Cryptvmm, true);
    config.on_panic = given.on_panic;
    Ok((config, saved))
}
