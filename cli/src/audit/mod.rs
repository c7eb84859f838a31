//! `cryptvmm audit`: HyperCrypt's cold-boot experiment, in the lab, or a search of any dump.

mod dump;
mod experiment;
mod host;
mod observer;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use memory_backend::default_clear_pages;
use vmm::ClearSize;

use crate::Usage;
use crate::lab::Host;
use crate::messages::print;
use crate::settings::Settings;
use experiment::Subject;

#[derive(clap::Args)]
#[command(
    after_help = "Give it the same memory and key flags as `cryptvmm run`. It has a TPM, a key module, an \
    arena file and a recipient of its own, and leaves yours alone. The exit status is 1 past a bound."
)]
pub struct Args {
    /// Run no guest, but search this dump. The bound is --clear-pages, which may be 0
    #[arg(long, value_name = "FILE", requires = "pattern")]
    image: Option<PathBuf>,
    /// The bytes to search it for
    #[arg(long, value_name = "HEX", requires = "image", value_parser = dump::parse_pattern)]
    pattern: Option<Box<[u8]>>,
    /// Audit an ordinary program under `cryptvmm exec`, and not a VM
    #[arg(long, conflicts_with_all = ["image", "cpus"])]
    exec: bool,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: Host,
    #[arg(long, hide = true)]
    inside_the_lab: bool,
    #[arg(long, hide = true)]
    as_the_program: bool,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if args.as_the_program {
        images::PatternGuest::imitate(&std::fs::read(experiment::KERNEL)?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let settings = &args.settings;
    let subject = if args.exec {
        Subject::Program
    } else {
        Subject::Vm
    };
    let clear_pages = match settings.clear.clear_pages {
        Some(ClearSize::Pages(pages)) if pages.least() == pages.most() => pages.most(),
        Some(_) => {
            return Err(Usage(
                "an audit needs a fixed bound: give --clear-pages as pages or a size".into(),
            )
            .into());
        }
        None => default_clear_pages(settings.size.cpus),
    };
    if args.inside_the_lab {
        return experiment::run(subject, settings, clear_pages).map(|()| ExitCode::SUCCESS);
    }
    let report = match args.image.as_ref().zip(args.pattern.as_ref()) {
        Some((image, pattern)) => dump::audit(image, pattern, clear_pages)?,
        None => observer::audit(subject, settings, &args.host, clear_pages)?,
    };
    if args.json {
        print(serde_json::to_string_pretty(&report)?)?;
    } else {
        print(report.to_string())?;
    }
    Ok(ExitCode::from(u8::from(!report.is_ok())))
}
