//! A machine in Firecracker's words: its configuration file, and the reply to `GET /vm/config`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::json;
use super::sections::{BootSource, LoggerConfig, MachineConfig, MetricsConfig};
use super::{BalloonConfig, Dialect, DiskConfig, EntropyConfig, NetConfig, VmConfig, VsockConfig};

/// Firecracker's own, when `boot_args` is not given.
const DEFAULT_ARGS: &str = "reboot=k panic=1 pci=off nomodule 8250.nr_uarts=0 i8042.noaux \
                            i8042.nomux i8042.dumbkbd";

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
    pub(crate) logger: Option<LoggerConfig>,
    pub(crate) metrics: Option<MetricsConfig>,
    /// Our own settings, which are for the [`Launcher`](crate::api::Launcher) to read.
    #[serde(skip_serializing)]
    pub clear: Map<String, Value>,
}

impl Description {
    /// Reads a file's contents. An error names the field.
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        json::parse(json)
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
            },
            drives: config.disks.clone(),
            network_interfaces: config.interfaces.clone(),
            vsock: config.vsock.clone(),
            entropy: config.entropy.clone(),
            balloon: config.balloon.clone(),
            ..Self::default()
        }
    }

    pub(crate) fn to_config(&self) -> VmConfig {
        let mut config = VmConfig::new("");
        config.dialect = Dialect::Firecracker;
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
    let config = Description::parse(json).map(|file| file.to_config());
    if let Some(config) = config.ok().filter(|config| config.validate().is_ok()) {
        let saved = serde_json::to_vec(&Description::of(&config)).expect("it came from JSON");
        let again: Description = serde_json::from_slice(&saved).expect("it was written here");
        assert_eq!(again.to_config().full_cmdline(), config.full_cmdline());
    }
}
