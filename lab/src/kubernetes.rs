//! Kubernetes and etcd from conda-forge, and Debian's registry for images.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use images::apt::Apt;
use images::{At, Error, cache, tool};

const FROM_CONDA: [&str; 2] = ["kubernetes=1.34", "etcd"];
const REGISTRY: &str = "docker-registry";

/// The folder with their programs.
pub fn kubernetes() -> Result<PathBuf, Error> {
    let folder = cache::entry("kubernetes", (FROM_CONDA, REGISTRY), false, |folder| {
        let (mut conda, programs) = (Command::new("micromamba"), folder.join("conda"));
        if !tool::is_on_path("micromamba") {
            return Err(tool::failed(
                &conda,
                "it is not on PATH, and Kubernetes is fetched with it",
            ));
        }
        conda.args([
            "create",
            "--yes",
            "--quiet",
            "--override-channels",
            "--channel=conda-forge",
            "--prefix",
        ]);
        tool::bytes(conda.arg(&programs).args(FROM_CONDA))?;
        let apt = Apt::new(folder)?;
        apt.unpack(&[REGISTRY.into()])?;
        let registry = apt.tree.join("usr/bin").join(REGISTRY);
        fs::rename(&registry, programs.join("bin").join(REGISTRY)).at(&registry)
    });
    Ok(folder?.join("conda/bin"))
}
