//! `cryptvmm audit`: HyperCrypt's cold-boot experiment, in the lab, or a search of any dump.

mod experiment;
mod report;
mod scan;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::stderr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Lab, PatternGuest};
use memory_backend::{PAGE_SIZE, default_clear_pages};
use vmm::{ClearSize, VmConfig};

use crate::Usage;
use crate::lab::Linux;
use crate::messages::print;
use crate::settings::{KeyRoot, Settings};
use report::{Expected, Report};
use scan::{Found, parse_pattern, scan};

/// The lab's RAM for its own kernel and programs.
const LAB_OVERHEAD: usize = 384 << 20;
const ARENA: &str = "arena";
const ARENA_FILE: &str = "the arena file";

#[derive(clap::Args)]
#[command(
    after_help = "Give it the same memory and key flags as `cryptvmm run`. It has a TPM, an \
    arena file and a recipient of its own, and leaves yours alone. The exit status is 1 past a bound."
)]
pub struct Args {
    /// Run no guest, but search this dump. The bound is --clear-pages, which may be 0
    #[arg(long, value_name = "FILE", requires = "pattern")]
    image: Option<PathBuf>,
    /// The bytes to search it for
    #[arg(long, value_name = "HEX", requires = "image", value_parser = parse_pattern)]
    pattern: Option<Box<[u8]>>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// The lab's kernel
    #[arg(long, value_enum, value_name = "VERSION", default_value = "newest")]
    linux: Linux,
    #[arg(long, hide = true)]
    inside_the_lab: bool,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let settings = &args.settings;
    let clear_pages = match settings.clear.clear_pages {
        Some(ClearSize::Pages(pages)) => pages,
        Some(ClearSize::Share(_)) => {
            return Err(Usage(
                "an audit needs a fixed bound: give --clear-pages as pages or a size".into(),
            )
            .into());
        }
        None => default_clear_pages(settings.size.cpus),
    };
    if args.inside_the_lab {
        return experiment::run(settings, clear_pages).map(|()| ExitCode::SUCCESS);
    }
    let report = match args.image.as_ref().zip(args.pattern.as_ref()) {
        Some((image, pattern)) => {
            let (mut report, found) = (Report::new(clear_pages, None), scan_file(image, pattern)?);
            report.add(
                &image.to_string_lossy(),
                found,
                Expected::AtMost(clear_pages),
            );
            report
        }
        None => in_the_lab(args, clear_pages)?,
    };
    if args.json {
        print(serde_json::to_string_pretty(&report)?)?;
    } else {
        print(report.table())?;
    }
    Ok(ExitCode::from(u8::from(!report.ok)))
}

fn scan_file(path: &Path, pattern: &[u8]) -> Result<Found> {
    let search = || {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        // Finding nothing in it would pass.
        ensure!(!metadata.is_file() || metadata.len() > 0, "it is empty");
        Ok(scan(file, pattern)?)
    };
    search().with_context(|| format!("image {}", path.display()))
}

fn in_the_lab(args: &Args, clear_pages: usize) -> Result<Report> {
    let settings = for_the_lab(&args.settings)?;
    let guest = PatternGuest::new(settings.size.memory)?;
    let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
    let file = |name| folder.path().join(name);
    fs::write(file(experiment::KERNEL), guest.kernel())?;
    fs::write(file(experiment::DISK), vec![0; PatternGuest::DISK_BYTES])?;

    let mut lab = Lab::new([std::env::current_exe()?]);
    lab.command
        .extend(["audit".into(), "--inside-the-lab".into()]);
    lab.command.extend(settings.flags());
    lab.environment.clear();
    lab.folder = folder.path().into();
    (lab.kernel, lab.tpm) = (
        args.linux.into(),
        settings.clear.key_root == Some(KeyRoot::Tpm),
    );
    lab.key_module = settings.clear.key_root == Some(KeyRoot::Cpu);
    let largest_clear = clear_pages.saturating_mul(experiment::GROWTH * PAGE_SIZE);
    let needed = LAB_OVERHEAD + settings.size.memory + largest_clear.min(settings.size.memory);
    lab.memory_mib = (needed >> 20) as u64;
    (lab.retries, lab.timeout) = (2, Duration::from_secs(4 * 3600));

    tracing::info!(
        "starting the lab, where a guest fills {} MiB",
        settings.size.memory >> 20
    );
    let (mut worst, mut failure) = (BTreeMap::<String, Found>::new(), Ok(()));
    let mut search = |state: &str, image: &Path| match scan_file(image, &guest.pattern()) {
        Ok(found) => {
            tracing::info!("{state}: {} pattern pages", found.pages);
            let worst = worst.entry(state.into()).or_default();
            worst.pages = worst.pages.max(found.pages);
            worst.fragments = worst.fragments.max(found.fragments);
        }
        Err(error) => failure = Err(error),
    };
    let status = lab.run_observed(&mut stderr(), &mut stderr(), &mut |state, ram| {
        search(state, ram);
        if state == experiment::SHRUNK && settings.clear.arena_file.is_some() {
            search(ARENA_FILE, &file(ARENA));
        }
    })?;
    failure?;
    ensure!(status == 0, "the experiment did not run to its end");

    let (clear, nothing) = (Expected::AtMost(clear_pages), Expected::AtMost(0));
    let mut states = vec![
        (experiment::RUNNING, clear),
        (experiment::SHRUNK, clear),
        (experiment::LOCKED, nothing),
        (experiment::UNLOCKED, clear),
        (experiment::WIPED, nothing),
        (experiment::POWERED_OFF, nothing),
    ];
    states.extend(settings.clear.arena_file.map(|_| (ARENA_FILE, nothing)));
    states.push((
        experiment::CONTROL,
        Expected::AtLeast(guest.pages() * 99 / 100),
    ));
    let mut report = Report::new(clear_pages, Some(guest.pages()));
    for (state, expected) in states {
        let found = worst
            .get(state)
            .with_context(|| format!("no image: {state}"))?;
        report.add(state, *found, expected);
    }
    Ok(report)
}

/// Checks the user's settings as `run` would, and takes out all that names something of theirs.
fn for_the_lab(settings: &Settings) -> Result<Settings> {
    let mut config = VmConfig::new(experiment::KERNEL);
    settings.apply_to(&mut config)?;
    config
        .validate()
        .map_err(|error| Usage(error.to_string()))?;
    if !PatternGuest::MEMORY.contains(&settings.size.memory) {
        let limits =
            "the audit's guest has from 8M to 3G of --memory. The bound is the same at any size.";
        return Err(Usage(limits.into()).into());
    }
    let mut ours = settings.clone();
    ours.clear.arena_file = ours.clear.arena_file.map(|_| ARENA.into());
    (ours.clear.tpm, ours.clear.lock_to) = (None, None);
    // The root that `run` would choose on this host.
    ours.clear.key_root.get_or_insert_default();
    ours.clear.lock_unless_pinged = None;
    Ok(ours)
}
