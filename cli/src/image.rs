//! `cryptvmm image`

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use images::Image;

#[derive(clap::Args)]
pub struct Args {
    /// The folder to write bzImage and initrd to
    #[arg(long, value_name = "DIR", default_value = ".")]
    out: PathBuf,
    /// Build again from the newest packages, even if the cache has an image
    #[arg(long)]
    refresh: bool,
    /// Replace a different bzImage or initrd that is already there
    #[arg(long)]
    force: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let out = Image::in_folder(&args.out);
    fs::create_dir_all(&args.out).with_context(|| format!("cannot make {}", args.out.display()))?;
    let cached = images::demo_guest(args.refresh)?;
    let files = [
        (cached.kernel(), out.kernel()),
        (cached.initrd(), out.initrd()),
    ];
    for (from, to) in &files {
        let may_replace = args.force || !to.exists();
        anyhow::ensure!(
            may_replace || fs::read(from).ok() == fs::read(to).ok(),
            "{} exists and is not the demo guest's. Use --force to replace it, or another --out.",
            to.display()
        );
    }
    for (from, to) in &files {
        replace(from, to, &args.out).with_context(|| format!("cannot write {}", to.display()))?;
    }
    let (kernel, initrd) = (out.kernel(), out.initrd());
    let (kernel, initrd) = (kernel.display(), initrd.display());
    tracing::info!("done. Boot it with: cryptvmm run --kernel {kernel} --initrd {initrd}");
    Ok(ExitCode::SUCCESS)
}

/// Copies so that `to` is never seen half written.
fn replace(from: &Path, to: &Path, folder: &Path) -> std::io::Result<()> {
    let mut source = File::open(from)?;
    let mut builder = tempfile::Builder::new();
    let mut copy = (builder.permissions(source.metadata()?.permissions())).tempfile_in(folder)?;
    std::io::copy(&mut source, &mut copy)?;
    copy.persist(to)?;
    Ok(())
}
