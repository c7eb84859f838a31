//! A machine in Firecracker's words: its configuration file, and the reply to `GET /vm/config`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::json::{self, JsonError};
use super::sections::{BootSource, LoggerConfig, MachineConfig, MetricsConfig};
use super::settings::OnPanic;
use super::{
    BalloonConfig, Dialect, DiskConfig, EntropyConfig, MmdsConfig, NetConfig, VmConfig, VsockConfig,
};

/// Firecracker's own, when `boot_args` is not given.
const DEFAULT_ARGS: &str = "reboot=k panic=1 pci=off nomodule 8250.nr_uarts=0 i8042.noaux \
                            i8042.nomux i8042.dumbkbd";

/// The keys of a configuration file.
const SECTIONS: [&str; 11] = [
    "boot-source",
    "machine-config",
    "drives",
    "network-interfaces",
    "vsock",
    "entropy",
    "balloon",
    "mmds-config",
    "logger",
    "metrics",
    "clear",
];

/// The contents of a configuration file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Description {
    pub(crate) boot_source: Option<BootSource>,
    pub(crate) machine_config: MachineConfig,
    pub(crate) drives: Vec<DiskConfig>,
    pub(crate) network_interfaces: Vec<NetConfig>,
    pub(crate) vsock: Option<VsockConfig>,
    pub(crate) entropy: Option<EntropyConfig>,
    pub(crate) balloon: Option<BalloonConfig>,
    pub(crate) mmds_config: Option<MmdsConfig>,
    pub(crate) logger: Option<LoggerConfig>,
    pub(crate) metrics: Option<MetricsConfig>,
    /// Our own settings, which are for the [`Launcher`](crate::api::Launcher) to read.
    #[serde(skip_serializing)]
    pub clear: Map<String, Value>,
}

impl Description {
    /// Reads a file's contents. A section that nobody knows gets a warning, unless its name is like
    /// one of ours.
    pub fn from_json(json: &[u8]) -> Result<Self, JsonError> {
        json::parse_file(json, &SECTIONS)
    }

    /// `config` is resolved.
    pub(crate) fn of(config: &VmConfig) -> Self {
        Self {
            boot_source: Some(BootSource {
                kernel_image_path: config.kernel.clone(),
                initrd_path: config.initrd.clone(),
                boot_args: Some(config.cmdline.clone()),
            }),
            machine_config: MachineConfig {
                vcpu_count: config.cpus,
                mem_size_mib: config.memory >> 20,
                smt: config.smt,
                track_dirty_pages: config.track_dirty_pages,
            },
            drives: config.disks.clone(),
            network_interfaces: config.interfaces.clone(),
            vsock: config.vsock.clone(),
            entropy: config.entropy.clone(),
            balloon: config.balloon.clone(),
            mmds_config: config.mmds.clone(),
            ..Self::default()
        }
    }

    pub(crate) fn to_config(&self) -> VmConfig {
        let mut config = VmConfig::new("");
        (config.dialect, config.on_panic) = (Dialect::Firecracker, OnPanic::Exit);
        if let Some(source) = self.boot_source.clone() {
            (config.kernel, config.initrd) = (source.kernel_image_path, source.initrd_path);
            config.cmdline = source.boot_args.unwrap_or(DEFAULT_ARGS.into());
        }
        let machine = self.machine_config;
        (config.cpus, config.smt) = (machine.vcpu_count, machine.smt);
        config.memory = machine.mem_size_mib.saturating_mul(1 << 20);
        config.disks.clone_from(&self.drives);
        config.interfaces.clone_from(&self.network_interfaces);
        config.vsock.clone_from(&self.vsock);
        config.entropy.clone_from(&self.entropy);
        config.balloon.clone_from(&self.balloon);
        config.mmds.clone_from(&self.mmds_config);
        config.track_dirty_pages = machine.track_dirty_pages;
        config
    }

    /// As `GET /vm/config` gives it.
    pub(crate) fn in_full(&self) -> serde_json::Result<Value> {
        let mut all = serde_json::to_value(self)?;
        all["machine-config"] = self.machine_config.in_full();
        Ok(all)
    }
}

/// Reads `json` as a configuration file, which has the bodies of most routes in it. One that is
/// valid must give a command line, and come back the same from a snapshot.
#[cfg(feature = "fuzzing")]
pub fn fuzz_description(json: &[u8]) {
    let config = Description::from_json(json).map(|file| file.to_config());
    if let Some(config) = config.ok().filter(|config| config.validate().is_ok()) {
        let saved = serde_json::to_vec(&Description::of(&config)).expect("it came from JSON");
        let again: Description = serde_json::from_slice(&saved).expect("it was written here");
        assert_eq!(again.to_config().full_cmdline(), config.full_cmdline());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_of_sections_is_whole() {
        let error = serde_json::from_str::<Description>(r#"{"x": 1}"#)
            .unwrap_err()
            .to_string();
        assert_eq!(
            error.split('`').skip(3).step_by(2).collect::<Vec<_>>(),
            SECTIONS
        );
    }

    #[test]
    fn a_foreign_section_is_ignored_and_a_misspelt_one_refused() {
        let read = |fields: &str| {
            Description::from_json(format!("{{{fields}}}").as_bytes()).map_err(|e| e.to_string())
        };
        let foreign =
            r#""comment": {"socket": "x"}, "$schema": 1, "cpu-config": {}, "entropy": {}"#;
        assert!(read(foreign).unwrap().entropy.is_some());
        for (fields, named) in [
            (r#""boot_source": {}"#, r#"mean "boot-source""#),
            (r#""MachineConfig": {}"#, r#"mean "machine-config""#),
            (r#""claer": {}"#, r#"mean "clear""#),
            (r#""mmds": {}"#, r#"mean "mmds-config""#),
            (r#""cpu-config": "a.json""#, "no CPU templates"),
            (r#""comment": 1, "entropy": {}, "entropy": {}"#, "duplicate"),
        ] {
            let message = read(fields).unwrap_err();
            assert!(message.contains(named), "{message}");
        }
    }
}
