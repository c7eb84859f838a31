//! The kinds of recipient that age has, and files of them.

#![allow(deprecated, reason = "most people's keys are of the classic kinds")]

use std::collections::HashSet;
use std::io;
use std::path::Path;

use age::secrecy::SecretString;
use age::{plugin, pq, ssh, tag, tagpq, x25519};

use crate::input::read_secret;
use crate::text::OneLine;

/// Why a text is no recipient. None quotes it, since it may be a secret.
#[derive(Debug, thiserror::Error)]
pub enum RecipientError {
    /// It is of no known kind.
    #[error(
        "that is not an age recipient. Give the \"age1…\" that `age-keygen` or a plugin prints, or the \
         line of an ssh-ed25519 or ssh-rsa public key, with nothing before it."
    )]
    Unknown,
    /// age would take all but the first for its comment.
    #[error("that is more than one recipient. Give each its own flag, or its own line in a file.")]
    Several,
    /// It is the name of a file.
    #[error("that is a file. For a file of recipients, use --to-file or --lock-to-file.")]
    File,
    /// It is the secret half.
    #[error(
        "that is a secret key, which should not be on this machine. \
         Give its recipient: `age-keygen -y FILE` prints it, and that of an SSH key is in FILE.pub."
    )]
    SecretKey,
    /// Its program is missing.
    #[error("that recipient needs the program age-plugin-{0}, which is not on PATH")]
    NoPlugin(String),
}

pub(crate) type Boxed = Box<dyn age::Recipient + Send + Sync>;

/// The recipient, unless it needs a plugin, and the text without any comment.
fn read(text: &str) -> Result<(Result<Boxed, plugin::Recipient>, String), RecipientError> {
    fn native<R>(text: &str) -> Option<(Result<Boxed, plugin::Recipient>, String)>
    where
        R: age::Recipient + std::str::FromStr + ToString + Send + Sync + 'static,
    {
        let parsed: R = text.parse().ok()?;
        let text = parsed.to_string();
        Some((Ok(Box::new(parsed)), text))
    }
    let (words, capitals) = (
        Vec::from_iter(text.split_whitespace()),
        text.to_ascii_uppercase(),
    );
    let marks = ["AGE-SECRET-KEY-", "AGE-PLUGIN-", "PRIVATE KEY-"];
    if marks.iter().any(|mark| capitals.contains(mark)) {
        return Err(RecipientError::SecretKey);
    }
    let is_a_key =
        |word: &&&str| word.len() > 50 && (word.starts_with("AAAA") || word.starts_with("age1"));
    if words.iter().filter(is_a_key).count() > 1 {
        return Err(RecipientError::Several);
    }
    let (given, text) = (text, &*words.join(" "));
    let of_a_plugin = || {
        let parsed: plugin::Recipient = text.parse().ok()?;
        (!["pq", "tag", "tagpq"].contains(&parsed.plugin())).then(|| (Err(parsed), text.into()))
    };
    let kinds = [
        native::<x25519::Recipient>,
        native::<pq::Recipient>,
        native::<tag::Recipient>,
        native::<tagpq::Recipient>,
        native::<ssh::Recipient>,
    ];
    let found = kinds
        .iter()
        .find_map(|kind| kind(text))
        .or_else(of_a_plugin);
    found.ok_or_else(|| match Path::new(given).is_file() {
        true => RecipientError::File,
        false => RecipientError::Unknown,
    })
}

/// It runs no plugin yet.
pub(crate) fn parse(text: &str) -> Result<Boxed, RecipientError> {
    read(text)?.0.or_else(|it| {
        let found =
            plugin::RecipientPluginV1::new(it.plugin(), std::slice::from_ref(&it), &[], Terminal);
        Ok(Box::new(found.map_err(|_| {
            RecipientError::NoPlugin(it.plugin().into())
        })?))
    })
}

/// The one spelling of a recipient, by which two can be compared.
pub fn canonical(text: &str) -> Result<String, RecipientError> {
    read(text).map(|(_, text)| text)
}

/// Whether wrapping a key to it runs another program, which then has that key.
pub fn needs_plugin(text: &str) -> bool {
    read(text).is_ok_and(|(native, _)| native.is_err())
}

/// Whether age would refuse it beside a classic one.
pub(crate) fn is_post_quantum(text: &str) -> bool {
    text.parse::<pq::Recipient>().is_ok() || text.parse::<tagpq::Recipient>().is_ok()
}

/// Whether it is a sound SSH key that age cannot use. Lists of a person's keys often have one.
fn is_passed_over(line: &str) -> bool {
    let error = line.parse::<ssh::Recipient>().err();
    error.is_some_and(|it| !matches!(it, ssh::ParseRecipientKeyError::Invalid(_)))
}

/// Those that are `given`, and then those in the `files`, which are as for `age -R`.
pub fn with_files(given: &[String], files: &[impl AsRef<Path>]) -> io::Result<Vec<String>> {
    let mut all = Vec::from_iter(given.iter().map(|it| it.trim().to_owned()));
    for path in files.iter().map(AsRef::as_ref) {
        let failed = |why: String| io::Error::other(format!("{}: {why}", OneLine(path.display())));
        let text = String::from_utf8(read_secret(path).map_err(|it| failed(it.to_string()))?);
        let (text, before) = (
            text.map_err(|_| failed("it is not text in UTF-8".into()))?,
            all.len(),
        );
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim))
        {
            if is_passed_over(line) {
                let file = OneLine(path.display());
                tracing::warn!(
                    "{file}: line {number} is left out, as by age, which takes only ssh-ed25519 or ssh-rsa of 2048 to 4096 bits"
                );
            } else if !line.is_empty() && !line.starts_with('#') {
                canonical(line).map_err(|why| failed(format!("line {number}: {why}")))?;
                all.push(line.into());
            }
        }
        if all.len() == before {
            return Err(failed("it has no recipient".into()));
        }
    }
    let mut seen = HashSet::new();
    all.retain(|it| seen.insert(canonical(it).unwrap_or_else(|_| it.clone())));
    Ok(all)
}

/// How a plugin reaches the user, as for a PIN or a touch.
#[derive(Clone)]
pub(crate) struct Terminal;

impl age::Callbacks for Terminal {
    fn display_message(&self, message: &str) {
        tracing::warn!("the plugin says: {}", OneLine(message));
    }

    fn confirm(&self, message: &str, yes: &str, no: Option<&str>) -> Option<bool> {
        let question = format!("{message} [y: {yes}, n: {}]", no.unwrap_or("give up"));
        Some(
            self.request_public_string(&question)?
                .starts_with(['y', 'Y']),
        )
    }

    fn request_public_string(&self, description: &str) -> Option<String> {
        rpassword::prompt_password(format!("{} ", OneLine(description))).ok()
    }

    fn request_passphrase(&self, description: &str) -> Option<SecretString> {
        self.request_public_string(description).map(Into::into)
    }
}
