//! `cryptvmm files`

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use container::{Errand, Runtime, Target};

use crate::{Usage, forbid_core_dumps};

#[derive(clap::Args)]
pub struct Args {
    /// The operator's file [default: /etc/cryptvmm/oci.json, if it exists]
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Write a folder or a file to stdout as a tar archive, in plaintext
    Export(Place),
    /// Unpack the tar archive on stdin into a folder. An empty folder of the host becomes a volume
    Import(Place),
    /// List what a container has added to its image (A), changed (C) and deleted (D)
    Diff(Whose),
    /// Move the files in a folder of the host into an encrypted volume in that same folder, and delete the plaintext
    Move {
        /// If it has a volume already, the files are added to that, and replace none
        folder: PathBuf,
    },
}

#[derive(clap::Args)]
struct Whose {
    /// A running container's name or id. With a / in it: the root folder of one that has stopped, as
    /// `podman mount` prints it, or for export and import a volume's folder
    #[arg(value_name = "CONTAINER|FOLDER")]
    target: PathBuf,
}

#[derive(clap::Args)]
struct Place {
    #[command(flatten)]
    whose: Whose,
    /// Inside the container or the volume
    #[arg(default_value = "/")]
    path: PathBuf,
}

impl Whose {
    fn target(self) -> Target {
        match self.target.to_str() {
            Some(name) if !name.contains('/') && !name.starts_with('.') => {
                Target::Container(name.into())
            }
            _ => Target::Folder(self.target),
        }
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    forbid_core_dumps()?;
    let mut runtime = Runtime::new(Runtime::USUAL_ROOT);
    runtime.config = args.config;
    let (whose, errand) = match args.action {
        Action::Export(_) if io::stdout().is_terminal() => {
            return Err(Usage(
                "an archive is not for a terminal. Send it to a pipe, as with `| tar -x`.".into(),
            )
            .into());
        }
        Action::Import(_) if io::stdin().is_terminal() => {
            return Err(
                Usage("give a tar archive on stdin, as with `tar -c FILE |`".into()).into(),
            );
        }
        Action::Export(Place { whose, path }) => (whose, Errand::Export(path)),
        Action::Import(Place { whose, path }) => (whose, Errand::Import(path)),
        Action::Diff(whose) => (whose, Errand::Diff),
        Action::Move { folder } => {
            runtime.move_into_volume(&folder)?;
            tracing::info!(
                "{folder:?} now holds only ciphertext. Until the disk reuses them, the blocks that its \
                 files had can still be read."
            );
            return Ok(ExitCode::SUCCESS);
        }
    };
    // Unbuffered, so that no line is looked for in an archive.
    let output = std::fs::File::from(io::stdout().as_fd().try_clone_to_owned()?);
    runtime.run_errand(&whose.target(), &errand, io::stdin(), output)?;
    Ok(ExitCode::SUCCESS)
}
