//! The flags of `cryptvmm disk`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use container::{LAYER_FILE, VOLUME_FILE};
use control::{read_key_file, read_passphrase};
use memory_backend::KeyRoot;
use vmm::disk::Target;
use vmm::settings::{root_of_flags, root_parser};

use crate::identity::{self, IdentityFile, To};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Make an encrypted disk: LUKS2 with AES-256-XTS. With no recipient and no passphrase, it is for the host's recipients
    Create(Create),
    /// Show a disk's size, and who can open it
    Info {
        #[command(flatten)]
        disk: Existing,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Make a disk or a plain image larger, also under a VM that runs
    Grow {
        #[command(flatten)]
        disk: Existing,
        /// What the guest is to see in all, such as 20G. A bare number is in MiB
        #[arg(long, value_name = "SIZE", value_parser = vmm::parse_size)]
        size: usize,
    },
    /// Let more recipients, or a passphrase, open a disk. With neither, it adds the host's recipients
    AddKey {
        #[command(flatten)]
        disk: Existing,
        #[command(flatten)]
        to: To,
        /// Let the first line of this file open it too
        #[arg(long, value_name = "FILE")]
        new_passphrase_file: Option<PathBuf>,
        #[command(flatten)]
        root: Root,
    },
    /// Take away recipients, or a key slot. Only rekey shuts out someone who has kept the master key
    RemoveKey {
        #[command(flatten)]
        disk: Existing,
        #[command(flatten)]
        to: To,
        /// A key slot, by the number that info shows; repeat for more
        #[arg(long, value_name = "N")]
        slot: Vec<u8>,
        #[command(flatten)]
        root: Root,
    },
    /// Encrypt a disk again under a new master key, for the same recipients and passphrases. It needs room for a copy
    Rekey {
        #[command(flatten)]
        disk: Existing,
        #[command(flatten)]
        root: Root,
    },
    /// Write a disk's plaintext as a raw image
    Export {
        #[command(flatten)]
        disk: Existing,
        /// The file to make; - is stdout
        #[arg(long, short, value_name = "IMAGE")]
        out: PathBuf,
        #[command(flatten)]
        root: Root,
    },
}

#[derive(clap::Args)]
pub struct Create {
    /// The file to make. It must not exist
    pub file: PathBuf,
    /// What the guest sees, such as 10G. Only what is written takes room [default: the size of --from]
    #[arg(long, value_name = "SIZE", value_parser = vmm::parse_size)]
    pub size: Option<usize>,
    /// Copy this raw image or block device into it
    #[arg(long, value_name = "IMAGE")]
    pub from: Option<PathBuf>,
    #[command(flatten)]
    pub to: To,
    /// Let the first line of this file open it too; - is stdin
    #[arg(long, value_name = "FILE")]
    pub passphrase_file: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Existing {
    /// The disk, or the folder of a container's volume or root
    file: PathBuf,
    /// The file with its LUKS2 header, if that is detached
    #[arg(long, value_name = "FILE")]
    header: Option<PathBuf>,
    /// An age identity file or a private SSH key that opens it; - is stdin [default: the host's keyring]
    #[arg(long, value_name = "FILE", help_heading = OPENING)]
    identity: Option<PathBuf>,
    /// Read its passphrase from this file, and do not ask on the terminal. With no --identity, it is the disk's
    #[arg(long, value_name = "FILE", help_heading = OPENING)]
    passphrase_file: Option<PathBuf>,
    /// The first line of this file is a passphrase of the disk's; repeat for more
    #[arg(long, value_name = "FILE", help_heading = OPENING)]
    disk_passphrase_file: Vec<PathBuf>,
    /// The same with all of its bytes, as cryptsetup's --key-file
    #[arg(long, alias = "key-file", value_name = "FILE", help_heading = OPENING)]
    disk_key_file: Vec<PathBuf>,
}

const OPENING: &str = "Opening it (info and grow need no key)";

impl Existing {
    /// With no key.
    pub fn target(&self) -> Target {
        let inside = [LAYER_FILE, VOLUME_FILE].map(|name| self.file.join(name));
        Target {
            path: inside
                .into_iter()
                .find(|file| file.is_file())
                .unwrap_or(self.file.clone()),
            header: self.header.clone(),
            ..Target::default()
        }
    }

    pub fn with_keys(&self) -> Result<Target> {
        let (mut target, passphrase) = (self.target(), self.passphrase_file.as_deref());
        if let Some(path) = self.identity.clone() {
            IdentityFile::new(path, self.passphrase_file.clone())?;
        }
        identity::give_to(
            &mut target.keys,
            self.identity.clone(),
            self.passphrase_file.clone(),
        );
        // It may be the disk's beside an identity too, if it can be read twice.
        let passphrase = passphrase.filter(|it| self.identity.is_none() || it.is_file());
        let lines = self
            .disk_passphrase_file
            .iter()
            .map(PathBuf::as_path)
            .chain(passphrase);
        let lines = lines.map(|file: &Path| read_passphrase(file).map(Vec::from));
        let all = lines.chain(self.disk_key_file.iter().map(|file| read_key_file(file)));
        target.keys.use_passphrases(all.collect::<Result<_, _>>()?);
        Ok(target)
    }
}

#[derive(clap::Args)]
pub struct Root {
    /// Where the root is kept under which the disk's key is sealed meanwhile [default: CRYPTVMM_KEY_ROOT, else /etc/cryptvmm/host.json, else cpu]
    #[arg(long, value_parser = root_parser())]
    key_root: Option<KeyRoot>,
}

impl Root {
    pub fn chosen(self) -> Result<KeyRoot> {
        Ok(root_of_flags(self.key_root, None)?)
    }
}
