//! Opens a VM's disk, with its key if it is for us to decrypt.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use luks::{KEY_BYTES, Layout, ReadAt, Xts};
use memory_backend::{LockKey, Memory, PAGE_SIZE, Secret, scrubbed_deeply};
use virtio_devices::balloon::Discard;
use virtio_devices::block::{Disk, DiskError, Encryption};

use super::key::{self, Key};
use super::pump::{Pump, Sink};
use super::{partitions, stamp};
use crate::config::{DiskConfig, KeyFile, Medium, VmConfig};

/// Unlike `/tmp`, it is on a disk.
const SCRATCH_FOLDER: &str = "/var/tmp";

/// A disk whose key, if it has one, has yet to be sealed.
pub(crate) struct Opened {
    disk: Disk,
    path: PathBuf,
    key: Option<Key>,
    /// The size of sector that its partition table is for.
    pub(crate) sector_size: Option<u32>,
}

/// A VM that starts paused does not claim its disks yet, so that a clone can be given others while
/// its source runs.
pub(crate) fn open(
    config: &DiskConfig,
    vm: &VmConfig,
    is_paused: bool,
) -> Result<Opened, DiskError> {
    let path = &config.path;
    let disk = match &config.medium {
        Medium::Path if is_paused => Disk::open_unclaimed(path, config.read_only)?,
        Medium::Path => Disk::open(path, config.read_only)?,
        Medium::Served(source) => {
            return Ok(Opened::plain(Disk::served(source.clone(), path), path));
        }
        Medium::Scratch(size) => {
            let folder = vm.scratch_folder.as_deref();
            let folder = folder.unwrap_or(SCRATCH_FOLDER.as_ref());
            let failed = |cause| DiskError::new(path, format!("{}: {cause}", folder.display()));
            let opened = scratch(folder, *size, path).map_err(failed)?;
            if config.stamp.is_some() {
                opened.fill_from_backup(config, vm)?;
            }
            return Ok(opened);
        }
    };
    if !is_paused {
        stamp::check(&disk, config, vm.dialect)?;
    }
    unlock(disk, (config, vm), false)
}

/// For a disk that is claimed only now, and may be another file than at the start.
pub(crate) fn check_restored(
    disk: &Disk,
    config: &DiskConfig,
    vm: &VmConfig,
) -> Result<(), DiskError> {
    stamp::check(disk, config, vm.dialect)?;
    match config.must_be_encrypted {
        true => Ok(()),
        false => key::find(disk, (config, vm), false).map(drop),
    }
}

fn scratch(folder: &Path, size: u64, name: &Path) -> Result<Opened, Box<dyn Error>> {
    let (file, mut bytes) = (tempfile::tempfile_in(folder)?, Secret::new(KEY_BYTES)?);
    file.set_len(
        size.checked_next_multiple_of(PAGE_SIZE as u64)
            .unwrap_or(u64::MAX),
    )?;
    for half in bytes.chunks_mut(KEY_BYTES / 2) {
        scrubbed_deeply(|| LockKey::generate().map(|new| half.copy_from_slice(new.expose())))?;
    }
    let layout = Layout {
        offset: 0,
        len: None,
        sector: 512,
        first_tweak: 0,
    };
    Ok(Opened::made(Disk::in_file(file, name)?, layout, bytes))
}

/// Gets the disk's key, unless the guest is to have it as it is. See [`key::find`].
pub(crate) fn unlock(
    disk: Disk,
    (config, vm): (&DiskConfig, &VmConfig),
    guest_has_it: bool,
) -> Result<Opened, DiskError> {
    let key = key::find(&disk, (config, vm), guest_has_it)?;
    if config.is_public && key.is_some() {
        let problem = "it is encrypted, so what it holds is not public. Leave out ,public.";
        return Err(DiskError::new(&config.path, problem));
    }
    let disk = disk.public_if(config.is_public);
    let sector_size = partitions::sector_size(&disk, key.as_ref());
    Ok(Opened {
        sector_size: sector_size.map_err(|error| DiskError::new(&config.path, error))?,
        key,
        ..Opened::plain(disk, &config.path)
    })
}

impl Opened {
    fn plain(disk: Disk, path: &Path) -> Self {
        Self {
            disk,
            path: path.into(),
            key: None,
            sector_size: None,
        }
    }

    /// Gives a scratch disk the data of its copy. It has a key of its own again, which dies with this VM.
    fn fill_from_backup(&self, config: &DiskConfig, vm: &VmConfig) -> Result<(), DiskError> {
        let Some(new) = self.key.as_ref().filter(|_| config.is_copy) else {
            return Err(DiskError::new(
                &config.path,
                "its copy is missing. Give --restore the backup's folder.",
            ));
        };
        let copy = Disk::open(&config.path, true)?;
        let (old, len) = (key::of(&copy, None, &vm.disk_keys)?, self.disk.size());
        if copy.size() != old.layout.offset + len || old.layout.sector != new.layout.sector {
            return Err(DiskError::new(
                &config.path,
                "it has not the size of the scratch disk",
            ));
        }
        let cipher = |bytes: &mut [u8], offset| {
            let xts = |key: &Key| Xts::new(&key.bytes, key.layout.sector);
            scrubbed_deeply(|| xts(&old).hand_over(&xts(new), bytes, offset / 512));
            Ok(())
        };
        let pump = Pump {
            from: (&copy, old.layout.offset),
            len,
            cipher: &cipher,
            keeps_holes: true,
            to: Sink::Disk((&self.disk, 0)),
            canceller: &Default::default(),
        };
        pump.run(&mut |_, _| ())
            .map_err(|error| DiskError::new(&config.path, error))
    }

    /// A disk that has just been made.
    pub(crate) fn made(disk: Disk, layout: Layout, bytes: Secret) -> Self {
        let path = disk.path().to_owned();
        Self {
            key: Some(Key {
                layout,
                bytes,
                from: None,
                grows: false,
            }),
            ..Self::plain(disk, &path)
        }
    }

    pub(crate) fn has_key(&self) -> bool {
        self.key.is_some()
    }

    pub(crate) fn opened_by(&self) -> Option<KeyFile> {
        self.key.as_ref()?.from
    }

    /// Moves any key into `page` of the guest's `memory`.
    pub(crate) fn seal_key(
        self,
        page: usize,
        (memory, discard): (&dyn Memory, &Arc<dyn Discard>),
    ) -> Result<Disk, DiskError> {
        let Some(key) = self.key else {
            return Ok(self.disk);
        };
        let written = memory.write(page * PAGE_SIZE, &key.bytes);
        written.map_err(|error| DiskError::new(&self.path, error))?;
        let encryption =
            Encryption::new(key.layout, page, Arc::clone(discard)).with_key_of(key.bytes.len());
        Ok(self.disk.encrypted(if key.grows {
            encryption.growing()
        } else {
            encryption
        }))
    }
}
