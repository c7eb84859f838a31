//! The log of who asked which key to sign, and when. It is never handed what was signed.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use control::text::OneLine;
use serde::Serialize;

use crate::wire::{PublicKey, Refusal};

/// The process at the other end of a socket, as it was when it connected.
#[derive(Serialize)]
pub(crate) struct Caller {
    pub(crate) via: &'static str,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) pid: i32,
}

/// A file or FIFO of JSON lines. A line that does not fit is counted, and no signature waits for it.
pub(super) struct Log {
    path: PathBuf,
    file: File,
    /// The device and the inode of `file`.
    identity: (u64, u64),
    /// Whether the last line was cut short.
    is_torn: bool,
    is_failing: bool,
    pub(super) missed: u64,
}

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    key: Option<&'a str>,
    id: Option<String>,
    result: &'static str,
    #[serde(flatten)]
    caller: Option<&'a Caller>,
}

impl Log {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let (file, identity) = append_to(path)?;
        Ok(Self {
            path: std::path::absolute(path)?,
            file,
            identity,
            is_torn: false,
            is_failing: false,
            missed: 0,
        })
    }

    pub(super) fn record(
        &mut self,
        key: Option<&PublicKey>,
        refusal: Option<Refusal>,
        caller: Option<&Caller>,
    ) {
        let outcome = self.write(&Line {
            time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            key: key.map(|key| &*key.label),
            id: key.map(|key| hex::encode(&key.id)),
            result: match refusal {
                None => "signed",
                Some(Refusal::NoSuchKey) => "no_such_key",
                Some(Refusal::Locked) => "locked",
                Some(Refusal::Malformed | Refusal::WrongKind | Refusal::Length) => "bad_request",
                Some(Refusal::Failed) => "failed",
                Some(Refusal::Forwarded) => "forwarded",
            },
            caller,
        });
        if let (Err(error), false) = (&outcome, self.is_failing) {
            let path = self.path.display();
            tracing::warn!("signatures go on, but are missing from the log {path}: {error}");
        }
        self.is_failing = outcome.is_err();
        self.missed += u64::from(self.is_failing);
    }

    fn write(&mut self, line: &Line<'_>) -> io::Result<()> {
        // SIGHUP wipes a signer, so it must notice by itself that its log has been rotated.
        let now_there = self.path.metadata().map(|file| (file.dev(), file.ino()));
        if now_there.ok() != Some(self.identity)
            && let Ok(new) = append_to(&self.path)
        {
            ((self.file, self.identity), self.is_torn) = (new, false);
        }
        let start = if self.is_torn { "\n" } else { "" };
        let text = format!("{start}{}\n", OneLine(serde_json::to_string(line)?));
        self.is_torn = self.file.write(text.as_bytes())? < text.len();
        if self.is_torn {
            return Err(io::ErrorKind::StorageFull.into());
        }
        Ok(())
    }
}

fn append_to(path: &Path) -> io::Result<(File, (u64, u64))> {
    // A FIFO that is open for reading too needs no other reader, now or later.
    let is_fifo = path.metadata().is_ok_and(|it| it.file_type().is_fifo());
    let mut options = File::options();
    options.read(is_fifo).append(true).create(true).mode(0o600);
    options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
    let file = options.open(path)?;
    let about = file.metadata()?;
    Ok((file, (about.dev(), about.ino())))
}
