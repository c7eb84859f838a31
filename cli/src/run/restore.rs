//! `cryptvmm run --restore`

use std::path::Path;

use anyhow::{Result, bail, ensure};
use vmm::snapshot::{Backup, SavedVm};
use vmm::{Dialect, VmConfig};

use crate::Usage;

/// Opens the snapshot or the backup, and returns its machine with the disks, taps, ports and socket that are `given`.
pub fn open(path: &Path, given: VmConfig) -> Result<(VmConfig, SavedVm)> {
    let backup = Backup::at(path);
    let unwrap = |wrapped: &str| Ok(given.disk_keys.unwrap(wrapped)?);
    let mut saved = SavedVm::open_one_file(
        &backup.as_ref().map_or(path.into(), Backup::snapshot),
        unwrap,
    )?;
    (saved.resume, saved.advance_clock) = (true, true);

    let mut config = saved.config();
    backup.inspect(|it| it.give_disks(&mut config));
    for (flag, given, saved) in [
        ("--disk", given.disks.len(), config.disks.len()),
        ("--tap", given.taps.len(), config.interfaces.len()),
        (
            "--vsock",
            given.vsock.iter().len(),
            config.vsock.iter().len(),
        ),
    ] {
        if given != 0 && given != saved {
            bail!(Usage(format!(
                "the snapshot has {saved} of what {flag} gives. Give as many, in their order, or none."
            )));
        }
    }
    for (disk, new) in config.disks.iter_mut().zip(given.disks) {
        let name = new.path.display();
        let has_other_sectors = new.sector_size.is_some() && new.sector_size != disk.sector_size;
        if new.read_only && !disk.read_only {
            let problem = format!("the saved guest writes to its disk, so {name} cannot be ,ro");
            bail!(Usage(problem));
        } else if new.is_plain && disk.must_be_encrypted || has_other_sectors {
            bail!(Usage(format!(
                "the saved guest must see {name} as it did before. Leave out ,plain and ,sector."
            )));
        }
        (disk.is_plain, disk.is_public) = (new.is_plain, new.is_public);
        disk.header = new.header.or(disk.header.take());
        disk.use_copy(new.path);
    }
    for (interface, tap) in config.interfaces.iter_mut().zip(given.taps) {
        interface.tap = tap;
    }
    if let Some((vsock, new)) = config.vsock.as_mut().zip(given.vsock) {
        vsock.uds_path = new.uds_path;
    }
    if !given.publish.is_empty() {
        let problem = "the saved VM had no --publish, so it has no interface for one";
        ensure!(!config.publish.is_empty(), Usage(problem.into()));
        config.publish = given.publish;
    }
    (config.api_sock, config.disk_keys) = (given.api_sock, given.disk_keys);
    (config.dialect, config.disk_keys_must_open) = (Dialect::Cryptvmm, true);
    (config.on_panic, config.scratch_folder) = (given.on_panic, given.scratch_folder);
    Ok((config, saved))
}
