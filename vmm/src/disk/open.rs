//! Opens a VM's disk, and gets its key if it is for us to decrypt.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use luks::{Header, KEY_BYTES, Layout};
use memory_backend::{LockKey, Memory, PAGE_SIZE, Secret, scrubbed_deeply};
use virtio_devices::balloon::Discard;
use virtio_devices::block::{Disk, DiskError, Encryption};

use crate::config::{DiskConfig, DiskKeys, Medium, UnwrapError, VmConfig};

/// Unlike `/tmp`, it is on a disk.
const SCRATCH_FOLDER: &str = "/var/tmp";

/// A disk whose key, if it has one, has yet to be sealed.
pub(crate) struct Opened {
    disk: Disk,
    path: PathBuf,
    key: Option<(Layout, Secret)>,
    is_scratch: bool,
}

type Cause = Box<dyn Error + Send + Sync>;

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
            return scratch(folder, *size, path).map_err(failed);
        }
    };
    match config.is_passed_through {
        true => Ok(Opened::plain(disk, path)),
        false => unlock(disk, path, &vm.disk_keys, config.must_be_encrypted),
    }
}

fn scratch(folder: &Path, size: u64, name: &Path) -> Result<Opened, Cause> {
    let (file, mut key) = (tempfile::tempfile_in(folder)?, Secret::new(KEY_BYTES)?);
    file.set_len(
        size.checked_next_multiple_of(PAGE_SIZE as u64)
            .unwrap_or(u64::MAX),
    )?;
    for half in key.chunks_mut(KEY_BYTES / 2) {
        scrubbed_deeply(|| LockKey::generate().map(|new| half.copy_from_slice(new.expose())))?;
    }
    let layout = Layout {
        offset: 0,
        len: None,
        sector: 512,
        first_tweak: 0,
    };
    Ok(Opened {
        key: Some((layout, key)),
        is_scratch: true,
        ..Opened::plain(Disk::in_file(file, name)?, name)
    })
}

/// Gets the key of a disk that has a token of ours, or is LUKS2 and has been given a passphrase.
pub(crate) fn unlock(
    disk: Disk,
    path: &Path,
    keys: &DiskKeys,
    must_be_encrypted: bool,
) -> Result<Opened, DiskError> {
    let key = find_key(&disk, path, keys).map_err(|cause| DiskError::new(path, cause))?;
    if key.is_none() && must_be_encrypted {
        let why = "it must be encrypted, and is not a disk from `cryptvmm disk create`";
        return Err(DiskError::new(path, why));
    }
    Ok(Opened {
        key,
        ..Opened::plain(disk, path)
    })
}

fn find_key(disk: &Disk, path: &Path, keys: &DiskKeys) -> Result<Option<(Layout, Secret)>, Cause> {
    let has_passphrase = keys.disk_passphrase_file.is_some();
    let mut header = match Header::find(disk) {
        Ok(Some(header)) => header,
        Ok(None) => return Ok(None),
        // It is the guest's own, as far as anybody has said.
        Err(luks::Error::Luks1) if !has_passphrase => return Ok(None),
        Err(luks::Error::Damaged { is_ours: false }) if !keys.are_given() => return Ok(None),
        Err(error) => return Err(error.into()),
    };
    let tokens = header.tokens();
    if header.needs_repair && (has_passphrase || !tokens.is_empty()) {
        let name = path.display();
        tracing::warn!("disk {name}: one copy of its header is damaged. Run `cryptsetup repair`.");
    }
    let mut refusal: Option<Cause> = None;
    for token in tokens {
        match keys.unwrap(&token.wrapped) {
            Ok(secret) => {
                let passphrase = scrubbed_deeply(|| hex::encode(secret));
                match header.open(passphrase.as_bytes(), Some(&token.slots)) {
                    Ok(key) => return Ok(Some(key)),
                    Err(error) => refusal = Some(error.into()),
                }
            }
            Err(error @ UnwrapError::Identity(_)) => return Err(error.into()),
            Err(error) => refusal = refusal.or(Some(error.into())),
        }
    }
    match keys.disk_passphrase()? {
        Some(passphrase) => Ok(Some(header.open(passphrase.as_bytes(), None)?)),
        None => refusal.map_or(Ok(None), Err),
    }
}

impl Opened {
    fn plain(disk: Disk, path: &Path) -> Self {
        Self {
            disk,
            path: path.into(),
            key: None,
            is_scratch: false,
        }
    }

    pub(crate) fn has_key(&self) -> bool {
        self.key.is_some()
    }

    /// Moves any key into `page` of the guest's `memory`.
    pub(crate) fn seal_key(
        self,
        page: usize,
        (memory, discard): (&dyn Memory, &Arc<dyn Discard>),
    ) -> Result<Disk, DiskError> {
        let Some((layout, key)) = self.key else {
            return Ok(self.disk);
        };
        let written = memory.write(page * PAGE_SIZE, &key);
        written.map_err(|error| DiskError::new(&self.path, error))?;
        let encryption = Encryption::new(layout, page, Arc::clone(discard));
        Ok(self.disk.encrypted(match self.is_scratch {
            true => encryption.sparse(),
            false => encryption,
        }))
    }
}
