//! Makes a disk larger. Its data goes on to the end of its file, so that takes one step and no key.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use luks::{Origin, ReadAt};
use serde::{Deserialize, Serialize};
use virtio_devices::block::DiskError;

use super::{CommandError, Target};

/// The body of `PUT /disks/grow`. It names no path, since a VM may be in a jail.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lengthen {
    device: u64,
    inode: u64,
    pub(crate) file_bytes: u64,
}

impl Lengthen {
    pub(crate) fn is_for(&self, file: &Metadata) -> bool {
        (file.dev(), file.ino()) == (self.device, self.inode)
    }
}

/// What came of [`Target::grow`].
pub enum Growth {
    /// It has the size.
    Done,
    /// It is a container's, which grows by itself.
    Needless,
    /// It cannot be claimed, for this reason. A VM that has it would take this request.
    Busy(DiskError, Lengthen),
}

impl Target {
    /// Gives the guest `size` bytes. It takes a plain image too.
    pub fn grow(&self, size: u64) -> Result<Growth, CommandError> {
        let files = self.look()?;
        let at = |error| DiskError::new(&self.path, error);
        let is_plain = self.header.is_none() && Origin::of(&files.data).map_err(at)?.is_none();
        let (offset, now) = if is_plain {
            (0, files.data.size())
        } else if files.at(luks::grows(&files.data))? {
            return Ok(Growth::Needless);
        } else {
            let layout = files.at(files.header()?.layout())?;
            if layout.len.is_some() {
                return Err(self.refusal("its header fixes its size"));
            }
            (layout.offset, files.len(layout))
        };
        let (about, file_bytes) = (
            self.path.metadata().map_err(at)?,
            size.saturating_add(offset),
        );
        if size < now && about.is_file() {
            return Err(self.refusal(format_args!(
                "it has {} MiB, and cannot shrink. --size is the new size, in all.",
                now.div_ceil(1 << 20)
            )));
        } else if size > now && !about.is_file() {
            return Err(self.refusal("it is a device. Enlarge that first, as with lvextend."));
        }
        match self.claim(false) {
            Ok(files) => match files.data.lengthen(file_bytes) {
                Ok(()) => Ok(Growth::Done),
                Err(error) => Err(CommandError::Write(self.path.clone(), error)),
            },
            Err(why) => Ok(Growth::Busy(
                why,
                Lengthen {
                    device: about.dev(),
                    inode: about.ino(),
                    file_bytes,
                },
            )),
        }
    }
}
