//! The requests that describe a VM, and those that start it. One that is refused changes nothing.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use virtio_devices::block::Disk;
use virtio_devices::net::Tap;

use super::bodies::{PartialMachine, SnapshotLoad, check_new_id};
use super::refusal::{Outcome, Refusal};
use super::state::{Api, Launcher};
use crate::config::{
    BalloonConfig, BootSource, ConfigError, Description, DiskConfig, EntropyConfig, LoggerConfig,
    MachineConfig, MetricsConfig, MmdsConfig, NetConfig, VmConfig, VsockConfig,
};
use crate::snapshot::SavedVm;

impl Api {
    /// Checks the launcher's settings by themselves.
    pub fn check_settings(&self) -> Result<(), Refusal> {
        self.edit(|_| {})
    }

    /// Takes a whole configuration file, and starts its VM.
    pub fn boot(&self, mut file: Description) -> Result<(), Refusal> {
        let _changing = self.changing.lock();
        (file.logger.take()).map_or(Ok(()), |logger| self.put_logger(logger))?;
        (file.metrics.take()).map_or(Ok(()), |it| self.put_metrics(it.metrics_path))?;
        self.edit(|draft| {
            (file.logger, file.metrics) = (draft.logger.take(), draft.metrics.take());
            *draft = file;
        })?;
        self.start()
    }

    fn launcher(&self) -> Outcome<&dyn Launcher> {
        self.launcher.as_deref().ok_or(Refusal::Started)
    }

    /// Adds what comes from the program, and from no request.
    fn complete(&self, mut config: VmConfig) -> Outcome<VmConfig> {
        config.mmds_size_limit = Some(self.mmds_size_limit);
        self.launcher()?
            .configure(&mut config)
            .map_err(Refusal::Launcher)?;
        Ok(config)
    }

    fn edit(&self, change: impl FnOnce(&mut Description)) -> Outcome {
        self.edit_if(change, || Ok(()))
    }

    /// Keeps the change if the settings are still valid, and then `check` passes.
    fn edit_if(
        &self,
        change: impl FnOnce(&mut Description),
        check: impl FnOnce() -> Outcome,
    ) -> Outcome {
        let mut draft = self.draft.lock().clone();
        change(&mut draft);
        match self.complete(draft.to_config())?.validate() {
            // The other setting may come in `boot_args`.
            Err(ConfigError::Needs(..)) if draft.boot_source.is_none() => {}
            result => result?,
        }
        check().map(|()| *self.draft.lock() = draft)
    }

    pub(super) fn put_machine(&self, machine: MachineConfig) -> Outcome {
        self.edit(|draft| draft.machine_config = machine)
    }

    pub(super) fn patch_machine(&self, new: PartialMachine) -> Outcome {
        let old = self.draft.lock().machine_config;
        self.put_machine(MachineConfig {
            vcpu_count: new.vcpu_count.unwrap_or(old.vcpu_count),
            mem_size_mib: new.mem_size_mib.unwrap_or(old.mem_size_mib),
            smt: new.smt.unwrap_or(old.smt),
            track_dirty_pages: new.track_dirty_pages.unwrap_or(old.track_dirty_pages),
        })
    }

    pub(super) fn put_boot_source(&self, source: BootSource) -> Outcome {
        check_readable("kernel_image_path", &source.kernel_image_path)?;
        (source.initrd_path.iter()).try_for_each(|path| check_readable("initrd_path", path))?;
        self.edit(|draft| draft.boot_source = Some(source))
    }

    pub(super) fn put_drive(&self, id: &str, disk: DiskConfig) -> Outcome {
        check_new_id("drive_id", &disk.id, id)?;
        self.edit_if(
            |draft| put(&mut draft.drives, disk.clone(), |old| old.id == id),
            || Ok(Disk::open(&disk.path, disk.read_only).map(drop)?),
        )
    }

    pub(super) fn put_interface(&self, id: &str, net: NetConfig) -> Outcome {
        check_new_id("iface_id", &net.id, id)?;
        self.edit_if(
            |draft| {
                put(&mut draft.network_interfaces, net.clone(), |old| {
                    old.id == id
                })
            },
            || Ok(Tap::open(&net.tap).map(drop)?),
        )
    }

    pub(super) fn put_vsock(&self, device: VsockConfig) -> Outcome {
        self.edit_if(
            |draft| draft.vsock = Some(device.clone()),
            || Ok(control::Socket::bind_for("vsock", &device.uds_path).map(drop)?),
        )
    }

    pub(super) fn put_entropy(&self, device: EntropyConfig) -> Outcome {
        self.edit(|draft| draft.entropy = Some(device))
    }

    pub(super) fn put_balloon(&self, device: BalloonConfig) -> Outcome {
        self.edit(|draft| draft.balloon = Some(device))
    }

    pub(super) fn put_mmds_config(&self, mmds: MmdsConfig) -> Outcome {
        self.edit(|draft| draft.mmds_config = Some(mmds))
    }

    pub(super) fn put_logger(&self, logger: LoggerConfig) -> Outcome {
        self.launcher()?
            .set_logger(&logger)
            .map_err(Refusal::Launcher)?;
        self.draft.lock().logger = Some(logger);
        Ok(())
    }

    /// Sends metrics to a file or FIFO, as `PUT /metrics` does.
    pub fn put_metrics(&self, metrics_path: PathBuf) -> Result<(), Refusal> {
        self.metrics.open(&metrics_path)?;
        self.draft.lock().metrics = Some(MetricsConfig { metrics_path });
        Ok(())
    }

    pub(super) fn start(&self) -> Outcome {
        let draft = self.draft.lock().clone();
        if draft.boot_source.is_none() {
            return Err(Refusal::NoKernel);
        }
        self.launch(draft.to_config(), None)
    }

    pub(super) fn load_snapshot(&self, load: SnapshotLoad) -> Outcome {
        if self.draft.lock().has_a_machine() {
            return Err(Refusal::HasAMachine);
        }
        let memory = match (load.mem_file_path, load.mem_backend) {
            (Some(path), None) => path,
            (None, Some(backend)) => backend.backend_path,
            _ => {
                return Err(Refusal::Give(
                    "exactly one of mem_backend and mem_file_path",
                ));
            }
        };
        let launcher = self.launcher()?;
        let mut saved =
            SavedVm::open(&load.snapshot_path, &memory, |key| launcher.unwrap_key(key))?;
        (saved.resume, saved.advance_clock) = (load.resume_vm, load.clock_realtime);

        let mut config = saved.config();
        config.track_dirty_pages = load.track_dirty_pages || load.enable_diff_snapshots;
        let none = |field, id: &str| Refusal::NotInSnapshot(field, format!("{id:?}"));
        for new in load.drive_overrides {
            let disk = config.disks.iter_mut().find(|disk| disk.id == new.drive_id);
            disk.ok_or_else(|| none("drive_overrides", &new.drive_id))?
                .use_copy(new.path_on_host);
        }
        for new in load.network_overrides {
            let net = config
                .interfaces
                .iter_mut()
                .find(|net| net.id == new.iface_id);
            net.ok_or_else(|| none("network_overrides", &new.iface_id))?
                .tap = new.host_dev_name;
        }
        if let Some(new) = load.vsock_override {
            let none = || Refusal::NotInSnapshot("vsock_override", "vsock".into());
            config.vsock.as_mut().ok_or_else(none)?.uds_path = new.uds_path;
        }
        self.launch(config, Some(saved))
    }

    fn launch(&self, config: VmConfig, saved: Option<SavedVm>) -> Outcome {
        let mut config = self.complete(config)?;
        config.metadata = self.waiting_metadata.lock().clone();
        let vm = self
            .launcher()?
            .launch(&config, saved)
            .map_err(Refusal::Launcher)?;
        self.vm.get_or_init(|| vm);
        drop((config, self.waiting_metadata.lock().take()));
        self.flush_metrics();
        Ok(())
    }
}

impl Description {
    fn has_a_machine(&self) -> bool {
        let is_sized = self.machine_config != MachineConfig::default();
        is_sized || self.boot_source.is_some() || self.to_config().device_count() > 0
    }
}

fn put<T>(list: &mut Vec<T>, item: T, replaces: impl Fn(&T) -> bool) {
    match list.iter_mut().find(|old| replaces(old)) {
        Some(old) => *old = item,
        None => list.push(item),
    }
}

/// What the file holds is checked at the start, since a launcher may fill it until then.
fn check_readable(field: &'static str, path: &Path) -> Outcome {
    let open = || match path.metadata()? {
        found if found.is_file() => File::open(path).map(drop),
        _ => Err(io::Error::other("it is not a regular file")),
    };
    open().map_err(|error| Refusal::File(field, path.into(), error))
}
