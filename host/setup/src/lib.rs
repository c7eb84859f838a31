//! What `cryptvmm setup` changes on a host, beside its identity.
//!
//! [`plan`] only reads, and leaves out what is done already. Each [`Change`] keeps the script that
//! undoes it before it acts, so [`undo`] also works after a crash, and so does the package's purge,
//! when the program has gone.
#![forbid(unsafe_code)]

mod access;
mod change;
mod containerd;
mod network;
mod root;
mod services;

use std::path::PathBuf;

use memory_backend::KeyRoot;
use memory_backend::host::HostFile;
use nix::unistd::User;

pub use change::{Change, Error, to_undo, undo};
pub use network::{BadTapName, check_tap_name};
pub use root::wipes_freed_pages;

/// What the operator wants.
pub struct Choices {
    /// What `/etc/cryptvmm/host.json` is to say.
    pub host_file: HostFile,
    /// The root that VMs will then have.
    pub root: KeyRoot,
    /// Someone other than root who is to run VMs.
    pub user: Option<User>,
    /// The name of a tap for that user's guests.
    pub tap: Option<String>,
    /// The `cryptvmm` program.
    pub program: PathBuf,
    /// Whether to leave out the services and the engines.
    pub is_minimal: bool,
}

/// The changes that are still to be made, in their order.
pub fn plan(choices: &Choices) -> Vec<Change> {
    let of_root = root::changes(choices);
    let loads_a_module = of_root.iter().any(|it| it.name == root::MODULE);
    let mut all = access::before_modules(choices);
    all.extend(of_root);
    all.extend(access::after_modules(loads_a_module));
    all.extend(network::tap(choices));
    if !choices.is_minimal {
        all.extend(services::changes(choices));
        all.extend(containerd::change());
    }
    all
}

/// What the operator should know, and no change mends.
pub fn notes(choices: &Choices) -> Vec<String> {
    let notes = [
        root::note(choices),
        network::note(choices),
        services::note(choices),
        containerd::note().filter(|_| !choices.is_minimal),
    ];
    notes.into_iter().flatten().collect()
}
