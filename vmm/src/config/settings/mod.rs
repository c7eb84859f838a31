//! The settings that Firecracker has no field for: Clear, keys, locking and the sandbox.
//!
//! Each source gives one [`Settings`], in which what it does not mention is `None`. Flags come from
//! [`clap::Args`], and the doc comments of the fields are their help.
//!
//! ```
//! use vmm::settings::Settings;
//!
//! let variables = Settings::from_variables([("CRYPTVMM_CLEAR_PAGES".into(), "8MiB".into())])?;
//! let mut config = vmm::VmConfig::new("bzImage");
//! config.cmdline = "cryptvmm.clear_pages=300 cryptvmm.no_landlock".into();
//! variables.over(Settings::from_boot_args(&config)?).apply_to(&mut config)?;
//! assert_eq!((config.clear_pages, config.landlock), (Some(2048.into()), false));
//! # Ok::<(), vmm::settings::SettingError>(())
//! ```
#![allow(
    rustdoc::broken_intra_doc_links,
    reason = "help gives defaults in brackets"
)]

mod sources;
mod values;

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use memory_backend::{KeyRoot, Protection};

use super::{ClearSize, VmConfig, parse_pages};
pub use sources::{SettingError, root_of_flags};
pub use values::{
    DurationOrOff, OnPanic, OnReboot, Paging, Policy, Switch, ValueError, parse_duration,
    root_parser,
};

/// All of our settings for a VM.
#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[command(about = None, long_about = None)]
#[group(skip)]
pub struct Settings {
    /// With "off", the same machine runs on plain memory [default: on]
    #[arg(long, value_enum)]
    pub encryption: Option<Switch>,
    /// A larger Clear to boot with, until --boot-clear-for has passed or the first resize
    #[arg(long, value_name = "N", value_parser = parse_pages)]
    pub boot_clear_pages: Option<usize>,
    /// How long that lasts [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub boot_clear_for: Option<Duration>,
    /// Unpack a bzImage on the host, which spares the guest half of its boot's faults [default: on]
    #[arg(long, value_enum)]
    pub unpack_kernel: Option<Switch>,
    /// Keep unchanged pages of the kernel, the initrd, a container's image and ,public disks in
    /// plaintext outside Clear. With "off", every page counts [default: on]
    #[arg(long, value_enum)]
    pub public_pages: Option<Switch>,
    /// What follows when the guest reboots [default: exit]
    #[arg(long, value_enum)]
    pub on_reboot: Option<OnReboot>,
    /// What follows when its kernel panics [default: fail, but exit in Firecracker's mode]
    #[arg(long, value_enum)]
    pub on_panic: Option<OnPanic>,
    /// Open LUKS2 disks with the first line of this file, unless --identity opens them; - is stdin
    #[arg(long, value_name = "FILE")]
    pub disk_passphrase_file: Option<PathBuf>,
    /// The same with all bytes of this file, as cryptsetup's --key-file
    #[arg(long, value_name = "FILE")]
    pub disk_key_file: Option<PathBuf>,
    /// Give the guest this drive as it is, even if it is LUKS; repeat for more
    #[arg(long, value_name = "ID")]
    pub plain_drives: Option<Vec<String>>,
    /// Record the number of each page that faults, for the replay tool
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Do not filter the system calls of the vCPU, device and pager threads
    #[arg(long, num_args = 0, default_missing_value = "true")]
    pub no_seccomp: Option<bool>,
    /// Do not put those threads under Landlock
    #[arg(long, num_args = 0, default_missing_value = "true")]
    pub no_landlock: Option<bool>,
    /// Those for the memory itself.
    #[command(flatten)]
    pub memory: MemorySettings,
}

/// The settings that decide what an image of the host's RAM gives away.
#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Memory")]
pub struct MemorySettings {
    /// The most that may be plaintext: a number of 4 KiB pages, a size such as 4MiB, a range such as
    /// 1024..32768 in which Clear follows the work, or a share of the pages in use such as 10% [default: 1024, or 128 per vCPU if that is more]
    #[arg(long, value_name = "N")]
    pub clear_pages: Option<ClearSize>,
    /// Which pages are kept in Clear [default: adaptive]
    #[arg(long, value_enum)]
    pub policy: Option<Policy>,
    /// Seal pages that go unused for this long, even when Clear has room; or "off" [default: 1m]
    #[arg(long, value_name = "DURATION")]
    pub seal_idle_after: Option<DurationOrOff>,
    /// Keep Crypt in this file, so that the guest can be larger than the host's RAM
    #[arg(long, value_name = "PATH")]
    pub arena_file: Option<PathBuf>,
    /// How pages enter and leave Clear [default: move, or memfd before Linux 6.8]
    #[arg(long, value_enum)]
    pub paging: Option<Paging>,

    /// Where the root of all keys is kept [default: CRYPTVMM_KEY_ROOT, else /etc/cryptvmm/host.json, else cpu]
    #[arg(long, value_parser = root_parser(), help_heading = "Keys")]
    pub key_root: Option<KeyRoot>,
    /// The TPM 2.0: a device, or a simulator's Unix socket or loopback ADDRESS:PORT [default: /dev/tpmrm0]
    #[arg(long, value_name = "PATH", help_heading = "Keys")]
    pub tpm: Option<PathBuf>,
    /// The most section keys in RAM; each opens 512 KiB [default: only those in use with the CPU root, 64 with a TPM, else no bound]
    #[arg(long, value_name = "N", help_heading = "Keys")]
    pub warm_keys: Option<NonZero<usize>>,
    /// Drop a key from RAM when it goes unused for this long [default: 5s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, help_heading = "Keys")]
    pub drop_keys_after: Option<Duration>,
    /// Replace a section's key at this age [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, help_heading = "Keys")]
    pub rekey_after: Option<Duration>,
    /// Replace a section's key when it has sealed this many pages [default: 1048576]
    #[arg(long, value_name = "N", help_heading = "Keys")]
    pub rekey_after_seals: Option<NonZero<u32>>,

    /// An age recipient (age1…) or SSH public key that can unlock the VM; repeat for more [default: the host's]
    #[arg(long, value_name = "RECIPIENT", help_heading = "Locking")]
    pub lock_to: Option<Vec<String>>,
    /// A file with such a recipient on each line; repeat for more
    #[arg(long, value_name = "FILE", help_heading = "Locking")]
    pub lock_to_file: Option<Vec<String>>,
    /// Lock the VM when this long passes with no `cryptvmm ctl ping`
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, help_heading = "Locking")]
    pub lock_unless_pinged: Option<Duration>,
}

/// Writes what goes over every field. A list that lacks one does not compile.
macro_rules! for_each_field {
    ($owner:ident { $($field:ident),* $(; $inner:ident)? }) => {
        impl $owner {
            /// Adds those settings of `weaker` that `self` does not have.
            pub fn over(self, weaker: Self) -> Self {
                Self {
                    $($field: self.$field.or(weaker.$field),)*
                    $($inner: self.$inner.over(weaker.$inner),)?
                }
            }

            fn fields(&mut self) -> impl Iterator<Item = (&'static str, &mut dyn values::Field)> {
                [$((stringify!($field), &mut self.$field as &mut dyn values::Field)),*]
                    .into_iter()
                    $(.chain(self.$inner.fields()))?
            }
        }
    };
}

for_each_field!(Settings {
    encryption, boot_clear_pages, boot_clear_for, on_reboot, on_panic, disk_passphrase_file, disk_key_file, trace,
    plain_drives, unpack_kernel, public_pages, no_seccomp, no_landlock; memory
});
for_each_field!(MemorySettings {
    clear_pages,
    policy,
    seal_idle_after,
    arena_file,
    paging,
    key_root,
    tpm,
    warm_keys,
    drop_keys_after,
    rekey_after,
    rekey_after_seals,
    lock_to,
    lock_to_file,
    lock_unless_pinged
});

impl Settings {
    /// Changes what is given, and leaves the rest of `config` as it is.
    pub fn apply_to(&self, config: &mut VmConfig) -> Result<(), SettingError> {
        let boot_clear_pages = self.boot_clear_pages.or(config.boot_clear_pages);
        if self.boot_clear_for.is_some() && boot_clear_pages.is_none() {
            return Err(SettingError::Needs(
                "--boot-clear-for",
                "--boot-clear-pages",
            ));
        }
        self.memory.apply_to(config)?;
        config.boot_clear_pages = boot_clear_pages;
        set(&mut config.boot_clear_for, self.boot_clear_for);
        set(
            &mut config.encryption,
            self.encryption.map(|it| it == Switch::On),
        );
        let unpack_kernel = self.unpack_kernel.map(|it| it == Switch::On);
        set(&mut config.unpack_kernel, unpack_kernel);
        let public_pages = self.public_pages.map(|it| it == Switch::On);
        set(&mut config.public_pages, public_pages);
        set(&mut config.on_reboot, self.on_reboot);
        set(&mut config.on_panic, self.on_panic);
        let passphrase_file = self.disk_passphrase_file.clone().map(Some);
        set(&mut config.disk_keys.disk_passphrase_file, passphrase_file);
        set(
            &mut config.disk_keys.disk_key_file,
            self.disk_key_file.clone().map(Some),
        );
        set(&mut config.plain_drives, self.plain_drives.clone());
        set(&mut config.trace, self.trace.clone().map(Some));
        set(&mut config.seccomp, self.no_seccomp.map(|no| !no));
        set(&mut config.landlock, self.no_landlock.map(|no| !no));
        Ok(())
    }
}

impl MemorySettings {
    /// Changes what is given, and leaves the rest of `config` as it is.
    pub fn apply_to(&self, config: &mut VmConfig) -> Result<(), SettingError> {
        self.protect(&mut config.protection)?;
        match self.clear_pages {
            Some(ClearSize::Pages(pages)) => {
                (config.clear_pages, config.clear_share) = (Some(pages), None);
            }
            Some(ClearSize::Share(share)) => config.clear_share = Some(share),
            None => {}
        }
        set(&mut config.policy, self.policy.map(Into::into));
        set(&mut config.lock_to, self.recipients()?);
        set(
            &mut config.lock_unless_pinged,
            self.lock_unless_pinged.map(Some),
        );
        Ok(())
    }

    /// Those of `lock_to` and of its files, if either is given.
    pub fn recipients(&self) -> Result<Option<Vec<String>>, SettingError> {
        let [given, files] =
            [&self.lock_to, &self.lock_to_file].map(|it| it.as_deref().unwrap_or_default());
        let all = control::recipient::with_files(given, files).map_err(SettingError::Recipients)?;
        Ok((self.lock_to.is_some() || !all.is_empty()).then_some(all))
    }

    /// As [`Self::apply_to`], for those that are about keys and sealed pages.
    pub fn protect(&self, to: &mut Protection) -> Result<(), SettingError> {
        if self.key_root.is_some() || self.tpm.is_some() {
            to.key_root = root_of_flags(self.key_root.clone(), self.tpm.clone())?;
        }
        set(&mut to.warm_keys, self.warm_keys.map(Some));
        set(&mut to.drop_keys_after, self.drop_keys_after);
        set(&mut to.rekey_after, self.rekey_after);
        set(&mut to.rekey_after_seals, self.rekey_after_seals);
        set(&mut to.seal_idle_after, self.seal_idle_after.map(|it| it.0));
        set(&mut to.arena_file, self.arena_file.clone().map(Some));
        set(
            &mut to.paging,
            self.paging.map(|paging| Some(paging.into())),
        );
        Ok(())
    }
}

fn set<T>(place: &mut T, given: Option<T>) {
    if let Some(value) = given {
        *place = value;
    }
}
