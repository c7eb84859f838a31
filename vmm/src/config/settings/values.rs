//! The types of the settings, and how each is read from text and written as text.

use std::ffi::{OsStr, OsString};
use std::num::{NonZero, ParseIntError};
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use memory_backend::KeyRoot;

use crate::config::{ClearSize, SizeError, parse_pages};

/// Why a setting cannot have a value.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ValueError {
    /// The name is wrong. It holds the right ones.
    #[error("there is no such setting. They are {}.", .0.join(", "))]
    Unknown(Vec<&'static str>),
    /// Only a switch can stand alone.
    #[error("it needs a value")]
    Missing,
    /// It is none of these words.
    #[error("{0:?} is not one of {words}", words = .1.join(", "))]
    Choice(String, Vec<String>),
    /// A switch got another word.
    #[error("it takes true or false")]
    Switch,
    /// It is no size.
    #[error(transparent)]
    Size(#[from] SizeError),
    /// It is no count.
    #[error("it takes a whole number from 1: {0}")]
    Count(#[from] ParseIntError),
    /// It is no length of time.
    #[error("write it like 500ms, 30s, 5m or 1h; a bare number is seconds")]
    Duration,
    /// Nor is it `off`.
    #[error("{}. Or write off", Self::Duration)]
    DurationOrOff,
}

/// On or off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Switch {
    #[value(alias = "true")]
    On,
    #[value(alias = "false")]
    Off,
}

/// What follows when the guest reboots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum OnReboot {
    /// End the VM, with status 0
    Exit,
    /// Wipe the guest's memory, and boot it again
    Restart,
}

/// What follows when the guest's kernel panics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum OnPanic {
    /// End the VM, with status 0, when the guest then reboots
    Exit,
    /// Wipe the guest's memory, and boot it again
    Restart,
    /// End the VM, with status 1
    Fail,
}

/// The words of `--key-root`, with their help.
const ROOTS: [(&str, &str); 3] = [
    (
        "memory",
        "Shielded in RAM, so that slight decay destroys it",
    ),
    ("tpm", "In a TPM, so that a cold boot destroys it"),
    (
        "cpu",
        "In the CPU's debug registers, so that no image of RAM has it. It needs the key module",
    ),
];

/// Reads `--key-root`.
pub fn root_parser() -> impl TypedValueParser<Value = KeyRoot> {
    let words = ROOTS.map(|(word, help)| PossibleValue::new(word).help(help));
    PossibleValuesParser::new(words).try_map(KeyRoot::try_from)
}

/// The words for [`memory_backend::Paging`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[expect(missing_docs, reason = "they are described there")]
pub enum Paging {
    Move,
    Memfd,
}

impl From<Paging> for memory_backend::Paging {
    fn from(paging: Paging) -> Self {
        match paging {
            Paging::Move => Self::Move,
            Paging::Memfd => Self::Memfd,
        }
    }
}

/// The words for [`memory_backend::Policy`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[expect(missing_docs, reason = "they are described there")]
pub enum Policy {
    /// Resists loops and scans, and prefetches. The others are baselines that do neither
    Adaptive,
    Fifo,
    SecondChance,
    Lru,
}

impl From<Policy> for memory_backend::Policy {
    fn from(policy: Policy) -> Self {
        match policy {
            Policy::Adaptive => Self::Adaptive,
            Policy::Fifo => Self::Fifo,
            Policy::SecondChance => Self::SecondChance,
            Policy::Lru => Self::Lru,
        }
    }
}

/// Reads `30s`, `1.5h`, `2min 30s` and the like. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, ValueError> {
    let text = text.trim();
    let is_bare = text.bytes().all(|b| b.is_ascii_digit() || b == b'.');
    // To the parser a capital M is months, which nobody means here.
    let text = text.to_ascii_lowercase() + if is_bare { "s" } else { "" };
    humantime::parse_duration(&text).map_err(|_| ValueError::Duration)
}

/// What [`parse_duration`] reads, or `off`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DurationOrOff(pub Option<Duration>);

impl std::str::FromStr for DurationOrOff {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let is_off = text.trim().eq_ignore_ascii_case("off");
        let duration = (!is_off).then(|| parse_duration(text));
        duration
            .transpose()
            .map(Self)
            .or(Err(ValueError::DurationOrOff))
    }
}

/// One setting, whatever its type.
pub(super) trait Field {
    /// A list grows, and anything else is replaced.
    fn read(&mut self, text: Option<&OsStr>) -> Result<(), ValueError>;

    /// The texts that give it.
    fn texts(&self) -> Vec<OsString>;
}

impl Field for Option<Vec<String>> {
    fn read(&mut self, text: Option<&OsStr>) -> Result<(), ValueError> {
        let list = text.ok_or(ValueError::Missing)?.to_string_lossy();
        let items = list.split([',', ' ', '\r', '\n']);
        let items = items.filter(|item| !item.is_empty()).map(String::from);
        self.get_or_insert_default().extend(items);
        Ok(())
    }

    fn texts(&self) -> Vec<OsString> {
        self.iter().flatten().map(Into::into).collect()
    }
}

impl Field for Option<PathBuf> {
    fn read(&mut self, text: Option<&OsStr>) -> Result<(), ValueError> {
        let path = text.filter(|path| !path.is_empty());
        *self = Some(path.ok_or(ValueError::Missing)?.into());
        Ok(())
    }

    fn texts(&self) -> Vec<OsString> {
        self.iter().map(Into::into).collect()
    }
}

impl<T: Word> Field for Option<T> {
    fn read(&mut self, text: Option<&OsStr>) -> Result<(), ValueError> {
        let text = text.or(T::ALONE.map(OsStr::new));
        *self = Some(T::read(
            &text.ok_or(ValueError::Missing)?.to_string_lossy(),
        )?);
        Ok(())
    }

    fn texts(&self) -> Vec<OsString> {
        self.iter().map(|value| value.text().into()).collect()
    }
}

/// A value that is one word.
trait Word: Sized {
    /// What the setting's name means with no value.
    const ALONE: Option<&str> = None;

    fn read(text: &str) -> Result<Self, ValueError>;
    fn text(&self) -> String;
}

impl Word for bool {
    const ALONE: Option<&str> = Some("true");

    fn read(text: &str) -> Result<Self, ValueError> {
        match text {
            "1" | "on" | "true" => Ok(true),
            "0" | "off" | "false" => Ok(false),
            _ => Err(ValueError::Switch),
        }
    }

    fn text(&self) -> String {
        self.to_string()
    }
}

impl Word for Duration {
    fn read(text: &str) -> Result<Self, ValueError> {
        parse_duration(text)
    }

    fn text(&self) -> String {
        humantime::format_duration(*self).to_string()
    }
}

impl Word for DurationOrOff {
    fn read(text: &str) -> Result<Self, ValueError> {
        text.parse()
    }

    fn text(&self) -> String {
        self.0.as_ref().map_or("off".into(), Word::text)
    }
}

impl Word for ClearSize {
    fn read(text: &str) -> Result<Self, ValueError> {
        Ok(text.parse()?)
    }

    fn text(&self) -> String {
        match self {
            Self::Pages(pages) => pages.to_string(),
            Self::Share(share) => format!("{}%", share * 100.0),
        }
    }
}

macro_rules! numbers {
    ($($kind:ty: $parse:path),*) => {$(
        impl Word for $kind {
            fn read(text: &str) -> Result<Self, ValueError> {
                Ok($parse(text)?)
            }

            fn text(&self) -> String {
                self.to_string()
            }
        }
    )*};
}
numbers!(usize: parse_pages, NonZero<usize>: str::parse, NonZero<u32>: str::parse);

macro_rules! choices {
    ($($kind:ty),*) => {$(
        impl Word for $kind {
            fn read(text: &str) -> Result<Self, ValueError> {
                let words = || Self::value_variants().iter().map(Word::text).collect();
                Self::from_str(text, false).map_err(|_| ValueError::Choice(text.into(), words()))
            }

            fn text(&self) -> String {
                let word = self.to_possible_value().expect("no variant is skipped");
                word.get_name().into()
            }
        }
    )*};
}
choices!(Switch, Paging, Policy, OnReboot, OnPanic);

impl Word for KeyRoot {
    fn read(text: &str) -> Result<Self, ValueError> {
        let words = || ROOTS.map(|(word, _)| word.into()).into();
        Self::try_from(text.to_owned()).map_err(|_| ValueError::Choice(text.into(), words()))
    }

    fn text(&self) -> String {
        <&str>::from(self.clone()).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["", ".", "-1", "soon", "5 parsecs", "1e400"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
