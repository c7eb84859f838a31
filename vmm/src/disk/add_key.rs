//! Lets more recipients open a disk.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use luks::Header;
use virtio_devices::block::{Disk, DiskError};

use super::create::TokenSecret;
use super::{CreateError, key};
use crate::config::DiskKeys;

/// Opens the disk at `path` with `keys`, and gives it a key slot for the age `recipients`.
pub fn add_key(path: &Path, keys: &DiskKeys, recipients: &[String]) -> Result<(), CreateError> {
    let (token, _keys) = (TokenSecret::new(recipients)?, keys.for_now());
    let disk = Disk::open(path, false)?;
    let key = key::of(&disk, keys)?;
    let at = |error: luks::Error| DiskError::new(path, error);
    let header = Header::find(&disk).map_err(at)?;
    let header = header.ok_or(luks::Error::Damaged).map_err(at)?;
    let writes = header.with_slot(&key.bytes, &token.slot()).map_err(at)?;
    let write_all = || -> io::Result<()> {
        // The disk's own descriptor takes only aligned buffers.
        let file = File::options().write(true).open(path)?;
        writes.iter().try_for_each(|(offset, bytes)| {
            file.write_all_at(bytes, *offset)?;
            file.sync_data()
        })
    };
    write_all().map_err(|error| CreateError::Write(path.into(), error))
}
