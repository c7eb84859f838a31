//! Decides whether a guest gets a disk as it is, and otherwise finds the disk's key.
//!
//! A file with any trace of LUKS is opened or refused, since a guest would take it for a blank disk
//! and format it. Only [`passes_as_it_is`] makes exceptions.

use std::path::PathBuf;
use std::{fmt, io};

use luks::{Header, Layout, Origin, ReadAt};
use memory_backend::{Secret, scrubbed_deeply};
use virtio_devices::block::{Disk, DiskError};

use crate::config::{Dialect, DiskConfig, DiskKeys, KeyFile, UnwrapError, VmConfig};

pub(super) struct Key {
    pub(super) layout: Layout,
    pub(super) bytes: Secret,
    /// Unless it has just been made.
    pub(super) from: Option<KeyFile>,
    /// Whether the disk's file grows with its data.
    pub(super) grows: bool,
}

/// A key was given, and has opened nothing.
#[derive(Debug, thiserror::Error)]
#[error(
    "the {0} {path} opened no disk. If one should be encrypted, its header is lost or detached, and \
     the guest must not get it. Otherwise leave the {0} out.",
    path = .1.display()
)]
pub struct UnusedKey(&'static str, PathBuf);

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Luks(#[from] luks::Error),
    #[error(transparent)]
    Unwrap(#[from] UnwrapError),
    #[error(
        "it is encrypted, and has no token for an identity. Give --disk-passphrase-file FILE, or --disk-key-file FILE."
    )]
    NoPassphrase,
    #[error("it must be encrypted, and is not a disk from `cryptvmm disk create`")]
    NotEncrypted,
    #[error("it is encrypted, and the guest has had a plain disk in its place")]
    WasPlain,
}

/// A problem, and how to have the file passed through, if that is possible.
#[derive(Debug, thiserror::Error)]
struct Refusal(Problem, Option<String>);

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(problem, Some(way)) = self else {
            return self.0.fmt(out);
        };
        let problem = problem.to_string();
        let problem = problem.trim_end_matches('.');
        write!(
            out,
            "{problem}. Only if the guest itself has encrypted it, use {way}: any other guest may \
             then format it."
        )
    }
}

/// `None` if the guest is to have the disk as it is. With `guest_has_it`, this guest has been using
/// the file, and may have written a header to it.
pub(super) fn find(
    disk: &Disk,
    (config, vm): (&DiskConfig, &VmConfig),
    guest_has_it: bool,
) -> Result<Option<Key>, DiskError> {
    if let Some(path) = &config.header {
        return of(
            disk,
            Some(&Disk::open_unclaimed(path, true)?),
            &vm.disk_keys,
        )
        .map(Some);
    }
    let find = || match Origin::of(disk)? {
        None if config.must_be_encrypted => Err(Problem::NotEncrypted),
        None => Ok(None),
        Some(origin) if passes_as_it_is(origin, (config, vm), guest_has_it) => Ok(None),
        Some(_) if (guest_has_it || config.stamp.is_some()) && !config.must_be_encrypted => {
            Err(Problem::WasPlain)
        }
        Some(_) => open(disk, None, &vm.disk_keys).map(Some),
    };
    find().map_err(|problem| {
        let is_of_a_file = matches!(
            problem,
            Problem::Io(_) | Problem::Unwrap(UnwrapError::Identity(_) | UnwrapError::Keyring(_))
        );
        let way = match vm.dialect {
            _ if is_of_a_file || config.must_be_encrypted => None,
            Dialect::Cryptvmm => Some("--disk FILE,plain".into()),
            Dialect::Firecracker => Some(format!("the setting plain_drives={}", config.id)),
        };
        DiskError::new(&config.path, Refusal(problem, way))
    })
}

fn passes_as_it_is(
    origin: Origin,
    (config, vm): (&DiskConfig, &VmConfig),
    guest_has_it: bool,
) -> bool {
    let was_chosen = config.is_plain || vm.plain_drives.contains(&config.id);
    let was_saved_so = config
        .stamp
        .as_ref()
        .is_some_and(|it| it.luks >= Some(origin));
    // A restore always has an identity, which says nothing of the drives.
    let has_no_key = !vm.disk_keys.are_given() || config.stamp.is_some();
    let is_the_guests = origin == Origin::Foreign
        && (guest_has_it || vm.dialect == Dialect::Firecracker && has_no_key);
    !config.must_be_encrypted && (was_chosen || was_saved_so || is_the_guests)
}

/// The key of a disk that must be encrypted. Its header may be on a `detached` one.
pub(super) fn of(disk: &Disk, detached: Option<&Disk>, keys: &DiskKeys) -> Result<Key, DiskError> {
    open(disk, detached, keys)
        .map_err(|problem| DiskError::new(detached.unwrap_or(disk).path(), problem))
}

pub(super) fn header_of<'a>(
    disk: &'a Disk,
    detached: Option<&'a Disk>,
) -> Result<Option<Header<'a>>, luks::Error> {
    let mut header = Header::find(detached.unwrap_or(disk))?;
    header
        .iter_mut()
        .for_each(|it| it.detached_from = detached.map(|_| disk.size()));
    Ok(header)
}

fn open(disk: &Disk, detached: Option<&Disk>, keys: &DiskKeys) -> Result<Key, Problem> {
    let mut header = header_of(disk, detached)?.ok_or(Problem::NotEncrypted)?;
    let grows = luks::grows(disk)?;
    header.check()?;
    if header.needs_repair {
        let name = disk.path().display();
        tracing::warn!("disk {name}: one copy of its header is damaged. Run `cryptsetup repair`.");
    }
    let key = |from, (layout, bytes)| Key {
        layout,
        bytes,
        from: Some(from),
        grows,
    };
    let mut refusal: Option<Problem> = None;
    for token in header.tokens() {
        match keys.unwrap(&token.wrapped) {
            Ok(secret) => {
                let passphrase = scrubbed_deeply(|| hex::encode(&*secret));
                match header.open(passphrase.as_bytes(), Some(&token.slots)) {
                    Ok(opened) => return Ok(key(KeyFile::Identity, opened)),
                    Err(error) => refusal = Some(error.into()),
                }
            }
            Err(error @ UnwrapError::Identity(_)) => return Err(error.into()),
            Err(error) => refusal = refusal.or(Some(error.into())),
        }
    }
    for (kind, passphrase) in keys.disk_passphrases()? {
        match header.open(&passphrase, None) {
            Ok(opened) => return Ok(key(kind, opened)),
            // It may only have been the passphrase of that identity.
            Err(_)
                if matches!(refusal, Some(Problem::Unwrap(UnwrapError::NotForIt(_))))
                    && header.slots()?.iter().all(|it| it.token.is_some()) => {}
            Err(error) => refusal = Some(error.into()),
        }
    }
    Err(refusal.unwrap_or(Problem::NoPassphrase))
}

/// Refuses any of `keys` that is not among those `used`.
pub(crate) fn check_all_were_used(keys: &DiskKeys, used: &[KeyFile]) -> Result<(), UnusedKey> {
    for (kind, name, path) in [
        (KeyFile::Identity, "identity", &keys.identity),
        (
            KeyFile::Passphrase,
            "passphrase file",
            &keys.disk_passphrase_file,
        ),
        (KeyFile::Whole, "key file", &keys.disk_key_file),
    ] {
        if let Some(path) = path.as_ref().filter(|_| !used.contains(&kind)) {
            return Err(UnusedKey(name, path.clone()));
        }
    }
    Ok(())
}
