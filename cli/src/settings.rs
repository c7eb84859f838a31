//! The flags that say how a guest's memory is protected. All that start a VM share them.

use std::ffi::OsString;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use vmm::{ClearSize, VmConfig};

use crate::Usage;

/// The settings of a real VM that Firecracker has no field for, and the guest's size.
#[derive(clap::Args)]
pub struct Options {
    /// With "off", the same machine runs on plain memory
    #[arg(long, value_enum, default_value = "on")]
    encryption: Switch,
    /// A larger Clear to boot with, until --boot-clear-for has passed or the first resize
    #[arg(long, value_name = "N", value_parser = vmm::parse_pages)]
    boot_clear_pages: Option<usize>,
    /// How long that lasts [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = duration, requires = "boot_clear_pages")]
    boot_clear_for: Option<Duration>,
    /// Record the number of each page that faults, for the replay tool
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Do not filter the system calls of the vCPU, device and pager threads
    #[arg(long)]
    no_seccomp: bool,
    /// Do not put those threads under Landlock
    #[arg(long)]
    no_landlock: bool,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Switch {
    #[value(alias = "true")]
    On,
    #[value(alias = "false")]
    Off,
}

impl Options {
    pub fn apply_to(&self, config: &mut VmConfig) -> Result<(), Usage> {
        config.encryption = self.encryption == Switch::On;
        config.boot_clear_pages = self.boot_clear_pages;
        config.boot_clear_for = self.boot_clear_for.unwrap_or(config.boot_clear_for);
        config.trace.clone_from(&self.trace);
        (config.seccomp, config.landlock) = (!self.no_seccomp, !self.no_landlock);
        self.settings.apply_to(config)
    }
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Memory")]
pub struct Settings {
    /// The guest's RAM, such as 512M or 1.5G
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = vmm::parse_size)]
    pub memory: usize,
    /// The number of vCPUs, 1 to 32
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub cpus: usize,
    /// The most that may be plaintext: a number of 4 KiB pages, a size such as 4MiB, or a share of
    /// the pages in use such as 10% [default: 1024, or 128 per vCPU if that is more]
    #[arg(long, value_name = "N")]
    pub clear_pages: Option<ClearSize>,
    /// Which pages are kept in Clear
    #[arg(long, value_enum, default_value = "adaptive")]
    pub policy: Policy,
    /// Seal pages that go unused for this long, even when Clear has room
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub seal_idle_after: Option<Duration>,
    /// Keep Crypt in this file, so that the guest can be larger than the host's RAM
    #[arg(long, value_name = "PATH")]
    pub arena_file: Option<PathBuf>,
    /// How pages enter and leave Clear [default: move, or memfd before Linux 6.8]
    #[arg(long, value_enum)]
    pub paging: Option<Paging>,

    /// Where the root of all keys is kept
    #[arg(long, value_enum, default_value = "memory", help_heading = "Keys")]
    pub key_root: KeyRoot,
    /// The TPM 2.0: a device, or a simulator's Unix socket or loopback ADDRESS:PORT [default: /dev/tpmrm0]
    #[arg(long, value_name = "PATH", help_heading = "Keys")]
    pub tpm: Option<PathBuf>,
    /// The most section keys in RAM; each opens 512 KiB [default: 64 with a TPM, else no bound]
    #[arg(long, value_name = "N", help_heading = "Keys")]
    pub warm_keys: Option<NonZero<usize>>,
    /// Drop a key from RAM when it goes unused for this long [default: 5s]
    #[arg(long, value_name = "DURATION", value_parser = duration, help_heading = "Keys")]
    pub drop_keys_after: Option<Duration>,
    /// Replace a section's key at this age [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = duration, help_heading = "Keys")]
    pub rekey_after: Option<Duration>,
    /// Replace a section's key when it has sealed this many pages [default: 1048576]
    #[arg(long, value_name = "N", help_heading = "Keys")]
    pub rekey_after_seals: Option<NonZero<u32>>,

    /// An age recipient (age1…) who can unlock the VM; repeat for more
    #[arg(long, value_name = "RECIPIENT", help_heading = "Locking")]
    pub lock_to: Vec<String>,
    /// Lock the VM when this long passes with no `cryptvmm ctl ping`
    #[arg(long, value_name = "DURATION", value_parser = duration, help_heading = "Locking")]
    pub lock_unless_pinged: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum KeyRoot {
    /// Shielded in RAM, so that slight decay destroys it
    Memory,
    /// In a TPM, so that a cold boot destroys it
    Tpm,
}

impl KeyRoot {
    pub fn with_tpm(self, tpm: Option<PathBuf>) -> Result<memory_backend::KeyRoot, Usage> {
        match (self, tpm) {
            (Self::Memory, None) => Ok(memory_backend::KeyRoot::Memory),
            (Self::Memory, Some(_)) => Err(Usage("--tpm needs --key-root tpm".into())),
            (Self::Tpm, path) => Ok(memory_backend::KeyRoot::Tpm(path.unwrap_or(TPM.into()))),
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Paging {
    Move,
    Memfd,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Policy {
    /// Resists loops and scans, and prefetches. The others are baselines that do neither
    Adaptive,
    Fifo,
    SecondChance,
    Lru,
}

impl Settings {
    pub fn apply_to(&self, config: &mut VmConfig) -> Result<(), Usage> {
        config.memory = self.memory;
        config.cpus = self.cpus;
        match self.clear_pages {
            Some(ClearSize::Pages(pages)) => config.clear_pages = Some(pages),
            Some(ClearSize::Share(share)) => config.clear_share = Some(share),
            None => {}
        }
        config.policy = match self.policy {
            Policy::Adaptive => memory_backend::Policy::Adaptive,
            Policy::Fifo => memory_backend::Policy::Fifo,
            Policy::SecondChance => memory_backend::Policy::SecondChance,
            Policy::Lru => memory_backend::Policy::Lru,
        };
        config.lock_to.clone_from(&self.lock_to);
        config.lock_unless_pinged = self.lock_unless_pinged;

        let to = &mut config.protection;
        to.key_root = self.key_root.with_tpm(self.tpm.clone())?;
        to.warm_keys = self.warm_keys;
        to.drop_keys_after = self.drop_keys_after.unwrap_or(to.drop_keys_after);
        to.rekey_after = self.rekey_after.unwrap_or(to.rekey_after);
        to.rekey_after_seals = self.rekey_after_seals.unwrap_or(to.rekey_after_seals);
        to.seal_idle_after = self.seal_idle_after;
        to.arena_file.clone_from(&self.arena_file);
        to.paging = self.paging.map(|paging| match paging {
            Paging::Move => memory_backend::Paging::Move,
            Paging::Memfd => memory_backend::Paging::Memfd,
        });
        Ok(())
    }

    /// The flags that give these settings.
    pub fn flags(&self) -> Vec<OsString> {
        fn text(value: Option<impl ToString>) -> Option<OsString> {
            value.map(|value| value.to_string().into())
        }
        fn name(value: &impl ValueEnum) -> Option<OsString> {
            value.to_possible_value().map(|v| v.get_name().into())
        }
        let time = |value: Option<Duration>| text(value.map(humantime::format_duration));
        let size = |size| match size {
            ClearSize::Pages(pages) => pages.to_string(),
            ClearSize::Share(share) => format!("{}%", share * 100.0),
        };
        let values = [
            ("--memory", text(Some(self.memory >> 20))),
            ("--cpus", text(Some(self.cpus))),
            ("--clear-pages", text(self.clear_pages.map(size))),
            ("--policy", name(&self.policy)),
            ("--seal-idle-after", time(self.seal_idle_after)),
            ("--arena-file", self.arena_file.clone().map(Into::into)),
            ("--paging", self.paging.as_ref().and_then(name)),
            ("--key-root", name(&self.key_root)),
            ("--tpm", self.tpm.clone().map(Into::into)),
            ("--warm-keys", text(self.warm_keys)),
            ("--drop-keys-after", time(self.drop_keys_after)),
            ("--rekey-after", time(self.rekey_after)),
            ("--rekey-after-seals", text(self.rekey_after_seals)),
            ("--lock-unless-pinged", time(self.lock_unless_pinged)),
        ];
        let recipients = self.lock_to.iter().map(|to| ("--lock-to", Some(to.into())));
        let given = values.into_iter().chain(recipients);
        (given
            .filter_map(|(flag, value)| Some([flag.into(), value?]))
            .flatten())
        .collect()
    }
}

/// The kernel's resource manager, which lets many programs share the TPM.
pub const TPM: &str = "/dev/tpmrm0";

/// Reads `30s`, `1.5h`, `2min 30s` and the like. A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let is_bare = text.bytes().all(|b| b.is_ascii_digit() || b == b'.');
    // To the parser a capital M is months, which nobody means here.
    let text = text.to_ascii_lowercase() + if is_bare { "s" } else { "" };
    humantime::parse_duration(&text)
        .map_err(|_| "write it like 500ms, 30s, 5m or 1h; a bare number is seconds".into())
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        settings: Settings,
    }

    #[test]
    fn durations_are_read_as_people_write_them() {
        for text in [
            "90",
            "90s",
            " 90 s",
            "90S",
            "1.5m",
            "1.5M",
            "1m30s",
            "1min 30sec",
            "90000ms",
        ] {
            assert_eq!(duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["", ".", "-1", "soon", "5 parsecs", "1e400"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn every_setting_survives_being_written_as_flags() {
        let line = "x --memory 64 --cpus 2 --clear-pages 300 --policy lru --seal-idle-after 2s \
                    --arena-file a \
                    --paging memfd --key-root tpm --tpm t --warm-keys 3 --drop-keys-after 4s \
                    --rekey-after 5s --rekey-after-seals 6 --lock-unless-pinged 7s --lock-to b";
        let words: Vec<_> = line.split(' ').collect();
        assert_eq!(Flags::command().get_arguments().count(), words.len() / 2);
        assert_eq!(Flags::parse_from(&words).settings.flags(), words[1..]);
    }
}
