//! The lab as a host that is set up. Its operator is outside, and unlocks it as from another machine.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use control::Identity;
use control::host::{HostRecipients, IDENTITY_FILES, RECIPIENTS_FILE};
use keyring::{Challenge, Outcome, Unlocking};
use memory_backend::KeyRoot;
use memory_backend::host::HOST_FILE;

/// The label of an image that is no image, but a request for the operator's answer.
pub const CHALLENGE: &str = "challenge";
const ANSWER: &str = "answer";
const IDENTITY: &str = "identity.age";
const RECIPIENTS: &str = "recipients.json";
const PATIENCE: Duration = Duration::from_secs(3600);

/// Outside the lab.
pub struct Operator {
    identity: Identity,
    pub recipients: HostRecipients,
    /// The keyring's key as bytes, and the end of it as text.
    pub key: [Vec<u8>; 2],
}

impl Operator {
    /// Leaves the host's files in the lab's `folder`.
    pub fn new(folder: &Path) -> Result<Self> {
        let (identity, recipient) = Identity::generate();
        let (file, recipients, text) = keyring::identity_for_a_trial(recipient)?;
        fs::write(folder.join(IDENTITY), file)?;
        fs::write(folder.join(RECIPIENTS), serde_json::to_vec(&recipients)?)?;
        let key = [
            bech32::decode(&text)?.1,
            text.as_bytes()[text.len() - 32..].into(),
        ];
        Ok(Self {
            identity,
            recipients,
            key,
        })
    }

    pub fn answer(&self, folder: &Path) -> Result<()> {
        let challenge: Challenge = serde_json::from_slice(&fs::read(folder.join(CHALLENGE))?)?;
        let no_passphrase = || Err(std::io::ErrorKind::NotFound.into());
        Ok(fs::write(
            folder.join(ANSWER),
            challenge.answer(Some(&self.identity), no_passphrase)?,
        )?)
    }
}

/// Inside the lab, as are all that follow.
pub fn set_up() -> Result<()> {
    ["/etc", "/var/lib"]
        .into_iter()
        .try_for_each(lab::make_writable)?;
    for (from, to) in [
        (IDENTITY, IDENTITY_FILES[0]),
        (IDENTITY, IDENTITY_FILES[1]),
        (RECIPIENTS, RECIPIENTS_FILE),
    ] {
        fs::create_dir_all(Path::new(to).parent().context("it has no folder")?)?;
        fs::copy(from, to)?;
    }
    Ok(())
}

/// The keyring gets this `root`.
pub fn unlock(root: &KeyRoot) -> Result<()> {
    fs::write(HOST_FILE, serde_json::json!({"key_root": root}).to_string())?;
    let mut outcomes = Vec::new();
    let unlocking = Unlocking::begin(&[], PATIENCE, |it| outcomes.push(it));
    fs::write(CHALLENGE, serde_json::to_vec(&unlocking.challenge)?)?;
    lab::request_image(CHALLENGE)?;
    let answer = fs::read_to_string(ANSWER)?;
    fs::remove_file(ANSWER)?;
    unlocking.finish(&answer, |it| outcomes.push(it))?;
    check(outcomes)
}

pub fn lock() -> Result<()> {
    let mut outcomes = Vec::new();
    keyring::lock(PATIENCE, false, |it| outcomes.push(it));
    check(outcomes)
}

pub fn wipe() -> Result<()> {
    let mut outcomes = Vec::new();
    keyring::wipe(PATIENCE, false, |it| outcomes.push(it));
    check(outcomes)
}

fn check(outcomes: Vec<Outcome>) -> Result<()> {
    outcomes
        .into_iter()
        .try_for_each(|it| it.result.map(drop).context(it.name))
}
