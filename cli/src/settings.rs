//! The flags for a guest's size, beside those of [`vmm::settings`].

use std::ffi::{OsStr, OsString};

use vmm::VmConfig;
pub use vmm::settings::parse_duration as duration;
use vmm::settings::{MemorySettings, SettingError};

#[derive(Clone, clap::Args)]
pub struct GuestSize {
    /// The guest's RAM, such as 512M or 1.5G
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = vmm::parse_size, help_heading = "Memory")]
    pub memory: usize,
    /// The number of vCPUs, 1 to 32
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = "Memory")]
    pub cpus: usize,
}

// What an audit takes.
#[derive(Clone, clap::Args)]
pub struct Settings {
    #[command(flatten)]
    pub size: GuestSize,
    #[command(flatten)]
    pub clear: MemorySettings,
}

impl Settings {
    pub fn apply_to(&self, config: &mut VmConfig) -> Result<(), SettingError> {
        (config.memory, config.cpus) = (self.size.memory, self.size.cpus);
        self.clear.apply_to(config)
    }

    /// The flags that give these settings to another process.
    pub fn flags(&self) -> Vec<OsString> {
        let mut flags = self.clear.flags();
        flags.push(format!("--memory={}", self.size.memory >> 20).into());
        flags.push(format!("--cpus={}", self.size.cpus).into());
        flags
    }
}

/// What `cryptvmm status` calls something: the `given` name, or else the first of `others`.
pub fn name_of<'a>(
    given: Option<&str>,
    others: impl IntoIterator<Item = Option<&'a OsStr>>,
) -> String {
    let other = || {
        others
            .into_iter()
            .flatten()
            .next()
            .unwrap_or_default()
            .to_string_lossy()
    };
    given.map_or_else(|| other().into(), Into::into)
}
