//! Debian's servers, for tests that run them on this machine. To install one would also start it.

use std::fs;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use images::At;
use images::Error;
use images::apt::Apt;
use images::cache;

/// The path of Debian's nginx, from the cache if it is there. It uses this machine's libraries.
pub fn nginx() -> Result<PathBuf, Error> {
    Ok(servers()?.join("nginx"))
}

/// A folder with Debian's `sshd`, any programs that it starts, and those of its libraries that this
/// machine lacks, for `LD_LIBRARY_PATH`.
pub fn sshd() -> Result<PathBuf, Error> {
    Ok(servers()?.join("sshd"))
}

/// A folder with Debian's PostgreSQL under `usr`, and in `libraries` those that this machine lacks.
pub fn postgres() -> Result<PathBuf, Error> {
    cache::entry("postgres", (), false, |folder| {
        let apt = Apt::new(folder)?;
        let server = apt.search("^postgresql-[0-9]+$")?.into_iter().max();
        let server = server.ok_or_else(|| Error::NoPackage("PostgreSQL".into()))?;
        let mut packages = apt.missing_for(&server)?;
        // LLVM is large, and only for compiling queries.
        packages.retain(|name| name.starts_with("lib") && !name.starts_with("libllvm"));
        packages.extend([server.replace('-', "-client-"), server]);
        apt.unpack(&packages)?;
        for part in ["usr/lib", "usr/share"] {
            let (from, to) = (apt.tree.join(part), folder.join(part));
            fs::create_dir_all(&to).at(&to)?;
            fs::rename(from.join("postgresql"), to.join("postgresql")).at(&to)?;
        }
        gather(&apt, &folder.join("libraries"), &[])
    })
}

/// Copies the tree's shared libraries and these `programs` into a new `folder`.
fn gather(apt: &Apt, folder: &Path, programs: &[&str]) -> Result<(), Error> {
    fs::create_dir(folder).at(folder)?;
    for file in WalkDir::new(&apt.tree).into_iter().flatten() {
        let name = file.file_name().to_string_lossy();
        let is_program =
            programs.contains(&&*name) && file.path().starts_with(apt.tree.join("usr"));
        if (is_program || name.contains(".so.")) && file.path().is_file() {
            fs::copy(file.path(), folder.join(&*name)).at(folder)?;
        }
    }
    Ok(())
}

/// They are fetched together, since most of the time goes into reading the package lists.
fn servers() -> Result<PathBuf, Error> {
    cache::entry("servers", (), false, |folder| {
        let apt = Apt::new(folder)?;
        let mut packages = apt.missing_for("openssh-server")?;
        packages.retain(|name| name.starts_with("lib"));
        packages.extend(["nginx".into(), "openssh-server".into()]);
        apt.unpack(&packages)?;
        let nginx = apt.find("nginx", |path| path.ends_with("sbin/nginx"))?;
        fs::rename(nginx, folder.join("nginx")).at(folder)?;
        gather(
            &apt,
            &folder.join("sshd"),
            &["sshd", "sshd-auth", "sshd-session"],
        )
    })
}
