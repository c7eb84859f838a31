//! Gives each container its devices. A volume that several have is one device.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use container_protocol::{Bay, Devices, ROOT, tag_of_share};
use vmm::{Controller, DiskConfig, Plug, ShareConfig};

use crate::config::Plan;
use crate::error::{Error, Result, refuse};
use crate::kept::Kept;
use crate::served::ServedDisk;
use crate::words::in_annotations;

pub(super) struct Bays {
    vm: Controller,
    filled: BTreeMap<Bay, Filled>,
}

struct Filled {
    /// The ids of the containers.
    users: BTreeSet<String>,
    /// The file of a disk that is kept, and whether it is read-only.
    disk: Option<(PathBuf, bool)>,
}

impl Bays {
    pub(super) fn new(vm: Controller) -> Self {
        let filled = BTreeMap::new();
        Self { vm, filled }
    }

    /// What it has filled before an error stays the container's.
    pub(super) fn fill(&mut self, id: &str, plan: &Plan, kept: &[Kept]) -> Result<Devices> {
        let mounts = plan.served.iter().map(|(name, path)| (&**name, &**path));
        let served = ServedDisk::new(&[(ROOT, Path::new(&plan.rootfs))], &Vec::from_iter(mounts))?;
        let served = DiskConfig::served(Arc::new(served));
        let mut devices = Devices {
            served: self.plug(id, None, |_| Plug::Disk(served))?,
            ..Devices::default()
        };
        for one in kept {
            let bay = self.plug_kept(id, one)?;
            devices.kept.push(bay);
            devices.blank.extend(one.is_new.then_some(bay));
        }
        if let Some(size) = plan.scratch_size {
            let scratch = |_| Plug::Disk(DiskConfig::scratch(size));
            devices.scratch = Some(self.plug(id, None, scratch)?);
        }
        if !plan.exports.is_empty() {
            let share = |bay| {
                let (tag, exports) = (tag_of_share(bay), plan.exports.clone());
                Plug::Share(ShareConfig { tag, exports })
            };
            devices.share = Some(self.plug(id, None, share)?);
        }
        Ok(devices)
    }

    fn plug_kept(&mut self, id: &str, kept: &Kept) -> Result<Bay> {
        let is_it = |it: &Filled| it.disk.as_ref().is_some_and(|(file, _)| *file == kept.file);
        match self.filled.iter_mut().find(|(_, it)| is_it(it)) {
            Some((
                _,
                Filled {
                    disk: Some((file, true)),
                    ..
                },
            )) if !kept.read_only => refuse(format_args!(
                "another container of this pod has {file:?} read-only. Start the one that writes first."
            )),
            Some((&bay, filled)) => {
                filled.users.insert(id.into());
                Ok(bay)
            }
            None => {
                let mut disk = DiskConfig::new(kept.path(), kept.read_only);
                disk.must_be_encrypted = true;
                self.plug(id, Some((kept.file.clone(), kept.read_only)), |_| {
                    Plug::Disk(disk)
                })
            }
        }
    }

    fn plug(
        &mut self,
        id: &str,
        disk: Option<(PathBuf, bool)>,
        what: impl FnOnce(Bay) -> Plug,
    ) -> Result<Bay> {
        let all = self.vm.bays();
        let Some(bay) = all.clone().find(|bay| !self.filled.contains_key(bay)) else {
            return refuse(format_args!(
                "the VM has room for {} devices. Each container takes up to three, and each volume one.",
                all.len()
            ));
        };
        let plugged = self.vm.plug(bay, what(bay));
        plugged.map_err(|error| Error::Failed(in_annotations(error)))?;
        let users = [id.into()].into();
        self.filled.insert(bay, Filled { users, disk });
        Ok(bay)
    }

    /// Those that only this container has.
    pub(super) fn only_of(&self, id: &str) -> Vec<Bay> {
        let is_alone = |it: &Filled| it.users.iter().all(|user| user == id);
        let its = self.filled.iter().filter(|(_, it)| is_alone(it));
        its.map(|(&bay, _)| bay).collect()
    }

    pub(super) fn take_back(&mut self, id: &str) {
        for bay in self.only_of(id) {
            self.vm.unplug(bay);
            self.filled.remove(&bay);
        }
        self.filled
            .values_mut()
            .for_each(|it| _ = it.users.remove(id));
    }
}
