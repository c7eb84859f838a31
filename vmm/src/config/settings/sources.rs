//! Fills the settings by name. A name is that of the flag, in either case, and with `-` or `_`.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use memory_backend::KeyRoot;
use serde_json::{Map, Value};

use super::{MemorySettings, Settings, ValueError};
use crate::config::VmConfig;

const VARIABLE: &str = "CRYPTVMM_";
/// Variables that are no setting of a VM.
const OTHER_VARIABLES: [&str; 3] = ["CACHE", "IDENTITY", "TEST_"];

/// Why the settings are refused.
#[derive(Debug, thiserror::Error)]
pub enum SettingError {
    /// One of them is wrong.
    #[error("{place}: {problem}")]
    Value {
        /// Its name, as its source has it.
        place: String,
        /// What is wrong.
        problem: ValueError,
    },
    /// One is of no use without another.
    #[error("{0} needs {1}")]
    Needs(&'static str, &'static str),
    /// A file of recipients is no good.
    #[error("--lock-to-file {0}")]
    Recipients(std::io::Error),
    /// The host's choice of a root cannot be read.
    #[error(transparent)]
    Root(#[from] memory_backend::SetupError),
}

/// The root that `--key-root` and `--tpm` give.
pub fn root_of_flags(root: Option<KeyRoot>, tpm: Option<PathBuf>) -> Result<KeyRoot, SettingError> {
    match (root, tpm) {
        (root, None) => Ok(root.unwrap_or_default()),
        (Some(KeyRoot::Tpm(_)), Some(path)) => Ok(KeyRoot::Tpm(path)),
        (None, Some(path)) if matches!(KeyRoot::chosen()?, Some(KeyRoot::Tpm(_))) => {
            Ok(KeyRoot::Tpm(path))
        }
        (_, Some(_)) => Err(SettingError::Needs("--tpm", "--key-root tpm")),
    }
}

fn at(place: String) -> impl FnOnce(ValueError) -> SettingError {
    move |problem| SettingError::Value { place, problem }
}

impl Settings {
    /// From the `CRYPTVMM_*` among `all` that are not empty. An unknown one gets a warning.
    pub fn from_variables(
        all: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<Self, SettingError> {
        let mut settings = Self::default();
        for (variable, value) in all.into_iter().filter(|(_, value)| !value.is_empty()) {
            let variable = variable.to_string_lossy();
            let Some(name) = variable.strip_prefix(VARIABLE) else {
                continue;
            };
            match settings.set(name, Some(&value)) {
                Err(ValueError::Unknown(_)) => {
                    if !OTHER_VARIABLES.iter().any(|other| name.starts_with(other)) {
                        tracing::warn!("{variable} is not a setting, so it does nothing");
                    }
                }
                result => result.map_err(at(variable.into()))?,
            }
        }
        Ok(settings)
    }

    /// From the `clear` object of a configuration file.
    pub fn from_object(object: &Map<String, Value>) -> Result<Self, SettingError> {
        let mut settings = Self::default();
        for (name, value) in object {
            let one = std::slice::from_ref(value);
            for value in value.as_array().map_or(one, Vec::as_slice) {
                let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
                let result = settings.set(name, Some(text.as_ref()));
                result.map_err(at(format!("clear.{name}")))?;
            }
        }
        Ok(settings)
    }

    /// From the `cryptvmm.*` words of a kernel's command line.
    pub fn from_boot_args(config: &VmConfig) -> Result<Self, SettingError> {
        let mut settings = Self::default();
        for (name, value) in config.boot_words() {
            let result = settings.set(name, value.map(OsStr::new));
            result.map_err(at(format!("cryptvmm.{name} in boot_args")))?;
        }
        Ok(settings)
    }

    /// Gives one setting its value. A list grows, and anything else is replaced.
    pub fn set(&mut self, name: &str, value: Option<&OsStr>) -> Result<(), ValueError> {
        let name = name.to_ascii_lowercase().replace('-', "_");
        // As in PATCH /clear.
        let name = if name == "pages" {
            "clear_pages"
        } else {
            &name
        };
        if let Some((_, field)) = self.fields().find(|(known, _)| *known == name) {
            return field.read(value);
        }
        let names = self.fields().map(|(name, _)| name);
        Err(ValueError::Unknown(names.collect()))
    }
}

impl MemorySettings {
    /// The flags that give these settings to another process.
    pub fn flags(&self) -> Vec<OsString> {
        let mut flags = Vec::new();
        for (name, field) in self.clone().fields() {
            for text in field.texts() {
                flags.extend([format!("--{}", name.replace('_', "-")).into(), text]);
            }
        }
        flags
    }
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};
    use serde_json::json;

    use super::*;

    #[derive(Parser)]
    #[command(no_binary_name = true)]
    struct Flags {
        #[command(flatten)]
        settings: Settings,
    }

    fn settle(
        flags: &[&str],
        variables: &[(&str, &str)],
        clear: Value,
        words: &str,
    ) -> Result<VmConfig, SettingError> {
        let mut config = VmConfig::new("");
        (config.cmdline, config.memory, config.cpus) = (words.into(), 64 << 20, 3);
        let variables = variables.iter().map(|&(n, v)| (n.into(), v.into()));
        Flags::parse_from(flags)
            .settings
            .over(Settings::from_variables(variables)?)
            .over(Settings::from_object(clear.as_object().unwrap())?)
            .over(Settings::from_boot_args(&config)?)
            .apply_to(&mut config)
            .map(|()| config)
    }

    #[test]
    fn every_setting_is_the_same_as_a_flag_and_by_name_and_changes_the_vm() {
        Flags::command().debug_assert();
        let team = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&team, control::Identity::generate().1).unwrap();
        let line = "--encryption=off --boot-clear-pages=9000 --boot-clear-for=2s --trace=é \
                    --no-seccomp --no-landlock --clear-pages=300 --policy=second-chance \
                    --seal-idle-after=2s --arena-file=a --paging=memfd --key-root=tpm --tpm=t \
                    --warm-keys=3 --drop-keys-after=4s --rekey-after=5s --rekey-after-seals=6 \
                    --lock-to=b --lock-unless-pinged=7s --on-reboot=restart --on-panic=exit \
                    --disk-passphrase-file=p --unpack-kernel=off --plain-drives=d \
                    --public-pages=off --disk-key-file=k";
        let line = format!("{line} --lock-to-file={}", team.path().display());
        let (mut by_name, mut config) = (Settings::default(), VmConfig::new(""));
        assert_eq!(by_name.fields().count(), line.split(' ').count());
        for flag in line.split(' ') {
            let mut parts = flag[2..].split('=');
            let (name, value) = (parts.next().unwrap(), parts.next());
            by_name.set(name, value.map(OsStr::new)).unwrap();
            let before = format!("{config:?}");
            by_name.apply_to(&mut config).unwrap();
            assert_ne!(format!("{config:?}"), before, "{flag}");
        }
        assert_eq!(Flags::parse_from(line.split(' ')).settings, by_name);
        let again = Flags::parse_from(by_name.memory.flags());
        assert_eq!(again.settings.memory, by_name.memory);
    }

    #[test]
    fn the_first_source_that_gives_a_setting_wins() {
        let (flag, variable) = (&["--clear-pages=500"], &[("CRYPTVMM_CLEAR_PAGES", "600")]);
        let (object, words) = (|| json!({"pages": 700}), "cryptvmm.clear-pages=4MiB");
        for (config, pages) in [
            (settle(flag, variable, object(), words), Some(500)),
            (settle(&[], variable, object(), words), Some(600)),
            (settle(&[], &[], object(), words), Some(700)),
            (
                settle(&[], &[("CRYPTVMM_CLEAR_PAGES", "")], json!({}), words),
                Some(1024),
            ),
            (
                settle(&[], &[], json!({}), "-- cryptvmm.clear_pages=1"),
                None,
            ),
        ] {
            let config = config.unwrap();
            assert_eq!(
                (config.clear_pages, config.memory, config.cpus),
                (pages.map(Into::into), 64 << 20, 3)
            );
            assert!(config.encryption && config.seccomp && config.landlock);
        }
    }

    #[test]
    fn sources_combine_and_each_kind_of_value_is_read() {
        let config = settle(
            &["--boot-clear-for=5", "--no-seccomp", "--encryption=on"],
            &[("CRYPTVMM_NO_LANDLOCK", "0")],
            json!({"lock_to": ["a", "b,c"], "encryption": false, "boot-clear-pages": "8M"}),
            r#"cryptvmm.no_landlock cryptvmm.lock_to=d cryptvmm.trace="a b""#,
        );
        let config = config.unwrap();
        assert_eq!(
            (config.boot_clear_for.as_secs(), config.boot_clear_pages),
            (5, Some(2048))
        );
        assert!(config.encryption && !config.seccomp && config.landlock);
        assert!(config.lock_to == ["a", "b", "c"] && config.trace == Some("a b".into()));
        assert!(
            !settle(&[], &[], json!({"encryption": false}), "")
                .unwrap()
                .encryption
        );
    }

    #[test]
    fn an_error_names_the_source_and_the_setting() {
        for (result, named) in [
            (
                settle(&[], &[("CRYPTVMM_POLICY", "best")], json!({}), ""),
                ["CRYPTVMM_POLICY", "fifo"],
            ),
            (
                settle(&[], &[], json!({"pgaes": 1}), ""),
                ["clear.pgaes", "clear_pages"],
            ),
            (
                settle(&[], &[], json!({"pages": -1}), ""),
                ["clear.pages", "not a size"],
            ),
            (
                settle(&[], &[], json!({}), "cryptvmm.cpus=2"),
                ["cryptvmm.cpus", "no such"],
            ),
            (
                settle(&[], &[], json!({}), "cryptvmm.tpm"),
                ["cryptvmm.tpm", "needs a value"],
            ),
        ] {
            let error = result.unwrap_err().to_string();
            assert!(named.iter().all(|word| error.contains(word)), "{error}");
        }
    }
}
