//! Decides what a folder or a file of the host becomes in the guest. No write is lost without a word,
//! and none reaches the host in plaintext unless that was asked for.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use container_protocol::Source;
use rustix::mount::MountFlags as Flags;

use super::fate::Fate;
use super::operator::Choices;
use super::storage::{Plaintext, Storage};
use super::{engines, kubelet};
use crate::error::{Error, Result, refuse};
use crate::kept::{self, Listing, VOLUME_FILE};

/// What the decision rests on, beside the mount itself.
pub(super) struct Binder<'a> {
    pub(super) rootfs: &'a Path,
    /// The user that the container runs as.
    pub(super) user: u32,
    pub(super) choices: &'a Choices,
    pub(super) fate: &'a Fate<'a>,
    /// The sources of its writable mounts.
    pub(super) written: Vec<PathBuf>,
    pub(super) is_kubernetes: bool,
    pub(super) shares_ipc: bool,
    /// Whether the VM lasts as long as the pod.
    pub(super) has_lasting_vm: bool,
}

impl Binder<'_> {
    /// It may add to the mount's `flags`.
    pub(super) fn bind(
        &self,
        (given, place): (&Path, &Path),
        flags: &mut Flags,
        storage: &mut Storage,
    ) -> Result<Source> {
        if let Some(size) = engines::shared_memory(place, given) {
            let (name, options) = ("shm".into(), format!("mode=1777,size={size}"));
            if self.shares_ipc {
                return Ok(Source::PodsMemory { name, options });
            }
            return Ok(Source::Kernel {
                kind: "tmpfs".into(),
                data: options,
                copy_up: false,
            });
        }
        let path = &real_path(given)?;
        if self.is_kubernetes && kubelet::is_for_last_words(path) {
            let name = storage.serve(path);
            // They are as public as the output.
            if self.choices.output.is_none() {
                storage.last_words = Some((name.clone(), path.clone()));
            }
            return Ok(Source::Ephemeral(name));
        }
        let (is_named, is_plaintext) = (
            self.choices.is_ephemeral(place),
            self.choices.is_plaintext(place),
        );
        let is_fresh = engines::is_made_for_each_start(place, given);
        let is_engines = engines::is_own(place, given);
        let is_usual = is_engines || engines::is_usual(place) && !path.is_dir() && !is_plaintext;
        if is_usual && !is_named && !is_fresh {
            *flags |= Flags::RDONLY;
        }
        let read_only = flags.contains(Flags::RDONLY);
        // Another mount of the same folder may be about to make it one.
        let is_becoming_one = || {
            let is_written = self.written.contains(path) && self.choices.plaintext.is_empty();
            read_only && !is_usual && is_written && path.is_dir() && !Listing::has_any(path)
        };
        // The pod's writer may start after its reader.
        let is_pods = kubelet::is_empty_dir(path) && !is_plaintext && !is_named;
        if let Some(memory) = kubelet::memory(path).filter(|_| is_pods && self.has_lasting_vm) {
            return Ok(memory);
        }
        let is_volume = is_pods || kept::holds(path, VOLUME_FILE)? || is_becoming_one();

        if is_plaintext && is_volume {
            refuse(format_args!(
                "cryptvmm.plaintext names it, and {given:?} holds an encrypted volume"
            ))
        } else if is_volume {
            let read_only = !is_pods && !self.written.contains(path);
            storage.add_volume((path, place), read_only, || {
                self.look_in(given, path, place)
            })
        } else if read_only && is_engines {
            Ok(Source::Served(storage.serve(path)))
        } else if read_only || is_plaintext {
            Ok(storage.share(path, read_only))
        } else if is_fresh || self.fate.lets_go(place, Some(given))? {
            storage.needs_scratch |= !is_fresh;
            Ok(Source::Ephemeral(storage.serve(path)))
        } else if path.is_dir() {
            storage.add_volume((path, place), false, || self.look_in(given, path, place))
        } else {
            refuse(format_args!(
                "it is writable, and writes would reach the file {given:?} in plaintext. Mount it \
                 read-only (:ro), or, if the operator allows, use the annotation cryptvmm.plaintext={}",
                place.display()
            ))
        }
    }

    /// An engine fills its new volume from the image before we are asked. Any other file is the user's.
    fn look_in(&self, given: &Path, folder: &Path, place: &Path) -> Result<Plaintext> {
        // The kubelet makes a folder for each `subPath`.
        if self.is_kubernetes && Listing::has_only_folders(folder) {
            Ok(Plaintext::NoneAndStaysEmpty)
        } else if !Listing::has_any(folder) {
            let is_users = fs::metadata(folder).is_ok_and(|it| it.uid() == self.user);
            Ok(Plaintext::None {
                keeps_owner: is_users && self.user != 0,
            })
        } else if engines::is_volume(given) && Listing::is_from_image(folder, self.rootfs, place) {
            Listing::of(folder).map(Plaintext::ToMove)
        } else {
            let command = format!("cryptvmm files move {}", quoted(folder));
            refuse(match kept::holds(folder, VOLUME_FILE)? {
                true => format!(
                    "{given:?} has plaintext files beside its volume. Remove them, or move them into it: {command}"
                ),
                false => format!(
                    "it is writable, and {given:?} already has files, in plaintext. Mount it read-only \
                     (:ro); or encrypt it in place, as a volume: {command}; or, if the operator allows, keep it plaintext with \
                     the annotation cryptvmm.plaintext={}",
                    place.display()
                ),
            })
        }
    }
}

/// As a shell would take it.
fn quoted(path: &Path) -> String {
    String::from_utf8_lossy(&images::shell_quote(path.as_os_str())).into()
}

/// The same with no link in it, if it is something that a VM can be given.
fn real_path(path: &Path) -> Result<PathBuf> {
    let real =
        fs::canonicalize(path).map_err(|error| Error::Refused(format!("{path:?}: {error}")))?;
    let made_up = [
        libc::PROC_SUPER_MAGIC,
        libc::SYSFS_MAGIC,
        libc::CGROUP2_SUPER_MAGIC,
    ];
    if !real.is_dir() && !real.is_file() {
        refuse(format_args!(
            "{path:?} is a socket, a pipe or a device, which a VM cannot share"
        ))
    } else if rustix::fs::statfs(&real).is_ok_and(|system| made_up.contains(&system.f_type)) {
        refuse(format_args!(
            "{path:?} is a view of the host's kernel, which a VM cannot share"
        ))
    } else {
        Ok(real)
    }
}
