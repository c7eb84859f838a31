//! `cryptvmm library`: installs the C library that the binary carries.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcryptvmm_capi.so"));
const HEADER: &[u8] = include_bytes!("../../process/capi/include/cryptvmm.h");
const SONAME: &str = "libcryptvmm.so.0";
/// Its paths are relative to itself, so the folder can be moved.
const PKG_CONFIG: &str = concat!(
    "prefix=${pcfiledir}/../..\n\n",
    "Name: cryptvmm\n",
    "Description: An encrypted heap\n",
    "Version: ",
    env!("CARGO_PKG_VERSION"),
    "\nCflags: -I${prefix}/include\n",
    "Libs: -L${prefix}/lib -Wl,-rpath,${prefix}/lib -lcryptvmm\n",
);

#[derive(clap::Args)]
pub struct Args {
    /// The folder that gets include/cryptvmm.h, lib/libcryptvmm.so and lib/pkgconfig/cryptvmm.pc
    #[arg(long, value_name = "DIR")]
    prefix: PathBuf,
}

pub fn run(Args { prefix }: &Args) -> Result<ExitCode> {
    for (path, contents) in [
        (prefix.join("include/cryptvmm.h"), HEADER),
        (prefix.join("lib").join(SONAME), LIBRARY),
        (
            prefix.join("lib/pkgconfig/cryptvmm.pc"),
            PKG_CONFIG.as_bytes(),
        ),
    ] {
        replace(&path, contents).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let link = prefix.join("lib/libcryptvmm.so");
    if fs::read_link(&link)
        .ok()
        .is_none_or(|target| target != Path::new(SONAME))
    {
        symlink(SONAME, &link).with_context(|| format!("cannot make {}", link.display()))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Writes a file that all can read. It does so by a rename, since programs may have the old one
/// mapped.
pub fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    let folder = path.parent().context("it has no folder")?;
    fs::create_dir_all(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(contents)?;
    (draft.as_file()).set_permissions(PermissionsExt::from_mode(0o644))?;
    Ok(draft.persist(path).map(drop)?)
}
