//! `--to`, `--identity` and `--passphrase-file`, and the prompt that stands in for the last.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use control::{Identity, IdentityError, recipient};
use memory_backend::{Secret, scrubbed_deeply};
use nix::sys::termios::{SetArg, tcgetattr, tcsetattr};
use vmm::DiskKeys;

use crate::Usage;

/// `--to` and `--to-file`. Each command says in its own help what they are for.
#[derive(clap::Args)]
pub struct To {
    /// An age recipient (age1…) or an SSH public key; repeat for more
    #[arg(long, value_name = "RECIPIENT")]
    to: Vec<String>,
    /// A file with such a recipient on each line; repeat for more
    #[arg(long, short = 'R', alias = "recipients-file", value_name = "FILE")]
    to_file: Vec<PathBuf>,
}

impl To {
    /// Each is checked by itself, and no plugin is run.
    pub fn read(&self) -> Result<Vec<String>, Usage> {
        for text in &self.to {
            recipient::canonical(text).map_err(|error| Usage(format!("--to: {error}")))?;
        }
        let all = recipient::with_files(&self.to, &self.to_file);
        all.map_err(|error| Usage(format!("--to-file {error}")))
    }
}

pub struct IdentityFile {
    file: control::IdentityFile,
    passphrase_file: Option<PathBuf>,
}

impl IdentityFile {
    pub fn new(path: PathBuf, passphrase_file: Option<PathBuf>) -> Result<Self, Usage> {
        if path == Path::new("-") && passphrase_file.as_ref() == Some(&path) {
            return Err(Usage(
                "the identity and its passphrase cannot both be stdin".into(),
            ));
        }
        Ok(Self {
            file: control::IdentityFile::new(path).map_err(|error| Usage(error.to_string()))?,
            passphrase_file,
        })
    }

    /// Call it on scrubbed stack.
    pub fn unwrap(&self, wrapped_key: &str) -> Result<Secret, IdentityError> {
        let ask = || passphrase(self.passphrase_file.as_deref(), "Passphrase: ");
        self.file.unwrap(wrapped_key, ask)
    }

    /// Likewise.
    pub fn open(&self, passphrase: impl FnOnce() -> io::Result<String>) -> Result<Identity> {
        Ok(self.file.open(passphrase)?)
    }
}

/// Lets a VM open its disks with these.
pub fn give_to(keys: &mut DiskKeys, identity: Option<PathBuf>, passphrase_file: Option<PathBuf>) {
    (keys.identity, keys.passphrase_file) = (identity, passphrase_file);
    keys.ask_for_passphrase = Some(|| passphrase(None, "Passphrase: "));
}

/// The same, but with no identity the passphrase is that of the disks.
pub fn give_to_disks(
    keys: &mut DiskKeys,
    identity: Option<PathBuf>,
    passphrase_file: Option<PathBuf>,
) {
    match identity {
        None => keys.disk_passphrase_file = passphrase_file,
        identity => give_to(keys, identity, passphrase_file),
    }
}

/// The first line of `file` or, with none, what is typed at the `prompt`.
pub fn passphrase(file: Option<&Path>, prompt: &str) -> io::Result<String> {
    match file {
        Some(path) => control::read_passphrase(path),
        None => ask(prompt.into(), "--passphrase-file"),
    }
}

/// A passphrase for `what`: the first line of `file`, or what is typed twice.
pub fn new_passphrase(file: Option<&Path>, what: &str) -> Result<String> {
    let ask = |prompt: &str| passphrase(file, prompt).context("the new passphrase");
    let text = ask(&format!("A passphrase for {what}: "))?;
    ensure!(!text.is_empty(), "the new passphrase is empty");
    check_is_no_key(&text)?;
    ensure!(
        file.is_some() || ask("The same again: ")? == text,
        "the two passphrases differ"
    );
    Ok(text)
}

/// Refuses a new `passphrase` that is the first line of a key's file, which anyone can guess.
pub fn check_is_no_key(passphrase: &str) -> Result<(), Usage> {
    let is_a_keys = ["-----BEGIN ", "# created: ", "age-encryption.org/"]
        .iter()
        .any(|it| passphrase.starts_with(it));
    match is_a_keys || recipient::canonical(passphrase).is_ok() {
        true => Err(Usage("the file for the new passphrase holds a key, whose first line is no secret. Give that key's recipient with --to.".into())),
        false => Ok(()),
    }
}

/// What is typed at the `prompt`. With no terminal, the error names the `flag` to use instead.
/// It reads on a thread that can be left behind, since a blocked signal would not end its read.
pub fn ask(prompt: String, flag: &str) -> io::Result<String> {
    let terminal = File::open("/dev/tty")
        .map_err(|_| io::Error::other(format!("there is no terminal to ask on. Use {flag}.")))?;
    let (before, (answered, asking)) = (tcgetattr(&terminal)?, io::pipe()?);
    let thread = thread::Builder::new().name("prompt".into());
    let thread = thread.spawn(move || {
        let _closed_at_the_end = asking;
        scrubbed_deeply(|| rpassword::prompt_password(prompt))
    })?;
    control::wait_for_input(answered)
        .inspect_err(|_| _ = tcsetattr(&terminal, SetArg::TCSANOW, &before))?;
    thread.join().expect("the prompt does not panic")
}
