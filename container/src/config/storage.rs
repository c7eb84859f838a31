//! Gathers what the VM is given of the host's files: its disks, and what is served or shared.

use std::fs;
use std::path::{Path, PathBuf};

use container_protocol::{Filling, Layer, Source, Volume};
use vmm::Export;

use super::operator::{self, Choices};
use crate::error::{During, Result, refuse};
use crate::kept::{self, Claims, Kept, LAYER_FILE, Listing, VOLUME_FILE};

const MIB: usize = 1 << 20;
const DEFAULT_SCRATCH: usize = 16 << 30;
const SMALLEST_SCRATCH: usize = 16 * MIB;

pub(super) struct Storage {
    pub(super) claims: Claims,
    pub(super) kept: Vec<Kept>,
    pub(super) layer: Option<Layer>,
    pub(super) volumes: Vec<Volume>,
    /// The name on the served disk, and the host's path, of each folder and file that is there.
    pub(super) served: Vec<(String, PathBuf)>,
    pub(super) exports: Vec<Export>,
    pub(super) needs_scratch: bool,
    pub(super) last_words: Option<(String, PathBuf)>,
}

/// The files that lie in a volume's folder.
pub(super) enum Plaintext {
    /// With this, a new volume has its folder's owner and mode, and not the image's.
    None { keeps_owner: bool },
    /// A new volume gets nothing of the image's, as Kubernetes has it.
    NoneAndStaysEmpty,
    /// They go into the volume.
    ToMove(Listing),
}

impl Storage {
    pub(super) fn new(claims: Claims) -> Self {
        Self {
            claims,
            kept: Vec::new(),
            layer: None,
            volumes: Vec::new(),
            served: Vec::new(),
            exports: Vec::new(),
            needs_scratch: false,
            last_words: None,
        }
    }

    /// Returns the name under which the guest finds `path` as it is now.
    pub(super) fn serve(&mut self, path: &Path) -> String {
        let name = format!("mount{}", self.served.len());
        self.served.push((name.clone(), path.into()));
        name
    }

    /// Lets the guest see `path`, which has no link in it, as it changes.
    pub(super) fn share(&mut self, path: &Path, read_only: bool) -> Source {
        let name = format!("mount{}", self.exports.len());
        let mut in_guest = PathBuf::from(&name);
        in_guest.extend(path.file_name().filter(|_| !path.is_dir()));
        self.exports.push(Export {
            name: Some(name),
            path: path.into(),
            read_only,
        });
        Source::Shared(in_guest)
    }

    /// Returns its number.
    fn keep(&mut self, kept: Kept) -> usize {
        self.kept.push(kept);
        self.kept.len() - 1
    }

    fn keep_volume(&mut self, kept: Kept, grows: bool, filling: Option<Filling>) -> Source {
        let (place, read_only) = (kept.place.clone(), kept.read_only);
        let disk = self.keep(kept);
        self.volumes.push(Volume {
            disk,
            place,
            read_only,
            grows,
            filling,
            group: None,
        });
        Source::Volume(disk)
    }

    /// Adds the layer in the folder `root`, if there is one or it is to take the writes.
    pub(super) fn add_layer(&mut self, root: &Path, takes_writes: bool) -> Result<()> {
        let root = fs::canonicalize(root).during(format_args!("find {root:?}"))?;
        if takes_writes || kept::holds(&root, LAYER_FILE)? {
            let file = root.join(LAYER_FILE);
            self.claims.take(&file, false)?;
            let is_new = !kept::holds(&root, LAYER_FILE)?;
            // Even one that takes no writes may have a journal to replay.
            let layer = Kept::existing(file, "/".as_ref(), false);
            let disk = self.keep(Kept { is_new, ..layer });
            self.layer = Some(Layer {
                disk,
                is_new,
                takes_writes,
            });
        }
        Ok(())
    }

    /// Adds the volume in `folder`, which has no link in it. `look` is called once that is claimed.
    pub(super) fn add_volume(
        &mut self,
        (folder, place): (&Path, &Path),
        read_only: bool,
        look: impl FnOnce() -> Result<Plaintext>,
    ) -> Result<Source> {
        let file = folder.join(VOLUME_FILE);
        let same = |it: &&Volume| self.kept[it.disk].file == file;
        if let Some(same) = self.volumes.iter().find(same) {
            return Ok(Source::Volume(same.disk));
        }
        self.claims.take(&file, read_only)?;
        let is_new = !kept::holds(folder, VOLUME_FILE)?;
        let (filling, plaintext) = match (look()?, is_new) {
            (Plaintext::None { keeps_owner }, true) => {
                let folder = Some(self.serve(folder));
                (
                    Some(Filling::Image {
                        folder,
                        keeps_owner,
                    }),
                    Listing::default(),
                )
            }
            (Plaintext::NoneAndStaysEmpty, true) => (
                Some(Filling::Folder(self.serve(folder))),
                Listing::default(),
            ),
            (Plaintext::None { .. } | Plaintext::NoneAndStaysEmpty, false) => {
                (None, Listing::default())
            }
            (Plaintext::ToMove(files), false) => (Some(Filling::More(self.serve(folder))), files),
            (Plaintext::ToMove(files), true) => (Some(Filling::Folder(self.serve(folder))), files),
        };
        let kept = Kept {
            is_new,
            plaintext,
            ..Kept::existing(file, place, read_only)
        };
        Ok(self.keep_volume(kept, true, filling))
    }

    /// Adds a volume that an annotation names.
    pub(super) fn add_named(&mut self, volume: &operator::Volume) -> Result<Source> {
        let (place, read_only) = (&volume.destination, volume.read_only);
        let Ok(file) = fs::canonicalize(&volume.file) else {
            let whose = if control::host::is_set_up() {
                ""
            } else {
                " --to RECIPIENT"
            };
            return refuse(format_args!(
                "the volume for {place:?} is missing. Make it: cryptvmm disk create {} --size SIZE{whose}",
                volume.file.display(),
            ));
        };
        self.claims.check(&file, read_only)?;
        let kept = Kept::existing(file, place, read_only);
        Ok(self.keep_volume(kept, false, None))
    }

    /// In bytes, if it needs such a disk.
    pub(super) fn scratch_size(&self, choices: &Choices) -> Result<Option<u64>> {
        let size = choices.scratch_size.unwrap_or(DEFAULT_SCRATCH);
        if size < SMALLEST_SCRATCH {
            return refuse("cryptvmm.scratch_size is too small. Use at least 16M.");
        }
        Ok(self.needs_scratch.then_some((size - size % MIB) as u64))
    }

    /// The served disk is one.
    pub(super) fn device_count(&self) -> usize {
        1 + self.kept.len()
            + usize::from(self.needs_scratch)
            + usize::from(!self.exports.is_empty())
    }
}
