//! The requests that describe a VM, and those that start it. One that is refused changes nothing.

use std::fs::File;
use std::io;
use std::path::Path;

use virtio_devices::block::Disk;
use virtio_devices::net::Tap;

use super::bodies::{PartialMachine, SnapshotLoad, check_id};
use super::{Api, Description, Launcher, text};
use crate::config::{
    BalloonConfig, BootSource, ConfigError, DiskConfig, EntropyConfig, LoggerConfig, MachineConfig,
    MetricsConfig, NetConfig, VmConfig, VsockConfig,
};
use crate::snapshot::SavedVm;

type Outcome = Result<(), String>;

impl Api {
    /// Takes a whole configuration file, and starts its VM.
    pub fn boot(&self, mut file: Description) -> Outcome {
        let _changing = self.changing.lock();
        (file.logger.take()).map_or(Ok(()), |logger| self.put_logger(logger))?;
        (file.metrics.take()).map_or(Ok(()), |metrics| self.put_metrics(metrics))?;
        (file.drives.iter()).try_for_each(|disk| check_id("drive_id", &disk.id, &disk.id))?;
        (file.network_interfaces.iter()).try_for_each(|n| check_id("iface_id", &n.id, &n.id))?;
        self.edit(|draft| {
            (file.logger, file.metrics) = (draft.logger.take(), draft.metrics.take());
            *draft = file;
        })?;
        self.start()
    }

    /// Checks the launcher's settings by themselves.
    pub fn check_settings(&self) -> Outcome {
        self.edit(|_| {})
    }

    /// Sends metrics to a file or FIFO, as `PUT /metrics` does.
    pub fn set_metrics_path(&self, path: &Path) -> Outcome {
        let metrics_path = path.into();
        self.put_metrics(MetricsConfig { metrics_path })
    }

    fn launcher(&self) -> Result<&dyn Launcher, String> {
        (self.launcher.as_deref()).ok_or_else(|| "the microVM has been started".into())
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
        let mut config = draft.to_config();
        self.launcher()?.configure(&mut config)?;
        match config.validate() {
            // The other setting may come in `boot_args`.
            Err(ConfigError::Needs(..)) if draft.boot_source.is_none() => {}
            result => result.map_err(in_api_words)?,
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
        })
    }

    pub(super) fn put_boot_source(&self, source: BootSource) -> Outcome {
        check_readable("kernel_image_path", &source.kernel_image_path)?;
        (source.initrd_path.iter()).try_for_each(|path| check_readable("initrd_path", path))?;
        self.edit(|draft| draft.boot_source = Some(source))
    }

    pub(super) fn put_drive(&self, id: &str, disk: DiskConfig) -> Outcome {
        check_id("drive_id", &disk.id, id)?;
        self.edit_if(
            |draft| put(&mut draft.drives, disk.clone(), |old| old.id == id),
            || {
                Disk::open(&disk.path, disk.read_only)
                    .map(drop)
                    .map_err(text)
            },
        )
    }

    pub(super) fn put_interface(&self, id: &str, net: NetConfig) -> Outcome {
        check_id("iface_id", &net.id, id)?;
        self.edit_if(
            |draft| {
                put(&mut draft.network_interfaces, net.clone(), |old| {
                    old.id == id
                })
            },
            || Tap::open(&net.tap).map(drop).map_err(text),
        )
    }

    pub(super) fn put_vsock(&self, device: VsockConfig) -> Outcome {
        self.edit_if(
            |draft| draft.vsock = Some(device.clone()),
            || {
                control::Socket::bind_for("vsock", &device.uds_path)
                    .map(drop)
                    .map_err(text)
            },
        )
    }

    pub(super) fn put_entropy(&self, device: EntropyConfig) -> Outcome {
        self.edit(|draft| draft.entropy = Some(device))
    }

    pub(super) fn put_balloon(&self, device: BalloonConfig) -> Outcome {
        self.edit(|draft| draft.balloon = Some(device))
    }

    pub(super) fn put_logger(&self, logger: LoggerConfig) -> Outcome {
        self.launcher()?.set_logger(&logger)?;
        self.draft.lock().logger = Some(logger);
        Ok(())
    }

    pub(super) fn put_metrics(&self, metrics: MetricsConfig) -> Outcome {
        self.metrics.open(&metrics.metrics_path)?;
        self.draft.lock().metrics = Some(metrics);
        Ok(())
    }

    pub(super) fn start(&self) -> Outcome {
        let draft = self.draft.lock().clone();
        if draft.boot_source.is_none() {
            return Err("there is no kernel to start: the boot-source has not been given".into());
        }
        self.launch(draft.to_config(), None)
    }

    pub(super) fn load_snapshot(&self, load: SnapshotLoad) -> Outcome {
        if self.draft.lock().has_a_machine() {
            return Err(
                "a snapshot brings its own machine, so it cannot be loaded once a boot \
                        source, a size or a device has been configured"
                    .into(),
            );
        }
        let memory = match (load.mem_file_path, load.mem_backend) {
            (Some(path), None) => path,
            (None, Some(backend)) => backend.backend_path,
            _ => return Err("give exactly one of mem_backend and mem_file_path".into()),
        };
        let launcher = self.launcher()?;
        let saved = SavedVm::open(&load.snapshot_path, &memory, |key| launcher.unwrap_key(key));
        let mut saved = saved.map_err(text)?;
        (saved.resume, saved.advance_clock) = (load.resume_vm, load.clock_realtime);

        let mut config = saved.config();
        for new in load.network_overrides {
            let net = config
                .interfaces
                .iter_mut()
                .find(|net| net.id == new.iface_id);
            let none = || format!("network_overrides: the snapshot has no {:?}", new.iface_id);
            net.ok_or_else(none)?.tap = new.host_dev_name;
        }
        if let Some(new) = load.vsock_override {
            let vsock = config.vsock.as_mut();
            vsock
                .ok_or("vsock_override: the snapshot has no vsock")?
                .uds_path = new.uds_path;
        }
        self.launch(config, Some(saved))
    }

    fn launch(&self, mut config: VmConfig, saved: Option<SavedVm>) -> Outcome {
        let launcher = self.launcher()?;
        launcher.configure(&mut config)?;
        let vm = launcher.launch(&config, saved)?;
        self.vm.get_or_init(|| vm);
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
fn check_readable(field: &str, path: &Path) -> Outcome {
    let open = || match path.metadata()? {
        found if found.is_file() => File::open(path).map(drop),
        _ => Err(io::Error::other("it is not a regular file")),
    };
    open().map_err(|error| format!("{field} {}: {error}", path.display()))
}

fn in_api_words(error: ConfigError) -> String {
    match error {
        ConfigError::Cpus(_) => error.to_string().replace("--cpus", "vcpu_count"),
        ConfigError::Memory(_) => "mem_size_mib is out of range. Use 2 to 4194304.".into(),
        _ => error.to_string(),
    }
}
