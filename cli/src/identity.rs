//! An age identity file. It is read for each use and kept nowhere, since it opens every lock.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use control::Identity;

use crate::Usage;

const MAX_FILE: u64 = 1 << 20;

pub struct IdentityFile {
    path: PathBuf,
    passphrase_file: Option<PathBuf>,
}

impl IdentityFile {
    pub fn new(path: PathBuf, passphrase_file: Option<PathBuf>) -> Result<Self, Usage> {
        if (path.to_string_lossy().to_ascii_uppercase()).contains("AGE-SECRET-KEY-") {
            Err(Usage(
                "--identity takes a file, or - for stdin, and not the key itself".into(),
            ))
        } else if is_stdin(&path) && passphrase_file.as_deref().is_some_and(is_stdin) {
            Err(Usage(
                "the identity and its passphrase cannot both be stdin".into(),
            ))
        } else {
            Ok(Self {
                path,
                passphrase_file,
            })
        }
    }

    /// Call it on scrubbed stack.
    pub fn unwrap(&self, wrapped_key: &str) -> Result<Vec<u8>> {
        let identity = self.open(|| passphrase(self.passphrase_file.as_deref(), "Passphrase: "))?;
        (identity.unwrap(wrapped_key)).with_context(|| self.name())
    }

    /// Likewise.
    pub fn open(&self, passphrase: impl FnOnce() -> io::Result<String>) -> Result<Identity> {
        let open = || anyhow::Ok(Identity::parse(&read(&self.path)?, passphrase)?);
        open().with_context(|| self.name())
    }

    fn name(&self) -> String {
        format!("identity {}", self.path.display())
    }
}

/// The first line of `file` or, with none, what is typed at the `prompt`.
pub fn passphrase(file: Option<&Path>, prompt: &str) -> io::Result<String> {
    let Some(path) = file else {
        return rpassword::prompt_password(prompt).map_err(|error| {
            io::Error::other(format!("{error}. With no terminal, use --passphrase-file."))
        });
    };
    let failed = |error| io::Error::other(format!("{}: {error}", path.display()));
    let text = String::from_utf8(read(path).map_err(failed)?)
        .map_err(|_| failed(io::ErrorKind::InvalidData.into()))?;
    let line = text.trim_start_matches('\u{feff}').lines().next();
    Ok(line.unwrap_or_default().into())
}

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

/// A small file that holds a secret; - is stdin.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let file = if is_stdin(path) {
        // Past the standard buffer, which is never freed and so never wiped.
        io::stdin().as_fd().try_clone_to_owned()?.into()
    } else {
        File::open(path)?
    };
    let mut bytes = Vec::new();
    file.take(MAX_FILE).read_to_end(&mut bytes)?;
    Ok(bytes)
}
