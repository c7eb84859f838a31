//! Backs up a VM. It stands still only for the snapshot, and its disks are copied while it goes on.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use luks::ReadAt;
use virtio_devices::block::{Disk, DiskCopy};

use super::controller::Controller;
use crate::config::{DiskConfig, Medium};
use crate::devices::DriveHandle;
use crate::disk::{Opened, TokenSecret};
use crate::error::ControlError;
use crate::event::Request;
use crate::snapshot::SnapshotError;
use crate::snapshot::backup::{DISK, Draft, HEADER, SNAPSHOT};

impl Controller {
    /// Saves the VM and copies of its disks in a new folder, which appears when it is whole. A VM that
    /// is paused stays so.
    pub fn back_up(&self, folder: &Path) -> Result<(), ControlError> {
        self.check_can_be_saved()?;
        match &mut *self.copied.lock() {
            Some(_) => return Err(SnapshotError::BackingUp.into()),
            none => *none = Some((0, 0)),
        }
        let outcome = Draft::new(folder)
            .map_err(Into::into)
            .and_then(|it| self.back_up_in(&it));
        *self.copied.lock() = None;
        outcome.inspect(|()| tracing::info!("the VM is backed up in {}", folder.display()))
    }

    fn back_up_in(&self, draft: &Draft) -> Result<(), ControlError> {
        let (changing, devices) = (self.changing.lock(), self.devices()?);
        let (memory, disks) = (
            self.memory.upgrade().ok_or(ControlError::Ended)?,
            self.config.lock().disks.clone(),
        );
        let prepare = |(index, drive)| self.prepare_copy(draft, index, drive);
        let targets = disks.iter().zip(&devices.drives).enumerate().map(prepare);
        let targets: Vec<_> = targets
            .collect::<io::Result<_>>()
            .map_err(SnapshotError::Save)?;
        let (file, _) = draft.create(SNAPSHOT).map_err(SnapshotError::Save)?;

        let was_running = !self.is_paused();
        self.pause()?;
        let saved =
            self.when_settled(|| self.save_to(file.try_clone().map_err(SnapshotError::Save)?));
        let begin = |(it, to): (&DriveHandle, _)| {
            let from = it.drive.disk();
            (from.size(), DiskCopy::begin(from, to, &*memory))
        };
        let copies = saved.map(|()| Vec::from_iter(devices.drives.iter().zip(targets).map(begin)));
        let resumed = was_running.then(|| self.stopper.ask(Request::Resume));
        let copies = copies?;
        resumed.transpose()?;
        drop((changing, devices));

        let (all, mut before) = (copies.iter().map(|(len, _)| len).sum::<u64>().max(1), 0);
        for (len, copy) in copies {
            let progress = |done| *self.copied.lock() = Some((before + done, all));
            copy.finish(&*memory, progress)
                .map_err(SnapshotError::Save)?;
            before += len;
        }
        Ok(file
            .sync_all()
            .and_then(|()| draft.commit())
            .map_err(SnapshotError::Save)?)
    }

    /// The empty copy of a disk. That of a scratch disk gets a key of its own, for the snapshot's recipients.
    fn prepare_copy(
        &self,
        draft: &Draft,
        index: usize,
        (config, handle): (&DiskConfig, &DriveHandle),
    ) -> io::Result<Disk> {
        if !handle.drive.disk().is_claimed() {
            return Err(io::Error::other(
                "this VM has not had its disks yet. Resume it first.",
            ));
        }
        // So that little is left to flush during the pause.
        handle.drive.flush()?;
        if let Some(header) = &config.header {
            let (mut copy, _) = draft.create(&format!("{HEADER}{index}"))?;
            io::copy(&mut File::open(header)?, &mut copy)?;
            copy.sync_all()?;
        }
        let (file, path) = draft.create(&format!("{DISK}{index}"))?;
        if config.medium == Medium::Path {
            return Disk::in_file(file, &path).map_err(io::Error::other);
        }
        let recipients = self
            .life
            .snapshot_recipients()
            .ok_or(io::ErrorKind::NotFound)?;
        let token = TokenSecret::new(&recipients).map_err(io::Error::other)?;
        let (header, layout, key) = luks::format(&[token.slot()]).map_err(io::Error::other)?;
        file.write_all_at(&header, 0)?;
        let sealed = Disk::in_file(file, &path)
            .and_then(|it| handle.seal_for_a_copy(Opened::made(it, layout, key)));
        sealed.map_err(io::Error::other)
    }
}
