//! Gives a disk's plaintext as a raw image.

use std::fs::File;
use std::path::Path;

use luks::ReadAt;
use memory_backend::PAGE_SIZE;
use virtio_devices::block::{DiskError, GROWING_CAPACITY};

use super::draft::Draft;
use super::pump::{Pump, Sink};
use super::sealed::SealedKeys;
use super::{CommandError, Target};

enum Out<'a> {
    File(&'a Path),
    Stream(&'a File),
}

/// The bytes of the ext4 whose first block this is. A disk that grows has a file which is shorter.
fn size_of_ext4(start: &[u8]) -> Option<u64> {
    let field = |at: usize| {
        u64::from(u32::from_le_bytes(std::array::from_fn(|byte| {
            start[1024 + at + byte]
        })))
    };
    let (blocks, is_ext4) = (
        field(0x4) | field(0x150) << 32,
        field(0x38) & 0xffff == 0xef53,
    );
    let size = blocks.checked_mul(1024 << field(0x18).min(6))?;
    (is_ext4 && size <= GROWING_CAPACITY).then_some(size)
}

impl Target {
    /// To a new file, which appears when it is whole, and has holes for zeros. `progress` gets the bytes so far, and all.
    pub fn export(
        &self,
        keys: &SealedKeys,
        out: &Path,
        progress: impl FnMut(u64, u64) + Send,
    ) -> Result<(), CommandError> {
        if out.file_name().is_none() || out.symlink_metadata().is_ok() {
            return Err(CommandError::Exists(out.into()));
        }
        self.decrypt(keys, Out::File(out), progress)
    }

    /// The same to a pipe.
    pub fn stream(
        &self,
        keys: &SealedKeys,
        out: &File,
        progress: impl FnMut(u64, u64) + Send,
    ) -> Result<(), CommandError> {
        self.decrypt(keys, Out::Stream(out), progress)
    }

    fn decrypt(
        &self,
        keys: &SealedKeys,
        out: Out<'_>,
        mut progress: impl FnMut(u64, u64) + Send,
    ) -> Result<(), CommandError> {
        let files = self.claim(true)?;
        files.header()?;
        let (in_use, given) = (keys.in_use()?, self.keys.for_now());
        let key = files.key(&self.keys)?;
        let (layout, grows, place) = (key.layout, key.grows, in_use.seal(0, key.bytes)?);
        drop((given, in_use));
        let cipher = |bytes: &mut [u8], offset| {
            keys.in_use()?
                .with_cipher((&place, layout), offset, |xts, tweak| {
                    xts.decrypt_written(bytes, tweak)
                })
        };
        let (mut len, mut start) = (files.len(layout), vec![0; PAGE_SIZE]);
        if grows {
            let read = files.data.read_at(&mut start, layout.offset);
            read.map_err(|error| DiskError::new(&self.path, error))?;
            cipher(&mut start, 0)?;
            len = len.max(size_of_ext4(&start).unwrap_or(0));
        }
        let mut pump = |to: Sink<'_>| {
            let (from, canceller) = ((&files.data, layout.offset), &keys.canceller);
            Pump {
                from,
                len,
                cipher: &cipher,
                keeps_holes: true,
                to,
                canceller,
            }
            .run(&mut progress)
        };
        let path = match out {
            Out::File(path) => path,
            Out::Stream(stream) => return pump(Sink::Stream(stream)),
        };
        let draft = Draft::new(path, &keys.canceller)?;
        // Its mark would show through a hole.
        draft
            .file
            .set_len(0)
            .map_err(|error| CommandError::Write(path.into(), error))?;
        pump(Sink::Disk((&draft.as_disk(len)?, 0)))?;
        draft.finish(&[])
    }
}
