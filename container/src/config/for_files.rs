//! The plan of a VM that runs nothing, and only opens the disk in one folder.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use container_protocol::Container;

use super::operator::Operator;
use super::pod::Pod;
use super::resources::Limits;
use super::storage::{Plaintext, Storage};
use super::{Plan, machine};
use crate::error::{During, Result, refuse};
use crate::kept::{self, Claims, LAYER_FILE, Listing, VOLUME_FILE};

/// What is to be done in the folder.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Read,
    Write,
    /// Compare a container's root with its image.
    Compare,
    /// Take its plaintext files into its volume.
    Move,
}

impl Plan {
    /// `empty` is a folder to stand for the image, if `folder` is a volume's.
    pub(crate) fn for_files(
        (folder, empty): (&Path, &Path),
        purpose: Purpose,
        operator: Option<&Path>,
        claims: Claims,
    ) -> Result<(Self, Claims)> {
        let folder = &fs::canonicalize(folder).during(format_args!("find {folder:?}"))?;
        let (operator, mut storage) = (Operator::load(operator)?, Storage::new(claims));
        // An engine mounts the root of a container that has yet to run, and so has no layer.
        let is_overlay =
            rustix::fs::statfs(folder).is_ok_and(|it| it.f_type == libc::OVERLAYFS_SUPER_MAGIC);
        let is_fresh = purpose == Purpose::Write && is_overlay && folder.ends_with("merged");
        let is_root = kept::holds(folder, LAYER_FILE)? || is_fresh;
        match purpose {
            _ if !folder.is_dir() => return refuse(format_args!("{folder:?} is not a folder")),
            Purpose::Move if is_root || folder.parent().is_none() => {
                return refuse(format_args!(
                    "{folder:?} is a root, and not a volume's folder"
                ));
            }
            _ if is_root => storage.add_layer(folder, true)?,
            Purpose::Compare => {
                return refuse(format_args!(
                    "{folder:?} is not the root of a container: it has no {LAYER_FILE}"
                ));
            }
            _ => _ = storage.add_volume((folder, folder), false, || look_in(folder, purpose))?,
        }
        let choices = operator.settle(&BTreeMap::new(), &Pod::default())?;
        let plan = Self {
            name: Some("files".into()),
            rootfs: if is_root { folder } else { empty }.into(),
            vm: machine::plan(&Limits::default(), &choices, &operator, &storage, None)?,
            container: Container {
                layer: storage.layer,
                volumes: storage.volumes,
                ..Container::default()
            },
            served: storage.served,
            kept: storage.kept,
            scratch_size: None,
            exports: Vec::new(),
            pod: None,
            asks: Default::default(),
            is_kubernetes: false,
            is_podmans: false,
            mount_points: Vec::new(),
            last_words: None,
            guest: operator.guest,
            has_network: false,
            annotations: BTreeMap::new(),
            hooks: Default::default(),
            process: Default::default(),
            network: None,
            uts: None,
            cgroup: None,
            on_host: Vec::new(),
            runs_once: None,
            is_sandbox: false,
        };
        Ok((plan, storage.claims))
    }
}

fn look_in(folder: &Path, purpose: Purpose) -> Result<Plaintext> {
    match purpose {
        Purpose::Move => {
            let files = Listing::of(folder)?;
            files
                .check_movable(folder)
                .map(|()| Plaintext::ToMove(files))
        }
        Purpose::Write if !Listing::has_any(folder) => Ok(Plaintext::None { keeps_owner: true }),
        _ if kept::holds(folder, VOLUME_FILE)? => Ok(Plaintext::None { keeps_owner: true }),
        _ => refuse(format_args!(
            "{folder:?} has neither a volume ({VOLUME_FILE}) nor a container's layer ({LAYER_FILE})"
        )),
    }
}
