//! Our settings in Firecracker's mode. Each has the name of its flag, and the first of these that
//! gives it wins: flags, variables, the configuration file's `clear` object, and `boot_args`.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::sync::LazyLock;

use clap::builder::Resettable;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use serde_json::{Map, Value};
use vmm::VmConfig;

use crate::settings::Options;

const VARIABLE: &str = "CRYPTVMM_";
/// Variables that are no setting of a VM.
const OTHER_VARIABLES: [&str; 3] = ["CACHE", "IDENTITY", "TEST_"];

/// Those of `run` but for the guest's size, which is in `machine-config`. One may need another
/// that a different source gives.
static FLAGS: LazyLock<Vec<Arg>> = LazyLock::new(|| {
    let all = Options::augment_args(Command::new(""));
    let ours = (all.get_arguments()).filter(|arg| !["memory", "cpus"].contains(&name(arg)));
    ours.map(|arg| arg.clone().requires(Resettable::Reset))
        .collect()
});

fn name(flag: &Arg) -> &str {
    flag.get_id().as_str()
}

/// What one source gives: the words of each flag, by its name. A switch that is off has none.
#[derive(Clone, Default)]
pub struct Layer(BTreeMap<String, Vec<OsString>>);

impl Layer {
    pub fn from_variables(all: impl Iterator<Item = (OsString, OsString)>) -> Result<Self, String> {
        let mut layer = Self::default();
        for (variable, value) in all.filter(|(_, value)| !value.is_empty()) {
            let variable = variable.to_string_lossy();
            let Some(name) = variable.strip_prefix(VARIABLE) else {
                continue;
            };
            if find(name).is_some() {
                (layer.set(name, Some(&value))).map_err(|error| format!("{variable}: {error}"))?;
            } else if !OTHER_VARIABLES.iter().any(|other| name.starts_with(other)) {
                tracing::warn!("{variable} is not a setting, so it does nothing");
            }
        }
        Ok(layer)
    }

    pub fn from_object(object: &Map<String, Value>) -> Result<Self, String> {
        let mut layer = Self::default();
        for (name, value) in object {
            for value in value
                .as_array()
                .map_or(std::slice::from_ref(value), Vec::as_slice)
            {
                let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
                let result = layer.set(name, Some(text.as_ref()));
                result.map_err(|error| format!("clear.{name}: {error}"))?;
            }
        }
        Ok(layer)
    }

    fn from_boot_words(config: &VmConfig) -> Result<Self, String> {
        let mut layer = Self::default();
        for (name, value) in config.boot_words() {
            let result = layer.set(name, value.map(OsStr::new));
            result.map_err(|error| format!("cryptvmm.{name} in boot_args: {error}"))?;
        }
        Ok(layer)
    }

    /// A list grows, and anything else is replaced.
    fn set(&mut self, setting: &str, value: Option<&OsStr>) -> Result<(), String> {
        let flag = find(setting).ok_or_else(|| {
            let names: Vec<_> = FLAGS.iter().map(name).collect();
            format!("there is no such setting. They are {}.", names.join(", "))
        })?;
        let words = self.0.entry(name(flag).into()).or_default();
        match (flag.get_action(), value) {
            (ArgAction::SetTrue, _) => match value.map_or(Some("on"), OsStr::to_str) {
                Some("1" | "on" | "true") => *words = vec![word(flag, None)],
                Some("0" | "off" | "false") => words.clear(),
                _ => return Err("it takes true or false".into()),
            },
            (_, None) => return Err("it needs a value".into()),
            (ArgAction::Append, Some(list)) => {
                let list = list.to_string_lossy();
                let items = list
                    .split([',', ' ', '\r', '\n'])
                    .filter(|item| !item.is_empty());
                words.extend(items.map(|item| word(flag, Some(item.as_ref()))));
            }
            (_, value) => *words = vec![word(flag, value)],
        }
        let alone = Command::new("").no_binary_name(true).arg(flag.clone());
        alone
            .try_get_matches_from(&*words)
            .map(drop)
            .map_err(reason)
    }

    /// Adds those settings of `weaker` that `self` does not have.
    pub fn over(&self, mut weaker: Self) -> Self {
        weaker.0.extend(self.0.clone());
        weaker
    }

    /// Gives `config` these settings, and then those in its command line.
    pub fn apply_to(&self, config: &mut VmConfig) -> Result<(), String> {
        let words = self
            .over(Self::from_boot_words(config)?)
            .0
            .into_values()
            .flatten();
        let all = Options::augment_args(Command::new("").no_binary_name(true));
        let options = all
            .try_get_matches_from(words)
            .and_then(|m| Options::from_arg_matches(&m));
        let size = (config.memory, config.cpus);
        (options.map_err(reason)?.apply_to(config)).map_err(|error| error.to_string())?;
        (config.memory, config.cpus) = size;
        Ok(())
    }
}

fn find(setting: &str) -> Option<&'static Arg> {
    let wanted = setting.to_ascii_lowercase().replace('-', "_");
    // As in PATCH /clear.
    let wanted = if wanted == "pages" {
        "clear_pages"
    } else {
        &wanted
    };
    FLAGS.iter().find(|flag| name(flag) == wanted)
}

fn word(flag: &Arg, value: Option<&OsStr>) -> OsString {
    let mut word = OsString::from(format!("--{}", flag.get_long().unwrap_or_default()));
    word.extend(value.into_iter().flat_map(|value| ["=".as_ref(), value]));
    word
}

/// The first paragraph of the error, on one line.
fn reason(error: clap::Error) -> String {
    let text = error.to_string();
    let text = text.trim_start_matches("error: ").split("\n\n").next();
    let words: Vec<_> = text.unwrap_or_default().split_whitespace().collect();
    words.join(" ")
}

impl Args for Layer {
    fn augment_args(command: Command) -> Command {
        command.args(&*FLAGS)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Layer {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_given =
            |flag: &&Arg| matches.value_source(name(flag)) == Some(ValueSource::CommandLine);
        let words = |flag: &Arg| {
            let values = matches.get_raw(name(flag)).into_iter().flatten();
            let values = values.map(|value| flag.get_action().takes_values().then_some(value));
            (
                name(flag).into(),
                values.map(|value| word(flag, value)).collect(),
            )
        };
        Ok(Self(FLAGS.iter().filter(is_given).map(words).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?.over(std::mem::take(self));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn settle(
        flags: &[&str],
        variables: &[(&str, &str)],
        clear: Value,
        words: &str,
    ) -> Result<VmConfig, String> {
        let command = Layer::augment_args(Command::new("").no_binary_name(true));
        let flags = Layer::from_arg_matches(&command.get_matches_from(flags)).unwrap();
        let variables =
            Layer::from_variables(variables.iter().map(|&(n, v)| (n.into(), v.into())))?;
        let mut config = VmConfig::new("");
        (config.cmdline, config.memory, config.cpus) = (words.into(), 64 << 20, 3);
        let file = Layer::from_object(clear.as_object().unwrap())?;
        flags
            .over(variables)
            .over(file)
            .apply_to(&mut config)
            .map(|()| config)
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
                (pages, 64 << 20, 3)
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
            let error = result.unwrap_err();
            assert!(named.iter().all(|word| error.contains(word)), "{error}");
        }
    }
}
