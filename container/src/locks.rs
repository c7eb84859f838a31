//! A lock holds until an unlock, even if its VM ends first.
//!
//! An engine would start the container again, and the operator's identity would open its volumes.
//! So each lock has a record on the host's disk, which stops that container and any other that names
//! one of its volumes.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use control::host::Keyring;
use serde::{Deserialize, Serialize};

use crate::error::{During, Result, refuse};
use crate::store::{self, Folder};

const RECORDS: &str = "/var/lib/cryptvmm/locks";
const EXTENSION: &str = "json";

/// What is kept of a locked container.
#[derive(Debug, Serialize, Deserialize)]
pub struct LockRecord {
    #[serde(skip)]
    file: PathBuf,
    id: String,
    #[serde(default)]
    name: Option<String>,
    /// The file of each volume and of the layer, and whether the container could write to it.
    volumes: Vec<(PathBuf, bool)>,
    wrapped_key: String,
}

impl LockRecord {
    /// Those of all containers that are locked, whether they still run or not.
    pub fn all() -> Result<Vec<Self>> {
        let entries = match fs::read_dir(RECORDS) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.during(format_args!("list {RECORDS}"))?,
        };
        let files = entries.flatten().map(|entry| entry.path());
        let files = files.filter(|file| file.extension().is_some_and(|it| it == EXTENSION));
        files.filter_map(|file| read(&file).transpose()).collect()
    }

    /// The container's id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Its name, or else its id.
    pub fn name(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.id)
    }

    /// The record of the locked container with this name or id, or of the only one whose id starts so.
    pub fn find(id: &str) -> Result<Option<Self>> {
        let records = Self::all()?
            .into_iter()
            .map(|it| (it.id.clone(), it.name.clone(), it));
        store::only_match(id, records)
    }

    /// The key of the lock, as an armoured age file. Whoever can unwrap it may [`Self::lift`] it.
    pub fn wrapped_key(&self) -> &str {
        &self.wrapped_key
    }

    /// Lets the container, and others with its volumes, start again.
    pub fn lift(self) -> Result<()> {
        remove(&self.file).during(format_args!("remove {:?}", self.file))
    }

    /// The command that lifts it.
    pub(crate) fn way_out(&self) -> String {
        let name = self.name();
        match control::host::is_set_up() {
            true => "cryptvmm unlock".into(),
            false => format!("cryptvmm ctl --container {name} unlock --identity FILE"),
        }
    }
}

fn file_of(folder: &Folder) -> PathBuf {
    Path::new(RECORDS).join(format!("{}.{EXTENSION}", folder.unique_name()))
}

fn read(file: &Path) -> Result<Option<LockRecord>> {
    let attempt = || -> io::Result<LockRecord> { Ok(serde_json::from_slice(&fs::read(file)?)?) };
    match attempt() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => {
            let record = read.during(format_args!("read the record of a lock, {file:?}"))?;
            let file = file.into();
            Ok(Some(LockRecord { file, ..record }))
        }
    }
}

fn make_folder() -> io::Result<()> {
    Path::new(RECORDS)
        .parent()
        .map_or(Ok(()), fs::create_dir_all)?;
    DirBuilder::new()
        .mode(0o700)
        .recursive(true)
        .create(RECORDS)
}

fn remove(file: &Path) -> io::Result<()> {
    match fs::remove_file(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

/// Refuses a container on a locked host, one that was locked, and one with a volume of one that was.
pub(crate) fn check_start(id: &str, volumes: &[(PathBuf, bool)]) -> Result<()> {
    check_host()?;
    for record in LockRecord::all()? {
        let is_its = |file| record.volumes.iter().any(|(its, _)| its == file);
        let what = match volumes.iter().find(|(file, _)| is_its(file)) {
            _ if record.id == id => "this container".into(),
            Some((file, _)) => format!("a container with the volume {file:?}"),
            None => continue,
        };
        return refuse(format_args!(
            "{what} was locked, and a lock holds until an unlock: {}",
            record.way_out()
        ));
    }
    Ok(())
}

/// An engine would otherwise undo a lock of the host, by starting its containers again.
pub(crate) fn check_host() -> Result<()> {
    Keyring::check_unlocked()
        .or_else(|why| refuse(format_args!("no container starts, since {why}")))
}

/// Refuses a signal for a locked container that could not write out its volumes before it ended.
pub(crate) fn check_signal(folder: &Folder) -> Result<()> {
    match read(&file_of(folder))? {
        Some(record) if record.volumes.iter().any(|(_, writes)| *writes) => refuse(format_args!(
            "container {} is locked, and to end it would lose what it has not yet written to its \
             disks. First: {}. `cryptvmm ctl wipe` ends it all the same.",
            record.name(),
            record.way_out()
        )),
        _ => Ok(()),
    }
}

/// Keeps the record of this container's VM. It fails now if there would be no place for one.
pub(crate) fn recorder(
    folder: &Folder,
    name: Option<String>,
    volumes: Vec<(PathBuf, bool)>,
    has_recipients: bool,
) -> Result<control::OnLock> {
    if has_recipients || control::host::is_set_up() {
        make_folder().during(format_args!("make {RECORDS}, for the records of locks"))?;
    }
    let (file, id) = (file_of(folder), folder.id.clone());
    Ok(Box::new(move |wrapped_key| {
        let save = |wrapped_key: &str| {
            let record = LockRecord {
                file: file.clone(),
                id: id.clone(),
                name: name.clone(),
                volumes: volumes.clone(),
                wrapped_key: wrapped_key.into(),
            };
            make_folder()?;
            store::replace(&file, &serde_json::to_vec(&record)?)?;
            File::open(&file)?.sync_all()?;
            File::open(RECORDS)?.sync_all()
        };
        let (outcome, meaning) = match wrapped_key {
            Some(key) => (save(key), "it is locked, but a restart would undo that"),
            None => (remove(&file), "it is unlocked, but cannot be restarted"),
        };
        outcome.map_err(|error| io::Error::other(format!("{meaning}: {file:?}: {error}")))
    }))
}
